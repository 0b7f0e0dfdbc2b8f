//! Renames and links: a file must not gain rights by getting another name.

use guard_common::maps::Binding;
use guard_common::report::{Reason, flag};
use guard_common::review::notice;
use guard_common::table::{State, Table, record};
use guard_common::verdict::{Layers, Op, Right, Ruling};

use crate::decide::{enforcing, is_exempt};
use crate::kernel::{Dentry, Inode, S_IFREG, global, repeat};
use crate::locate::locate;
use crate::maps::BoundTable;
use crate::notes::{self, Subject};
use crate::path_state::PathState;
use crate::request::{AccessRequest, Outcome, options, right};
use crate::scope::ScopeRef;
use crate::standing::has_own_rules;
use crate::{held_files, writers};

#[repr(C)]
pub struct Move {
    binding: Binding,
    from: Dentry,
    to: Dentry,
    source: PathState,
    target: PathState,
    slot: u32,
    directory: bool,
    /// The old name stays.
    link: bool,
    /// Bits of [`state`].
    state: u8,
    /// Twice the right being compared, plus 1 for the agent's own process. Afterwards, 1 while the
    /// new name is recorded.
    cell: u8,
}

/// Bits of [`Move::state`].
mod state {
    /// The new name is in use.
    pub const REPLACES: u8 = 1;
    /// It isn't a regular file, or will have several names.
    pub const IRREGULAR: u8 = 2;
    /// An agent made the file.
    pub const MADE: u8 = 4;
}

#[inline(always)]
fn ruling(table: BoundTable, state: State, right: u32, is_own: bool) -> Option<Ruling> {
    let differs = is_own && table.field(state, record::FLAGS)? & record::PRIVATE != 0;
    table.field(state, right + if differs { record::OWN } else { 0 }).map(Ruling::from_cell)
}

impl Move {
    #[inline(always)]
    pub fn rename(scope: ScopeRef, from: Dentry, to: Dentry) -> Self {
        let (binding, directory) = (scope.binding(), from.load_is_directory());
        let is_regular =
            from.load_inode().is_some_and(|it| it.load_kind() == S_IFREG && it.load_links() == 1);
        Self {
            binding,
            from,
            to,
            source: locate(binding, from, directory),
            target: locate(binding, to, directory),
            slot: scope.slot,
            directory,
            link: false,
            state: if to.inode().is_some() { state::REPLACES } else { 0 }
                | if is_regular { 0 } else { state::IRREGULAR },
            cell: 0,
        }
    }

    #[inline(always)]
    pub fn link(scope: ScopeRef, from: Dentry, to: Dentry) -> Self {
        let step = Self::rename(scope, from, to);
        Self { link: true, state: state::IRREGULAR, ..step }
    }

    #[inline(always)]
    pub fn judge(mut self) -> Outcome {
        Outcome(judge_move(&mut self))
    }

    #[inline(always)]
    fn require(
        &self,
        scope: ScopeRef,
        file: Dentry,
        path_state: PathState,
        rights: u32,
    ) -> Outcome {
        if path_state.is_clear(rights) {
            return Outcome::ALLOW;
        }
        let mut request = AccessRequest::new(scope, self.binding, Op::Write, Reason::Internal)
            .on_file(file, self.directory);
        let is_irregular = file == self.to && self.state & state::IRREGULAR != 0;
        request.options =
            options::RECORDED_ELSEWHERE | if is_irregular { options::IRREGULAR } else { 0 };
        request.consult_on_file(path_state, rights).decide()
    }

    /// Holds or notes the file, and records both names, now that the rules allow the move.
    #[inline(always)]
    fn allow(&mut self, scope: ScopeRef) -> i64 {
        let [write, delete] = [right(Right::Write), right(Right::Delete)];
        if self.source.is_clear(write | delete) && self.target.is_clear(write) {
            return Outcome::ALLOW.0;
        }
        match hold_move(self) {
            0 => {}
            error @ ..0 => return error,
            reason => {
                let mut request =
                    AccessRequest::floor(scope, Reason::Internal, 0).on_file(self.to, false);
                request.reason = reason as u8;
                return request.decide().0;
            }
        }
        self.cell = 0;
        let is_known = !self.source.is_clear(write | delete) && record_name(self) != 0;
        if !self.target.is_clear(write) {
            note_move(self);
            self.cell = 1;
            // The journal has nothing yet of a file that comes from where nothing is recorded.
            if record_name(self) != 0 && !is_known {
                writers::end(self.from.inode().unwrap_or(Inode::NONE));
            }
        }
        Outcome::ALLOW.0
    }

