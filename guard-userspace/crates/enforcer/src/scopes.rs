//! Requests about scopes and their cgroups.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use guard_common::limits::MAX_SCOPES;
use guard_common::maps::{Binding, Ports, Scope};
use guard_sys::cgroup::{self, Cgroup};
use guard_sys::process::{Process, cgroup_of};
use serde::{Deserialize, Serialize};

use crate::kernel::{Kernel, ScopeMaps};
use crate::wire::Fd;

#[derive(Debug, Serialize, Deserialize)]
pub struct Slot {
    pub slot: u32,
    pub cgroup_id: u64,
    pub binding: Binding,
    pub ports: Ports,
    pub has_containers: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NewScope {
    pub slot: u32,
    pub serial: u32,
    pub cgroup: Cgroup,
    /// A subagent's parent, by its slot.
    pub parent: Option<u32>,
    pub binding: Binding,
    /// An agent's, as [`Scope`] has them.
    pub mount_namespace: u32,
    pub family: u32,
    /// No process has been in the cgroup yet.
    pub is_new: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ScopeChange {
    None,
    /// Switches its table and mode in one step. Slot 0 has those of `[require]`.
    Bind(Binding),
    /// Redirects its DNS and its connections, or stops that. The second says whether it may have containers.
    Ports(Ports, bool),
    /// Puts an agent in audit mode. The kernel itself ends that.
    Override(Duration),
    /// Lets later runs of an agent reach its processes.
    Leave,
    /// Counts a denial that the kernel didn't see, by `Tally::index`.
    Count(u8),
    /// Counts an agent's records. Slot 0 stands for the machine.
    Records {
        handled: u64,
        lost: u64,
    },
    /// The first so many records should have been handled. Any that weren't are lost.
    Settle(u64),
    Remove,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ScopeState {
    /// 0 if the slot guards nothing.
    pub cgroup_id: u64,
    pub override_left: Option<Duration>,
    /// By `Tally::index`.
    pub denials: Vec<u64>,
    pub sent_records: u64,
    pub lost_records: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CgroupAction {
    /// Moves the process of this pidfd into it.
    Admit(Fd),
    Kill,
    Freeze(bool),
    Remove,
}

fn root() -> anyhow::Result<PathBuf> {
    let known = Kernel::get().ok().map(|kernel| kernel.cgroups.clone());
    known.or_else(cgroup::root).context("cgroup v2 isn't mounted")
}

/// Returns the hierarchy's root. There are no symlinks below it.
fn require_below_root(path: &Path) -> anyhow::Result<PathBuf> {
    let root = root()?;
    ensure!(
        path.starts_with(&root)
            && path != root
            && !path.components().any(|it| it == Component::ParentDir),
        "{} is outside {}",
        path.display(),
        root.display()
    );
    Ok(root)
}

/// Whether a process is in a scope.
pub fn is_guarded(process: &Process) -> anyhow::Result<bool> {
    let (root, maps) = (root()?, ScopeMaps::get()?);
    let own = process.cgroup(&root)?;
    let mut cgroups = own.ancestors().take_while(|it| *it != root).flat_map(Path::metadata);
    Ok(cgroups.any(|it| maps.slot_of(it.ino()).is_some()))
}

pub fn slots() -> anyhow::Result<Vec<Slot>> {
    let maps = ScopeMaps::get()?;
    let slot = |slot| {
        let Scope { cgroup_id, binding, ports, .. } = maps.scope(slot);
        Slot {
            slot,
            cgroup_id,
            binding,
            ports: Ports::from_word(ports),
            has_containers: ports & Scope::CONTAINERS != 0,
        }
    };
    Ok(maps.used_slots().map(slot).filter(|it| maps.guards(it.slot, it.cgroup_id)).collect())
}

pub fn reserve(after: u32, stem: Option<OsString>) -> anyhow::Result<(u32, u32, Option<Cgroup>)> {
    let maps = ScopeMaps::get()?;
    maps.skip_serials(after);
    let slot = maps.free_slot()?;
    let Some(stem) = stem else { return Ok((slot, maps.next_serial()?, None)) };
    require_below_root(stem.as_ref())?;
    loop {
        let (serial, mut path) = (maps.next_serial()?, PathBuf::from(&stem));
        path.as_mut_os_string().push(format!(".{serial}"));
        // One that an unloaded guard left may still have processes.
        if path.exists() {
            continue;
        }
        let cgroup = Cgroup::create(path)?;
        if maps.has_room_for(cgroup.id) {
            return Ok((slot, serial, Some(cgroup)));
        }
        cgroup.remove()?;
    }
}

fn require_slot(slot: u32) -> anyhow::Result<u32> {
    ensure!((1..=MAX_SCOPES).contains(&slot), "there is no slot {slot}");
    Ok(slot)
}

pub fn guard(new: NewScope) -> anyhow::Result<()> {
    let NewScope { slot, serial, cgroup, binding, mount_namespace, family, .. } = new;
    let (maps, root) = (ScopeMaps::get()?, require_below_root(&cgroup.path)?);
    maps.skip_serials(serial);
    if maps.guards(require_slot(slot)?, cgroup.id) || cgroup.is_gone() {
        return Ok(());
    }
    let shown = cgroup.path.display();
    ensure!(cgroup.path.metadata()?.ino() == cgroup.id, "{shown} is another cgroup now");
    for vital in [1, std::process::id()].map(|pid| cgroup_of(pid, &root)) {
        ensure!(!vital?.starts_with(&cgroup.path), "{shown} holds init or the controller itself");
    }
    let mut scope = Scope { cgroup_id: cgroup.id, binding, serial, ..Scope::default() };
    match new.parent {
        None => {
            (scope.agent_slot, scope.mount_namespace, scope.family) =
                (slot, mount_namespace, family)
        }
        Some(parent) => {
            let parent = maps.scope(require_slot(parent)?);
            ensure!(parent.cgroup_id != 0, "its parent has ended");
            (scope.agent_slot, scope.mount_namespace) = (parent.agent_slot, parent.mount_namespace);
            (scope.depth, scope.lineage) = (parent.depth + 1, parent.lineage);
        }
    }
    *scope.lineage.get_mut(scope.depth as usize).context("it is nested too deep")? = serial;
    maps.insert(slot, scope)?;
    if new.is_new { Ok(()) } else { maps.forget_unguarded() }
}

pub fn scope(slot: u32, change: ScopeChange) -> anyhow::Result<ScopeState> {
    let maps = ScopeMaps::get()?;
    if !matches!(
        (slot, &change),
        (0, ScopeChange::Records { handled: 0, .. } | ScopeChange::Bind(_))
    ) {
        require_slot(slot)?;
    }
    match change {
        ScopeChange::None => {}
        ScopeChange::Bind(binding) => maps.bind(slot, binding),
        ScopeChange::Ports(ports, has_containers) => maps.set_ports(slot, ports, has_containers),
        ScopeChange::Override(time) => maps.override_for(slot, time),
        ScopeChange::Leave => maps.leave(slot),
        ScopeChange::Count(index) => maps.count(slot, index.into()).context("no such counter")?,
        ScopeChange::Records { handled, lost } => maps.count_records(slot, handled, lost),
        ScopeChange::Settle(sent) => maps.settle_records(slot, sent),
        ScopeChange::Remove => maps.remove(slot),
    }
    let (cgroup_id, (sent_records, lost_records)) = (maps.cgroup_id(slot), maps.records(slot));
    Ok(ScopeState {
        cgroup_id: if maps.guards(slot, cgroup_id) { cgroup_id } else { 0 },
        override_left: maps.override_left(slot),
        denials: maps.tallies(slot),
        sent_records,
        lost_records,
    })
}

pub fn cgroup(cgroup: Cgroup, action: CgroupAction) -> anyhow::Result<()> {
    let root = require_below_root(&cgroup.path)?;
    let require_guarded = || {
        // Root's emergency commands must work with the maps of any build.
        let is_direct = Kernel::get().is_err();
        let is_guarded = is_direct || ScopeMaps::get()?.slot_of(cgroup.id).is_some();
        ensure!(is_guarded && !cgroup.is_gone(), "{} isn't guarded", cgroup.path.display());
        Ok(())
    };
    match action {
        CgroupAction::Admit(Fd(pidfd)) => {
            require_guarded()?;
            let process = Process::of_pidfd(pidfd)?;
            ensure!(
                cgroup.path.starts_with(process.cgroup(&root)?)
                    && ![1, std::process::id()].contains(&process.pid()),
                "a process can be moved only further into its own cgroup"
            );
            process.examine(|pid| cgroup.admit(pid))?;
        }
        CgroupAction::Kill => require_guarded().and_then(|()| Ok(cgroup.kill()?))?,
        CgroupAction::Freeze(true) => require_guarded().and_then(|()| Ok(cgroup.freeze(true)?))?,
        CgroupAction::Freeze(false) => cgroup.freeze(false)?,
        CgroupAction::Remove => {
            let is_ours =
                |it: Component| it.as_os_str().as_encoded_bytes().starts_with(b"agent-guard");
            if !cgroup.is_gone() && !cgroup.path.components().any(is_ours) {
                require_guarded()?;
            }
            cgroup.remove()?;
        }
    }
    Ok(())
}
