//! The one place where a ruling becomes a verdict, is counted and is reported.

use aya_ebpf::Global;
use guard_common::maps::{Binding, GrantKey, Tally};
use guard_common::report::flag;
use guard_common::verdict::{CEILING, FLOOR, Layers, Op, Verdict, overridden};

use crate::case::{Case, Outcome, manner};
use crate::kernel::{Task, global, now, opaque};
use crate::launch;
use crate::maps::{GRANTS, TALLIES, Word, lookup};
use crate::report::report;
use crate::scope::Subject;

/// Set by `daemon --debug`. Otherwise the verifier removes the logging as dead code.
#[unsafe(no_mangle)]
static DEBUG: Global<u32> = Global::new(0);

/// The layers that aren't in audit mode now.
#[inline(always)]
pub fn enforcing(subject: Subject, binding: Binding) -> Layers {
    match subject.override_until() {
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
fn is_granted(case: &mut Case, subject: Subject) -> bool {
    let key = GrantKey { agent: subject.agent(), number: case.grant, op: case.op.into() };
    let Some(grant) = lookup(&GRANTS, &key).filter(|grant| now() < grant.expires) else {
        return false;
    };
    if grant.once == 0 || case.manner & manner::FIRST_OF_TWO != 0 {
        return true;
    }
    // Of two racing users, only one removes the entry.
    if GRANTS.remove(&key).is_err() {
        return false;
    }
    case.flags |= flag::GRANT_USED;
    case.detail = case.grant;
    report(case);
    true
}

#[inline(always)]
fn count(case: &Case, subject: Subject) -> Option<()> {
    let tally = TALLIES.get_ptr_mut(subject.fixed().agent_slot)?;
    let index = opaque(Tally::index(subject.fixed().depth != 0, case.op, case.verdict) as u64);
    (index < Tally::COUNTERS as u64)
        .then(|| Word(tally.cast::<u64>().wrapping_add(index as usize)).increment())
}

/// Gives the case its verdict, and leaves in `ruling.deny` the layers that caused it.
#[inline(always)]
fn judge(case: &mut Case, subject: Subject) -> Verdict {
    let enforcing = enforcing(subject, case.binding);
    if case.manner & manner::ASK_LATER != 0 {
        case.ruling.ask = 0;
    }
    let (verdict, layers) = case.ruling.verdict(enforcing);
    case.verdict = verdict as u8;
    case.ruling.deny = layers;
    let approvable = verdict == Verdict::Ask && layers & (FLOOR | CEILING) == 0 && case.grant != 0;
    if verdict == Verdict::Allow || is_exempt() || (approvable && is_granted(case, subject)) {
        case.verdict = Verdict::Allow as u8;
        return Verdict::Allow;
    }
    verdict
}

global! {
    /// Returns an [`Outcome`]. Clears `flag::HELD` if nobody will hear of the case.
    guard_decide as pub fn decide(case: &mut Case) -> i64, or Outcome::EACCES.0, {
        let Some(subject) = Subject::at(case.slot) else { return Outcome::EACCES.0 };
        let verdict = judge(case, subject);
        if verdict == Verdict::Allow {
            return Outcome::ALLOW.0;
        }
        if case.manner & manner::FOR_EXEC != 0 && verdict != Verdict::Ask && case.op == Op::Read as u8 {
            case.op = Op::Exec as u8;
        }
        // In audit mode both hooks of one call object, and one event is enough.
        let repeated = verdict == Verdict::WouldDeny
            && case.manner & (manner::FIRST_OF_TWO | manner::FOR_EXEC) != 0;
        if case.manner & manner::QUIET == 0 && !repeated {
            count(case, subject);
            if report(case) == 0 {
                case.flags &= !flag::HELD;
            }
        }
        if DEBUG.load() != 0 {
            log(case);
        }
        if verdict == Verdict::WouldDeny { Outcome::ALLOW.0 } else { Outcome::EACCES.0 }
    }
}

global! {
    guard_log as fn log(case: &mut Case) -> u32, or 0, {
        let (slot, op, reason, detail) = (case.slot, case.op, case.reason, case.detail);
        aya_log_ebpf::debug!((), "slot {} op {} reason {} detail {}", slot, op, reason, detail);
        0
    }
}
