//! Carries on from an earlier controller, of this build or another, and hands over to the next.

use rustix::process::Signal;

use super::Controller;
use super::library::Library;
use super::records::{self, Record};
use guard_sys::cgroup::Cgroup;
use guard_sys::mounts;
use guard_sys::process::Process;

impl Controller {
    pub(super) fn restore(&mut self) -> anyhow::Result<()> {
        self.open_host_namespace()?;
        self.kill_held();
        self.reset_maps()?;
        let (records, mut errors) = records::load()?;
        records.iter().for_each(|record| self.kernel.serials.skip_to(record.serial));
        for record in records {
            let id = record.id.clone();
            errors.extend(self.adopt(record).err().map(|it| it.context(format!("restoring {id}"))));
        }
        self.prove()?;
        self.kernel.announce_controller();
        self.catch_up();
        self.reap_all();
        for serial in self.scopes.keys().copied().collect::<Vec<_>>() {
            if let Err(error) = self.complete(serial) {
                tracing::error!("restoring {}: {error:#}", self.agent_of(serial).id);
            }
        }
        // One may have ended just before it was watched.
        self.reap_all();

        if errors.is_empty() {
            self.kernel.pins.retire_others()?;
            self.remove_stray_cgroups();
        }
        for error in errors {
            tracing::error!("{error:#}; it stays guarded as it was, until `unload`");
        }
        self.apply_changed_policies();
        Ok(())
    }

    /// Grants are numbered and ports are taken afresh, so the old entries must mean nothing.
    fn reset_maps(&mut self) -> anyhow::Result<()> {
        let grants: Vec<_> = self.kernel.grants.keys().flatten().collect();
        for key in grants {
            // The kernel may have used it up meanwhile.
            let _ = self.kernel.grants.remove(&key);
        }
        let ports: Vec<_> = self.kernel.reserved_ports.keys().flatten().collect();
        let web_port = self.config.approvals.web_port().map(u32::from);
        if let Some(port) = web_port {
            self.kernel.reserved_ports.insert(port, 0, 0)?;
        }
        for port in ports.iter().filter(|&&port| Some(port) != web_port) {
            self.kernel.reserved_ports.remove(port)?;
        }
        Ok(())
    }

    fn adopt(&mut self, mut record: Record) -> anyhow::Result<()> {
        if let Some(layer) = &mut record.layer {
            layer.policy = self.library.share(layer.policy.clone());
        }
        let wanted = record.agent().map(|agent| agent.namespaces.clone()).unwrap_or_default();
        if !wanted.is_empty() {
            for process in record.cgroup.processes().into_iter().flat_map(Process::open) {
                if process.examine(mounts::namespace_of).is_ok_and(|it| wanted.contains(&it)) {
                    let _ = self.open_namespace(&process);
                }
            }
        }
        if let Some(agent) = record.agent().filter(|agent| !agent.attached) {
            self.feed.expect_run(record.serial, agent.user.uid);
        }
        self.install(record, true)
    }

    /// Root's policies may have changed while no controller ran.
    fn apply_changed_policies(&mut self) {
        if self.is_idle() {
            return;
        }
        let records = Library::load(&self.config).and_then(|(mut it, _)| self.renewed(&mut it));
        if let Err(error) = records.and_then(|records| self.replace(records)) {
            self.health.count_reload(false);
            tracing::error!("running agents keep their policies: {error:#}");
        }
    }

    /// Removes the empty cgroups that a crash or a forced `unload` left.
    fn remove_stray_cgroups(&self) {
        let entries = std::fs::read_dir(self.own_cgroups()).into_iter().flatten().flatten();
        let paths = entries.map(|entry| entry.path()).filter(|it| !self.by_cgroup.contains_key(it));
        for cgroup in paths.flat_map(|path| Cgroup::open(&path)).filter(|it| !it.is_populated()) {
            let _ = cgroup.remove();
        }
    }

    /// Without the controller that held it, nobody will answer for a process.
    pub(super) fn kill_held(&mut self) {
        let held: Vec<u32> = self.kernel.held.keys().flatten().collect();
        for process in held.into_iter().flat_map(Process::open) {
            if self.kernel.held.get(&process.pid(), 0).is_ok() {
                let _ = process.signal(Signal::KILL);
            }
        }
    }

    /// Leaves the agents guarded, for the next controller to find.
    pub fn shut_down(&mut self) {
        self.kernel.scopes.set_controller(0);
        self.catch_up();
        self.kill_held();
    }

    /// Stops, if `run` started this controller. Returns whether it did.
    pub fn give_way(&mut self) -> bool {
        if self.options.transient {
            self.stop.notify_one();
        }
        self.options.transient
    }
}
