//! Joins the recorder to the scopes, and serves what it has kept.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use guard_common::verdict::{Op, Verdict};
use guard_enforcer::requests::ScopeChange;
use guard_policy::Key;
use guard_protocol::events::Event;
use guard_protocol::journal::Head;
use guard_protocol::requests::Filter;
use tokio::sync::oneshot;

use crate::activity::{Message, Recorder, Source, Sources, journals};
use crate::events::{Snapshot, Subscription};
use crate::mounts::View;
use crate::reports::Decoded;
use crate::reports::describe::{self, command_of};
use crate::scopes::Scopes;
use crate::state::{Broker, State};

/// How long anybody waits for the records that are queued.
const CATCH_UP_TIME: Duration = Duration::from_secs(60);

impl Sources for &'static Broker {
    fn source(&self, serial: u32) -> Option<Arc<Source>> {
        let state = &self.lock();
        source(state, serial).or_else(|| state.activity.ended.get(&serial).cloned())
    }

    fn forget(&self, serial: u32) {
        self.lock().activity.ended.remove(&serial);
    }
}

pub fn blank(scopes: &Scopes, serial: u32) -> Event {
    let run = scopes.agent_of(serial).record.run().map(str::to_owned);
    Event { run, ..describe::event(scopes, serial, Op::Write, Verdict::Allow, None) }
}

fn source(State { scopes, names, .. }: &State, serial: u32) -> Option<Arc<Source>> {
    let (scope, own) = (scopes.get(serial)?, scopes.state(serial)?);
    let agent = &scopes[scope.lineage[0]].record;
    Some(Arc::new(Source {
        serial,
        agent: agent.serial,
        slot: agent.slot,
        blank: blank(scopes, serial),
        stack: scope.stack.clone(),
        views: [own.compiled_view.clone(), own.view.clone()],
        hosts: names.hosts(serial),
    }))
}

fn recorder(State { broker, activity, .. }: &mut State) -> anyhow::Result<&Recorder> {
    let start = || Recorder::start(*broker, &broker.config).context("starting the recorder");
    let recorder = activity.recorder.take().map_or_else(start, Ok)?;
    Ok(activity.recorder.insert(recorder))
}

/// Called when a scope is new or restored, or has a new stack.
pub fn start(state: &mut State, serial: u32) -> anyhow::Result<()> {
    if state.scopes[serial].stack.records_anything() {
        let agent = state.scopes.agent_of(serial);
        let run = agent.record.run().filter(|_| agent.serial == serial);
        let begin = run.map(|run| Message::Begin(serial, agent.record.user.uid, run.to_owned()));
        let recorder = recorder(state)?;
        begin.into_iter().for_each(|begin| recorder.send(begin));
    }
    Ok(())
}

/// Called just before a scope is removed.
pub fn end(state: &mut State, serial: u32) {
    if state.activity.recorder.is_some()
        && state.scopes[serial].stack.records_anything()
        && let Some(source) = source(state, serial)
    {
        state.activity.ended.insert(serial, source.clone());
        state.activity.send(Message::End(source, SystemTime::now()));
    }
}

/// What to record if a held command is released. The kernel sees no more of it.
pub fn of_held(scopes: &Scopes, report: &Decoded, view: &View) -> Option<Event> {
    let (serial, report) = (report.head.scope, Decoded { op: Op::Command, ..report.clone() });
    scopes[serial].stack.records(Key::Command, &command_of(&report)?).then(|| {
        describe::filled(blank(scopes, serial), &report, view, describe::targets(&report, view).1)
    })
}

/// Waits until all that `uid`'s agents did before this call is in the log and the journals.
/// For root, that is everybody's agents.
async fn catch_up(broker: &Broker, uid: u32) -> anyhow::Result<()> {
    let (barrier, passed) = oneshot::channel();
    recorder(&mut broker.lock())?.send(Message::CatchUp(uid, barrier));
    let passed = tokio::time::timeout(CATCH_UP_TIME, passed).await;
    passed.map(drop).context("the recorder is too far behind")
}

/// Leaves later records in the ring, for the next broker.
pub async fn stop(broker: &Broker) {
    let (barrier, passed) = oneshot::channel();
    broker.lock().activity.send(Message::Stop(barrier));
    let _ = passed.await;
}

/// The log of records so far, and everything after it.
pub async fn follow_log(
    broker: &Broker,
    uid: u32,
    filter: Filter,
) -> anyhow::Result<(Snapshot, Subscription)> {
    catch_up(broker, uid).await?;
    let (answer, answered) = oneshot::channel();
    recorder(&mut broker.lock())?.send(Message::Follow(uid, filter, answer));
    answered.await?.context("reading the log")
}

/// The journal of a run of `uid`'s, with all that it has done so far.
pub async fn journal(broker: &Broker, uid: u32, run: String) -> anyhow::Result<(Head, File)> {
    let read = |change| {
        let scopes = &broker.lock().scopes;
        let agent = scopes
            .agents()
            .find(|it| it.record.user.uid == uid && it.record.run() == Some(&run))?;
        let record = &scopes[agent.serial].record;
        Some((record.change(change), record.cgroup.is_populated()))
    };
    let before = read(ScopeChange::None);
    catch_up(broker, uid).await?;
    let live = before.as_ref().and_then(|(it, is_running)| {
        Some((read(ScopeChange::Settle(it.sent_records))?.0.lost_records, *is_running))
    });
    if before.is_some() && live.is_none() {
        // It has just ended, and its last line is on its way.
        catch_up(broker, uid).await?;
    }
    let (file, (lost, is_running)) = (journals::open(uid, &run)?, live.unzip());
    Ok((Head { is_running: is_running == Some(true), lost, bytes: file.metadata()?.len() }, file))
}
