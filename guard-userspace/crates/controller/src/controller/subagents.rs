//! `run --subagent`. A harness starts thousands of short commands, so their scopes are reused.

use anyhow::ensure;
use guard_common::limits::MAX_SUBAGENT_DEPTH;

use super::records::{Layer, Role};
use super::{Caller, Controller};
use guard_protocol::requests::{NewSubagent, check_id};

/// Subagents of one agent at one time, so that no agent can use up the machine's scopes.
const MAX_SUBAGENTS: usize = 1024;
/// Beyond this many, the least recently used empty ones are removed.
const KEPT_SUBAGENTS: usize = 64;

impl Controller {
    /// Moves the caller from scope `parent` into a subagent. Returns the subagent's path.
    pub fn enter_subagent(
        &mut self,
        caller: &Caller,
        parent: u32,
        new: NewSubagent,
    ) -> anyhow::Result<Option<String>> {
        let NewSubagent { id, kind, policy, audit } = new;
        std::iter::once(&id).chain(&kind).try_for_each(|id| check_id(id))?;
        let lineage = &self.scopes[&parent].lineage;
        ensure!(
            lineage.len() <= MAX_SUBAGENT_DEPTH,
            "subagents nest at most {MAX_SUBAGENT_DEPTH} deep"
        );
        let agent = lineage[0];
        let mut layer = None;
        if let Some(choice) = policy {
            let record = self.agent_of(parent).record;
            let (user, context) = (record.user.clone(), record.context.clone());
            layer = Some(Layer { audit, ..self.layer(choice, &user, &context, &mut Vec::new())? });
        }

        let known = self.agents[&agent].subagents.iter().copied().rfind(|serial| {
            let record = &self.scopes[serial].record;
            record.id == id
                && record.parent() == Some(parent)
                && record.kind() == kind.as_deref()
                && record.layer == layer
                && !record.cgroup.is_gone()
        });
        let serial = match known {
            Some(serial) => serial,
            None => {
                self.evict_idle(agent, KEPT_SUBAGENTS);
                ensure!(self.scopes.contains_key(&parent), "the caller has ended");
                ensure!(
                    self.agents[&agent].subagents.len() < MAX_SUBAGENTS,
                    "the limit of {MAX_SUBAGENTS} subagents at once for one agent is reached"
                );
                let stem = self.scopes[&parent].record.cgroup.path.join(&id);
                self.create(&stem, id, Role::Subagent { parent, kind }, layer)?
            }
        };
        self.mark_used(agent, serial);
        self.admit(serial, &caller.process)?;
        Ok(self.scopes[&serial].path.clone())
    }

    pub(super) fn mark_used(&mut self, agent: u32, serial: u32) {
        self.agents.entry(agent).and_modify(|agent| {
            agent.subagents.retain(|&other| other != serial);
            agent.subagents.push(serial);
        });
    }

    /// Removes empty subagents, least recently used first, until `keep` are left.
    pub(super) fn evict_idle(&mut self, agent: u32, keep: usize) {
        // With many at work, looking at all of them for each new one would take quadratic time.
        const GLANCE: usize = 4;
        let all = self.agents[&agent].subagents.clone();
        let limit = if keep == 0 || all.len() >= MAX_SUBAGENTS { all.len() } else { GLANCE };
        for serial in all.into_iter().take(limit) {
            if self.agents[&agent].subagents.len() <= keep {
                return;
            }
            if !self.reap(serial) {
                self.mark_used(agent, serial);
            }
        }
    }
}
