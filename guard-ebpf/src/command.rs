//! Judges a command's words once they are in place, and holds or kills the process.

use guard_common::maps::{Binding, Hold};
use guard_common::report::{Reason, flag};
use guard_common::table::{State, Table, tag};
use guard_common::verdict::{Layers, Op, Right, Ruling, Verdict};

use crate::decide::{enforcing, is_exempt};
use crate::feed::Feed;
use crate::kernel::{Binprm, Dentry, SIGKILL, SIGSTOP, Task, global, signal};
use crate::maps::{BoundTable, EXECS, Exec, HELD, lookup};
use crate::pids;
use crate::request::{AccessRequest, Outcome, options};
use crate::scope::{Membership, ScopeRef};

impl Exec {
    #[inline(always)]
    pub fn new(program: Dentry, argc: u32, own: Ruling) -> Self {
        Self { program, argc: argc.into(), own, interpreters: Ruling::default() }
    }

    /// Becomes the note left for `task`, and returns whether there is one. An `Option<Exec>` would
    /// have the compiler copy uninitialised stack, which older verifiers refuse.
    #[inline(always)]
    pub fn update_from(&mut self, task: Task) -> bool {
        let Some(note) = EXECS.get_ptr(task.0) else { return false };
        // SAFETY: the entry stays allocated while this program runs.
        *self = unsafe { *note };
        true
    }
}

/// The layers that still ask, after `allow.command` has settled the defaults of `layers`.
#[inline(always)]
fn asking(ruling: Ruling, layers: Layers) -> Layers {
    ruling.settled_by(layers).ask
}

/// One way to spell a command.
#[repr(C)]
struct Words {
    binding: Binding,
    exec: Binprm,
    name: u64,
    start: State,
    /// The index in `argv` of the first argument.
    first: u32,
}

impl Words {
    #[inline(always)]
    fn ruling(&self) -> Option<u64> {
        let named = Feed::string(self.binding, self.start, self.name).run()?;
        let (address, count) = (self.exec.arguments()?, self.exec.argc()?);
        let state = Feed::arguments(self.binding, named, address, self.first, count).run()?;
        BoundTable::of(self.binding)?.field(state, Right::Exec as u32)
    }

    /// What the rules say under either of a program's names, as a [`Ruling`]'s cell.
    #[inline(always)]
    fn under(&mut self, invoked: u64, resolved: Dentry, first: u32) -> Option<u64> {
        self.first = first;
        self.name = invoked;
        let ruling = rule_on(self);
        self.name = resolved.name()?;
        Some(ruling | rule_on(self))
    }
}

global! {
    guard_rule_on as fn rule_on(words: &mut Words) -> u64, or Ruling::FLOOR.to_cell(), {
        words.ruling().unwrap_or(Ruling::FLOOR.to_cell())
    }
}

/// Fills in the request's ruling and op. `request.text` is the `linux_binprm`.
#[inline(always)]
fn evaluate(request: &mut AccessRequest) -> Option<()> {
    let (task, bprm) = (Task::current(), Binprm(request.text));
    let (running, argc) = (bprm.file()?.dentry()?, bprm.argc()?);
    // There is no note if the cgroup became guarded in the middle of this exec.
    let mut exec = Exec::new(running, argc, Ruling::default());
    exec.update_from(task);
    let _ = EXECS.remove(task.0);
    request.file = exec.program;
    request.detail = (argc + 1).saturating_sub(exec.argc as u32);

    let piped = task.reads_from_pipe()?;
    request.flags |= if piped { flag::PIPED } else { 0 };
    let tag = if piped { tag::PIPED_COMMAND } else { tag::COMMAND };
    let start = BoundTable::of(request.binding)?.step(State::ROOT, tag)?;
    let mut words = Words { binding: request.binding, exec: bprm, name: 0, start, first: 0 };
    let own = words.under(bprm.filename()?, exec.program, request.detail)?;
    let scripted = exec.program != running;
    let all = own | if scripted { words.under(bprm.interpreter()?, running, 1)? } else { 0 };
    let (own, all) = (Ruling::from_cell(own), Ruling::from_cell(all));

    // An allowed script brings its interpreter along; an allowed interpreter vouches for no script.
    let ask = all.ask | asking(exec.own, own.settles) | asking(exec.interpreters, all.settles);
    request.ruling = Ruling { deny: all.deny, ask, soft: 0, settles: 0 };
    request.op = if all.objectors() != 0 { Op::Command } else { Op::Exec } as u8;
    request.options |= if all.soft != 0 { options::RECORDED } else { 0 };
    if all.deny & Ruling::FLOOR.deny == 0 {
        request.reason = Reason::Policy as u8;
    }
    Some(())
}

