//! Services that systemd is starting.
//!
//! The manager's child sets a service up from inside the service's cgroup, with mounts and cgroup
//! writes that the floor would refuse, and it forks helpers for credentials and PID namespaces. All
//! of that is systemd's own code, so it is exempt until it runs another program.

use aya_ebpf::helpers::bpf_get_current_comm;
use guard_common::report::{Reason, flag};

use crate::kernel::{
    Binprm, Dentry, SIGCONT, SIGSTOP, Task, follow, global, is_named, offset, read, signal,
};
use crate::maps::{LAUNCHING, lookup};
use crate::marks;
use crate::pids;
use crate::report::report;
use crate::request::AccessRequest;
use crate::scope::{Membership, ScopeRef};

/// Stages, the values of `LAUNCHING`. The task still runs the manager's program.
const FORKED: u8 = 0;
/// It runs systemd-executor, to which systemd 255 and later leave the set-up.
const EXECUTOR: u8 = 1;
/// It is loading the service's program, and is no longer exempt.
const STARTING: u8 = 2;

/// Whether the task is exempt.
#[inline(always)]
pub fn is_setting_up(task: Task) -> bool {
    lookup(&LAUNCHING, &task.0).is_some_and(|stage| stage != STARTING)
}

#[inline(always)]
pub fn forget(task: Task) {
    let _ = LAUNCHING.remove(task.0);
}

/// The address of the name of a file that belongs to root.
#[inline(always)]
fn name_if_roots(file: Dentry) -> Option<u64> {
    (file.inode()?.owner()? == 0).then(|| file.name())?
}

/// A process can take any name. The system's manager and each user's also run root's file
/// `systemd`, in a cgroup `init.scope`.
#[inline(always)]
fn is_service_manager(task: Task) -> Option<bool> {
    if bpf_get_current_comm().ok()?[..8] != *b"systemd\0" {
        return Some(false);
    }
    let cgroup = follow(follow(task.cgroup()? + offset!(cgroup_node))? + offset!(kernfs_name))?;
    Some(
        is_named(name_if_roots(task.program()?)?, b"systemd\0")?
            && is_named(cgroup, b"init.sco")?
            && is_named(cgroup + 3, b"t.scope\0")?
            && matches!(Membership::current(), Membership::Unguarded),
    )
}

/// Exempts a new task if systemd is making it, and returns whether that is so.
#[inline(always)]
pub fn pass_on(child: Task) -> bool {
    let task = Task::current();
    let stage = match lookup(&LAUNCHING, &task.0) {
        Some(stage) if stage != STARTING => stage,
        _ if is_service_manager(task) == Some(true) => FORKED,
        _ => return false,
    };
    // If the map is full, the child is judged like any other process.
    let _ = LAUNCHING.insert(child.0, stage, 0);
    true
}

#[inline(always)]
fn is_executor(bprm: Binprm) -> Option<bool> {
    let name = name_if_roots(bprm.file()?.dentry()?)?;
    Some(
        is_named(name, b"systemd-")?
            && is_named(name + 8, b"executor")?
            && read::<u8>(name + 16)? == 0,
    )
}

/// Moves the current task to its next stage, as it runs a file.
#[inline(always)]
pub fn advance(bprm: Binprm) {
    let task = Task::current();
    let Some(stage) = LAUNCHING.get_ptr_mut(task.0) else { return };
    // SAFETY: the entry stays allocated while this program runs, and only this task changes it.
    let stage = unsafe { &mut *stage };
    if *stage == FORKED && is_executor(bprm) == Some(true) {
        *stage = EXECUTOR;
    } else if matches!(Membership::current(), Membership::Unguarded) {
        forget(task);
    } else {
        *stage = STARTING;
    }
}

/// The program that systemd starts for a service is the agent's own.
#[inline(always)]
pub fn mark_service(scope: ScopeRef) {
    let task = Task::current();
    if lookup(&LAUNCHING, &task.0) == Some(STARTING) {
        marks::set(scope, task, true);
    }
}

/// Stops a service's program until the controller has read its mounts. systemd has only just made
/// some, such as that of the credentials, and a file on an unknown filesystem is denied.
#[inline(always)]
pub fn await_mounts(scope: ScopeRef) {
    if lookup(&LAUNCHING, &Task::current().0) == Some(STARTING) {
        stop_for_controller(&mut { scope.slot });
    }
}

global! {
    guard_await_mounts as fn stop_for_controller(slot: &mut u32) -> u32, or 0, {
        forget(Task::current());
        if let Some(scope) = ScopeRef::at(*slot)
            && pids::controller_is_watching()
            && signal(SIGSTOP)
        {
            let mut request = AccessRequest::floor(scope, Reason::Policy, 0);
            request.flags = flag::LAUNCHED;
            if report(&mut request) == 0 {
                signal(SIGCONT);
            }
        }
        0
    }
}
