//! The changes that runs' monitors hold, listed and answered like requests.
//!
//! The monitor owns the files and carries the answer out. Nothing here is remembered, or expires.

use std::time::SystemTime;

use anyhow::{Context, ensure};
use guard_policy::text::printable;
use guard_protocol::approvals::{Answer, Pending, Summary};
use guard_protocol::review::{self, Decision, HeldChange};
use tokio::sync::mpsc;

use super::answer::{Change, Person, record_refusal};
use super::limits::{PENDING_IN_ALL, PENDING_PER_USER};
use super::listing::summarise_as;
use super::subject::may_manage;
use super::{Approvals, Disk, Owner, State, timestamp};

/// Room for any path, with each byte escaped.
pub const MAX_PATH_BYTES: usize = 4 * libc::PATH_MAX as usize;
const MAX_DIGEST_BYTES: usize = 256;

pub(super) struct Review {
    pub id: String,
    pub owner: Owner,
    held: HeldChange,
    /// `held` has only the start of the diff.
    cut: bool,
    created: SystemTime,
    monitor: mpsc::UnboundedSender<Decision>,
}

impl Review {
    fn summary(&self) -> Summary {
        summarise_as(&self.id, &self.owner, review::OP, &self.held.path)
    }

    pub fn pending(&self) -> Pending {
        let cut = "this is only the start of the diff; `agent-guard review` shows all of it";
        Pending {
            summary: Summary {
                notes: Vec::from_iter(self.cut.then(|| cut.into())),
                ..self.summary()
            },
            subagent: None,
            subagents: vec![None],
            created: timestamp(self.created),
            expires: None,
            count: 1,
            pids: Vec::new(),
            once_only: true,
            cut: self.cut,
            pattern: None,
            unredacted: None,
            change: Some(self.held.change.clone()),
            // Not `lines`, which would hide a carriage return.
            diff: self.held.diff.split_terminator('\n').map(printable).collect(),
        }
    }
}

impl State {
    pub(super) fn review(&self, uid: u32, id: &str) -> Option<&Review> {
        self.reviews.iter().find(|it| it.id == id && may_manage(uid, &it.owner))
    }
}

/// One monitor's part of the listing. Dropping it takes that part out.
pub(crate) struct Monitor {
    approvals: Approvals,
    owner: Owner,
    sender: mpsc::UnboundedSender<Decision>,
    pub decisions: mpsc::UnboundedReceiver<Decision>,
}

impl Monitor {
    /// Replaces its changes. One keeps its id only while it is the very same.
    pub fn list(&self, changes: Vec<HeldChange>) -> anyhow::Result<()> {
        let mut wanted = Vec::new();
        for mut held in changes.into_iter().take(HeldChange::MAX_LISTED) {
            ensure!(
                ["added", "modified", "deleted"].contains(&&*held.change)
                    && held.path.len() <= MAX_PATH_BYTES
                    && held.digest.len() <= MAX_DIGEST_BYTES,
                "a held change is malformed"
            );
            let end = held.diff.floor_char_boundary(HeldChange::MAX_DIFF_BYTES);
            let cut = end < held.diff.len();
            held.diff = held.diff[..end].to_owned();
            wanted.push((held, cut));
        }
        let mut state = self.approvals.state();
        let is_ours = |it: &Review| it.monitor.same_channel(&self.sender);
        let is_gone = |it: &mut Review| is_ours(it) && wanted.iter().all(|new| new.0 != it.held);
        for gone in Vec::from_iter(state.reviews.extract_if(.., is_gone)) {
            state.ended.note_summary(
                gone.summary(),
                false,
                "changed again, or settled elsewhere",
                None,
            );
        }
        self.approvals.revise();
        for (held, cut) in wanted {
            let users = state.reviews.iter().filter(|it| it.owner.uid == self.owner.uid).count();
            let has_room = users < PENDING_PER_USER && state.reviews.len() < PENDING_IN_ALL;
            if has_room && !state.reviews.iter().any(|it| is_ours(it) && it.held == held) {
                let id = state.fresh_id().context("no id could be drawn")?;
                let (owner, monitor) = (self.owner.clone(), self.sender.clone());
                state.reviews.push(Review {
                    id,
                    owner,
                    held,
                    cut,
                    created: SystemTime::now(),
                    monitor,
                });
            }
        }
        Ok(())
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // An empty list is never refused.
        drop(self.list(Vec::new()));
    }
}

impl Approvals {
    pub(crate) fn monitor(&self, owner: Owner) -> Monitor {
        let (sender, decisions) = mpsc::unbounded_channel();
        Monitor { approvals: self.clone(), owner, sender, decisions }
    }

    /// Passes an answer on to the monitor. If that lists the change again, it is a new request.
    pub(super) fn settle(
        &self,
        disk: &Disk,
        person: &Person,
        id: &str,
        answer: Answer,
    ) -> anyhow::Result<Change> {
        const GONE: &str = "that change is no longer held; `agent-guard review` shows what is";
        ensure!(matches!(answer, Answer::Allow | Answer::Once | Answer::Deny), only_once(id));
        let summary = self.state().review(person.uid, id).context(GONE)?.summary();
        let accept = answer != Answer::Deny;
        if accept {
            disk.log.record(Answer::Once, &person.name, (None, None), &summary)?;
        } else {
            record_refusal(disk, answer, person, &summary);
        }
        let mut state = self.state();
        let review = state.reviews.extract_if(.., |it| it.id == id).next().context(GONE)?;
        self.revise();
        let HeldChange { path, digest, .. } = review.held;
        review.monitor.send(Decision { path, digest, accept }).ok().context(GONE)?;
        state.ended.note_summary(
            summary.clone(),
            accept,
            review::outcome(accept),
            Some(&person.name),
        );
        Ok(Change { summary, expires: None, version: 0, rebuilt: None })
    }
}

pub(super) fn only_once(id: &str) -> String {
    format!("{id} is a held change, so it can only be allowed as it is, or denied")
}
