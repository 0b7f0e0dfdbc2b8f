//! The recorder's thread.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant, SystemTime};

use aya::maps::{MapData, RingBuf};
use guard_common::limits::{MAX_SCOPES, RECORD_RING_BYTES, SMALL_PAYLOAD};
use guard_common::report::flag;
use guard_common::verdict::Op;
use guard_policy::Target;
use guard_protocol::config::{self, Config};
use guard_protocol::events::Event;
use guard_protocol::paths::JOURNALS;
use guard_sys::mounts::View;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::oneshot;

use super::journals::Journals;
use super::{Figures, Message, Source, Sources};
use crate::events::{EventBus, Log, Snapshot};
use crate::kernel::{Decoded, RecordTallies, record_ring};
use crate::reports::describe::{filled, names_of, targets};
use crate::reports::{Folds, Queue};
use crate::sync::lock;

/// After the first record, others gather for this long, so that a build wakes the thread seldom.
const GATHER: Duration = Duration::from_millis(20);
/// Repeats within this time become one record.
const FOLD_TIME: Duration = Duration::from_secs(5);
/// Records that are described before the ring is emptied again.
const BATCH: usize = 256;
/// Memory for one user's records that wait: about 200,000 of them.
const USER_BYTES: usize = 32 << 20;

enum Item {
    Record(Arc<Source>, Vec<u8>),
    /// Its last copy tells somebody that the records before it are written.
    Mark(Arc<oneshot::Sender<()>>),
    /// The agent's last records lie before this.
    End(Arc<Source>, SystemTime),
}

pub struct Worker<S> {
    sources: S,
    ring: RingBuf<MapData>,
    is_stopped: bool,
    tallies: Arc<RecordTallies>,
    queue: Queue<Item>,
    folds: Folds,
    folds_due: Option<Instant>,
    log: config::Log,
    bus: EventBus,
    journals: Journals,
    /// By the agent's slot, since the last flush.
    handled: HashMap<u32, u64>,
    figures: Arc<Mutex<Figures>>,
}

