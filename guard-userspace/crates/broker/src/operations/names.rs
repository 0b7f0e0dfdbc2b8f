//! Gives each scope with host name rules its resolver, and makes events of its look-ups.

use std::sync::Arc;

use anyhow::Context;
use guard_common::maps::Ports;
use guard_common::verdict::{Op, Verdict};
use guard_enforcer::requests::{self as enforcer, Fd, ProcessAction, ScopeChange};
use guard_policy::{Process as ProcessKind, Resolved, Stack, Target};
use guard_protocol::events::Event;
use guard_protocol::services::Service;
use guard_sys::process::Process;

use super::services::Services;
use super::{asking, denials, gateway};
use crate::approvals::{Grant, Subject};
use crate::names::{Approval, Blame, Host, Names, Objection, Rules, ScopeId};
use crate::reports::advice::Refusal;
use crate::reports::describe;
use crate::scopes::granted::deadline;
use crate::scopes::running::act_on;
use crate::state::{Broker, State};

/// Where the traffic of a scope goes if it can't be served: the port of the discard service.
const NOWHERE: u16 = 9;

/// One scope's way back to the broker.
struct Link(&'static Broker, u32);

impl Host for Link {
    fn caller(&self, cookie: u64, port: u16) -> Option<u32> {
        Some(enforcer::redirect(cookie, port).ok()??.pid)
    }

    fn is_overridden(&self) -> bool {
        self.0.lock().scopes.is_overridden(self.1)
    }

    fn report(&self, pid: u32, objection: Objection) {
        report_lookup(&mut self.0.lock(), self.1, pid, objection);
    }

    fn consume(&self, grant: &str) {
        self.0.approvals.consume(grant);
    }
}

/// Waits for the resolver if the stack needs it, so that a run hears why it can't work.
pub async fn require_resolver(broker: &Broker, stack: &Stack) -> anyhow::Result<()> {
    if stack.has_host_rules() {
        names(&mut broker.lock())?;
        let ready = broker.supervisor.ready(Service::Resolver).await;
        ready.context("starting the resolver for host name rules")?;
    }
    Ok(())
}

fn names(state: &mut State) -> anyhow::Result<Names> {
    // All scopes of an earlier broker are restored before the first of them comes here.
    let (names, is_new) =
        state.names.open(|serial| state.scopes.get(serial).is_some_and(|it| it.ports.dns != 0))?;
    if is_new {
        let service = Services::Resolver(state.broker, names.clone());
        state.broker.supervisor.start(Service::Resolver, service);
    }
    Ok(names)
}

/// Called when a scope is new or restored, has a new stack, or its grants have changed.
pub fn sync(state: &mut State, serial: u32) -> anyhow::Result<()> {
    let scope = &state.scopes[serial];
    let (id, stack) = (ScopeId { serial, agent: scope.lineage[0] }, scope.stack.clone());
    if !stack.has_host_rules() {
        if scope.ports.dns != 0 {
            // The old table must not be in force for a moment without its host name rules.
            scope.record.change(ScopeChange::Bind(scope.table.binding));
            forget(state, serial);
            state.scopes.set_ports(serial, Ports::default());
        }
        return Ok(());
    }
    let earlier = Some(scope.ports).filter(|it| it.dns != NOWHERE).unwrap_or_default();
    let served = serve(state, id, earlier.dns)
        .and_then(|it| Ok((it, gateway::open(state, id, earlier.gateway)?)));
    let ((names, dns), (gateway, routing)) = served.map_err(|error| {
        // Left to itself, the scope could resolve a name that it is denied.
        state.scopes.set_ports(serial, Ports { dns: NOWHERE, gateway: NOWHERE });
        error.context("starting the resolver and the gateway for host name rules")
    })?;
    let of_host = |grant: &Grant| match grant.subject()? {
        Subject::Connect { target } => {
            Approval::new(&grant.id, target, deadline(grant.expires), grant.once)
        }
        _ => None,
    };
    let grants = state.broker.approvals.active(&state.scopes.agent_of(serial).owner());
    let approvals = grants.iter().filter_map(of_host).collect();
    // No admission may be there before the gateway that judges its requests.
    state.scopes.set_ports(
        serial,
        Ports { dns, gateway: if gateway == 0 { earlier.gateway } else { gateway } },
    );
    let bound = names.bind(id, Rules { stack, approvals, routing: routing.into() });
    state.scopes.set_ports(serial, Ports { dns, gateway });
    bound.context("admitting addresses by host name")
}

/// Makes sure that a scope has its sockets: at the port that an earlier broker gave it, if that is free.
fn serve(state: &mut State, id: ScopeId, earlier: u16) -> anyhow::Result<(Names, u16)> {
    let names = names(state)?;
    if let Some(port) = names.port(id.serial) {
        return Ok((names, port));
    }
    let (scope, link) = (&state.scopes[id.serial], Arc::new(Link(state.broker, id.serial)));
    let port = names.open(id, scope.stack.clone(), link, earlier)?;
    enforcer::reserve_port(port, true).inspect_err(|_| drop(names.close(id.serial)))?;
    Ok((names, port))
}

/// Called just before a scope is removed. It may have ended while no broker ran.
pub fn forget(state: &mut State, serial: u32) {
    let stop = |state: &mut State| {
        let names = names(state)?;
        let (port, closed) = (names.port(serial), names.close(serial));
        port.map(|port| enforcer::reserve_port(port, false)).transpose()?;
        anyhow::Ok(closed?)
    };
    if state.scopes[serial].ports.dns != 0
        && let Err(error) = stop(state)
    {
        tracing::error!("can't withdraw the addresses that host names admitted: {error:#}");
    }
}

/// Whether each layer either allows the name in `target`, or wants no event for its look-up.
fn is_quiet(stack: &Stack, target: &str) -> bool {
    let host =
        Target::Host { name: target.rsplit_once(':').unwrap_or_default().0.into(), port: 443 };
    let objects = |(_, policy): &(usize, &Resolved)| {
        policy.decide(Op::Connect, &host).verdict != Some(Verdict::Allow)
    };
    let mut objectors = stack.policies().filter(objects).peekable();
    objectors.peek().is_some() && objectors.all(|(_, policy)| policy.is_quiet_about(&host))
}

fn report_lookup(state: &mut State, serial: u32, pid: u32, objection: Objection) {
    let Some(scope) = state.scopes.get(serial) else { return };
    let process = process_of(state, serial, pid);
    let is_own = process.as_ref().is_some_and(|it| act_on(it, ProcessAction::IsOwn));
    if !is_own || !is_quiet(&scope.stack, &objection.blame.target) {
        report(state, (serial, pid, is_own), Op::Connect, None, objection);
    }
}

/// The pid is a service's word, which must not put an event into another user's view.
fn process_of(state: &State, serial: u32, pid: u32) -> Option<Process> {
    let top = &state.scopes[serial].record.cgroup.path;
    Process::open(pid)
        .ok()
        .filter(|it| it.cgroup(&state.broker.cgroups).is_ok_and(|at| at.starts_with(top)))
}

/// A scope that exists, one of its processes, and whether that is the agent's own.
pub type Actor = (u32, u32, bool);

/// Adds what is known of the process.
pub fn with_process(state: &State, (serial, pid, is_own): Actor, event: Event) -> Event {
    let process = process_of(state, serial, pid);
    let uid = process.as_ref().and_then(|it| it.status().ok()).map_or(event.uid, |it| it.uids[0]);
    let exe =
        process.and_then(|it| Fd::of(it).and_then(enforcer::program).ok()).unwrap_or_default();
    let exe = guard_policy::text::from_bytes(exe.as_encoded_bytes());
    let process = Some(if is_own { ProcessKind::Agent } else { ProcessKind::Child }.name().into());
    Event { pid, uid, exe, process, ..event }
}

/// Counts and publishes what the kernel didn't see. A host needs no `subject`.
pub fn report(
    state: &mut State,
    actor: Actor,
    op: Op,
    subject: Option<Target>,
    objection: Objection,
) -> Event {
    let Objection { verdict, layer, blame: Blame { target, rule, reason } } = objection;
    let (serial, stack) = (actor.0, &state.scopes[actor.0].stack);
    let event = describe::event(&state.scopes, serial, op, verdict, stack.layer(layer));
    let mut event = with_process(state, actor, Event { target, rule, reason, ..event });
    let refusal = Refusal { scopes: &state.scopes, serial, stack, layers: 1 << layer };
    refusal.advise(op, subject.as_ref(), &mut event);
    state.scopes.count(serial, op, verdict);
    if verdict == Verdict::Ask {
        // A host's request takes the name and the ports from the event.
        let host = Target::Host { name: event.target.clone(), port: 0 };
        asking::leave_request(state, serial, op, subject.or(Some(host)), &mut event);
    }
    denials::publish(state, serial, event.clone());
    state.events.flush();
    event
}
