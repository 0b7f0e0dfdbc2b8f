//! Keeps each agent's table in step with the mounts that name its files.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use rustix::process::Signal;
use tokio::io::Interest;
use tokio::task::AbortHandle;

use super::Controller;
use super::records::Role;
use crate::readiness::Readiness;
use guard_sys::mounts::{self, Namespace, View};
use guard_sys::process::Process;

/// Namespaces that one agent may add to the host's. systemd makes one for each command of a unit.
const MAX_FOR_AGENT: usize = 8;

#[derive(Default)]
pub struct Namespaces {
    /// By inode number, each with the task that waits for its changes.
    open: HashMap<u32, (Namespace, AbortHandle)>,
    /// The number of init's, which names files for every agent.
    host: u32,
    host_view: Option<Arc<View>>,
}

impl Controller {
    pub(super) fn open_host_namespace(&mut self) -> anyhow::Result<()> {
        let number = self.open_namespace(&Process::open(1)?).context("reading init's mounts")?;
        self.namespaces.host = number.unwrap_or_default();
        Ok(())
    }

    pub(super) fn is_host_namespace(&self, number: u32) -> bool {
        number == self.namespaces.host
    }

    /// Starts following the mounts of a process. Returns their number, unless they are the host's.
    pub(super) fn open_namespace(&mut self, process: &Process) -> anyhow::Result<Option<u32>> {
        let number = process.examine(mounts::namespace_of)?;
        if !self.namespaces.open.contains_key(&number) {
            let (mut namespace, changes) = process.examine(Namespace::open)?;
            anyhow::ensure!(process.examine(mounts::namespace_of)? == number, "its mounts changed");
            namespace.refresh(|device| self.kernel.filesystem_key(device))?;
            let (changes, handle) = (Readiness::of(changes, Interest::PRIORITY)?, self.handle());
            let task = tokio::spawn(async move {
                while changes.changed().await {
                    handle.lock().refresh_changed_mounts();
                }
            });
            self.namespaces.open.insert(number, (namespace, task.abort_handle()));
        }
        Ok((!self.is_host_namespace(number)).then_some(number))
    }

    pub(super) fn close_unused_namespaces(&mut self) {
        let records = self.scopes.values().filter_map(|scope| scope.record.agent());
        let used = |number| records.clone().any(|agent| agent.namespaces.contains(&number));
        let host = self.namespaces.host;
        let unused = self.namespaces.open.extract_if(|&number, _| number != host && !used(number));
        unused.for_each(|(_, (_, task))| task.abort());
    }

    /// The host's names, and those of `extra` namespaces.
    pub(super) fn view_of(&mut self, extra: &[u32]) -> Arc<View> {
        let Namespaces { open, host, host_view } = &mut self.namespaces;
        let numbers = extra.iter().chain([&*host]);
        let make = || Arc::new(View::of(numbers.filter_map(|it| Some(&open.get(it)?.0))));
        if extra.is_empty() { host_view.get_or_insert_with(make).clone() } else { make() }
    }

    pub(super) fn refresh_changed_mounts(&mut self) {
        self.refresh_mounts_where(Namespace::was_changed);
    }

    /// Renaming a mount's source or a directory above its mount point changes names, and no
    /// event tells of it.
    pub(super) fn refresh_all_mounts(&mut self) {
        self.refresh_mounts_where(|_| true);
    }

    fn refresh_mounts_where(&mut self, is_due: impl Fn(&Namespace) -> bool) {
        let mut changed = false;
        for (namespace, _) in self.namespaces.open.values_mut().filter(|(it, _)| is_due(it)) {
            match namespace.refresh(|device| self.kernel.filesystem_key(device)) {
                Ok(differs) => changed |= differs,
                Err(error) => tracing::error!("new filesystems stay denied: {error:#}"),
            }
        }
        if changed {
            self.namespaces.host_view = None;
            self.agent_serials().into_iter().for_each(|agent| self.update_view(agent));
        }
    }

    fn update_view(&mut self, serial: u32) {
        let view = self.view_of(&self.agent_of(serial).record.namespaces.clone());
        let Some(agent) = self.agents.get_mut(&serial).filter(|it| it.view.digest != view.digest)
        else {
            return;
        };
        agent.view = view;
        if let Err(error) = self.rebind(serial) {
            tracing::error!("new filesystems stay denied: {error:#}");
        }
    }

    /// Lets a service's program go on, once its table has the mounts that systemd made for it.
    pub(super) fn finish_launch(&mut self, scope: u32, pid: u32) {
        let Ok(process) = Process::open(pid) else { return };
        self.refresh_changed_mounts();
        if let Some(agent) = self.scopes.get(&scope).map(|scope| scope.lineage[0])
            && let Err(error) = self.adopt_namespace(agent, pid)
            && process.is_alive()
        {
            tracing::error!("the service's own mounts stay denied: {error:#}");
        }
        let _ = process.signal(Signal::CONT);
    }

    /// If a process of the agent is in a namespace that root made for it, as systemd does for a
    /// service, that namespace's names are added.
    pub(super) fn adopt_namespace(&mut self, agent: u32, pid: u32) -> anyhow::Result<()> {
        let process = Process::open(pid)?;
        let (record, number) =
            (self.agent_of(agent).record, process.examine(mounts::namespace_of)?);
        let scope = self.scope_at(&process.cgroup(&self.cgroup_root)?);
        // A root agent can't mount, but it could step into any namespace of the machine.
        if record.user.uid == 0
            || record.namespaces.contains(&number)
            || scope.is_none_or(|scope| self.scopes[&scope].lineage[0] != agent)
            || !process.examine(mounts::is_arranged_by_root)?
        {
            return Ok(());
        }
        let Some(number) = self.open_namespace(&process)? else { return Ok(()) };
        let record = &mut self.scopes.get_mut(&agent).context("the agent has ended")?.record;
        if let Role::Agent(agent) = &mut record.role {
            if agent.namespaces.len() == MAX_FOR_AGENT {
                agent.namespaces.remove(1);
            }
            agent.namespaces.push(number);
        }
        record.save()?;
        self.update_view(agent);
        Ok(())
    }
}
