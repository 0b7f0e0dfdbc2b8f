//! The life of a scope, from its cgroup and slot to its removal.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::path::Path;

use anyhow::Context;
use guard_common::limits::MAX_SCOPES;
use guard_common::maps;
use rustix::fs::inotify;
use tokio::io::Interest;

use super::records::{Layer, Record, Role};
use super::{Agent, Controller, Handle, Scope, asking, binding};
use crate::readiness::Readiness;
use guard_sys::cgroup::Cgroup;

impl Controller {
    pub(super) fn free_slot(&mut self) -> anyhow::Result<u32> {
        if self.kernel.scopes.free_slot(self.last_slot).is_none() {
            self.agent_serials().into_iter().for_each(|agent| self.evict_idle(agent, 0));
        }
        self.last_slot = self.kernel.scopes.free_slot(self.last_slot).with_context(|| {
            format!("the limit of {MAX_SCOPES} agents and subagents at once is reached")
        })?;
        Ok(self.last_slot)
    }

    /// Makes the cgroup `stem`.SERIAL for a new scope. Returns the serial too.
    fn make_cgroup(&self, stem: &Path) -> anyhow::Result<(u32, Cgroup)> {
        loop {
            let serial = self.kernel.serials.next()?;
            let mut path = stem.to_owned();
            path.as_mut_os_string().push(format!(".{serial}"));
            // One that an unloaded guard left may still have processes.
            if path.exists() {
                continue;
            }
            let cgroup = Cgroup::create(path)?;
            if self.kernel.scopes.has_room_for(cgroup.id) {
                return Ok((serial, cgroup));
            }
            cgroup.remove()?;
        }
    }

    /// Makes the cgroup `stem`.SERIAL, and guards it.
    pub(super) fn create(
        &mut self,
        stem: &Path,
        id: String,
        role: Role,
        layer: Option<Layer>,
    ) -> anyhow::Result<u32> {
        let slot = self.free_slot()?;
        let (serial, cgroup) = self.make_cgroup(stem)?;
        let record = Record { serial, slot, id, cgroup: cgroup.clone(), role, layer };
        self.add(record, false).inspect_err(|_| drop(cgroup.remove()))?;
        Ok(serial)
    }

    /// Starts guarding a new scope. After an error, nothing is left of it but its cgroup.
    pub(super) fn add(&mut self, record: Record, inhabited: bool) -> anyhow::Result<()> {
        // The record comes first: a scope in the kernel without one could never be ended.
        record.create()?;
        let (serial, saved) = (record.serial, record.clone());
        self.install(record, inhabited).inspect_err(|_| saved.delete())?;
        self.complete(serial).inspect_err(|_| self.forget(serial))
    }

    /// Puts a scope into the kernel, or takes over the one that is there.
    pub(super) fn install(&mut self, record: Record, inhabited: bool) -> anyhow::Result<()> {
        let mut new_agent = None;
        let (below, view, mut lineage, path) = match &record.role {
            Role::Agent(agent) => {
                let view = self.view_of(&agent.namespaces);
                let agent = new_agent.insert(Agent {
                    view: view.clone(),
                    grants: asking::Grants::default(),
                    recent: VecDeque::new(),
                    subagents: Vec::new(),
                    settled: 0,
                });
                (self.base(agent), view, Vec::new(), None)
            }
            Role::Subagent { parent, .. } => {
                let parent = self.scopes.get(parent).context("its parent is unknown")?;
                let path = parent.path.iter().chain([&record.id]).cloned().collect::<Vec<_>>();
                let view = self.agents[&parent.lineage[0]].view.clone();
                ((*parent.stack).clone(), view, parent.lineage.clone(), Some(path.join("/")))
            }
        };
        lineage.push(record.serial);
        let stack = binding::stack(&record, below)?;
        let binding = self.table(&stack, &view)?;

        if self.kernel.scopes.guards(record.slot, record.cgroup.id) {
            self.kernel.tables.release(self.kernel.scopes.binding(record.slot));
            self.kernel.scopes.bind(record.slot, binding);
        } else {
            let agent = self.scopes.get(&lineage[0]).map_or(&record, |scope| &scope.record);
            let namespace = agent.agent().and_then(|agent| agent.namespaces.first());
            let mut entry = maps::Scope {
                cgroup_id: record.cgroup.id,
                binding,
                agent_slot: agent.slot,
                mount_namespace: namespace.copied().unwrap_or(0),
                serial: record.serial,
                depth: lineage.len() as u32 - 1,
                ..maps::Scope::default()
            };
            entry.lineage.iter_mut().zip(&lineage).for_each(|(to, &serial)| *to = serial);
            let inserted = self.kernel.scopes.insert(record.slot, entry, inhabited);
            inserted.inspect_err(|_| self.kernel.tables.release(binding))?;
        }

        let serial = record.serial;
        match new_agent {
            Some(agent) => drop(self.agents.insert(serial, agent)),
            None => self.mark_used(lineage[0], serial),
        }
        self.by_cgroup.insert(record.cgroup.path.clone(), serial);
        self.scopes.insert(serial, Scope { record, lineage, path, stack: stack.into(), binding });
        Ok(())
    }

