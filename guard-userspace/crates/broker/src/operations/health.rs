//! Whether the guard enforces, and the figures for /metrics.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::{bail, ensure};
use guard_enforcer::requests as enforcer;
use guard_policy::text::printable;
use guard_policy::{EmptySystem, Stack, load_text};
use guard_protocol::services::Figures;
use guard_sys::process::cgroup_of;

use super::lifecycle::sweep_agents;
use super::status;
use crate::coverage;
use crate::library::typical_context;
use crate::scopes::Scopes;
use crate::state::{Broker, State};
use crate::tables::Purpose;

/// How often the broker looks at what sends no notice of a change.
const TICK: Duration = Duration::from_secs(5);
const SCAN_TIME: Duration = Duration::from_secs(5);

pub fn require_enforcing() -> anyhow::Result<()> {
    let health = enforcer::health()?;
    ensure!(health.is_active, "the guard's programs no longer run; restart the daemon");
    ensure!(
        health.has_pins,
        "the guard's pins in {} are gone, so enforcement would end with the daemon; \
         `sudo agent-guard reload` repairs them",
        guard_protocol::paths::PINS
    );
    Ok(())
}

fn require_guarded(scopes: &Scopes) -> anyhow::Result<()> {
    let slots =
        HashSet::<_>::from_iter(enforcer::slots()?.iter().map(|it| (it.slot, it.cgroup_id)));
    let mut records = scopes.iter().map(|scope| &scope.record);
    match records.find(|it| !slots.contains(&(it.slot, it.cgroup.id)) && !it.cgroup.is_gone()) {
        Some(record) => {
            bail!("{} is missing from the kernel's maps; restart the daemon", record.id)
        }
        None => Ok(()),
    }
}

pub fn is_enforcing(state: &mut State) -> bool {
    let result = require_enforcing().and_then(|()| require_guarded(&state.scopes));
    if let Err(error) = &result
        && !state.counters.is_lost
    {
        tracing::error!("enforcement is lost: {error}");
    }
    state.counters.is_lost = result.is_err();
    result.is_ok()
}

/// A line for each thing that is wrong. Any local user can read them, so they name no path.
pub fn faults(state: &mut State) -> Vec<String> {
    let lost = (!is_enforcing(state)).then(|| "not enforcing".to_owned());
    let services = state.broker.supervisor.report().into_iter().filter(|(_, is_up, _)| !is_up);
    let services = services.map(|(service, ..)| format!("the {} service is down", service.name()));
    let frozen = state.scopes.frozen().into_iter();
    let frozen = frozen.map(|(id, _)| format!("agent {} is frozen", printable(&id)));
    let shares = state.broker.shares.exhausted().into_iter();
    let shares = shares.map(|(uid, share)| format!("uid {uid} has used up its share: {share}"));
    let is_failing = state.events.is_log_failing() || state.broker.trail.bus().is_log_failing();
    let log = is_failing.then(|| "events are not being logged".to_owned());
    lost.into_iter().chain(log).chain(services).chain(frozen).chain(shares).collect()
}

/// Shows that the guard enforces, with a policy that allows nothing.
pub async fn prove(broker: &Broker) -> anyhow::Result<()> {
    let policy = load_text("probe", "version = 1")?.resolve(&typical_context(), &EmptySystem)?;
    let view = broker.lock().mounts.view(&[]);
    let table =
        broker.tables.build(0, &Stack::of(policy).into(), &view, Purpose::Replacement).await?;
    Ok(enforcer::prove(table.binding)?)
}

pub async fn figures(broker: &'static Broker) -> anyhow::Result<Figures> {
    sweep_agents(broker).await?;
    let is_guarded = |pid| {
        cgroup_of(pid, &broker.cgroups).map_or(true, |it| broker.lock().scopes.at(&it).is_some())
    };
    // Reading a command line waits for the process's memory, which its user can keep locked.
    let scan = broker.scans.on_thread(0, move || coverage::unguarded_agents(is_guarded));
    let found = tokio::time::timeout(SCAN_TIME, scan).await.unwrap_or_else(|_| {
        tracing::error!("can't look for unguarded agents: /proc doesn't answer");
        Ok(Vec::new())
    })?;
    let (mut running, agents) = (Vec::new(), broker.lock().scopes.agent_serials());
    for agent in agents {
        let look = |scopes: &Scopes| {
            let scope = scopes.get(agent)?;
            Some((agent, scope.series(), status::mode(&scope.stack, scopes.is_overridden(agent))))
        };
        running.push(look(&broker.lock().scopes));
        tokio::task::yield_now().await;
    }
    let state = &mut *broker.lock();
    state.reports.settle();
    // The counters have those that have ended meanwhile.
    let running = running.into_iter().flatten().filter(|it| state.scopes.get(it.0).is_some());
    let mut modes = BTreeMap::new();
    let running = running.inspect(|it| *modes.entry(it.2.to_owned()).or_default() += 1);
    let denials = state.counters.denials(running.map(|it| it.1));
    let (health, (recorded, record_errors)) =
        (enforcer::health()?, state.activity.figures(&state.scopes));
    let trail_errors = broker.trail.bus().log_errors();
    Ok(Figures {
        denials,
        unguarded: found.into_iter().map(|(program, count)| (program.to_owned(), count)).collect(),
        agents: state.scopes.agents().count(),
        modes,
        frozen_agents: state.scopes.frozen().len(),
        events_lost: health.lost_reports,
        recorded,
        records_lost: health.lost_records,
        log_errors: state.events.log_errors() + record_errors + trail_errors,
        reloads: state.counters.reloads,
        failed_reloads: state.counters.failed_reloads,
        tables_compiled: broker.tables.compiled(),
        approvals_pending: broker.approvals.pending_count(),
        policies: broker.policies.current().library.hashes(),
        enforcing: is_enforcing(state),
        services: broker.supervisor.report(),
        exhausted_shares: broker.shares.exhausted(),
    })
}

async fn tick(broker: &Broker) {
    broker.policies.workers.expire();
    broker.policies.workers.copies.free_unused().await;
    broker.histories.expire();
    broker.lock().events.expire();
    broker.trail.bus().expire();
    if let Err(error) = sweep_agents(broker).await {
        tracing::error!("looking for agents that have ended: {error}");
    }
    let state = &mut broker.lock();
    if !state.scopes.is_empty() {
        state.mounts.refresh_all();
        is_enforcing(state);
    }
}

pub fn watch(broker: &'static Broker) {
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(TICK).await;
            tick(broker).await;
        }
    });
}
