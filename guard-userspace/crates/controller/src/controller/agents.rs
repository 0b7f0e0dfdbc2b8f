//! New agents: `run` and `attach`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail, ensure};

use super::library::is_roots;
use super::records::{AgentRecord, Layer, Record, Role};
use super::{Caller, Controller};
use guard_policy::{self as policy, Context};
use guard_protocol::requests::{NewAgent, PolicyChoice, check_id};
use guard_sys::cgroup::Cgroup;
use guard_sys::mounts;
use guard_sys::process::{Process, cgroup_of};
use guard_sys::users::User;

impl Controller {
    /// Where the cgroups of runs lie whose callers are in the root cgroup.
    pub(super) fn own_cgroups(&self) -> PathBuf {
        self.cgroup_root.join("agent-guard")
    }

    pub(super) fn layer(
        &mut self,
        choice: PolicyChoice,
        user: &User,
        context: &Context,
        notices: &mut Vec<String>,
    ) -> anyhow::Result<Layer> {
        let (policy, source) = match choice {
            PolicyChoice::Named(name) => {
                ensure!(policy::is_name(&name), "{name:?} is not the name of a policy");
                let parsed = self.library.get(&name, notices)?;
                (self.library.resolve(&parsed, user, context)?, Some(name))
            }
            PolicyChoice::Given(policy) => {
                policy.validate()?;
                (self.library.share(policy), None)
            }
        };
        Ok(Layer { policy, source, audit: false })
    }

    /// Checks what a caller asks for, and resolves its policy and the ceiling.
    fn vet(
        &mut self,
        caller: &Caller,
        new: NewAgent,
        notices: &mut Vec<String>,
    ) -> anyhow::Result<(AgentRecord, Layer)> {
        self.require_enforcing()?;
        check_id(&new.id)?;
        let uid = new.user.unwrap_or(caller.uid);
        ensure!(caller.uid == 0 || uid == caller.uid, "only root may pass --user");
        let user = User::with_uid(uid)?;
        let NewAgent { context, program, events, .. } = new;
        let mut layer = self.layer(new.policy, &user, &context, notices)?;
        layer.audit = new.audit;
        if caller.uid == 0 && layer.source.is_none() && is_roots(layer.policy.files()) {
            layer.source = new.file.and_then(|file| file.into_os_string().into_string().ok());
        }
        let ceiling = self.library.ceiling(&user, &context)?;
        // The program can be run despite every default, the ceiling's too. So under a ceiling
        // only root may name it, and others get the controller's own.
        let trusted = caller.uid == 0 || ceiling.is_none();
        let program = if trusted { program } else { std::env::current_exe().ok() };
        let (attached, namespaces) = (false, Vec::new());
        Ok((AgentRecord { user, context, ceiling, attached, namespaces, program, events }, layer))
    }

    /// Guards a child of the caller, which waits for that. Returns its serial, and any warnings.
    pub fn start(
        &mut self,
        caller: &Caller,
        new: NewAgent,
        child: u32,
    ) -> anyhow::Result<(u32, Vec<String>)> {
        let child = Process::open(child).context("finding the command's process")?;
        let (status, origin) = (child.status()?, child.cgroup(&self.cgroup_root)?);
        ensure!(
            status.parent == caller.process.pid()
                && caller.process.is_alive()
                && (caller.uid == 0 || status.uids == [caller.uid; 4])
                && self.scope_at(&origin).is_none(),
            "only the caller's own unguarded child can be guarded, from the daemon's PID namespace"
        );
        let (id, mut notices) = (new.id.clone(), Vec::new());
        let (mut agent, layer) = self.vet(caller, new, &mut notices)?;
        self.refresh_all_mounts();
        if !self.is_host_namespace(child.examine(mounts::namespace_of)?)
            && child.examine(mounts::is_arranged_by_root)?
        {
            agent.namespaces.extend(self.open_namespace(&child)?);
        }
        let role = Role::Agent(agent.into());
        // Inside the caller's cgroup, the agent stays under the limits and the lifetime of its
        // slice, login and unit.
        let stem = match origin == self.cgroup_root {
            true => self.own_cgroups().join(&id),
            false => origin.join(format!("agent-guard-{id}")),
        };
        let serial = self.create(&stem, id, role, Some(layer))?;
        if let Err(error) = self.admit(serial, &child) {
            self.reap(serial);
            return Err(error);
        }
        self.feed.expect_run(serial, caller.uid);
        Ok((serial, notices))
    }