    /// Gives an installed scope its approvals, its resolver and its watch.
    pub(super) fn complete(&mut self, serial: u32) -> anyhow::Result<()> {
        let record = &self.scopes[&serial].record;
        if let Some(agent) = record.agent() {
            if !agent.attached {
                let file = record.cgroup.events_file();
                let watch = inotify::add_watch(&self.inotify, file, inotify::WatchFlags::MODIFY)
                    .context("watching the cgroup; see the sysctl fs.inotify.max_user_watches")?;
                self.watches.insert(watch, serial);
            }
            self.sync_grants(serial)?;
        }
        self.sync_names(serial)
    }

    /// Stops guarding a scope and those below it, which must be empty or meant to go free.
    pub(super) fn forget(&mut self, serial: u32) {
        let Some(agent) = self.scopes.get(&serial).map(|scope| scope.lineage[0]) else { return };
        let mut doomed = self.agents[&agent].subagents.clone();
        doomed.retain(|below| self.scopes[below].lineage.contains(&serial));
        doomed.sort_unstable_by(|a, b| b.cmp(a));
        if serial == agent {
            self.retire(agent);
            doomed.push(agent);
        }
        for serial in &doomed {
            self.forget_names(*serial);
            let Some(Scope { record, binding, .. }) = self.scopes.remove(serial) else { continue };
            self.kernel.scopes.remove(record.slot);
            self.kernel.tables.release(binding);
            // A later cgroup of the same name may have taken the entry.
            if self.by_cgroup.get(&record.cgroup.path) == Some(serial) {
                self.by_cgroup.remove(&record.cgroup.path);
            }
            record.delete();
        }
        if serial != agent {
            self.agents.entry(agent).and_modify(|it| it.subagents.retain(|s| !doomed.contains(s)));
            return;
        }
        self.agents.remove(&agent);
        for (watch, _) in self.watches.extract_if(|_, watched| *watched == agent) {
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
        self.close_unused_namespaces();
        if self.is_idle() {
            self.emptied.notify_one();
        }
    }

    /// Settles what an agent leaves behind.
    fn retire(&mut self, agent: u32) {
        self.drop_grants(agent);
        self.keep_counts(agent);
        self.feed.end_run(agent, self.denials_told(agent));
        let owner = self.agent_of(agent).owner();
        let same = |other: &u32| *other != agent && self.agent_of(*other).owner() == owner;
        if !self.agents.keys().any(same) {
            self.approvals.forget(&owner);
        }
    }

    /// Forgets a scope if no process can ever be in it again. Only removing its cgroup proves that.
    pub(super) fn reap(&mut self, serial: u32) -> bool {
        let Some(Scope { record, .. }) = self.scopes.get(&serial) else { return true };
        let ended = if record.agent().is_some_and(|agent| agent.attached) {
            record.cgroup.is_gone()
        } else {
            !record.cgroup.is_populated() && record.cgroup.remove().is_ok()
        };
        if ended {
            // Its last reports need it for their names.
            self.catch_up();
            self.forget(serial);
        }
        ended
    }

    pub(super) fn reap_all(&mut self) {
        for agent in self.agent_serials() {
            self.reap(agent);
        }
    }

    fn reap_notified(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let watches: Vec<i32> = std::iter::from_fn(|| Some(reader.next().ok()?.wd())).collect();
        for watch in watches {
            if let Some(&agent) = self.watches.get(&watch) {
                self.reap(agent);
            } else if watch == -1 {
                // The queue overflowed.
                self.reap_all();
            }
        }
    }
}

impl Handle {
    pub(super) fn watch_cgroups(&self) -> anyhow::Result<()> {
        let (inotify, handle) =
            (Readiness::of(&self.lock().inotify, Interest::READABLE)?, self.clone());
        tokio::spawn(async move {
            while inotify.changed().await {
                handle.lock().reap_notified();
            }
        });
        Ok(())
    }
}
