//! Which processes are an agent's own, and so have its `[private]` rights.
//!
//! The launched process has a mark, and a fork inherits one. A fork loses it by running any file
//! but one of the agent's programs, and nothing in a scope can make a mark. So whatever goes wrong
//! here, such as a full map or a used-up share, leaves a child.

use aya_ebpf::helpers::bpf_get_current_uid_gid;
use guard_common::limits::USER_MARKS;
use guard_common::maps::mark_request;
use guard_common::table::{State, Table, record};

use crate::kernel::{Task, global};
use crate::maps::{BoundTable, MARK_COUNTS, MARKS, Mark, Word, lookup};
use crate::request::AccessRequest;
use crate::scope::ScopeRef;

/// The mark of the process that `task` is a thread of, if it is for this scope's agent.
#[inline(always)]
fn mark_of(scope: ScopeRef, task: Task) -> Option<&'static mut Mark> {
    // SAFETY: the entry stays allocated while this program runs. Only its own exec changes it.
    let mark = unsafe { &mut *MARKS.get_ptr_mut(task.leader()?.0)? };
    (mark.agent == scope.agent()).then_some(mark)
}

global! {
    guard_is_own as fn is_current_own(slot: &mut u32) -> u32, or 0, {
        let scope = ScopeRef::at(*slot).filter(|scope| scope.fixed().depth == 0);
        u32::from(scope.is_some_and(|scope| mark_of(scope, Task::current()).is_some()))
    }
}

/// Whether the current process is the agent's own. None in a subagent is.
#[inline(always)]
pub fn is_own(mut slot: u32) -> bool {
    is_current_own(&mut slot) != 0
}

/// Whether the current process is a child, and `target` has rights that it lacks.
#[inline(always)]
pub fn is_shielded(scope: ScopeRef, target: Task) -> bool {
    let flags = BoundTable::of(scope.binding()).and_then(|it| it.field(State::ROOT, record::FLAGS));
    flags.is_none_or(|flags| flags & record::SHIELDED != 0)
        && mark_of(scope, target).is_some()
        && !is_own(scope.slot)
}

/// Account 0 has no count.
#[inline(always)]
fn count_of(account: u16) -> Option<Word> {
    MARK_COUNTS.get_ptr_mut(u32::from(account.checked_sub(1)?)).map(Word)
}

#[inline(always)]
fn count(account: u16, change: i64) {
    if let Some(count) = count_of(account) {
        count.add(change);
    }
}

/// `None` if there was no room.
#[inline(always)]
fn store(task: Task, mark: &Mark) -> Option<()> {
    let replaced = lookup(&MARKS, &task.0).map_or(0, |old| old.account);
    MARKS.insert(task.0, mark, 0).ok()?;
    count(mark.account, 1);
    count(replaced, -1);
    Some(())
}

/// Returns whether there was room.
#[inline(always)]
pub fn set(scope: ScopeRef, task: Task, launched: bool) -> bool {
    let launched = launched.into();
    store(task, &Mark { agent: scope.agent(), launched, runs_program: 0, account: 0 }).is_some()
}

#[inline(always)]
pub fn forget(task: Task) {
    if let Some(mark) = lookup(&MARKS, &task.0)
        && MARKS.remove(task.0).is_ok()
    {
        count(mark.account, -1);
    }
}

/// Called for a new process, and not for a new thread.
#[inline(always)]
pub fn pass_on(scope: ScopeRef, child: Task) {
    if is_own(scope.slot) {
        let account = (bpf_get_current_uid_gid() as u32 % Mark::ACCOUNTS + 1) as u16;
        if count_of(account).is_some_and(|count| count.get() < USER_MARKS) {
            store(child, &Mark { agent: scope.agent(), launched: 0, runs_program: 0, account });
        }
    }
}

/// Carries out one of root's `mark_request`s. Returns whether `target` is then the agent's own.
#[inline(always)]
pub fn serve(request: u32, scope: ScopeRef, target: Task) -> Option<bool> {
    Some(
        scope.fixed().depth == 0
            && match request {
                mark_request::QUERY => mark_of(scope, target).is_some(),
                _ => set(scope, target.leader()?, request == mark_request::LAUNCHED),
            },
    )
}

#[inline(always)]
fn is_program(request: &AccessRequest) -> Option<bool> {
    let flags =
        BoundTable::of(request.binding)?.field(request.path_state.state()?, record::FLAGS)?;
    Some(flags & record::PROGRAM != 0)
}

global! {
    /// Notes what the current process is about to run. It keeps its mark as long as it has the
    /// agent's memory, or another child could read that.
    guard_begin_exec as pub fn begin_exec(request: &mut AccessRequest) -> u32, or 0, {
        let task = Task::current();
        if let Some(mark) = ScopeRef::at(request.slot).and_then(|scope| mark_of(scope, task)) {
            mark.runs_program = (is_program(request) == Some(true)).into();
            // A thread that execs becomes the main task.
            if task.leader().is_some_and(|leader| leader.0 != task.0) {
                store(task, mark);
            }
        }
        0
    }
}

/// Called once the current process has its new memory, and before it runs.
#[inline(always)]
pub fn finish_exec() {
    let task = Task::current();
    // SAFETY: as in `mark_of`.
    let Some(mark) = MARKS.get_ptr_mut(task.0).map(|mark| unsafe { &mut *mark }) else { return };
    if mark.launched | mark.runs_program == 0 {
        // No agent has serial 0, so the mark is void even if its removal fails.
        mark.agent = 0;
        forget(task);
    }
}
