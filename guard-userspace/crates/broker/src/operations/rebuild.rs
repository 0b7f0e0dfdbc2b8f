//! The one way in which a running agent gets new tables: after its policies, mounts or grants have changed.
//!
//! The old tables stay in force until all the new ones are built. If that fails it is tried again,
//! and meanwhile the agent is frozen if its old tables may allow too much.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use guard_enforcer::requests::ScopeChange;
use guard_protocol::requests::Reply;
use guard_protocol::review::News;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

use super::{denials, granting, mounts, names, recording};
use crate::mounts::{Drift, View, drift};
use crate::policies::Generation;
use crate::scopes::Built;
use crate::scopes::granted::GrantRules;
use crate::scopes::records::{AgentRecord, Layer, Role, ScopeRecord};
use crate::scopes::stack::{self, Below};
use crate::state::{Broker, State};
use crate::tables::Purpose;

/// The wait after a failure doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

/// What an agent's next tables are built from.
struct Plan {
    /// The agent's and its subagents', parents first.
    records: Vec<ScopeRecord>,
    roots: Arc<Generation>,
    /// The generation of the records' policies.
    generation: Option<u64>,
    view: Arc<View>,
    rules: GrantRules,
}

/// Rebuilds an agent's tables in the background, until they are up to date.
pub fn schedule(state: &mut State, agent: u32) {
    let (broker, Some(own)) = (state.broker, state.scopes.state_mut(agent)) else { return };
    own.is_stale = true;
    if let Some(wake) = &own.rebuilder {
        return wake.notify_one();
    }
    let wake = own.rebuilder.insert(Arc::default()).clone();
    let is_stale = move || {
        broker.lock().scopes.state_mut(agent).is_some_and(|own| {
            own.rebuilder = own.rebuilder.take().filter(|_| own.is_stale);
            own.is_stale
        })
    };
    tokio::spawn(async move {
        let mut pause = PAUSES[0];
        while is_stale() {
            if rebuild(broker, agent).await.is_err() {
                let _ = timeout(pause, wake.notified()).await;
                pause = PAUSES[1].min(2 * pause);
            }
        }
    });
}

/// Waits until nothing else builds tables for the agent.
pub async fn lock_tables(broker: &Broker, agent: u32) -> anyhow::Result<OwnedMutexGuard<()>> {
    let lock = broker.lock().scopes.state(agent).context("the agent has ended")?.building.clone();
    let time = 2 * broker.config.shares.compile_time;
    timeout(time, lock.lock_owned()).await.ok().with_context(|| {
        format!("the agent's other tables weren't built within {} seconds", time.as_secs())
    })
}

/// One attempt. After a failure, more follow in the background.
pub async fn rebuild(broker: &Broker, agent: u32) -> anyhow::Result<()> {
    let result = switch(broker, agent, None).await;
    result.inspect_err(|error| note_failure(&mut broker.lock(), agent, format!("{error:#}")))
}

/// Gives an agent another policy. After an error it keeps the one that it has.
pub async fn replace(
    broker: &Broker,
    agent: u32,
    record: AgentRecord,
    layer: Layer,
) -> anyhow::Result<()> {
    let result = switch(broker, agent, Some((record, layer))).await;
    result.inspect_err(|_| schedule(&mut broker.lock(), agent))
}

fn plan(state: &mut State, agent: u32) -> Option<Plan> {
    state.scopes.state_mut(agent)?.is_stale = false;
    let (own, family) = (state.scopes.state(agent)?, state.scopes.family(agent));
    Some(Plan {
        records: family.into_iter().map(|it| state.scopes[it].record.clone()).collect(),
        roots: state.broker.policies.current(),
        generation: own.generation,
        view: own.view.clone(),
        rules: granting::wanted_rules(state, agent)?,
    })
}

async fn switch(
    broker: &Broker,
    agent: u32,
    change: Option<(AgentRecord, Layer)>,
) -> anyhow::Result<()> {
    let _building = lock_tables(broker, agent).await?;
    let mut plan = plan(&mut broker.lock(), agent).context("the agent has ended")?;
    if let Some((record, layer)) = change {
        (plan.records[0].role, plan.records[0].layer) = (Role::Agent(record.into()), Some(layer));
        plan.generation = None;
    }
    if plan.generation != Some(plan.roots.number) {
        renew(broker, &mut plan).await?;
    }
    let uid = plan.records[0].agent().context("a family starts with an agent")?.user.uid;
    let mut built: Vec<Built> = Vec::new();
    for record in &plan.records {
        let below = match plan.records.iter().position(|it| Some(it.serial) == record.parent()) {
            Some(parent) => Below::Parent(&built[parent].stack),
            None => Below::Machine(&plan.roots.floor, &plan.rules),
        };
        let stack = stack::stack(&record.role, record.layer.as_ref(), below)?;
        let table = broker.tables.build(uid, &stack, &plan.view, Purpose::Replacement).await?;
        built.push(Built { stack, table });
        tokio::task::yield_now().await;
    }
    commit(&mut broker.lock(), agent, plan, built)
}

