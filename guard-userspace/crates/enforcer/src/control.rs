//! Requests about the daemon as a whole: its start and stop, and whether it enforces.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, bail, ensure};
use guard_common::maps::{Binding, Scope};
use guard_sys::cgroup::{self, Cgroup};
use guard_sys::paths;
use rustix::fs::{Mode, OFlags};
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};

use crate::kernel::{self, HeldFiles, Kernel, ScopeMaps, pins};
use crate::wire::Fd;
use crate::{processes, sockets};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    pub config_file: Option<OsString>,
    pub debug: bool,
    /// Started by `run`, rather than as the daemon.
    pub transient: bool,
    /// How often systemd must hear that the broker is alive.
    pub watchdog: Option<std::time::Duration>,
}

/// Set in the daemon, and in no other process.
pub static OPTIONS: OnceLock<Options> = OnceLock::new();

#[derive(Debug, Serialize, Deserialize)]
pub enum Phase {
    /// Every scope is in this build's maps, so other builds' programs can go.
    Restored,
    Ready,
    Alive,
    Stopping,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Health {
    pub is_active: bool,
    pub has_pins: bool,
    pub lost_reports: u64,
    pub lost_records: u64,
}

pub fn options() -> anyhow::Result<Options> {
    OPTIONS.get().cloned().context("this is no daemon")
}

/// Tells the `run` that started this that a controller listens, and lets go of its pipes.
pub fn release_starter() -> anyhow::Result<()> {
    let _ = io::stdout().write_all(b"\n");
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// From here on, nobody will answer for a held process, nor journal a held file.
pub fn stop() -> anyhow::Result<()> {
    sockets::remove();
    ScopeMaps::get()?.set_controller(0);
    processes::kill_held()
}

pub fn announce(phase: Phase) -> anyhow::Result<Vec<Fd>> {
    match phase {
        Phase::Restored => Kernel::get()?.pins.retire_others()?,
        Phase::Ready => {
            let sockets = sockets::listen()?;
            if options()?.transient {
                release_starter()?;
            }
            let _ = sd_notify::notify(&[NotifyState::Ready]);
            return Ok(sockets);
        }
        Phase::Alive => drop(sd_notify::notify(&[NotifyState::Watchdog])),
        Phase::Stopping => stop()?,
    }
    Ok(Vec::new())
}

pub fn health() -> anyhow::Result<Health> {
    let maps = ScopeMaps::get()?;
    Ok(Health {
        is_active: kernel::is_active(),
        has_pins: Kernel::get()?.pins.are_intact(),
        lost_reports: maps.lost_reports(),
        lost_records: maps.records(0).1,
    })
}

/// Has a child enter `cgroup` and list the root directory. Returns how that failed.
fn try_reading(cgroup: &Cgroup) -> anyhow::Result<Option<i32>> {
    let members = File::options().write(true).open(cgroup.path.join("cgroup.procs"))?;
    let attempt = move || {
        rustix::io::write(&members, b"0").map_err(|_| io::Error::from_raw_os_error(libc::ESRCH))?;
        rustix::fs::open(c"/", OFlags::RDONLY, Mode::empty())?;
        Err(io::Error::from_raw_os_error(libc::ECANCELED))
    };
    let mut child = Command::new("/");
    // SAFETY: the closure makes only system calls. It always fails, so nothing is ever run.
    Ok(unsafe { child.pre_exec(attempt) }.status().err().and_then(|it| it.raw_os_error()))
}

pub fn prove(binding: Binding) -> anyhow::Result<()> {
    // One that a crash left behind is used again.
    let cgroup = Cgroup::create(cgroup::own(&Kernel::get()?.cgroups).join("probe"))?;
    let maps = ScopeMaps::get()?;
    maps.slot_of(cgroup.id).into_iter().for_each(|stale| maps.remove(stale));
    let slot = maps.free_slot()?;
    let scope = Scope { cgroup_id: cgroup.id, binding, agent_slot: slot, ..Scope::default() };
    let result =
        maps.insert(slot, scope).and(maps.forget_unguarded()).and_then(|()| try_reading(&cgroup));
    let counted: u64 = maps.tallies(slot).iter().sum();
    maps.remove(slot);
    let _ = cgroup.remove();
    match result.context("testing the guard")? {
        Some(libc::EACCES) if counted > 0 => Ok(()),
        Some(libc::ESRCH) => bail!("no process can be moved into {}", cgroup.path.display()),
        _ => bail!("the guard's programs are attached, but a forbidden read was not denied"),
    }
}

pub fn speed() -> anyhow::Result<String> {
    Kernel::get()?.speed()
}

pub fn repair_pins() -> anyhow::Result<()> {
    Kernel::get()?.pins.repair()
}

pub fn unload(force: bool) -> anyhow::Result<()> {
    let held = HeldFiles::count();
    ensure!(
        force || held == 0,
        "files that agents changed would be free to run: {held} are held. Settle them with `review`, or pass --force"
    );
    let _ = processes::kill_held();
    // The kernel drops unpinned programs only some time later. This takes effect at once.
    if let Ok(maps) = ScopeMaps::get() {
        maps.used_slots().for_each(|slot| maps.remove(slot));
        maps.bind(0, Binding::default());
    }
    pins::remove_all().context("removing the pins")?;
    let _ = fs::remove_file(paths::HELD_FILES);
    let _ = fs::remove_dir_all(paths::RECORDS);
    Ok(())
}
