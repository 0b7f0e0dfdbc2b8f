//! What every worker and service gives up.

use std::ffi::CString;

use anyhow::{Context, ensure};
use guard_sys::users::{User, become_user};
use rustix::process::{
    DumpableBehavior, Gid, Resource, Rlimit, Signal, getppid, set_dumpable_behavior,
    set_parent_process_death_signal, setrlimit,
};

/// The package creates it.
const SYSTEM_USER: &str = "agent-guard";
const NOBODY: u32 = 65_534;

/// A controller that `run` started has whatever its caller's shell had open.
pub fn close_other_descriptors() {
    // SAFETY: this process has opened nothing yet, so nothing in it owns any of them.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

pub fn limit(resource: Resource, value: u64) -> anyhow::Result<()> {
    Ok(setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) })?)
}

/// Becomes the user `agent-guard`, or without the package, nobody.
pub fn to_system_user(role: &str, oom_score: i32) -> anyhow::Result<()> {
    let user = User::named(SYSTEM_USER).ok().filter(|user| user.uid != 0);
    let (uid, gid) = user.map_or((NOBODY, NOBODY), |user| (user.uid, user.gid));
    to_user(role, oom_score, uid, gid, &[])
}

/// Takes these ids for good. No process of that user can trace this one, and it dies with the
/// controller.
pub fn to_user(
    role: &str,
    oom_score: i32,
    uid: u32,
    gid: u32,
    groups: &[Gid],
) -> anyhow::Result<()> {
    let controller = getppid();
    rustix::thread::set_name(&CString::new(format!("guard-{role}"))?)?;
    // It has inherited the controller's protection from the OOM killer.
    let _ = std::fs::write("/proc/self/oom_score_adj", oom_score.to_string());
    become_user(uid, gid, groups).with_context(|| format!("becoming uid {uid}"))?;
    rustix::thread::set_no_new_privs(true)?;
    // A change of ids resets both.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid() == controller, "the controller has gone");
    Ok(())
}