/// Gives the records root's policies as they are now.
async fn renew(broker: &Broker, plan: &mut Plan) -> anyhow::Result<()> {
    let (Plan { records, roots, generation, .. }, policies) = (plan, &broker.policies);
    let (id, agent) = (records[0].id.clone(), records[0].agent().context("no agent")?.clone());
    let who = (&agent.user, &agent.context);
    // A restart alone must not stop an agent, say because one of its mounts is dead.
    let may_stay =
        |old: &str, new: &str| generation.is_none() && agent.frozen.is_none() && old == new;
    let keep =
        |error: anyhow::Error| tracing::error!("agent {id} keeps its policy as it was: {error:#}");
    for layer in records.iter_mut().filter_map(|record| record.layer.as_mut()) {
        let Some(source) = &layer.source else { continue };
        let parsed = match policies.get(agent.user.uid, roots, source).await {
            Ok((parsed, _)) => parsed,
            Err(error) => {
                broker.lock().counters.count_reload(false);
                keep(error);
                continue;
            }
        };
        let additions = layer.extension.as_ref().map(|it| it.additions.clone()).unwrap_or_default();
        let old_hash = layer.extension.as_ref().map_or(layer.policy.hash(), |it| &it.source_hash);
        match policies.extended(roots, &parsed, additions, who).await {
            Err(error) if may_stay(old_hash, parsed.hash()) => keep(error),
            resolved => (layer.policy, layer.extension) = resolved?,
        }
    }
    let ceilings = agent.ceiling.as_ref().zip(roots.library.ceiling.as_ref());
    let discovery = records[0].layer.as_ref().and_then(Layer::discovery).cloned();
    match policies.ceiling(roots, who, discovery, false).await {
        Err(error) if ceilings.is_some_and(|(old, new)| may_stay(old.hash(), new.hash())) => {
            keep(error)
        }
        ceiling => records[0].agent_mut().context("no agent")?.ceiling = ceiling?,
    }
    Ok(())
}

/// Switches each scope to its new table, in one step for each.
fn commit(state: &mut State, agent: u32, plan: Plan, built: Vec<Built>) -> anyhow::Result<()> {
    // Reports must be explained by the rules that caused them.
    denials::collect_all(state);
    denials::flush_repeats(state, agent);
    let (is_renewed, mut result) = (plan.generation != Some(plan.roots.number), Ok(()));
    for (mut record, Built { stack, table }) in plan.records.into_iter().zip(built) {
        let (serial, binding) = (record.serial, table.binding);
        let Some(scope) = state.scopes.get_mut(serial) else { continue };
        if let Some((new, old)) = record.agent_mut().zip(scope.record.agent()) {
            (new.namespaces, new.frozen) = (old.namespaces.clone(), old.frozen.clone());
        }
        if is_renewed {
            result = result.and(record.save());
        }
        (scope.record, scope.stack) = (record, stack);
        let _old = std::mem::replace(&mut scope.table, table);
        // The resolver comes first, or new host name rules would not hold for a moment.
        state.scopes.sync_containers(serial);
        result = result.and(names::sync(state, serial)).and(recording::start(state, serial));
        state.scopes[serial].record.change(ScopeChange::Bind(binding));
    }
    let Some(own) = state.scopes.state_mut(agent) else { return Ok(()) };
    (own.compiled_view, own.rules) = (plan.view, plan.rules);
    own.boundary.take();
    state.reviews.tell(agent, || News::Rules(state.scopes[agent].stack.reviewed()));
    result.and(granting::sync(state, agent))?;
    if let Some(own) = state.scopes.state_mut(agent) {
        (own.generation, own.failure) = (Some(plan.roots.number), None);
    }
    mounts::update_view(state, agent);
    if !is_outdated(state, agent) {
        set_frozen(state, agent, None);
    }
    Ok(())
}

/// Whether an agent's tables may allow what its next ones will deny.
pub fn is_outdated(state: &State, agent: u32) -> bool {
    state.scopes.state(agent).is_some_and(|own| {
        let (old, new, lifts) =
            (&own.compiled_view.filesystems, &own.view.filesystems, &own.rules.lifts);
        let is_revoked = |wanted: GrantRules| lifts.iter().any(|it| !wanted.lifts.contains(it));
        own.generation != Some(state.broker.policies.current().number)
            || !lifts.is_empty() && granting::wanted_rules(state, agent).is_some_and(is_revoked)
            || drift(&state.scopes[agent].stack, old, new) == Drift::Unsafe
    })
}

/// Freezes an agent for a cause, or thaws it.
pub fn set_frozen(state: &mut State, agent: u32, cause: Option<String>) {
    let Some(record) = state.scopes.get_mut(agent).map(|scope| &mut scope.record) else { return };
    if !record.set_frozen(cause.clone()) {
        return;
    }
    let notice = match (cause, &record.id) {
        (Some(cause), id) => format!("agent {id} is frozen until its table can be built: {cause}"),
        (None, id) => format!("agent {id} goes on"),
    };
    tracing::warn!("{notice}");
    state.events.tell_run(agent, Reply::Notice(notice));
}

fn note_failure(state: &mut State, agent: u32, cause: String) {
    let Some(own) = state.scopes.state_mut(agent) else { return };
    let is_new = own.failure.replace(cause.clone()).as_ref() != Some(&cause);
    own.is_stale = true;
    if own.rebuilder.is_none() {
        schedule(state, agent);
    }
    if is_outdated(state, agent) {
        set_frozen(state, agent, Some(cause));
    } else if is_new {
        let id = state.scopes.agent_of(agent).id;
        tracing::error!("new filesystems and approvals stay closed to agent {id}: {cause}");
    }
}
