//! Takes each event to the log, the journal and those who follow. No reader can hold it up.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::mpsc::{self, error::TrySendError};

use super::Controller;
use crate::events::{Journal, Log, Snapshot};
use guard_protocol::config;
use guard_protocol::events::Event;
use guard_protocol::requests::{Filter, Reply};

/// Events that may wait for one reader: more than one agent's share of the kernel's ring.
const QUEUE: usize = 8192;
/// Events of one agent that are kept in memory, for its hooks and the web page.
const RECENT: usize = 100;
/// How long the events of a run wait for its client to come back.
const RESUME_TIME: Duration = Duration::from_secs(60);

/// The reading end of a queue of events.
pub struct Subscription {
    events: mpsc::Receiver<Arc<Event>>,
    dropped: Arc<AtomicU64>,
}

impl Subscription {
    fn loss(&self) -> Option<Reply> {
        let dropped = self.dropped.swap(0, Relaxed);
        (dropped > 0)
            .then(|| Reply::Notice(format!("fell behind; {dropped} events are only in the log")))
    }

    pub async fn next(&mut self) -> Option<Reply> {
        if let Some(loss) = self.events.is_empty().then(|| self.loss()).flatten() {
            return Some(loss);
        }
        self.events.recv().await.map(Reply::Event)
    }

    /// What is queued now.
    pub fn rest(mut self) -> Vec<Reply> {
        let loss = self.loss();
        std::iter::from_fn(|| self.events.try_recv().ok()).map(Reply::Event).chain(loss).collect()
    }
}

struct Outlet {
    events: mpsc::Sender<Arc<Event>>,
    dropped: Arc<AtomicU64>,
}

impl Outlet {
    fn new() -> (Self, Subscription) {
        let ((sender, events), dropped) = (mpsc::channel(QUEUE), Arc::<AtomicU64>::default());
        (Self { events: sender, dropped: dropped.clone() }, Subscription { events, dropped })
    }

    fn send(&self, event: &Arc<Event>) {
        if let Err(TrySendError::Full(_)) = self.events.try_send(event.clone()) {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

/// The way to the `run` that started an agent.
struct Run {
    uid: u32,
    outlet: Outlet,
    /// Collects events for a client that isn't connected yet, since the given time.
    unclaimed: Option<(Subscription, Instant)>,
    /// The agent's count of denials, once it has ended.
    ended: Option<u64>,
}

pub struct Feed {
    log: Log,
    journal: Option<Journal>,
    runs: HashMap<u32, Run>,
    /// Each with the uid that it reads as.
    followers: Vec<(u32, Filter, Outlet)>,
}

impl Feed {
    pub fn new(config: config::Log) -> Self {
        let journal = Journal::connect();
        Self { log: Log::new(config), journal, runs: HashMap::new(), followers: Vec::new() }
    }

    pub fn flush(&mut self) {
        self.log.flush();
    }

    pub fn log_errors(&self) -> u64 {
        self.log.errors
    }

    /// Starts collecting an agent's events for its `run`.
    pub fn expect_run(&mut self, agent: u32, uid: u32) {
        let (outlet, subscription) = Outlet::new();
        let unclaimed = Some((subscription, Instant::now()));
        self.runs.insert(agent, Run { uid, outlet, unclaimed, ended: None });
    }

    pub fn end_run(&mut self, agent: u32, denials: u64) {
        self.runs.entry(agent).and_modify(|run| run.ended = Some(denials));
    }

    /// Whether any `run` is connected.
    pub fn has_runs(&self) -> bool {
        self.runs.values().any(|run| run.unclaimed.is_none() && !run.outlet.events.is_closed())
    }

    /// Forgets readers that have gone.
    pub fn expire(&mut self) {
        self.followers.retain(|(_, _, outlet)| !outlet.events.is_closed());
        self.runs.retain(|_, run| {
            let waiting =
                run.unclaimed.as_ref().is_none_or(|(_, since)| since.elapsed() < RESUME_TIME);
            waiting && !run.outlet.events.is_closed()
        });
    }
}

impl Controller {
    /// Sends on an event of a scope. The log has it after the next flush.
    pub(super) fn publish(&mut self, serial: u32, event: Event) {
        let (event, feed) = (Arc::new(event), &mut self.feed);
        feed.log.push(&event);
        feed.journal.iter().for_each(|journal| journal.send(&event));
        for (uid, filter, outlet) in &feed.followers {
            if (*uid == 0 || *uid == event.uid) && filter.matches(&event) {
                outlet.send(&event);
            }
        }
        let Some(scope) = self.scopes.get(&serial) else { return };
        if let Some(run) = feed.runs.get(&scope.lineage[0]) {
            run.outlet.send(&event);
        }
        if let Some(agent) = self.agents.get_mut(&scope.lineage[0]) {
            agent.recent.drain(..agent.recent.len().saturating_sub(RECENT - 1));
            agent.recent.push_back((scope.lineage.clone(), event));
        }
    }

    pub fn follow_run(&mut self, uid: u32, agent: u32) -> anyhow::Result<Subscription> {
        if !self.feed.runs.contains_key(&agent) && self.agents.contains_key(&agent) {
            self.feed.expect_run(agent, self.agent_of(agent).record.user.uid);
        }
        let run = self.feed.runs.get_mut(&agent).filter(|run| uid == 0 || uid == run.uid);
        Ok(run.and_then(|run| run.unclaimed.take()).context("there is no such run to follow")?.0)
    }

    /// The denials of an agent that events should have told of.
    pub(super) fn denials_told(&self, agent: u32) -> u64 {
        let counted: u64 = self.kernel.scopes.tallies(self.scopes[&agent].record.slot).iter().sum();
        counted.saturating_sub(self.agents[&agent].settled)
    }

    /// The command of a run has exited. Every event so far is queued when this returns.
    pub fn finish_run(&mut self, agent: u32) -> Reply {
        self.catch_up();
        let live = (!self.reap(agent)).then(|| self.denials_told(agent));
        let ended = self.feed.runs.remove(&agent).and_then(|run| run.ended);
        Reply::End {
            denials: live.or(ended).unwrap_or(0),
            last: self.options.transient && self.is_idle(),
        }
    }

    /// The log so far, and everything after it.
    pub fn follow_log(
        &mut self,
        uid: u32,
        filter: Filter,
    ) -> anyhow::Result<(Snapshot, Subscription)> {
        self.catch_up();
        let (outlet, subscription) = Outlet::new();
        self.feed.expire();
        self.feed.followers.push((uid, filter, outlet));
        Ok((Snapshot::take(&self.config.log).context("reading the log")?, subscription))
    }

    /// The recent events of a scope and those below it, oldest first.
    pub fn denials_of(&mut self, serial: u32) -> Vec<Arc<Event>> {
        self.catch_up();
        let recent = self.agents[&self.scopes[&serial].lineage[0]].recent.iter();
        recent.filter(|(lineage, _)| lineage.contains(&serial)).map(|it| it.1.clone()).collect()
    }

    /// The recent events of the agents that `uid` may see, oldest first.
    pub fn denials_for(&self, uid: u32) -> Vec<Event> {
        let recent = self.visible_to(uid).flat_map(|agent| &self.agents[&agent].recent);
        let mut events: Vec<&Arc<Event>> = recent.map(|(_, event)| event).collect();
        events.sort_by_key(|event| &event.time);
        events.drain(events.len().saturating_sub(RECENT)..).map(|event| (**event).clone()).collect()
    }
}
