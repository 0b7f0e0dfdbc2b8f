//! Running files and commands.

use guard_common::report::Reason;
use guard_common::verdict::{Op, Right, Ruling};

use super::file::require;
use super::{guarded, hook, in_scope};
use crate::command;
use crate::kernel::{Binprm, Dentry, File, Task, global, offset, read};
use crate::launch;
use crate::locate::locate;
use crate::maps::EXECS;
use crate::maps::Exec;
use crate::marks;
use crate::request::{AccessRequest, Outcome, options, right};
use crate::required;
use crate::scope::ScopeRef;
use crate::walk::walk;

const PROT_EXEC: u64 = 4;

/// Leaves for `bprm_committed_creds` what it can't see: the script, and who asks.
#[inline(always)]
fn note(bprm: Binprm, ruling: Ruling) -> Option<()> {
    let task = Task::current();
    let mut exec = Exec::new(bprm.file()?.dentry()?, bprm.argc()?, ruling);
    if bprm.filename()? != bprm.interpreter()? && exec.update_from(task) {
        let (old, ask) = (exec.interpreters, exec.interpreters.ask | ruling.ask);
        let hard = old.ask & !old.soft | ruling.ask & !ruling.soft;
        exec.interpreters = Ruling { ask, soft: ask & !hard, ..old };
    }
    EXECS.insert(task.0, exec, 0).ok()
}

global! {
    /// Returns 0 if there is no room. `request.text` is the `linux_binprm`.
    guard_note as fn note_exec(request: &mut AccessRequest) -> u32, or 0, {
        u32::from(note(Binprm(request.text), request.ruling).is_some())
    }
}

hook! {
    /// Runs for the file that was named, and again for each interpreter.
    fn bprm_check_security(arguments) {
        let bprm = Binprm(arguments.get(0));
        launch::advance(bprm);
        required::judge(bprm).and_then(|| guarded(|scope| {
            let (binding, file) = (scope.binding(), bprm.load_file()?.load_dentry()?);
            let path_state = locate(binding, file, false);
            let mut request = AccessRequest::new(scope, binding, Op::Exec, Reason::Internal).on_file(file, false);
            request.options = options::ASK_LATER;
            request.text = bprm.0;
            request.consult(path_state, right(Right::Exec));
            if bprm.filename()? == bprm.interpreter()? {
                marks::begin_exec(&mut request);
            }
            (note_exec(&mut request) != 0).then(|| request.decide())
        }))
    }
}

hook! {
    fn bprm_committed_creds(arguments) {
        in_scope(|scope| {
            launch::mark_service(scope);
            // The command is the deed of the process that started it, as the exec was.
            let goes_on = command::judge(scope, Binprm(arguments.get(0)));
            marks::finish_exec();
            if goes_on {
                launch::await_mounts(scope);
            }
            Some(Outcome::ALLOW)
        });
        Outcome::ALLOW
    }
}

hook! {
    /// Keeps the dynamic loader from running what `deny.exec` names.
    fn mmap_file(arguments) {
        let file = arguments.get(0);
        // New verifiers demand the first test, and old ones drop it.
        if file == 0 || arguments.get(2) & PROT_EXEC == 0 || arguments.opaque_first() == Some(0) {
            Outcome::ALLOW
        } else {
            in_scope(|scope| {
                Some(require(scope, File(file).load_dentry()?, false, right(Right::Map), 0))
            })
        }
    }
}

#[inline(always)]
fn make_executable(scope: ScopeRef, file: Dentry) -> Outcome {
    let binding = scope.binding();
    let path_state = walk(binding, file, false);
    if path_state.is_clear(right(Right::Map)) {
        return Outcome::ALLOW;
    }
    AccessRequest::new(scope, binding, Op::Exec, Reason::Internal)
        .on_file(file, false)
        .consult(path_state, right(Right::Map))
        .decide()
}

hook! {
    fn file_mprotect(arguments) {
        if arguments.get(2) & PROT_EXEC == 0 {
            Outcome::ALLOW
        } else {
            in_scope(|scope| match read(arguments.get(0) + offset!(vma_file))? {
                0 => Some(Outcome::ALLOW),
                file => Some(make_executable(scope, File(file).dentry()?)),
            })
        }
    }
}
