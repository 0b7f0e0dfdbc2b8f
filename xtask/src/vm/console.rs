//! What a guest's kernel said before the guest ended.

use std::fmt;

use crate::host;

/// Marks the line that names a kernel's first fault.
const FIRST_FAULT: &str = " [#1]";

/// The error of a guest that ended before its script did.
#[derive(Debug)]
pub struct Death(pub String);

impl Death {
    /// Whether the kernel ran into a breakpoint. It sets one for a moment whenever it patches its
    /// own code, and QEMU with a thread for each CPU may go on running the code of that moment.
    pub fn is_stale_breakpoint(&self) -> bool {
        let fault = self.0.lines().find(|line| line.contains(FIRST_FAULT));
        fault.is_some_and(|line| line.contains(" int3: "))
    }
}

impl fmt::Display for Death {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the guest died\n{}", excerpt(&self.0))
    }
}

impl std::error::Error for Death {}

/// A screen of the console: the first fault with what led to it, or else the end.
pub(super) fn excerpt(console: &str) -> String {
    let lines: Vec<_> = console.lines().collect();
    let fault = lines.iter().position(|line| line.contains(FIRST_FAULT));
    let end = fault.map_or(lines.len(), |index| lines.len().min(index + 32));
    host::tail(lines[..end].join("\n").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_breakpoint_as_the_first_fault_is_blamed_on_the_emulator() {
        for (console, stale) in [
            ("[ 1.3] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI", true),
            ("[ 4.8] int3: 0000 [#1] PREEMPT SMP NOPTI", true),
            ("[ 9.1] Oops: 0002 [#1] PREEMPT SMP\n[ 9.2] int3: 0000 [#2] PREEMPT SMP", false),
            ("[ 9.1] Kernel panic - not syncing: Attempted to kill init!", false),
            ("", false),
        ] {
            assert_eq!(Death(console.into()).is_stale_breakpoint(), stale, "{console}");
        }
    }

    #[test]
    fn a_long_trace_does_not_push_its_cause_off_the_screen() {
        let (before, trace) = ("earlier\n".repeat(100), "frame\n".repeat(100));
        let console = format!("{before}BUG: NULL pointer\nOops: 0002 [#1] SMP\n{trace}");
        assert!(excerpt(&console).contains("BUG: NULL pointer\nOops: 0002 [#1] SMP\nframe"));
        assert!(excerpt(&format!("{before}last words")).ends_with("last words"));
    }
}
