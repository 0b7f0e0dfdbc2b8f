//! Pids as the controller sees them. It may run in a PID namespace, as everything does on WSL2,
//! while the kernel's helpers give the pids of the initial one.

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::HashMap;
use aya_ebpf::macros::btf_map;
use guard_common::limits::MAX_EXECS;

use crate::kernel::{Task, current_pid, global};
use crate::maps::{CONTROL, lookup, word};

/// The inode number of the controller's PID namespace, or 0 for the initial one.
#[unsafe(no_mangle)]
static PID_NAMESPACE: Global<u32> = Global::new(0);

/// By task address, for the controller and held processes. When a task is freed, the kernel has
/// already dropped its pids in namespaces.
#[btf_map]
static KEPT_PIDS: HashMap<u64, u32, { MAX_EXECS as usize }, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

global! {
    guard_translate as fn translate(task: &mut u64) -> u32, or 0, {
        match PID_NAMESPACE.load() {
            0 => Task(*task).pid(),
            namespace => Task(*task).pid_in(namespace),
        }
        .unwrap_or(0)
    }
}

/// The pid of a task's process, or 0 if the controller can't see it.
#[inline(always)]
pub fn of(mut task: Task) -> u32 {
    translate(&mut task.0)
}

#[inline(always)]
pub fn current() -> u32 {
    if PID_NAMESPACE.load() == 0 { current_pid() } else { of(Task::current()) }
}

/// As [`current`], and [`take_at_exit`] will know it. The task must be its process's first.
#[inline(always)]
pub fn keep_for_exit() -> Option<u32> {
    let pid = Some(current()).filter(|&pid| pid != 0)?;
    if PID_NAMESPACE.load() != 0 {
        KEPT_PIDS.insert(Task::current().0, pid, 0).ok()?;
    }
    Some(pid)
}

/// The id of a task that is being freed, if anything may be filed under it.
#[inline(always)]
pub fn take_at_exit(task: Task) -> Option<u32> {
    if PID_NAMESPACE.load() != 0 {
        let pid = lookup(&KEPT_PIDS, &task.0)?;
        let _ = KEPT_PIDS.remove(task.0);
        return Some(pid);
    }
    // A task whose fork failed still carries its parent's id.
    task.has_run()?.then(|| task.thread_id())?
}

/// The running controller, or 0.
#[inline(always)]
pub fn controller() -> u64 {
    CONTROL.get_ptr_mut(0).map_or(0, |control| word!(control, controller_pid).get())
}

/// Whether a controller runs that could signal the current process.
#[inline(always)]
pub fn controller_is_watching() -> bool {
    controller() != 0 && current() != 0
}

/// Makes sure that the controller's death will be noticed, if it is the current task.
#[inline(always)]
pub fn note_controller() {
    if Task::current().thread_id() == Some(current_pid()) && controller() == current().into() {
        keep_for_exit();
    }
}