    /// Whether an enforcing layer is milder on the next right under the new name. It is judged by
    /// layer, since a subagent's move must not widen what its parent may do either.
    #[inline(always)]
    fn gains_right(&self, from: State, to: State, layers: Layers) -> Option<bool> {
        let table = BoundTable::of(self.binding)?;
        let (is_own, right) = (self.cell & 1 == 1, u32::from(self.cell >> 1));
        let old = ruling(table, from, right, is_own)?;
        let new = ruling(table, to, right, is_own)?;
        // Under its new name the file will be the agent's own.
        let as_own = |ruling: Ruling| {
            ruling.without(if right <= Right::Delete as u32 { ruling.settles } else { 0 })
        };
        let (old, new) =
            (if self.state & state::MADE != 0 { as_own(old) } else { old }, as_own(new));
        Some((old.deny & !new.deny | old.ask & !new.objectors()) & layers != 0)
    }

    #[inline(always)]
    fn changes_rights(&mut self, layers: Layers) -> Option<bool> {
        let (Some(from), Some(to)) = (self.source.state(), self.target.state()) else {
            // The new name has been allowed, so its filesystem is one on which paths don't matter.
            return Some(self.source.reason() != self.target.reason());
        };
        // A rename has had to delete the old name. A link may be of a file that is somebody else's.
        if from == to && !self.link {
            return Some(false);
        }
        if self.directory {
            let table = BoundTable::of(self.binding)?;
            let class = |state| table.field(state, record::MOVE_CLASS);
            return Some(class(from)? != class(to)?);
        }
        self.state |= if notes::is_made(self.from) { state::MADE } else { 0 };
        repeat(2 * Right::ALL.len() as u32, || {
            let same = self.gains_right(from, to, layers) == Some(false);
            self.cell += u8::from(same);
            same
        });
        Some(usize::from(self.cell) != 2 * Right::ALL.len())
    }
}

global! {
    guard_judge_move as fn judge_move(step: &mut Move) -> i64, or Outcome::EACCES.0, {
        let Some(scope) = ScopeRef::at(step.slot) else { return Outcome::EACCES.0 };
        let on_source = if step.link { 0 } else { right(Right::Delete) };
        let on_target = right(Right::Write) | if step.state & state::REPLACES != 0 { right(Right::Delete) } else { 0 };
        let outcome = step
            .require(scope, step.from, step.source, on_source)
            .and_then(|| step.require(scope, step.to, step.target, on_target));
        let layers = enforcing(scope, step.binding);
        if outcome != Outcome::ALLOW {
            return outcome.0;
        }
        if layers == 0 || step.changes_rights(layers) == Some(false) || is_exempt() {
            return step.allow(scope);
        }
        // EXDEV makes `mv` and `git clone` copy, and each file is then judged. That is ordinary
        // work and no event, unless the link was a way to a file that can't be read.
        if step.link {
            step.require(scope, step.from, step.source, right(Right::Read));
        }
        Outcome::EXDEV.0
    }
}

global! {
    /// Holds a file that gets or loses a reviewed name: whoever has it open by that name reads on.
    /// Returns 0, EXDEV for what can't be held, or the [`Reason`] for a refusal.
    guard_hold_move as fn hold_move(step: &mut Move) -> i64, or Outcome::EACCES.0, {
        let Some(scope) = ScopeRef::at(step.slot) else { return Outcome::EACCES.0 };
        let is_plain = step.directory || step.state & state::IRREGULAR == 0;
        let leaves = held_files::is_reviewed(step.binding, step.source, is_plain);
        let arrives = held_files::is_reviewed(step.binding, step.target, is_plain);
        if !leaves && !arrives {
            return 0;
        }
        if step.directory || step.link || step.from.inode().and_then(Inode::links) != Some(1) {
            return Outcome::EXDEV.0;
        }
        let mut request = AccessRequest::floor(scope, Reason::Policy, 0).on_file(step.from, false);
        request.options = if leaves { options::RESIZES } else { 0 };
        if let Some(reason) = held_files::before_change(&mut request) {
            return reason as i64;
        }
        (request.file, request.detail) = (step.to, if arrives { notice::CHANGED } else { notice::LEFT });
        if held_files::notify(&mut request, Op::Write) { 0 } else { Reason::CannotHold as i64 }
    }
}

global! {
    guard_note_move as fn note_move(step: &mut Move) -> u32, or 0, {
        let Some(inode) = step.from.inode() else { return 0 };
        if !step.directory && has_own_rules(step.binding, step.target) {
            notes::make(&mut Subject::new(step.from, inode));
        }
        0
    }
}

global! {
    /// Returns whether the name is recorded.
    guard_record_name as fn record_name(step: &mut Move) -> u32, or 0, {
        let Some(scope) = ScopeRef::at(step.slot) else { return 0 };
        let is_old = step.cell == 0;
        let (file, path_state) = if is_old { (step.from, step.source) } else { (step.to, step.target) };
        let mut request =
            AccessRequest::new(scope, step.binding, Op::Write, Reason::Internal).on_file(file, step.directory);
        request.flags |= if !step.link { flag::RENAMED } else if is_old { flag::LINKED } else { 0 };
        request.text = if is_old { 0 } else { step.from.0 };
        let rights = if is_old && !step.link { right(Right::Delete) } else { right(Right::Write) };
        request.consult(path_state, rights).record();
        u32::from(request.options & options::RECORDED != 0)
    }
}