global! {
    guard_evaluate as fn evaluate_command(request: &mut AccessRequest) -> u32, or 0, {
        u32::from(evaluate(request).is_some())
    }
}

/// Why the current process can't wait for an answer, if it can't.
#[inline(always)]
fn obstacle() -> Option<Reason> {
    if !pids::controller_is_watching() {
        return Some(Reason::NoController);
    }
    // An agent's tracer could rewrite the process after a person has looked at it. An unguarded one
    // is the run's listener, or the person's own.
    let task = Task::current();
    let is_unguarded = |tracer| matches!(Membership::of_task(tracer), Membership::Unguarded);
    let can_wait = task.is_traced() == Some(false) || task.parent().is_some_and(is_unguarded);
    (!can_wait).then_some(Reason::Traced)
}

/// Takes every right from the current process. Returns whether that worked.
#[inline(always)]
fn take_rights(scope: ScopeRef) -> bool {
    scope.holds().set(1);
    let hold = Hold { task: Task::current().0, scope: scope.fixed().serial.into() };
    pids::keep_for_exit().is_some_and(|pid| HELD.insert(pid, hold, 0).is_ok())
}

/// The exec can no longer fail, so a refusal is a signal, which lands before the first instruction.
/// Returns whether the process may go on.
#[inline(always)]
pub fn judge(scope: ScopeRef, bprm: Binprm) -> bool {
    let mut request = AccessRequest::new(scope, scope.binding(), Op::Command, Reason::Internal);
    request.text = bprm.0;
    request.flags = flag::COMMAND;
    evaluate_command(&mut request);
    if request.ruling.objectors() == 0 || is_exempt() {
        request.record();
        return true;
    }
    if request.ruling.verdict(enforcing(scope, request.binding)).0 == Verdict::Ask {
        // The rights go and the stop is sent before the controller hears of it, or its answer
        // could come first. SIGCONT or a tracer can wake the process, but it can do nothing.
        let obstacle = obstacle()
            .or_else(|| (!(take_rights(scope) && signal(SIGSTOP))).then_some(Reason::Internal));
        match obstacle {
            None => request.flags |= flag::HELD,
            Some(reason) => {
                request.reason = reason as u8;
                request.ruling.deny |= request.ruling.ask;
            }
        }
    }
    let was_held = request.flags & flag::HELD != 0;
    let refused = request.decide() != Outcome::ALLOW;
    let is_held = request.flags & flag::HELD != 0 && request.verdict == Verdict::Ask as u8;
    if (refused || was_held) && !is_held && !signal(SIGKILL) {
        take_rights(scope);
    }
    !refused && !was_held
}

/// Kills the current process if it is held and yet running. Returns whether it was.
#[inline(always)]
pub fn stop_if_woken(scope: ScopeRef) -> bool {
    scope.holds().get() != 0 && woken(&mut { scope.slot }) != 0
}

global! {
    guard_woken as fn woken(slot: &mut u32) -> u32, or 1, {
        if lookup(&HELD, &pids::current()).is_none() {
            return 0;
        }
        signal(SIGKILL);
        if let Some(scope) = ScopeRef::at(*slot) {
            AccessRequest::floor(scope, Reason::Woken, 0).refuse();
        }
        1
    }
}
