//! The births, moves and deaths of tasks, files, directories and filesystems.

use guard_common::report::Reason;

use super::{guarded, hook};
use crate::filesystem::mark_case_folding;
use crate::held_files::{self, Use};
use crate::kernel::{Dentry, Inode, S_IFREG, SuperBlock, Task, global};
use crate::locate::locate;
use crate::maps::{CONTROL, EXECS, FILESYSTEMS, HELD, lookup, word};
use crate::notes::{self, Subject};
use crate::request::{AccessRequest, Outcome};
use crate::scope::{Membership, ScopeRef};
use crate::standing::has_own_rules;
use crate::{directories, launch, marks, pids, writers};

hook! {
    fn task_alloc(arguments) {
        const CLONE_THREAD: u64 = 1 << 16;
        const CLONE_INTO_CGROUP: u64 = 1 << 33;
        let child = Task(arguments.get(0));
        if launch::pass_on(child) {
            Outcome::ALLOW
        } else {
            guarded(|scope| {
                // An earlier task at this address must leave no exemption behind.
                launch::forget(child);
                marks::forget(child);
                if arguments.get(1) & CLONE_INTO_CGROUP == 0 {
                    if arguments.get(1) & CLONE_THREAD == 0 {
                        marks::pass_on(scope, child);
                    }
                    return Some(Outcome::ALLOW);
                }
                Some(AccessRequest::floor(scope, Reason::Cgroup, 0).refuse())
            })
        }
    }
}

#[inline(always)]
fn forget(task: Task) -> Option<()> {
    launch::forget(task);
    marks::forget(task);
    let _ = EXECS.remove(task.0);
    let id = pids::take_at_exit(task)?;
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

hook! {
    /// The kernel calls this for each line of mountinfo, which the controller reads again after it
    /// has given a filesystem its key.
    fn sb_show_options(arguments) {
        mark_case_folding(SuperBlock(arguments.get(1)));
        Outcome::ALLOW
    }
}

hook! {
    /// For an exchange it runs once for each side.
    fn inode_rename(arguments) {
        if Dentry(arguments.get(1)).load_is_directory() {
            directories::note_rename(Inode(arguments.get(0)), Dentry(arguments.get(1)).inode());
        }
        Outcome::ALLOW
    }
}

hook! {
    fn inode_free_security(arguments) {
        let inode = Inode(arguments.get(0));
        if inode.load_is_directory() {
            directories::note_free(inode);
        } else if inode.load_kind() == S_IFREG {
            writers::end(inode);
        }
        if notes::ends_with(inode) {
            notes::end(&mut { inode });
            if held_files::may_be_held(inode) {
                held_files::forget(&mut Use::new(Dentry::NONE, inode, 0));
            }
        }
        Outcome::ALLOW
    }
}

hook! {
    /// The only hook that sees every kind of new file with its inode.
    fn d_instantiate(arguments) {
        let (name, inode) = (Dentry(arguments.get(0)), Inode(arguments.get(1)));
        if inode != Inode::NONE
            && notes::is_new(name, inode)
            && let Some(scope) = Membership::current().guarded()
        {
            let (binding, is_directory) = (scope.binding(), inode.load_is_directory());
            let path_state = locate(binding, name, is_directory);
            if has_own_rules(binding, path_state) {
                notes::make(&mut Subject::new(name, inode));
            }
            // Its name was judged a moment ago, so if it has none now, that may have been reviewed.
            // An open is judged again.
            let is_lost =
                path_state.reason() == Reason::Unsettled as u8 && !Task::current().is_opening();
            if !is_directory
                && (is_lost || held_files::is_reviewed(binding, path_state, inode.load_kind() == S_IFREG))
            {
                hold_new(&mut [scope.slot.into(), name.0, inode.0]);
            }
        }
        Outcome::ALLOW
    }
}

global! {
    guard_hold_new as fn hold_new(file: &mut [u64; 3]) -> u32, or 0, {
        let Some(scope) = ScopeRef::at(file[0] as u32) else { return 0 };
        let mut request = AccessRequest::floor(scope, Reason::Policy, 0).on_file(Dentry(file[1]), false);
        request.text = file[2];
        held_files::at_birth(&mut request);
        0
    }
}
