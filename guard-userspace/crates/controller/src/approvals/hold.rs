//! Keeps a held process waiting until its command is allowed, denied or timed out.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use super::limits::{INSPECTION_TIME, INSPECTORS_PER_USER, WAITERS_PER_REQUEST};
use super::queue::Waiter;
use super::{Approvals, Owner, Subject, inspect, lock, on_thread};
use guard_policy::text::printable;

/// A process that the kernel stopped before its first instruction.
#[derive(Clone, Debug)]
pub struct Held {
    pub pid: u32,
    /// The resolved program or script.
    pub program: PathBuf,
    pub gid: u32,
}

/// Bounds the inspecting threads for each user, whose filesystem may hang them.
#[derive(Default)]
pub(super) struct Inspectors(Mutex<HashMap<u32, Arc<Semaphore>>>);

impl Inspectors {
    async fn inspect(&self, held: &Held, uid: u32) -> anyhow::Result<Subject> {
        let new = || Arc::new(Semaphore::new(INSPECTORS_PER_USER));
        let turns = lock(&self.0).entry(uid).or_insert_with(new).clone();
        let held = held.clone();
        let work = async move {
            let turn = turns.acquire_owned().await?;
            let work = move || {
                let _turn = turn;
                inspect(held.pid, &held.program, uid, held.gid)
            };
            on_thread("inspect", work).await?
        };
        timeout(INSPECTION_TIME, work).await.context("reading its program took too long")?
    }
}

/// A place in the queue, given up when dropped.
struct Place<'a> {
    approvals: &'a Approvals,
    id: String,
    released: oneshot::Receiver<()>,
}

impl Drop for Place<'_> {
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
        let subject = self.0.inspectors.inspect(held, uid).await?;
        let Some(mut place) = self.join(owner, subagent, subject.clone(), held.pid)? else {
            return Ok(true);
        };
        asked(&place.id);
        let answer = timeout(self.0.config.timeout, &mut place.released).await;
        if answer.with_context(|| format!("nobody answered request {}", place.id))?.is_err() {
            return Ok(false);
        }
        // The agent's other processes kept running, and may have rewritten the script.
        let now = self.0.inspectors.inspect(held, uid).await?;
        ensure!(now == subject, "its program or script changed while request {} waited", place.id);
        Ok(true)
    }

    /// Queues a process, or returns `None` if its command is remembered.
    fn join(
        &self,
        owner: Owner,
        subagent: Option<String>,
        subject: Subject,
        pid: u32,
    ) -> anyhow::Result<Option<Place<'_>>> {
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
        Ok(Some(Place { approvals: self, id: request.id.clone(), released }))
    }
}
