//! Carries on from an earlier daemon, of this build or another, and hands over to the next.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::time::Duration;

use guard_enforcer::requests::{self as enforcer, CgroupAction, Options, Phase, Slot};
use guard_protocol::config::Config;
use guard_sys::cgroup::{self, Cgroup};
use tokio::time::timeout;

use super::{denials, granting, health, lifecycle, mounts, recording, reload, required};
use crate::gateways::Gateways;
use crate::scopes::granted::GrantRules;
use crate::scopes::records::{self, ScopeRecord};
use crate::scopes::stack::{self, Below};
use crate::scopes::{Agent, Built};
use crate::shares::Share;
use crate::state::{Broker, State};
use crate::tables::{Lease, Purpose};

/// How long a start waits for agents' new tables, and a stop for their last events.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Finds the guard's agents, and proves that it enforces. Agents keep their tables until they have
/// new ones, so a user whose policy is slow to build doesn't hold up the start.
pub async fn start(config: Config, options: Options) -> anyhow::Result<&'static Broker> {
    let slots = enforcer::slots()?;
    let (broker, leases) = Broker::new(config, options, &slots)?;
    // What no record claims stays guarded as it was.
    let by_cgroup = slots.into_iter().zip(leases).map(|it| (it.0.cgroup_id, it));
    let mut inherited = ManuallyDrop::new(HashMap::from_iter(by_cgroup));
    broker
        .config
        .approvals
        .web_port()
        .map(|port| enforcer::reserve_port(port, true))
        .transpose()?;
    let (records, mut errors) = records::load()?;
    Gateways::tidy(|serial| records.iter().any(|it| it.serial == serial));
    // In new maps, no table or filesystem may get a record's serial.
    records.last().map(|newest| enforcer::reserve(newest.serial, None));
    for record in records {
        let id = record.id.clone();
        let adopted = adopt(broker, record, &mut inherited).await;
        errors.extend(adopted.err().map(|it| it.context(format!("restoring {id}"))));
    }
    health::prove(broker).await?;
    required::start(broker).await?;
    let serials = Vec::from_iter(broker.lock().scopes.iter().map(|scope| scope.record.serial));
    for serial in serials {
        let state = &mut broker.lock();
        if let Err(error) = lifecycle::complete(state, serial)
            && !state.scopes[serial].record.cgroup.is_gone()
        {
            tracing::error!("restoring {}: {error:#}", state.scopes.agent_of(serial).id);
        }
    }
    denials::watch(broker)?;
    lifecycle::watch_cgroups(broker)?;
    mounts::watch(broker);
    granting::watch(broker);
    health::watch(broker);
    broker.lock().reviews.keep_journal();

    let renewal = tokio::spawn(async move {
        denials::catch_up_for(broker, 0).await;
        // If this fails, the next tick tries again.
        let _ = lifecycle::sweep_agents(broker).await;
        // Root's policies and the mounts may have changed while no daemon ran.
        reload::switch_all(broker).await;
    });
    let _ = timeout(TIMEOUT, renewal).await;
    if errors.is_empty() {
        enforcer::announce(Phase::Restored)?;
        remove_stray_cgroups(&broker.lock());
    }
    for error in errors {
        tracing::error!("{error:#}; it stays guarded as it was, until `unload`");
    }
    Ok(broker)
}

/// `inherited` has what the kernel still knows, by the cgroup's id.
async fn adopt(
    broker: &Broker,
    mut record: ScopeRecord,
    inherited: &mut HashMap<u64, (Slot, Lease)>,
) -> anyhow::Result<()> {
    let copies = &broker.policies.workers.copies;
    if let Some(layer) = &mut record.layer {
        layer.policy = copies.accept(layer.policy.clone()).await?;
    }
    if let Some(ceiling) = record.agent_mut().and_then(|agent| agent.ceiling.as_mut()) {
        *ceiling = copies.accept(ceiling.clone()).await?;
    }
    let (uid, stack, view) = {
        let State { scopes, mounts, .. } = &mut *broker.lock();
        let (uid, roots, no_rules) =
            (scopes.user_for(&record)?, broker.policies.current(), GrantRules::default());
        record.agent().iter().for_each(|it| mounts.find_again(&it.namespaces, &record.cgroup));
        let (below, agent) = match record.parent() {
            Some(parent) => {
                (Below::Parent(&scopes[parent].stack), Some(scopes.agent_of(parent).record))
            }
            None => (Below::Machine(&roots.floor, &no_rules), record.agent()),
        };
        let view = mounts.view(agent.map_or(&[], |agent| &agent.namespaces));
        (uid, stack::stack(&record.role, record.layer.as_ref(), below)?, view)
    };
    let quotas = [
        broker.shares.count(uid, Share::Scopes, 1),
        broker.shares.count(uid, Share::RecordBytes, record.text()?.len()),
    ];
    let is_known = inherited.get(&record.cgroup.id).is_some_and(|it| it.0.slot == record.slot);
    let (flags, table) = match is_known.then(|| inherited.remove(&record.cgroup.id)).flatten() {
        Some((slot, table)) => ((slot.ports, slot.has_containers), table),
        None => (
            Default::default(),
            broker.tables.build(uid, &stack, &view, Purpose::Replacement).await?,
        ),
    };
    let state = &mut broker.lock();
    record.guard(&state.scopes, table.binding, false)?;
    if record.agent().is_some_and(|agent| !agent.attached) {
        state.events.expect_run(record.serial, uid);
    }
    let agent = record.agent().map(|_| Agent::new(view, GrantRules::default(), None));
    let serial = record.serial;
    let scope = state.scopes.insert(record, Built { stack, table }, agent, quotas);
    (scope.ports, scope.has_containers) = flags;
    if let Err(error) = state.gateways.restore(serial, uid) {
        tracing::error!("the gateway of scope {serial} goes without its credentials: {error:#}");
    }
    Ok(())
}

/// Removes the empty cgroups that a crash or a forced `unload` left.
fn remove_stray_cgroups(state: &State) {
    let entries =
        std::fs::read_dir(cgroup::own(&state.broker.cgroups)).into_iter().flatten().flatten();
    let paths = entries.map(|entry| entry.path()).filter(|it| state.scopes.at(it).is_none());
    for cgroup in paths.flat_map(|path| Cgroup::open(&path)).filter(|it| !it.is_populated()) {
        let _ = enforcer::cgroup(cgroup, CgroupAction::Remove);
    }
}

/// Leaves the agents guarded, for the next daemon to find.
pub async fn shut_down(broker: &Broker) {
    let _ = enforcer::announce(Phase::Stopping);
    let _ = timeout(TIMEOUT, denials::catch_up_for(broker, 0)).await;
    let _ = timeout(TIMEOUT, recording::stop(broker)).await;
    let state = &mut broker.lock();
    state.scopes.agent_serials().into_iter().for_each(|agent| denials::flush_repeats(state, agent));
    state.reports.take(0, 0);
}
