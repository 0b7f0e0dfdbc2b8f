//! From an asked operation to its request, and from the answer back to a held process.

use std::sync::Arc;
use std::time::SystemTime;

use guard_common::verdict::{Op, Verdict};
use guard_enforcer::requests::ProcessAction;
use guard_policy::{Key, Lift, Target, Tier};
use guard_protocol::events::{Event, timestamp};
use guard_sys::process::Process;
use tokio::io::Interest;

use super::denials::publish;
use super::recording;
use crate::approvals::{Held, Hints, Subject, suggest};
use crate::mounts::View;
use crate::readiness::Readiness;
use crate::reports::describe::{command_of, names_of};
use crate::reports::{Decoded, advice};
use crate::scopes::Scopes;
use crate::scopes::running::act_on;
use crate::state::State;

/// Queues the request for an asked operation that holds no process, and notes it in its event.
pub fn leave_request(
    state: &State,
    serial: u32,
    op: Op,
    target: Option<Target>,
    event: &mut Event,
) {
    let hints = hints(&state.scopes, serial, op, target.as_ref());
    let subject = match target {
        Some(Target::Path { names, directory }) => (names.into_iter().next())
            .map(|path| Subject::File { op, path: if directory { path.join("") } else { path } }),
        Some(Target::Request(it)) => Some(Subject::Web { op, target: it.to_string() }),
        Some(Target::Push(it)) => Some(Subject::Web { op, target: it.to_string() }),
        Some(_) => Some(Subject::Connect { target: event.target.clone() }),
        None => None,
    };
    let (owner, subagent) = (state.scopes.agent_of(serial).owner(), event.subagent.clone());
    let way_out = hints.way_out;
    event.request =
        subject.and_then(|it| state.broker.approvals.request(owner, subagent, it, hints));
    if event.request.is_none() {
        event.reason = Some("no request could be queued for it".to_owned());
    } else {
        (event.allow, event.advice) = (None, way_out.map(advice::withheld));
    }
}

fn hints(scopes: &Scopes, serial: u32, op: Op, target: Option<&Target>) -> Hints {
    let Some((key, target)) = Key::of(op).zip(target) else { return Hints::default() };
    let (boundary, home) = (scopes.boundary(serial), &scopes.agent_of(serial).record.context.home);
    let is_safe = |pattern: &String| {
        Lift::new(key, pattern, Tier::Ask).is_ok_and(|lift| boundary.given_away_by(&lift).is_none())
    };
    // An answer lifts no deny, so a command's pattern can't reach what a preset forbids.
    let is_command = key == Key::Command;
    Hints {
        command: is_command.then(|| target.clone()),
        pattern: suggest(target, home).filter(|pattern| is_command || is_safe(pattern)),
        way_out: boundary.crossed_by(key, target),
    }
}

/// Has a stopped process wait for its answer.
pub fn hold(state: &mut State, report: &Decoded, view: &View, event: Event) {
    let (serial, op, broker) = (report.head.scope, report.op, state.broker);
    // The kernel's hold shows that the pid still means the process that was reported.
    let process =
        Process::open(report.head.pid).ok().filter(|it| act_on(it, ProcessAction::IsHeld(serial)));
    let Some((exit, process)) =
        process.and_then(|it| Some((Readiness::of(&it, Interest::READABLE).ok()?, Arc::new(it))))
    else {
        return publish(state, serial, event);
    };
    let program = names_of(report, view).into_iter().next().unwrap_or_default();
    let (owner, held) =
        (state.scopes.agent_of(serial).owner(), Held { process: process.clone(), program });
    let hints = hints(&state.scopes, serial, Op::Command, command_of(report).as_ref());
    let record = recording::of_held(&state.scopes, report, view);
    tokio::spawn(async move {
        let mut is_told = false;
        let tell = |id: &str| {
            is_told = true;
            let state = &mut broker.lock();
            publish(state, serial, Event { request: Some(id.to_owned()), ..event.clone() });
            state.events.flush();
        };
        let answer = tokio::select! {
            answer = broker.approvals.judge(owner, event.subagent.clone(), held, hints, tell) => Some(answer),
            _ = exit.changed() => None,
        };
        let state = &mut broker.lock();
        if let Some(agent) = state.scopes.state_mut(serial) {
            agent.settled += u64::from(!is_told);
        }
        let Some(answer) = answer else { return };
        if answer.is_ok() && act_on(&process, ProcessAction::Release) {
            return record.into_iter().for_each(|record| state.activity.record(record));
        }
        state.scopes.count(serial, op, Verdict::Deny);
        let (time, verdict) = (timestamp(SystemTime::now()), Verdict::Deny.name().to_owned());
        let reason =
            answer.err().map_or("it ended before its release".into(), |why| format!("{why:#}"));
        publish(state, serial, Event { time, verdict, reason: Some(reason), ..event });
        state.events.flush();
        act_on(&process, ProcessAction::Refuse);
    });
}