    pub(super) fn admit(&self, serial: u32, process: &Process) -> anyhow::Result<()> {
        let cgroup = &self.scopes[&serial].record.cgroup;
        let moved = process.examine(|pid| cgroup.admit(pid));
        moved.with_context(|| format!("moving the process into {}", cgroup.path.display()))
    }

    /// The cgroup that a caller may attach: for root any, for others only the one that they are
    /// in and own, as a user's service is.
    fn attachable(&self, caller: &Caller, path: &Path) -> anyhow::Result<Cgroup> {
        if caller.uid != 0 {
            let own = caller.process.cgroup(&self.cgroup_root)?;
            ensure!(
                own == path && own.metadata()?.uid() == caller.uid,
                "only root may attach a cgroup, but for a user's service that attaches itself"
            );
        }
        let cgroup = Cgroup::open(path)?;
        let (path, shown) = (&cgroup.path, cgroup.path.display());
        ensure!(
            path.starts_with(&self.cgroup_root),
            "{shown} is outside {}",
            self.cgroup_root.display()
        );
        for vital in [1, std::process::id()].map(|pid| cgroup_of(pid, &self.cgroup_root)) {
            ensure!(!vital?.starts_with(path), "{shown} holds init or the controller itself");
        }
        ensure!(!path.starts_with(self.own_cgroups()), "{shown} overlaps the guard's own cgroups");
        Ok(cgroup)
    }

    /// Guards an existing cgroup. Returns any warnings.
    pub fn attach(
        &mut self,
        caller: &Caller,
        new: NewAgent,
        path: &Path,
    ) -> anyhow::Result<Vec<String>> {
        let cgroup = self.attachable(caller, path)?;
        // Nothing tells when an attached cgroup is removed.
        self.reap_all();
        let (id, mut notices) = (new.id.clone(), Vec::new());
        let (mut agent, layer) = self.vet(caller, new, &mut notices)?;
        agent.attached = true;

        // A run that was started in this cgroup keeps its own policy.
        let overlaps = |other: &Record| {
            cgroup.path.starts_with(&other.cgroup.path)
                || (other.cgroup.path.starts_with(&cgroup.path)
                    && other.agent().is_some_and(|agent| agent.attached))
        };
        let mut records = self.agents.keys().map(|serial| &self.scopes[serial].record);
        if let Some(other) = records.find(|other| overlaps(other)) {
            let old = self.agent_of(other.serial).record;
            if !old.attached || other.cgroup != cgroup || other.id != id || old.user != agent.user {
                bail!("{} overlaps agent {}", cgroup.path.display(), other.id);
            }
            agent.namespaces = old.namespaces.clone();
            let mut family = self.family(other.serial);
            (family[0].role, family[0].layer) = (Role::Agent(agent.into()), Some(layer));
            return self.replace(family).map(|()| notices);
        }

        self.refresh_all_mounts();
        let first = cgroup.processes().into_iter().find_map(|pid| Process::open(pid).ok());
        // Root vouches for a container's mounts by attaching it; a user's word isn't enough.
        let trusted = |it: &Process| {
            caller.uid == 0 || it.examine(mounts::is_arranged_by_root).is_ok_and(|is| is)
        };
        if let Some(process) = first.filter(trusted) {
            match self.open_namespace(&process) {
                Err(_) if !process.is_alive() => {}
                number => agent.namespaces.extend(number?),
            }
        }
        let (slot, serial) = (self.free_slot()?, self.kernel.serials.next()?);
        let role = Role::Agent(agent.into());
        self.add(Record { serial, slot, id, cgroup, role, layer: Some(layer) }, true)?;
        Ok(notices)
    }
}
