//! Whatever a person has allowed at run time: by an answer, with or without a pattern, or by `allow`.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use guard_common::verdict::Op;
use guard_policy::{Key, Lift, Target, Tier};
use guard_protocol::approvals::{Kind, Owner};

use super::queue::{Hints, Request};
use super::subject::Subject;

#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    /// For an exact one, the id of the request that it answered.
    pub id: String,
    pub owner: Owner,
    pub what: Granted,
    pub granted: SystemTime,
    pub by: String,
    pub expires: Option<SystemTime>,
    /// Never stored: a crash right after its use would bring it back.
    pub once: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Granted {
    Exact(Subject),
    Pattern {
        lift: Lift,
        /// The resolved program of the command that it answered. A name that isn't the program's own
        /// counts only for this one, or a symlink called `make` could run anything as `make *`.
        program: Option<PathBuf>,
        /// The user who gave it, whose own policies it can lift.
        giver: u32,
    },
}

impl Grant {
    pub fn subject(&self) -> Option<&Subject> {
        match &self.what {
            Granted::Exact(subject) => Some(subject),
            Granted::Pattern { .. } => None,
        }
    }

    pub(super) fn lift(&self) -> Option<&Lift> {
        match &self.what {
            Granted::Exact(_) => None,
            Granted::Pattern { lift, .. } => Some(lift),
        }
    }

    pub(super) fn kind(&self) -> Kind {
        let of_pattern =
            |it: &Lift| if it.over() == Tier::Deny { Kind::Allow } else { Kind::Pattern };
        self.lift().map_or(Kind::Answer, of_pattern)
    }

    pub(super) fn in_force(&self, now: SystemTime) -> bool {
        self.expires.is_none_or(|expires| now < expires)
    }

    /// One that only answers for commands isn't. Such a command is held as ever, and released at once.
    pub(super) fn is_in_kernel(&self) -> bool {
        match &self.what {
            Granted::Exact(subject) => {
                matches!(subject, Subject::File { .. } | Subject::Connect { .. })
            }
            Granted::Pattern { lift, .. } => {
                lift.over() == Tier::Deny || lift.key() != Key::Command
            }
        }
    }

    /// What it grants to `owner` now. In another worktree, a path of the workspace is the one there.
    pub(super) fn for_owner(&self, owner: &Owner) -> Option<Self> {
        let moved = self.owner.move_to(owner);
        if !self.owner.shares_with(owner)
            || self.once && moved.is_some()
            || !self.in_force(SystemTime::now())
        {
            return None;
        }
        let mut own = self.clone();
        match (&mut own.what, moved) {
            (Granted::Pattern { lift, .. }, Some((from, to))) => *lift = lift.moved(from, to),
            (Granted::Exact(Subject::File { path, .. }), Some((from, to))) => {
                *path = path.strip_prefix(from).map_or(path.clone(), |rest| to.join(rest));
            }
            _ => {}
        }
        Some(own)
    }

    pub(super) fn covers_command(&self, owner: &Owner, hints: &Hints, resolved: &Path) -> bool {
        let (Granted::Pattern { lift, program, .. }, Some(Target::Command { names, args, piped })) =
            (&self.what, &hints.command)
        else {
            return false;
        };
        let is_known = lift.over() == Tier::Deny || program.as_deref() == Some(resolved);
        let names = names[if is_known { 0 } else { names.len().saturating_sub(1) }..].to_vec();
        self.owner.shares_with(owner)
            && self.in_force(SystemTime::now())
            && lift
                .covers(Op::Command, &Target::Command { names, args: args.clone(), piped: *piped })
    }

    /// Whether it answers a request that waits.
    pub(super) fn covers(&self, Request { owner, subject, hints, waiters, .. }: &Request) -> bool {
        match (self.subject(), waiters.first()) {
            (Some(own), _) => (&self.owner, own) == (owner, subject),
            (None, Some(waiter)) => self.covers_command(owner, hints, &waiter.held.program),
            (None, None) => (self.for_owner(owner).as_ref().and_then(Self::lift))
                .is_some_and(|lift| lift.covers_text(subject.op(), &subject.target())),
        }
    }
}
