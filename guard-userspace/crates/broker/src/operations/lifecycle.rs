//! The life of a scope, from its cgroup and slot to its removal.

use std::path::Path;

use anyhow::Context;
use guard_common::limits::MAX_SCOPES;
use guard_enforcer::requests::{self as enforcer, CgroupAction};
use guard_protocol::events::Milestone;
use guard_sys::cgroup::Cgroup;

use super::{denials, granting, mounts, names, recording, trail};
use crate::scopes::records::{Layer, Role, ScopeRecord};
use crate::scopes::{Agent, Built, Scope, Scopes};
use crate::shares::Share;
use crate::state::{Broker, State};

/// Subagents of one agent at one time, so that no agent can use up its user's scopes.
pub const MAX_SUBAGENTS: usize = 1024;

pub struct NewScope {
    pub id: String,
    pub role: Role,
    pub layer: Option<Layer>,
    pub built: Built,
    /// `None` for a subagent.
    pub agent: Option<Agent>,
}

/// Makes the cgroup `stem`.SERIAL, and guards it. Returns the serial.
pub fn create(state: &mut State, stem: &Path, scope: NewScope) -> anyhow::Result<u32> {
    let (slot, serial, cgroup) = enforcer::reserve(0, Some(stem.into()))?;
    let cgroup = cgroup.context("no cgroup was made")?;
    let added = add(state, (slot, serial), cgroup.clone(), scope, true);
    added.inspect_err(|_| drop(enforcer::cgroup(cgroup, CgroupAction::Remove)))
}

/// One that no scope has had.
pub fn next_serial() -> anyhow::Result<u32> {
    Ok(enforcer::reserve(0, None)?.1)
}

/// Guards a cgroup that exists. `serial` is from [`next_serial`].
pub fn attach(
    state: &mut State,
    serial: u32,
    cgroup: Cgroup,
    scope: NewScope,
) -> anyhow::Result<()> {
    add(state, (enforcer::reserve(0, None)?.0, serial), cgroup, scope, false).map(drop)
}

/// After an error, nothing is left of it but its cgroup.
fn add(
    state: &mut State,
    (slot, serial): (u32, u32),
    cgroup: Cgroup,
    NewScope { id, role, layer, built, agent }: NewScope,
    is_new: bool,
) -> anyhow::Result<u32> {
    let record = ScopeRecord { serial, slot, id, cgroup, role, layer };
    let (uid, text, shares) =
        (state.scopes.user_for(&record)?, record.text()?, &state.broker.shares);
    let quotas =
        [shares.take(uid, Share::Scopes, 1)?, shares.take(uid, Share::RecordBytes, text.len())?];
    // The record comes first: a scope in the kernel without one could never be ended.
    record.save_text(&text)?;
    record.guard(&state.scopes, built.table.binding, is_new).inspect_err(|_| record.delete())?;
    state.scopes.insert(record, built, agent, quotas);
    trail::note_agent(state, serial, Milestone::Started);
    complete(state, serial).inspect_err(|_| forget(state, serial))?;
    Ok(serial)
}

/// Gives a guarded scope its watch, its grants, its recorder and its resolver.
pub fn complete(state: &mut State, serial: u32) -> anyhow::Result<()> {
    if state.scopes[serial].record.agent().is_some() {
        state.scopes.watch(serial)?;
        // Both may have changed while its table was being built.
        mounts::update_view(state, serial);
        granting::sync(state, serial)?;
    }
    state.scopes.sync_containers(serial);
    recording::start(state, serial)?;
    names::sync(state, serial)
}

/// Stops guarding a scope and those below it, which must be empty or meant to go free.
pub fn forget(state: &mut State, serial: u32) {
    let Some(agent) = state.scopes.get(serial).map(|scope| scope.lineage[0]) else { return };
    denials::flush_repeats(state, agent);
    if serial == agent {
        trail::note_agent(state, agent, Milestone::Ended);
        retire(state, agent);
    }
    for serial in state.scopes.family(serial).into_iter().rev() {
        recording::end(state, serial);
        names::forget(state, serial);
        state.gateways.forget(serial);
        state.scopes.remove(serial).into_iter().for_each(|scope| scope.record.unguard());
    }
    if state.scopes.is_empty() {
        state.broker.emptied.notify_one();
    }
}

