//! Host name rules. A scope's DNS comes here, and the addresses of the names that it may use are
//! admitted in the kernel before it hears of them.
//!
//! | part | job |
//! |---|---|
//! | `server`, `peer`, `wire` | a scope's listeners, who is asking, and the messages |
//! | `rules`, `ports`, `consent` | what the layers say about a name on each port; no I/O |
//! | `search` | one event for one look-up, however many queries it takes |
//! | `upstream`, `system` | the machine's own name servers and hosts file |
//! | `ledger`, `journal` | which names led to which addresses, kept equal to the kernel's map |
//! | `resolver`, `lookup` | all of these together, behind [`Resolver`] |
//!
//! Nothing here knows the controller: it supplies a [`Host`] and an [`Admissions`].
#![forbid(unsafe_code)]

mod consent;
mod journal;
mod ledger;
pub mod limits;
mod lookup;
mod peer;
mod ports;
mod resolver;
mod rules;
mod search;
mod server;
mod system;
#[cfg(test)]
mod tests;
mod upstream;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::ledger::Admissions;
pub use self::resolver::{Host, Resolver, ScopeId, Settings};
pub use self::rules::{Approval, Blame, Objection};

/// A time on the kernel's boot clock, in nanoseconds.
pub type BootTime = u64;

fn now() -> BootTime {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn after(time: BootTime, wait: std::time::Duration) -> BootTime {
    time.saturating_add(wait.as_nanos().try_into().unwrap_or(BootTime::MAX))
}

/// One scope's panic must not end DNS for the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
