//! Answers for what waits in the gateway. It asks again after a yes, so a client that has given up spends no approval.

use std::time::Duration;

use super::{Approvals, Grant, Owner, Subject};

/// Less than the time-out of the gateway's calls.
const WAIT: Duration = Duration::from_secs(20);

impl Approvals {
    /// The id of a grant that answers this, a lasting one if there is any.
    pub fn answering(&self, owner: &Owner, subject: &Subject) -> Option<String> {
        let covers = |it: &Grant| {
            it.subject() == Some(subject)
                || it.lift().is_some_and(|it| it.covers_text(subject.op(), &subject.target()))
        };
        let state = self.state();
        let grants = state.grants.iter().filter_map(|it| it.for_owner(owner)).filter(covers);
        Some(grants.min_by_key(|it| it.once)?.id)
    }

    /// What became of a request of `uid`'s. `None` if it is still pending after a while.
    pub async fn outcome(&self, uid: u32, id: &str) -> Option<Result<(), String>> {
        let mut revision = self.0.revision.subscribe();
        let ended = async {
            while self.state().queue.get(id).is_some() && revision.changed().await.is_ok() {}
        };
        tokio::time::timeout(WAIT, ended).await.ok()?;
        let state = self.state();
        let ended = state.ended.visible_to(uid).rfind(|it| it.summary.id == id);
        Some(ended.filter(|it| !it.allowed).map_or(Ok(()), |it| Err(it.describe())))
    }
}
