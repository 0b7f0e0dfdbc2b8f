//! A denial's way from the ring through the queue to an event, a little at a time, and on to those who ask for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use guard_common::limits::{RING_BYTES, SMALL_PAYLOAD};
use guard_common::maps::GrantKey;
use guard_common::report::{Reason, flag};
use guard_common::verdict::{Op, Verdict};
use guard_enforcer::requests::{self as enforcer, ScopeChange, split};
use guard_policy::Stack;
use guard_protocol::events::Event;
use guard_protocol::requests::{Filter, Reply};
use tokio::io::Interest;
use tokio::sync::oneshot;

use super::{asking, lifecycle, mounts, required};
use crate::events::{Snapshot, Subscription};
use crate::mounts::View;
use crate::readiness::Readiness;
use crate::reports::advice::{Refusal, refused_command};
use crate::reports::describe::describe;
use crate::reports::{Decoded, Item};
use crate::reviews::note_refusal;
use crate::scopes::Caller;
use crate::state::{Broker, State};

/// Reports taken from the ring, and time spent on the queue, before other work gets its turn.
const BATCH: u32 = 64;
const SLICE: Duration = Duration::from_micros(500);
/// Repeats within this time become one event.
const COALESCE_TIME: Duration = Duration::from_secs(1);
/// How long anybody waits for the events that are queued.
const CATCH_UP_TIME: Duration = Duration::from_secs(30);

/// Sends on an event of a scope. The log has it after the next flush.
pub fn publish(state: &mut State, serial: u32, event: impl Into<Arc<Event>>) {
    state.events.publish(state.scopes.get(serial).map_or(&[], |scope| &scope.lineage), event);
}

/// Takes up to `most` reports from the ring. Returns whether it is empty.
fn collect(state: &mut State, mut most: u32) -> bool {
    loop {
        let mut batch = state.reports.take(most, state.events.unflushed());
        for bytes in split(&mut batch.bytes) {
            most = most.saturating_sub(1);
            match Decoded::new(bytes) {
                Some(report) => sort(state, &report, bytes),
                None => tracing::error!("the kernel sent a report that this build can't read"),
            }
        }
        if !batch.has_more || most == 0 {
            return !batch.has_more;
        }
    }
}

/// Takes everything that was reported before this call from the ring.
pub fn collect_all(state: &mut State) {
    collect(state, RING_BYTES / SMALL_PAYLOAD as u32);
}

fn sort(state: &mut State, report: &Decoded, bytes: &[u8]) {
    let (scope, queue) = (report.head.scope, state.scopes.queue_of(report.head.scope));
    if report.has(flag::LAUNCHED) {
        return mounts::finish_launch(state, queue.map(|(_, agent)| agent), report.head.pid);
    }
    if report.reason == Reason::Required && scope == 0 {
        state.reports.last_sender = Some(report.head.uid);
        if !state.reports.coalescer.count(scope, report) {
            let event = required::describe(state, report);
            publish_first(state, scope, report, event);
        }
        return;
    }
    let State { reports, scopes, reviews, .. } = state;
    let known = queue.zip(scopes.state(scope));
    if report.has(flag::REVIEW) {
        reports.last_sender = Some(report.head.uid);
        return match report.op {
            Op::Read => note_refusal(&mut state.terminals, report, &state.mounts.view(&[])),
            _ => reviews
                .note_change(report, known.map(|((_, agent), it)| (agent, &*it.compiled_view))),
        };
    }
    // The probe's reports have no scope, nor have those that race with a `detach`.
    let Some(((uid, agent), own)) = known else { return };
    reports.last_sender = Some(uid);
    if report.has(flag::GRANT_USED) {
        let used = GrantKey { agent, number: report.head.detail as u32, op: report.op as u32 };
        return own.entries.behind(used).for_each(|id| state.broker.approvals.consume(id));
    }
    // The table's names caused the verdict. A filesystem that it lacks may have a newer one.
    let knows = |view: &&Arc<View>| view.filesystem(report.head.target_filesystem).is_some();
    let view = Some(&own.compiled_view).filter(knows).unwrap_or(&own.view);
    reports.add((uid, agent), (report, bytes), &scopes[scope].stack, view);
}

