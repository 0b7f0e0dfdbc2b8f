//! What people may know about agents: their own, or for root, all.

use anyhow::Context;
use guard_common::verdict::{AGENT_LAYER, overridden};
use guard_enforcer::requests::ScopeChange;
use guard_policy::{Filesystem, Stack};
use guard_protocol::calls::GetStack;
use guard_protocol::requests::{AgentStatus, Standing, Status, SubagentStatus};
use guard_sys::cgroup::Cgroup;

use super::health;
use crate::scopes::records::Lifetime;
use crate::scopes::{Caller, Scopes};
use crate::state::Broker;

/// A subagent, before its cgroup has been read.
struct Member {
    serial: u32,
    parent: Option<u32>,
    cgroup: Cgroup,
    id: String,
    kind: Option<String>,
    policy: Option<String>,
}

/// The subagents of a scope that have processes.
fn subagents(members: &[Member], parent: u32) -> Vec<SubagentStatus> {
    let children =
        members.iter().filter(|it| it.parent == Some(parent) && it.cgroup.is_populated());
    let status = |member: &Member| SubagentStatus {
        id: member.id.clone(),
        kind: member.kind.clone(),
        policy: member.policy.clone(),
        processes: member.cgroup.processes().len(),
        subagents: subagents(members, member.serial),
    };
    children.map(status).collect()
}

fn member(scopes: &Scopes, serial: u32) -> Member {
    let (record, layers) = (&scopes[serial].record, &scopes[serial].stack.layers);
    Member {
        serial,
        parent: record.parent(),
        cgroup: record.cgroup.clone(),
        id: record.id.clone(),
        kind: record.kind().map(str::to_owned),
        policy: layers[scopes.inherited_layers(serial)..].last().map(|it| it.name().to_owned()),
    }
}

pub fn mode(stack: &Stack, is_overridden: bool) -> &'static str {
    match is_overridden {
        true => "override",
        false if stack.enforcing & 1 << AGENT_LAYER == 0 => "audit",
        false => "enforce",
    }
}

/// All but what must be read from an agent's cgroups.
fn glance(scopes: &Scopes, serial: u32) -> Option<(AgentStatus, Lifetime, Vec<Member>)> {
    let (scope, own, agent) =
        (scopes.get(serial)?, scopes.state(serial)?, scopes.agent_of(serial).record);
    let (policy, kernel) = (&scope.stack.layers[0], scope.record.change(ScopeChange::None));
    let status = AgentStatus {
        id: scope.record.id.clone(),
        user: agent.user.name.clone(),
        uid: agent.user.uid,
        workspace: agent.context.workspace.clone(),
        policy: policy.name().to_owned(),
        policy_hash: policy.hash().to_owned(),
        mode: mode(&scope.stack, kernel.override_left.is_some()).to_owned(),
        override_seconds: kernel.override_left.map(|left| left.as_secs()),
        frozen: agent.frozen.clone(),
        cgroup: scope.record.cgroup.path.clone(),
        processes: 0,
        denials: own.told(&kernel.denials),
        subagents: Vec::new(),
    };
    let family = scopes.family(serial).into_iter().map(|it| member(scopes, it));
    Some((status, scope.record.lifetime(), family.collect()))
}

/// It reads every cgroup that `uid` may see, so it is called off the event loop.
pub fn status(broker: &Broker, uid: u32) -> Status {
    let enforcing = health::is_enforcing(&mut broker.lock());
    let serials = Vec::from_iter(broker.lock().scopes.visible_to(uid).map(|it| it.serial));
    let agents = serials.into_iter().filter_map(|serial| glance(&broker.lock().scopes, serial));
    let agents = agents.filter(|it| !it.1.has_ended()).map(|(status, _, family)| AgentStatus {
        processes: family[0].cgroup.processes().len(),
        subagents: subagents(&family, family[0].serial),
        ..status
    });
    Status { enforcing, agents: agents.collect() }
}

pub fn standing(broker: &Broker, caller: &Caller) -> anyhow::Result<Standing> {
    let scopes = &broker.lock().scopes;
    let agent = scopes.agent_of(scopes.require(caller)?);
    let (AgentStatus { mode, denials, .. }, ..) =
        glance(scopes, agent.serial).context("the agent has ended")?;
    Ok(Standing { mode, denials, waiting: broker.approvals.waiting_for(&agent.owner()) })
}

/// What the newest agent with this id, or its newest subagent with this path, is judged by.
pub fn stack_of(
    scopes: &Scopes,
    uid: u32,
    GetStack { id, subagent }: GetStack,
) -> anyhow::Result<(Stack, Vec<Filesystem>)> {
    let serial = scopes.named(uid, &id)?.into_iter().max().unwrap_or_default();
    let scope = scopes.family(serial).into_iter().rfind(|&it| scopes[it].path == subagent);
    let scope = scope
        .with_context(|| format!("{id} has no subagent {:?}", subagent.unwrap_or_default()))?;
    let mut stack = (*scopes[scope].stack).clone();
    if scopes.is_overridden(serial) {
        stack.enforcing = overridden(stack.enforcing);
    }
    Ok((stack, scopes.state(serial).map(|it| it.view.filesystems.clone()).unwrap_or_default()))
}
