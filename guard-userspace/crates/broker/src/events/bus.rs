//! Takes each event to the log, the journal and those who follow. No reader can hold it up.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::mpsc::{self, error::TrySendError};

use super::journald::Journald;
use super::log::Log;
use guard_protocol::events::Event;
use guard_protocol::requests::{Filter, Reply};

/// Events that may wait for one reader: more than one agent's share of the kernel's ring.
const QUEUE: usize = 8192;
/// Events of one agent that are kept in memory, for its hooks.
const RECENT: usize = 100;
/// How long the events of a run wait for its client to come back.
const RESUME_TIME: Duration = Duration::from_secs(60);

/// The reading end of a queue of events.
pub struct Subscription {
    events: mpsc::Receiver<Reply>,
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
        self.events.recv().await
    }

    /// What is queued now.
    pub fn queued(&mut self) -> Vec<Reply> {
        let loss = self.loss();
        std::iter::from_fn(|| self.events.try_recv().ok()).chain(loss).collect()
    }
}

#[derive(Clone)]
struct EventSender {
    events: mpsc::Sender<Reply>,
    dropped: Arc<AtomicU64>,
}

impl EventSender {
    fn new() -> (Self, Subscription) {
        let ((sender, events), dropped) = (mpsc::channel(QUEUE), Arc::<AtomicU64>::default());
        (Self { events: sender, dropped: dropped.clone() }, Subscription { events, dropped })
    }

    fn send(&self, reply: Reply) {
        if let Err(TrySendError::Full(_)) = self.events.try_send(reply) {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

/// The way to the `run` that started an agent.
struct Run {
    uid: u32,
    sender: EventSender,
    /// Collects events for a client that isn't connected yet, since the given time.
    unclaimed: Option<(Subscription, Instant)>,
    /// The agent's count of denials, once it has ended.
    ended: Option<u64>,
}

pub struct EventBus {
    log: Log,
    journal: Option<Journald>,
    /// By the agent's serial.
    runs: HashMap<u32, Run>,
    /// Each with the uid that it reads as.
    followers: Vec<(u32, Filter, EventSender)>,
    /// By the agent's serial.
    recent: HashMap<u32, VecDeque<Recent>>,
}

/// An event, with the lineage of the scope that it came from.
type Recent = (Vec<u32>, Arc<Event>);

impl EventBus {
    pub fn new(log: Log) -> Self {
        Self { journal: Journald::connect(), ..Self::without_journal(log) }
    }

    /// For records, which would flood the system's journal.
    pub fn without_journal(log: Log) -> Self {
        let (runs, followers, recent) = Default::default();
        Self { log, journal: None, runs, followers, recent }
    }

    /// Sends on an event of the scope with this lineage, which is empty if the scope has ended.
    /// The log has the event after the next flush.
    pub fn publish(&mut self, lineage: &[u32], event: impl Into<Arc<Event>>) {
        let event = event.into();
        self.log.push(&event);
        self.journal.iter().for_each(|journal| journal.send(&event));
        for (uid, filter, sender) in &self.followers {
            if (*uid == 0 || *uid == event.uid) && filter.matches(&event) {
                sender.send(Reply::Event(event.clone()));
            }
        }
        let Some(&agent) = lineage.first() else { return };
        self.tell_run(agent, Reply::Event(event.clone()));
        let recent = self.recent.entry(agent).or_default();
        recent.drain(..recent.len().saturating_sub(RECENT - 1));
        recent.push_back((lineage.to_vec(), event));
    }

    /// The log, for an event that nobody follows.
    pub fn unfollowed_log(&mut self) -> Option<&mut Log> {
        self.followers.is_empty().then_some(&mut self.log)
    }

    pub fn tell_run(&self, agent: u32, reply: Reply) {
        if let Some(run) = self.runs.get(&agent) {
            run.sender.send(reply);
        }
    }

    pub fn flush(&mut self) {
        self.log.flush();
    }

    /// The denials that the log has been given, and has yet to write.
    pub fn unflushed(&self) -> u64 {
        self.log.unflushed
    }

    pub fn log_errors(&self) -> u64 {
        self.log.errors
    }

    pub fn is_log_failing(&self) -> bool {
        self.log.failing
    }

    /// Starts collecting an agent's events for its `run`, unless that is being done.
    pub fn expect_run(&mut self, agent: u32, uid: u32) {
        self.runs.entry(agent).or_insert_with(|| {
            let (sender, subscription) = EventSender::new();
            Run { uid, sender, unclaimed: Some((subscription, Instant::now())), ended: None }
        });
    }

    pub fn follow_run(&mut self, uid: u32, agent: u32) -> anyhow::Result<Subscription> {
        let run = self.runs.get_mut(&agent).filter(|run| uid == 0 || uid == run.uid);
        Ok(run.and_then(|run| run.unclaimed.take()).context("there is no such run to follow")?.0)
    }

    pub fn end_agent(&mut self, agent: u32, denials: u64) {
        self.runs.entry(agent).and_modify(|run| run.ended = Some(denials));
        self.recent.remove(&agent);
    }

    /// Returns the agent's count of denials, if it has ended.
    pub fn finish_run(&mut self, agent: u32) -> Option<u64> {
        self.runs.remove(&agent)?.ended
    }

    /// Whether any `run` is connected.
    pub fn has_runs(&self) -> bool {
        self.runs.values().any(|run| run.unclaimed.is_none() && !run.sender.events.is_closed())
    }

    /// Everything from now on that `uid` may see.
    pub fn follow(&mut self, uid: u32, filter: Filter) -> Subscription {
        let (sender, subscription) = EventSender::new();
        self.expire();
        self.followers.push((uid, filter, sender));
        subscription
    }

    /// As [`Self::follow`], with the events of another bus in the same queue.
    pub fn follow_with(&mut self, other: &mut Self, uid: u32, filter: Filter) -> Subscription {
        let subscription = self.follow(uid, filter);
        other.expire();
        other.followers.extend(self.followers.last().cloned());
        subscription
    }

    /// Forgets readers that have gone.
    pub fn expire(&mut self) {
        self.followers.retain(|(_, _, sender)| !sender.events.is_closed());
        self.runs.retain(|_, run| {
            let waiting =
                run.unclaimed.as_ref().is_none_or(|(_, since)| since.elapsed() < RESUME_TIME);
            waiting && !run.sender.events.is_closed()
        });
    }

    /// The recent events of a scope of `agent` and of those below it, oldest first.
    pub fn recent_below(&self, agent: u32, scope: u32) -> Vec<Arc<Event>> {
        let recent = self.recent.get(&agent).into_iter().flatten();
        recent.filter(|(lineage, _)| lineage.contains(&scope)).map(|it| it.1.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use guard_protocol::config;

    use super::*;

    #[test]
    fn an_event_reaches_its_run_its_user_and_root_but_nobody_else() {
        let dir = tempfile::tempdir().unwrap();
        let mut bus = EventBus::new(Log::new(config::Log {
            path: dir.path().join("log"),
            ..Default::default()
        }));
        let followers = [0, 1000, 1001].map(|uid| bus.follow(uid, Filter::default()));
        bus.expect_run(7, 1000);
        bus.publish(&[7, 8], Event { uid: 1000, ..Event::default() });

        assert_eq!(followers.map(|mut it| it.queued().len()), [1, 1, 0]);
        assert!(bus.follow_run(1001, 7).is_err());
        assert_eq!(bus.follow_run(1000, 7).unwrap().queued().len(), 1);
        assert_eq!([7, 8, 9].map(|scope| bus.recent_below(7, scope).len()), [1, 1, 0]);
    }
}
