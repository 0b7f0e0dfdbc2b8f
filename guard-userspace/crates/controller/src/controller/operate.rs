//! `kill`, `override`, `detach` and `unload` with the controller running.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::ensure;

use super::{Controller, offline};

impl Controller {
    /// Returns the number of agents that had the id.
    pub fn kill(&mut self, uid: u32, id: &str) -> anyhow::Result<usize> {
        let agents = self.named(uid, id)?;
        agents.iter().try_for_each(|agent| self.scopes[agent].record.cgroup.kill())?;
        tracing::info!("uid {uid} killed agent {id}");
        Ok(agents.len())
    }

    /// The user of a system service must not lift what root put on it.
    fn require_say(&self, uid: u32, agents: &[u32]) -> anyhow::Result<()> {
        for agent in agents.iter().filter(|&&it| uid != 0 && self.agent_of(it).record.attached) {
            let record = &self.scopes[agent].record;
            ensure!(
                record.cgroup.path.metadata()?.uid() == uid,
                "only root may do that to {}",
                record.id
            );
        }
        Ok(())
    }

    pub fn override_for(
        &mut self,
        uid: u32,
        id: &str,
        time: Duration,
        reason: &str,
    ) -> anyhow::Result<usize> {
        let agents = self.named(uid, id)?;
        self.require_say(uid, &agents)?;
        self.catch_up();
        for agent in &agents {
            let record = &self.scopes[agent].record;
            let event = offline::begin_override(&self.kernel.scopes, record, uid, time, reason)?;
            tracing::warn!("{}", event.describe());
            self.publish(*agent, event);
        }
        self.feed.flush();
        Ok(agents.len())
    }

    pub fn detach(&mut self, uid: u32, id: &str) -> anyhow::Result<usize> {
        let mut agents = self.named(uid, id)?;
        agents.retain(|&agent| self.agent_of(agent).record.attached);
        ensure!(!agents.is_empty(), "{id} was started by `run`, and stays guarded until it ends");
        self.require_say(uid, &agents)?;
        self.catch_up();
        for &agent in &agents {
            self.evict_idle(agent, 0);
            self.forget(agent);
        }
        tracing::warn!("uid {uid} detached agent {id}");
        Ok(agents.len())
    }

    /// Removes the guard from the kernel and stops. Returns the ids of the agents set free.
    pub fn unload(&mut self, force: bool) -> anyhow::Result<Vec<String>> {
        self.reap_all();
        self.catch_up();
        if force {
            self.kill_held();
        }
        let freed = offline::unload(force)?;
        self.agent_serials().into_iter().for_each(|agent| self.forget(agent));
        self.stop.notify_one();
        Ok(freed)
    }

    /// Unloads and stops if no agent or run needs the guard. Returns whether that was so.
    pub fn unload_if_unused(&mut self) -> bool {
        let unused = self.is_idle() && !self.feed.has_runs();
        // Scopes that this controller couldn't restore keep the guard loaded.
        let unknown = self.kernel.scopes.used_slots().next().is_some();
        if unused && (unknown || self.unload(false).is_err()) {
            self.stop.notify_one();
        }
        unused
    }
}