/// Returns whether nothing is left to do, and how long to pause first if there is.
fn step(state: &mut State) -> (bool, Option<Duration>) {
    let started = Instant::now();
    state.reports.last_sender = None;
    let is_idle = collect(state, BATCH) & work(state);
    if is_idle {
        state.reports.settle();
    }
    // In a flood, nearly every report is the flooder's.
    let user = state.reports.last_sender.or((!is_idle).then(|| state.reports.last_user()));
    (is_idle, user.and_then(|uid| state.broker.pacer.charge(uid, started.elapsed())))
}

/// Works on the queue for a moment. Returns whether it is empty.
fn work(state: &mut State) -> bool {
    let started = Instant::now();
    while let Some(item) = state.reports.pop() {
        match item {
            Item::Report { bytes, stack, view, .. } => Decoded::new(&bytes)
                .into_iter()
                .for_each(|it| make_event(state, &it, &stack, &view)),
            Item::Barrier(agent, waiter) => (flush_repeats(state, agent), drop(waiter)).0,
            Item::Reap(serial) => drop(lifecycle::reap(state, serial)),
        }
        if started.elapsed() > SLICE {
            return false;
        }
    }
    state.events.flush();
    true
}

fn make_event(state: &mut State, report: &Decoded, stack: &Stack, view: &View) {
    let serial = report.head.scope;
    let Some((_, agent)) = state.scopes.queue_of(serial) else { return state.reports.drop_one() };
    if state.reports.coalescer.count(agent, report) {
        return;
    }
    let (mut event, target) = describe(&state.scopes, report, stack, view);
    if report.has(flag::HELD) {
        return asking::hold(state, report, view, event);
    }
    state.names.name_host(report, stack, target.as_ref(), &mut event);
    if report.reason == Reason::Policy {
        let command = (report.op == Op::Command).then(|| refused_command(report, stack));
        let refusal = Refusal { scopes: &state.scopes, serial, stack, layers: report.head.layers };
        refusal.advise(report.op, command.as_ref().unwrap_or(&target).as_ref(), &mut event);
    }
    if report.verdict == Verdict::Ask {
        asking::leave_request(state, serial, report.op, target, &mut event);
        return publish(state, serial, event);
    }
    if report.reason == Reason::UnknownFilesystem {
        mounts::learn_filesystem(state, agent, report.head.pid);
    }
    if report.reason == Reason::Required {
        event.advice = Some(required::ADVICE.into());
    }
    publish_first(state, agent, report, event);
}

/// Sends on an event, and starts counting its repeats.
fn publish_first(state: &mut State, agent: u32, report: &Decoded, event: Event) {
    if !state.reports.coalescer.has(agent) {
        let broker = state.broker;
        tokio::spawn(async move {
            tokio::time::sleep(COALESCE_TIME).await;
            flush_repeats(&mut broker.lock(), agent);
        });
    }
    let event = Arc::new(event);
    let is_full = state.reports.coalescer.open(agent, report, event.clone());
    publish(state, report.head.scope, event);
    if is_full {
        flush_repeats(state, agent);
    }
}

pub fn flush_repeats(state: &mut State, agent: u32) {
    for (scope, event) in state.reports.coalescer.close(agent) {
        publish(state, scope, event);
    }
    state.events.flush();
    state.reports.settle();
}

/// If reports of a scope or those below it wait, has it reaped after them, and says so.
pub fn reap_after_reports(state: &mut State, serial: u32) -> bool {
    collect_all(state);
    let Some(queue) = state.scopes.queue_of(serial) else { return false };
    let (mut waits, mut is_queued) = (false, false);
    for item in state.reports.waiting(queue) {
        match *item {
            Item::Report { scope, .. } => {
                waits |= state.scopes.get(scope).is_some_and(|it| it.lineage.contains(&serial))
            }
            Item::Reap(other) => is_queued |= other == serial,
            Item::Barrier(..) => {}
        }
    }
    if waits && !is_queued {
        state.reports.push(queue, Item::Reap(serial));
    }
    waits
}

