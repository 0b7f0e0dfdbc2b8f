//! The approvals that the kernel enforces, and the end of those that expire.

use std::time::SystemTime;

use tokio::sync::watch;

use super::store::Approval;
use super::{Approvals, Owner, State, Subject};

/// A file or connect approval that the kernel should honour.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    pub id: String,
    pub subject: Subject,
    pub expires: Option<SystemTime>,
    pub once: bool,
}

impl Approvals {
    /// The file and connect approvals in force for `owner`.
    pub fn standing(&self, owner: &Owner) -> Vec<Standing> {
        let now = SystemTime::now();
        let state = self.state();
        let own = state.approvals.iter().filter(|a| a.owner == *owner);
        own.filter(|a| a.in_force(now) && !a.subject.is_command())
            .map(|a| Standing {
                id: a.id.clone(),
                subject: a.subject.clone(),
                expires: a.expires,
                once: a.once,
            })
            .collect()
    }

    /// Notes that the kernel used up a once-approval.
    pub fn consume(&self, id: &str) {
        self.drop_approvals(&mut self.state(), |a| a.once && a.id == id);
    }

    /// A version that rises whenever [`Self::standing`] changes.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.0.version.subscribe()
    }

    /// Notes that the kernel has everything up to `version`.
    pub fn applied(&self, version: u64) {
        self.0.applied.send_modify(|applied| *applied = version.max(*applied));
    }

    /// Takes approvals out of force. Returns the version that the kernel then needs.
    pub(super) fn drop_approvals(
        &self,
        state: &mut State,
        doomed: impl Fn(&Approval) -> bool,
    ) -> u64 {
        let dropped: Vec<_> = state.approvals.extract_if(.., |a| doomed(a)).collect();
        if !dropped.is_empty() {
            self.revise();
        }
        if dropped.iter().all(|a| a.subject.is_command()) { 0 } else { self.raise_version() }
    }

    pub(super) fn raise_version(&self) -> u64 {
        self.0.version.send_modify(|version| *version += 1);
        *self.0.version.borrow()
    }

    /// Drops what has expired at `now`. Returns when the next thing will.
    pub(super) fn expire(&self, now: SystemTime) -> Option<SystemTime> {
        let mut state = self.state();
        self.drop_approvals(&mut state, |a| !a.in_force(now));
        if state.queue.expire(now) {
            self.revise();
        }
        state.approvals.iter().filter_map(|a| a.expires).chain(state.queue.next_expiry()).min()
    }

    pub(super) async fn expire_forever(self) {
        let mut revision = self.0.revision.subscribe();
        loop {
            let now = SystemTime::now();
            match self.expire(now) {
                Some(next) => {
                    let wait = next.duration_since(now).unwrap_or_default();
                    let _ = tokio::time::timeout(wait, revision.changed()).await;
                }
                None => drop(revision.changed().await),
            }
        }
    }
}