/// Waits until one of `sources` is readable, or the time is up.
fn wait(sources: &[BorrowedFd], time: Option<Duration>) {
    let mut fds = Vec::from_iter(sources.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
    let _ = poll(&mut fds, time.and_then(|it| Timespec::try_from(it).ok()).as_ref());
}

impl Source {
    fn view_for(&self, report: &Decoded) -> &View {
        let [compiled, current] = &self.views;
        if compiled.filesystem(report.head.target_filesystem).is_some() {
            compiled
        } else {
            current
        }
    }

    /// `None` for a connection that no layer wants, now that its name is known.
    fn describe(&self, report: &Decoded) -> Option<Event> {
        let view = self.view_for(report);
        let (targets, mut text) = targets(report, view);
        if let Some(&Target::Address(peer)) = targets.first() {
            let host = self.hosts.get(&peer.ip());
            self.stack.records_peer(peer, host.map(String::as_str)).then_some(())?;
            text = host.map_or(text, |host| format!("{host}:{}", peer.port()));
        }
        Some(filled(self.blank.clone(), report, view, text))
    }
}

impl<S: Sources> Worker<S> {
    pub fn new(
        sources: S,
        tallies: Arc<RecordTallies>,
        config: &Config,
        figures: Arc<Mutex<Figures>>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            sources,
            ring: record_ring()?,
            is_stopped: false,
            tallies,
            queue: Queue::with_room(USER_BYTES),
            folds: Folds::default(),
            folds_due: None,
            log: config.activity.clone(),
            bus: EventBus::without_journal(Log::sparing(
                config.activity.clone(),
                config.shares.log_bytes,
            )),
            journals: Journals::new(JOURNALS.into(), config.shares.journal_bytes),
            handled: HashMap::new(),
            figures,
        })
    }

    pub fn run(mut self, inbox: &mpsc::Receiver<Message>, alarm: &OwnedFd) {
        // SAFETY: the ring lives until this function ends.
        let ring = unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) };
        while !self.is_stopped {
            let until_due = self.folds_due.map(|due| due.saturating_duration_since(Instant::now()));
            wait(&[alarm.as_fd(), ring], until_due);
            wait(&[alarm.as_fd()], Some(GATHER));
            loop {
                let _ = rustix::io::read(alarm, &mut [0; 8]);
                // Whatever was recorded before a message was sent is queued before it is acted on.
                let messages = Vec::from_iter(inbox.try_iter());
                self.collect();
                messages.into_iter().for_each(|message| self.obey(message));
                let is_idle = self.work();
                if self.folds_due.is_some_and(|due| due <= Instant::now()) {
                    self.close_all_folds();
                }
                self.flush();
                if is_idle {
                    break;
                }
            }
        }
    }

    /// Takes from the ring all that was in it before this call.
    fn collect(&mut self) {
        let mut known = HashMap::new();
        let most = if self.is_stopped { 0 } else { RECORD_RING_BYTES as usize / SMALL_PAYLOAD };
        for _ in 0..most {
            let Some(item) = self.ring.next() else { return };
            let found = Decoded::new(&item).and_then(|report| {
                let serial = report.head.scope;
                let source = known.entry(serial).or_insert_with(|| self.sources.source(serial));
                Some((source.clone()?, size_of::<u64>() + report.identity.len()))
            });
            let Some((source, length)) = found else {
                self.tallies.count_lost(0, 1);
                continue;
            };
            let (uid, agent, slot) = (source.blank.uid, source.agent, source.slot);
            if self.queue.has_room(uid, agent) {
                self.queue.push(uid, agent, length, Item::Record(source, item[..length].to_vec()));
            } else {
                self.tallies.count_lost(slot, 1);
                self.tallies.count_handled(slot, 1);
            }
        }
    }

    fn obey(&mut self, message: Message) {
        match message {
            Message::Begin(agent, uid, run) => self.journals.begin(agent, uid, &run),
            Message::Record(event) => self.publish(event.into()),
            Message::End(source, time) => {
                self.sources.forget(source.serial);
                if source.serial == source.agent {
                    self.queue.push(source.blank.uid, source.agent, 0, Item::End(source, time));
                }
            }
            Message::CatchUp(reader, mark) => {
                let (mark, waiters) = (Arc::new(mark), Vec::from_iter(self.queue.waiters()));
                let own = waiters.into_iter().filter(|&(uid, _)| reader == 0 || uid == reader);
                for (uid, agent) in own.chain([(reader, 0)]) {
                    self.queue.push(uid, agent, 0, Item::Mark(mark.clone()));
                }
            }
            Message::Stop(mark) => {
                self.is_stopped = true;
                self.obey(Message::CatchUp(0, mark));
            }
            Message::Follow(uid, filter, answer) => {
                self.bus.flush();
                let _ = answer
                    .send(Snapshot::take(&self.log).map(|log| (log, self.bus.follow(uid, filter))));
            }
        }
    }

    /// Returns whether the queue is empty.
    fn work(&mut self) -> bool {
        for _ in 0..BATCH {
            match self.queue.pop() {
                None => return true,
                Some(Item::Record(source, mut bytes)) => self.handle(&source, &mut bytes),
                Some(Item::Mark(mark)) if Arc::strong_count(&mark) > 1 => {}
                Some(Item::Mark(_mark)) => {
                    self.close_all_folds();
                    self.flush();
                }
                Some(Item::End(source, time)) => {
                    self.close_folds(source.agent);
                    self.flush();
                    let lost = self.tallies.settle(source.slot, self.tallies.sent(source.slot));
                    self.journals.end(source.agent, time, lost);
                }
            }
        }
        false
    }

    fn handle(&mut self, source: &Source, bytes: &mut [u8]) {
        *self.handled.entry(source.slot).or_default() += 1;
        let Some(pid) = Decoded::take_pid(bytes) else { return };
        let Some(mut report) = Decoded::new(bytes) else { return };
        report.head.pid = pid;
        if source.blank.run.is_some() && matches!(report.op, Op::Write | Op::Delete) {
            let names = || names_of(&report, source.view_for(&report));
            if !self.journals.note(source, &report, names) {
                self.tallies.count_lost(source.slot, 1);
            }
        }
        if report.has(flag::LINKED) || self.folds.count(source.agent, &report) {
            return;
        }
        let Some(event) = source.describe(&report).map(Arc::new) else { return };
        self.folds_due.get_or_insert_with(|| Instant::now() + FOLD_TIME);
        let is_full = self.folds.open(source.agent, &report, event.clone());
        self.publish(event);
        if is_full {
            self.close_folds(source.agent);
        }
    }

    fn publish(&mut self, event: Arc<Event>) {
        let role = if event.subagent.is_some() { "subagent" } else { "agent" };
        let labels = [&*event.agent, &event.policy, &event.op, role].map(str::to_owned);
        let mut figures = lock(&self.figures);
        let counts = &mut figures.counts;
        // Only a scrape ends series, and there may be none.
        if counts.len() >= 8 * MAX_SCOPES as usize {
            counts.clear();
        }
        let (count, last) = counts.entry(labels).or_insert((0, Instant::now()));
        (*count, *last) = (*count + event.count, Instant::now());
        drop(figures);
        self.bus.publish(&[], event);
    }

    fn close_folds(&mut self, agent: u32) {
        self.folds.close(agent).into_iter().for_each(|(_, event)| self.publish(event.into()));
    }

    fn close_all_folds(&mut self) {
        self.folds.agents().into_iter().for_each(|agent| self.close_folds(agent));
        self.folds_due = None;
        self.bus.expire();
    }

    fn flush(&mut self) {
        self.bus.flush();
        lock(&self.figures).log_errors = self.bus.log_errors();
        self.journals.flush(|slot, lines| self.tallies.count_lost(slot, lines));
        self.handled.drain().for_each(|(slot, count)| self.tallies.count_handled(slot, count));
    }
}