/// Waits until all that these agents did before this call has become events.
pub async fn catch_up(broker: &Broker, agents: &[u32]) {
    let mut barriers = Vec::new();
    {
        let state = &mut broker.lock();
        collect_all(state);
        for &agent in agents {
            match state.scopes.queue_of(agent).filter(|&it| state.reports.waiting(it).len() > 0) {
                Some(queue) => {
                    let (barrier, passed) = oneshot::channel();
                    state.reports.push(queue, Item::Barrier(agent, barrier));
                    barriers.push(passed);
                }
                None => flush_repeats(state, agent),
            }
        }
    }
    let all = async {
        for passed in barriers {
            let _ = passed.await;
        }
    };
    let _ = tokio::time::timeout(CATCH_UP_TIME, all).await;
}

pub async fn catch_up_for(broker: &Broker, uid: u32) {
    let agents = Vec::from_iter(broker.lock().scopes.visible_to(uid).map(|agent| agent.serial));
    catch_up(broker, &agents).await;
}

pub fn watch(broker: &'static Broker) -> anyhow::Result<()> {
    let ring = Readiness::of(enforcer::rings()?.reports.0, Interest::READABLE)?;
    let wake = broker.lock().reports.wake.clone();
    tokio::spawn(async move {
        while tokio::select! { open = ring.changed() => open, () = wake.notified() => true } {
            loop {
                let (is_idle, pause) = step(&mut broker.lock());
                match pause {
                    Some(pause) => tokio::time::sleep(pause).await,
                    None if !is_idle => tokio::task::yield_now().await,
                    None => break,
                }
            }
        }
    });
    Ok(())
}

pub fn follow_run(state: &mut State, uid: u32, agent: u32) -> anyhow::Result<Subscription> {
    if let Some(record) = state.scopes.get(agent).and_then(|scope| scope.record.agent()) {
        state.events.expect_run(agent, record.user.uid);
    }
    state.events.follow_run(uid, agent)
}

/// Lets later runs of an agent reach what this one has left.
pub fn leave_run(state: &State, agent: u32) {
    state.scopes.get(agent).iter().for_each(|it| _ = it.record.change(ScopeChange::Leave));
}

/// The command of a run has exited. Every event so far is queued for it when this returns.
pub async fn finish_run(broker: &Broker, agent: u32) -> Reply {
    catch_up(broker, &[agent]).await;
    let state = &mut broker.lock();
    let live = (!lifecycle::reap(state, agent)).then(|| state.scopes.denials(agent).1);
    leave_run(state, agent);
    let denials = live.or(state.events.finish_run(agent)).unwrap_or(0);
    Reply::End { denials, last: broker.options.transient && state.scopes.is_empty() }
}

/// The log so far, and everything after it.
pub async fn follow_log(
    broker: &Broker,
    uid: u32,
    filter: Filter,
) -> anyhow::Result<(Snapshot, Subscription)> {
    catch_up_for(broker, uid).await;
    let events = &mut broker.lock().events;
    events.flush();
    Ok((Snapshot::take(&broker.config.log).context("reading the log")?, events.follow(uid, filter)))
}

/// The recent events of the caller's scope and those below it, oldest first.
pub async fn of_caller(broker: &Broker, caller: &Caller) -> anyhow::Result<Vec<Event>> {
    let (scope, agent) = {
        let scopes = &broker.lock().scopes;
        scopes.require(caller).map(|scope| (scope, scopes[scope].lineage[0]))?
    };
    catch_up(broker, &[agent]).await;
    Ok(broker
        .lock()
        .events
        .recent_below(agent, scope)
        .into_iter()
        .map(Arc::unwrap_or_clone)
        .collect())
}
