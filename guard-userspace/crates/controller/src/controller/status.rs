//! What people may know about agents: their own, or for root, all.

use anyhow::ensure;
use guard_common::verdict::AGENT_LAYER;

use super::Controller;
use guard_policy::{Filesystem, Stack};
use guard_protocol::requests::{AgentStatus, Status, SubagentStatus};

impl Controller {
    /// The serials of the agents that `uid` may see and manage, oldest first.
    pub(super) fn visible_to(&self, uid: u32) -> impl Iterator<Item = u32> {
        let agents =
            self.scopes.iter().filter_map(|(serial, it)| Some((*serial, it.record.agent()?)));
        agents.filter(move |(_, agent)| uid == 0 || agent.user.uid == uid).map(|(serial, _)| serial)
    }

    /// The agents of `uid` that have this id. Another user's are as good as absent.
    pub(super) fn named(&mut self, uid: u32, id: &str) -> anyhow::Result<Vec<u32>> {
        let mut found: Vec<u32> =
            self.visible_to(uid).filter(|it| self.agent_of(*it).id == id).collect();
        found.retain(|&agent| !self.reap(agent));
        ensure!(!found.is_empty(), "no agent of yours has the id {id:?}");
        Ok(found)
    }

    /// The subagents of a scope that have processes.
    fn subagents(&self, parent: u32) -> Vec<SubagentStatus> {
        let family = self.agents[&self.scopes[&parent].lineage[0]].subagents.iter();
        let mut children: Vec<_> = family.map(|serial| &self.scopes[serial]).collect();
        children.retain(|it| it.record.parent() == Some(parent) && it.record.cgroup.is_populated());
        children.sort_by_key(|scope| scope.record.serial);
        let inherited = self.scopes[&parent].stack.layers.len();
        let status = |scope: &super::Scope| SubagentStatus {
            id: scope.record.id.clone(),
            kind: scope.record.kind().map(str::to_owned),
            policy: scope.stack.layers[inherited..].last().map(|policy| policy.name().to_owned()),
            processes: scope.record.cgroup.processes().len(),
            subagents: self.subagents(scope.record.serial),
        };
        children.into_iter().map(status).collect()
    }

    fn agent_status(&self, serial: u32) -> AgentStatus {
        let (scope, agent) = (&self.scopes[&serial], self.agent_of(serial).record);
        let (policy, left) =
            (&scope.stack.layers[0], self.kernel.scopes.override_left(scope.record.slot));
        let mode = match left {
            Some(_) => "override",
            None if scope.stack.enforcing & 1 << AGENT_LAYER == 0 => "audit",
            None => "enforce",
        };
        AgentStatus {
            id: scope.record.id.clone(),
            user: agent.user.name.clone(),
            uid: agent.user.uid,
            workspace: agent.context.workspace.clone(),
            policy: policy.name().to_owned(),
            policy_hash: policy.hash().to_owned(),
            mode: mode.to_owned(),
            override_seconds: left.map(|left| left.as_secs()),
            cgroup: scope.record.cgroup.path.clone(),
            processes: scope.record.cgroup.processes().len(),
            denials: self.denials_told(serial),
            subagents: self.subagents(serial),
        }
    }

    pub fn status(&mut self, uid: u32) -> Status {
        self.reap_all();
        let agents = self.visible_to(uid).map(|serial| self.agent_status(serial)).collect();
        Status { enforcing: self.is_enforcing(), agents }
    }

    /// What the newest agent with this id is judged by.
    pub fn stack_of(&mut self, uid: u32, id: &str) -> anyhow::Result<(Stack, Vec<Filesystem>)> {
        let serial = self.named(uid, id)?.into_iter().max().unwrap_or_default();
        let mut stack = (*self.scopes[&serial].stack).clone();
        if self.kernel.scopes.override_left(self.scopes[&serial].record.slot).is_some() {
            stack.enforcing = guard_common::verdict::overridden(stack.enforcing);
        }
        Ok((stack, self.agents[&serial].view.filesystems.clone()))
    }
}
