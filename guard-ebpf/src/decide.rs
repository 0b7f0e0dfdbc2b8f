//! The one place where a ruling becomes a verdict, is counted and is reported.

use aya_ebpf::Global;
use guard_common::maps::{Binding, GrantKey, Tally};
use guard_common::report::flag;
use guard_common::verdict::{APPROVABLE, Layers, Op, Verdict, overridden};

use crate::kernel::{Task, global, now, opaque};
use crate::launch;
use crate::maps::{GRANTS, MORE_TALLIES, TALLIES, Word, lookup};
use crate::marks::is_own;
use crate::report::report;
use crate::request::{AccessRequest, Outcome, options};
use crate::scope::ScopeRef;

/// Set by `daemon --debug`. Otherwise the verifier removes the logging as dead code.
#[unsafe(no_mangle)]
static DEBUG: Global<u32> = Global::new(0);

/// The layers that aren't in audit mode now.
#[inline(always)]
pub fn enforcing(scope: ScopeRef, binding: Binding) -> Layers {
    match scope.override_until() {
        Some(until) if until != 0 && now() < until => overridden(binding.enforcing()),
        _ => binding.enforcing(),
    }
}

/// Whether overlayfs is acting on a backing file, having been judged on the visible one already.
/// It borrows its mounter's credentials less CAP_SYS_RESOURCE, which no unprivileged task can forge.
#[inline(always)]
fn is_overlay_at_work(task: Task) -> Option<bool> {
    const SYS_ADMIN: u64 = 1 << 21;
    const SYS_RESOURCE: u64 = 1 << 24;
    let cred = task.cred()?;
    Some(
        cred != task.real_cred()?
            && cred.effective_capabilities()? & (SYS_ADMIN | SYS_RESOURCE) == SYS_ADMIN
            && cred.namespace()?.is_initial()?
            && !task.is_dumping_core()?,
    )
}

/// Whether the code at work is the kernel's or systemd's, and not the agent's.
#[inline(always)]
pub fn is_exempt() -> bool {
    let task = Task::current();
    launch::is_setting_up(task) || is_overlay_at_work(task) == Some(true)
}

/// Whether a person has approved this. Uses up a once-only approval.
#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take more stack")]
fn is_granted(request: &mut AccessRequest, scope: ScopeRef) -> bool {
    let key = GrantKey { agent: scope.agent(), number: request.grant, op: request.op.into() };
    let Some(grant) = lookup(&GRANTS, &key).filter(|grant| now() < grant.expires) else {
        return false;
    };
    if grant.once == 0 || request.options & options::FIRST_OF_TWO != 0 {
        return true;
    }
    // Of two racing users, only one removes the entry.
    if GRANTS.remove(&key).is_err() {
        return false;
    }
    request.flags |= flag::GRANT_USED;
    request.detail = request.grant;
    report(request);
    true
}

#[inline(always)]
fn count(request: &AccessRequest, scope: ScopeRef) -> Option<()> {
    let slot = scope.fixed().agent_slot;
    let index = opaque(Tally::index(scope.fixed().depth != 0, request.op, request.verdict) as u64);
    let counter = if index < Tally::IN_PLACE as u64 {
        TALLIES.get_ptr_mut(slot)?.cast::<u64>().wrapping_add(index as usize)
    } else {
        let index = opaque(index - Tally::IN_PLACE as u64) as usize;
        // SAFETY: entries of an array are never freed.
        &raw mut *unsafe { &mut *MORE_TALLIES.get_ptr_mut(slot)? }.get_mut(index)?
    };
    Word(counter).increment();
    Some(())
}

/// Gives the request its verdict, and leaves in `ruling.deny` the layers that caused it.
#[inline(always)]
fn judge(request: &mut AccessRequest, scope: ScopeRef) -> Verdict {
    let enforcing = enforcing(scope, request.binding);
    if request.options & options::ASK_LATER != 0 {
        request.ruling.ask = 0;
    }
    let (verdict, layers) = request.ruling.verdict(enforcing);
    request.verdict = verdict as u8;
    request.ruling.deny = layers;
    let approvable = verdict == Verdict::Ask && layers & !APPROVABLE == 0 && request.grant != 0;
    if verdict == Verdict::Allow
        || (request.has_task() && is_exempt())
        || (approvable && is_granted(request, scope))
    {
        request.verdict = Verdict::Allow as u8;
        return Verdict::Allow;
    }
    verdict
}

impl AccessRequest {
    /// Denies by the floor, unless every layer is in audit mode.
    #[inline(always)]
    pub fn refuse(mut self) -> Outcome {
        self.decide().as_error(Outcome::EPERM)
    }

    #[inline(always)]
    pub fn decide(&mut self) -> Outcome {
        Outcome(decide(self))
    }

    /// Sends a record of an operation that goes ahead, if a layer wants one.
    #[inline(always)]
    pub fn record(&mut self) {
        if self.options & (options::RECORDED | options::RECORDED_ELSEWHERE) == options::RECORDED {
            record(self);
        }
    }
}

global! {
    /// Returns an [`Outcome`]. Clears `flag::HELD` if nobody will hear of the request.
    guard_decide as pub fn decide(request: &mut AccessRequest) -> i64, or Outcome::EACCES.0, {
        let Some(scope) = ScopeRef::at(request.slot) else { return Outcome::EACCES.0 };
        let verdict = judge(request, scope);
        if verdict == Verdict::Allow {
            request.record();
            return Outcome::ALLOW.0;
        }
        if request.options & options::FOR_EXEC != 0 && verdict != Verdict::Ask && request.op == Op::Read as u8 {
            request.op = Op::Exec as u8;
        }
        // In audit mode both hooks of one call object, and one event is enough.
        let repeated = verdict == Verdict::WouldDeny
            && request.options & (options::FIRST_OF_TWO | options::FOR_EXEC) != 0;
        if request.options & options::QUIET == 0 && !repeated {
            request.flags |= if request.has_task() && is_own(request.slot) { flag::OWN } else { 0 };
            count(request, scope);
            if report(request) == 0 {
                request.flags &= !flag::HELD;
            }
        }
        if DEBUG.load() != 0 {
            log(request);
        }
        if verdict != Verdict::WouldDeny {
            return Outcome::EACCES.0;
        }
        request.record();
        Outcome::ALLOW.0
    }
}

global! {
    guard_record as fn record(request: &mut AccessRequest) -> u32, or 0, {
        if is_exempt() {
            return 0;
        }
        // An objection in audit mode may have been about another right.
        request.op = if request.rights == 0 { Op::Command as u8 } else { request.first_right() as u8 };
        request.verdict = Verdict::Allow as u8;
        request.flags |= if is_own(request.slot) { flag::OWN } else { 0 };
        report(request)
    }
}

global! {
    guard_log as fn log(request: &mut AccessRequest) -> u32, or 0, {
        let (slot, op, reason, detail) = (request.slot, request.op, request.reason, request.detail);
        aya_log_ebpf::debug!((), "slot {} op {} reason {} detail {}", slot, op, reason, detail);
        0
    }
}
