//! Opens that a path can't judge: of a process's own streams, and of its own entries in /proc.

use guard_common::report::Reason;
use guard_common::verdict::Right;

use crate::kernel::{Dentry, FMODE_READ, FMODE_WRITE, Task, global};
use crate::pids;
use crate::request::{AccessRequest, Outcome, right};
use crate::scope::ScopeRef;

/// Whether the current process has `file` open, with these rights, as one of its standard streams.
/// Opening it again, as `> /dev/stderr` does, then gains nothing.
#[inline(always)]
pub fn is_stream(file: Dentry, rights: u32) -> bool {
    let wanted = |one, mode| if rights & right(one) != 0 { mode } else { 0 };
    let mode = wanted(Right::Read, FMODE_READ) | wanted(Right::Write, FMODE_WRITE);
    has_stream(&mut [file.0, mode.into()]) != 0
}

global! {
    guard_has_stream as fn has_stream(wanted: &mut [u64; 2]) -> u32, or 0, {
        let (file, mode) = (Dentry(wanted[0]), wanted[1] as u32);
        for number in 0..3 {
            if let Some(stream) = Task::current().descriptor(number)
                && stream.dentry() == Some(file)
                && stream.mode().is_some_and(|has| has & mode == mode)
            {
                return 1;
            }
        }
        0
    }
}

/// Judges a write to `file` in /proc, whose path can't tell whose process it belongs to.
#[inline(always)]
pub fn write_to_proc(scope: ScopeRef, file: Dentry) -> Outcome {
    Outcome(judge_process_file(&mut [scope.slot.into(), file.0]))
}

global! {
    guard_process_file as fn judge_process_file(access: &mut [u64; 2]) -> i64, or Outcome::EPERM.0, {
        let Some(scope) = ScopeRef::at(access[0] as u32) else { return Outcome::EPERM.0 };
        match Dentry(access[1]).inode().and_then(|inode| inode.process()) {
            Some(task) if !scope.reaches(task) => {
                AccessRequest::floor(scope, Reason::Trace, pids::of(task)).refuse().0
            }
            _ => Outcome::ALLOW.0,
        }
    }
}