/// Settles what an agent leaves behind.
fn retire(state: &mut State, agent: u32) {
    let (scopes, approvals) = (&mut state.scopes, &state.broker.approvals);
    let (series, told) = scopes.denials(agent);
    if let Some(Agent { entries, rules, .. }) = scopes.state_mut(agent)
        && let Err(error) = entries.sync(agent, &[], rules, |id| approvals.consume(id))
    {
        tracing::error!("{error:#}");
    }
    state.reviews.end(agent);
    state.counters.keep(series);
    state.events.end_agent(agent, told);
    let owner = state.scopes.agent_of(agent).owner();
    let others = state.scopes.agents().filter(|other| other.serial != agent);
    if !others.clone().any(|other| other.id == owner.agent && other.owner() == owner) {
        approvals.forget(&owner);
    }
    state.mounts.retain(|number| others.clone().any(|it| it.record.namespaces.contains(&number)));
}

/// Forgets a scope if no process can ever be in it again, and says whether it has gone. Only
/// removing its cgroup proves that.
pub fn reap(state: &mut State, serial: u32) -> bool {
    let Some(Scope { record, .. }) = state.scopes.get(serial) else { return true };
    let cgroup = record.cgroup.clone();
    // Its last reports need it for their names.
    let has_gone = record.has_ended()
        && !denials::reap_after_reports(state, serial)
        && enforcer::cgroup(cgroup, CgroupAction::Remove).is_ok();
    if has_gone {
        forget(state, serial);
    }
    has_gone
}

/// Reaps those scopes that `pick` chooses and that have ended. It takes one of `uid`'s turns.
async fn sweep(
    broker: &Broker,
    uid: u32,
    pick: impl Fn(&Scopes, &Scope) -> bool,
) -> anyhow::Result<()> {
    let mut picked = {
        let scopes = &broker.lock().scopes;
        let picked = scopes.iter().filter(|scope| pick(scopes, scope));
        Vec::from_iter(picked.map(|it| (it.record.serial, it.record.lifetime())))
    };
    if picked.is_empty() {
        return Ok(());
    }
    let look = move || (picked.retain(|it| it.1.has_ended()), picked).1;
    for (serial, _) in broker.readers.on_thread(uid, look).await? {
        reap(&mut broker.lock(), serial);
        tokio::task::yield_now().await;
    }
    Ok(())
}

pub async fn sweep_agents(broker: &Broker) -> anyhow::Result<()> {
    sweep(broker, 0, |_, scope| scope.lineage.len() == 1).await
}

/// Removes empty scopes if the machine, the user or the agent has no room for another.
pub async fn make_room(broker: &Broker, uid: u32, agent: Option<u32>) -> anyhow::Result<()> {
    let (machine_is_full, subagents) = {
        let scopes = &broker.lock().scopes;
        let subagents = agent.and_then(|it| scopes.state(it)).map_or(0, |it| it.subagents.len());
        (scopes.iter().len() >= MAX_SCOPES as usize, subagents)
    };
    if machine_is_full || subagents >= MAX_SUBAGENTS || broker.shares.is_tight(uid) {
        let pick = |all: &Scopes, it: &Scope| {
            machine_is_full || all.user_of(it.record.serial) == Some(uid)
        };
        sweep(broker, uid, pick).await?;
    }
    Ok(())
}

pub fn watch_cgroups(broker: &'static Broker) -> anyhow::Result<()> {
    let changes = broker.lock().scopes.changes()?;
    tokio::spawn(async move {
        while changes.changed().await {
            let state = &mut broker.lock();
            // If the queue overflowed, the next tick finds the rest.
            state.scopes.changed().into_iter().for_each(|agent| _ = reap(state, agent));
        }
    });
    Ok(())
}
