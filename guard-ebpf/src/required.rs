//! Programs that may start only under an enforced policy: `[require]`.
//!
//! Slot 0 is no scope's. Its binding, if it has one, is of a table that denies running them.

use guard_common::report::Reason;
use guard_common::table::Table;
use guard_common::verdict::{AGENT_LAYER, FLOOR, Layers, Right, Ruling, Verdict};

use crate::kernel::{Binprm, Dentry, Task, global};
use crate::maps::BoundTable;
use crate::report::report;
use crate::request::{AccessRequest, Outcome, right};
use crate::scope::{Membership, ScopeRef};
use crate::walk::walk;

const POLICY: Layers = 1 << AGENT_LAYER;

#[inline(always)]
pub fn judge(bprm: Binprm) -> Outcome {
    match ScopeRef::at(0) {
        Some(machine) if machine.binding().0 != 0 => Outcome(check(&mut { bprm.0 })),
        _ => Outcome::ALLOW,
    }
}

/// This runs for every program of the machine, so unlike an agent's, one that can't be judged starts.
#[inline(always)]
fn is_required(file: Dentry) -> Option<bool> {
    let binding = ScopeRef::at(0)?.binding();
    let path_state = walk(binding, file, false);
    let cell = BoundTable::of(binding)?.field(path_state.state()?, Right::Exec as u32)?;
    // That table denies nothing else. So if an agent's ever took its index, the system would still run.
    let is_ours = path_state.is_clear(right(Right::Delete));
    Some(is_ours && Ruling::from_cell(cell).deny & (FLOOR | POLICY) == POLICY)
}

global! {
    guard_check_required as fn check(bprm: &mut u64) -> i64, or Outcome::ALLOW.0, {
        let mut exec = [0; 2];
        if let Membership::Guarded(scope) = Membership::current() {
            if scope.binding().enforcing() & POLICY != 0 {
                return Outcome::ALLOW.0;
            }
            exec[0] = scope.slot.into();
        }
        match Binprm(*bprm).file().and_then(|it| it.dentry()) {
            Some(file) if is_required(file) == Some(true) => {
                exec[1] = file.0;
                refuse(&mut exec)
            }
            _ => Outcome::ALLOW.0,
        }
    }
}

global! {
    /// Reports the file, for the audited scope at the slot or at 0 for none.
    guard_refuse_required as fn refuse(exec: &mut [u64; 2]) -> i64, or Outcome::ALLOW.0, {
        let (Some(machine), Some(scope)) = (ScopeRef::at(0), ScopeRef::at(exec[0] as u32)) else {
            return Outcome::ALLOW.0;
        };
        let is_enforced = machine.binding().enforcing() != 0;
        let mut request = AccessRequest::floor(scope, Reason::Required, 0).on_file(Dentry(exec[1]), false);
        request.detail = Task::current().terminal().map_or(0, Dentry::inode_number) as u32;
        request.verdict = if is_enforced { Verdict::Deny } else { Verdict::WouldDeny } as u8;
        report(&mut request);
        if is_enforced { Outcome::EPERM.0 } else { Outcome::ALLOW.0 }
    }
}
