//! Makes the disk fail from some step on, for the current thread.

use std::cell::Cell;
use std::io;

use crate::disk::Needs;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Nothing more reaches the disk, not even a clean-up.
    Crash,
    Full,
}

thread_local! {
    /// The fault, the steps before it, and whether it has struck.
    static PLANNED: Cell<Option<(Fault, usize, bool)>> = const { Cell::new(None) };
}

pub fn step(needs: Needs) -> io::Result<()> {
    match PLANNED.get() {
        Some((fault, 0, _)) if fault == Fault::Crash || needs == Needs::Room => {
            PLANNED.set(Some((fault, 0, true)));
            return Err(io::ErrorKind::StorageFull.into());
        }
        Some((fault, left, struck)) => PLANNED.set(Some((fault, left.saturating_sub(1), struck))),
        None => {}
    }
    Ok(())
}

/// Runs `work` with a fault after that many steps. Returns whether it got so far.
pub fn with<T>(fault: Fault, steps: usize, work: impl FnOnce() -> T) -> bool {
    PLANNED.set(Some((fault, steps, false)));
    work();
    PLANNED.take().is_some_and(|(.., struck)| struck)
}
