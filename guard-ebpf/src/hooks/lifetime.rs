//! The births and deaths of tasks and filesystems.

use aya_ebpf::helpers::bpf_get_current_comm;
use guard_common::report::Reason;

use super::{guarded, hook};
use crate::case::{Case, Outcome};
use crate::kernel::{SuperBlock, Task};
use crate::maps::{CONTROL, EXECS, FILESYSTEMS, HELD, LAUNCHING, lookup, word};
use crate::scope::Standing;

/// Whether an unguarded systemd is forking. Its child sets a service up from inside the service's
/// cgroup, with mounts and cgroup writes that the floor would refuse.
#[inline(always)]
fn is_service_manager() -> bool {
    bpf_get_current_comm().is_ok_and(|name| name[..8] == *b"systemd\0")
        && matches!(Standing::current(), Standing::Unguarded)
}

hook! {
    fn task_alloc(arguments) {
        const CLONE_INTO_CGROUP: u64 = 1 << 33;
        let child = arguments.get(0);
        if is_service_manager() {
            // If the map is full, the child is judged like any other process.
            let _ = LAUNCHING.insert(child, 0, 0);
            Outcome::ALLOW
        } else {
            guarded(|subject| {
                // An earlier task at this address must leave no exemption behind.
                if lookup(&LAUNCHING, &child).is_some() {
                    LAUNCHING.remove(child).ok()?;
                }
                if arguments.get(1) & CLONE_INTO_CGROUP == 0 {
                    return Some(Outcome::ALLOW);
                }
                Some(Case::floor(subject, Reason::Cgroup, 0).refuse())
            })
        }
    }
}

#[inline(always)]
fn forget(task: Task) -> Option<()> {
    let _ = LAUNCHING.remove(task.0);
    let _ = EXECS.remove(task.0);
    let id = task.thread_id()?;
    // A task whose fork failed still carries its parent's id.
    if !task.has_run()? {
        return None;
    }
    if lookup(&HELD, &id).is_some_and(|hold| hold.task == task.0) {
        let _ = HELD.remove(id);
    }
    let controller = word!(CONTROL.get_ptr_mut(0)?, controller_pid);
    (controller.get() == id.into()).then(|| controller.set(0))
}

hook! {
    fn task_free(arguments) {
        forget(Task(arguments.get(0)));
        Outcome::ALLOW
    }
}

hook! {
    /// Runs before the device number can be given to another filesystem.
    fn sb_delete(arguments) {
        if let Some(device) = SuperBlock(arguments.get(0)).device() {
            let _ = FILESYSTEMS.remove(device);
        }
        Outcome::ALLOW
    }
}
