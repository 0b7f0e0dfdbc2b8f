//! Keeps a held process waiting until its command is allowed, denied or timed out.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::limits::{INSPECTION_TIME, WAITERS_PER_REQUEST};
use super::queue::Waiter;
use super::{Approvals, Owner, Subject, inspect};
use guard_policy::text::printable;

/// A process that the kernel stopped before its first instruction.
#[derive(Clone, Debug)]
pub struct Held {
    pub pid: u32,
    /// The resolved program or script.
    pub program: PathBuf,
    pub gid: u32,
}

impl Approvals {
    async fn inspect(&self, held: &Held, uid: u32) -> anyhow::Result<Subject> {
        let held = held.clone();
        let work = self
            .0
            .inspectors
            .on_thread(uid, move || inspect(held.pid, &held.program, uid, held.gid));
        timeout(INSPECTION_TIME, work).await.context("reading its program took too long")??
    }
}

/// A place in the queue, given up when dropped.
struct QueueEntry<'a> {
    approvals: &'a Approvals,
    id: String,
    released: oneshot::Receiver<()>,
}

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        self.released.close();
        if self.approvals.state().queue.withdraw() {
            self.approvals.revise();
        }
    }
}

impl Approvals {
    /// Whether a held process may continue. Unless its command is remembered, this calls `asked`
    /// with the request's id and waits for a person. Dropping the future withdraws the process.
    pub async fn decide(
        &self,
        owner: Owner,
        subagent: Option<String>,
        held: Held,
        asked: impl FnOnce(&str) + Send,
    ) -> bool {
        let agent = owner.agent.clone();
        self.try_decide(owner, subagent, &held, asked).await.unwrap_or_else(|error| {
            let why = format!("process {} of agent {agent} is denied: {error:#}", held.pid);
            tracing::warn!("{}", printable(&why));
            false
        })
    }

    async fn try_decide(
        &self,
        owner: Owner,
        subagent: Option<String>,
        held: &Held,
        asked: impl FnOnce(&str) + Send,
    ) -> anyhow::Result<bool> {
        let uid = owner.uid;
        let subject = self.inspect(held, uid).await?;
        let Some(mut entry) = self.join(owner, subagent, subject.clone(), held.pid)? else {
            return Ok(true);
        };
        asked(&entry.id);
        let answer = timeout(self.0.config.timeout, &mut entry.released).await;
        if answer.with_context(|| format!("nobody answered request {}", entry.id))?.is_err() {
            return Ok(false);
        }
        // The agent's other processes kept running, and may have rewritten the script.
        let now = self.inspect(held, uid).await?;
        ensure!(now == subject, "its program or script changed while request {} waited", entry.id);
        Ok(true)
    }

    /// Queues a process, or returns `None` if its command is remembered.
    fn join(
        &self,
        owner: Owner,
        subagent: Option<String>,
        subject: Subject,
        pid: u32,
    ) -> anyhow::Result<Option<QueueEntry<'_>>> {
        let mut state = self.state();
        if state.remembered(&owner, &subject).is_some() {
            return Ok(None);
        }
        let expires = SystemTime::now() + self.0.config.timeout;
        let request = self
            .enqueue(&mut state, owner, subagent, subject, expires)
            .filter(|request| request.waiters.len() < WAITERS_PER_REQUEST)
            .context("too many requests are pending")?;
        let (release, released) = oneshot::channel();
        request.waiters.push(Waiter { pid, release });
        Ok(Some(QueueEntry { approvals: self, id: request.id.clone(), released }))
    }
}
