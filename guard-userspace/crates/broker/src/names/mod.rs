//! Host name rules. The resolver, a service without privileges, speaks DNS. It asks here whether a
//! name may be looked up, and has the name's addresses admitted in the kernel before it replies.
//!
//! | part | job |
//! |---|---|
//! | `rules`, `ports`, `approvals` | what the layers say about a name on each port; no I/O |
//! | `search` | one event for one look-up, however many queries it takes |
//! | `visits` | the same for a connection that has reached the gateway, and for its requests |
//! | `admissions`, `claims`, `hosts` | which names led to which addresses, kept equal to the kernel's map |
//! | `sockets` | each scope's port, which outlives the resolver's process |
//! | `scopes`, `lookup` | all of these together, behind [`Names`] |
//! | `owner` | the real map, and names in events |
#![forbid(unsafe_code)]

mod admissions;
mod approvals;
mod claims;
mod hosts;
mod lookup;
mod owner;
mod ports;
mod rules;
mod scopes;
mod search;
mod sockets;
#[cfg(test)]
mod tests;
mod visits;

use guard_protocol::dns_limits as limits;

#[cfg(test)]
use self::admissions::Admissions;
pub use self::owner::HostNames;
pub use self::rules::{Approval, Blame, Objection, Rules};
pub use self::scopes::{Host, Names};
pub use self::sockets::{Sockets, assign};
pub use self::visits::{Routing, Visit};
use crate::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScopeId {
    pub serial: u32,
    /// The serial of the agent that it is, or is below.
    pub agent: u32,
}

/// A time on the kernel's boot clock, in nanoseconds.
pub type BootTime = u64;

fn now() -> BootTime {
    guard_enforcer::boot_time().as_nanos() as u64
}

fn after(time: BootTime, wait: std::time::Duration) -> BootTime {
    time.saturating_add(wait.as_nanos().try_into().unwrap_or(BootTime::MAX))
}
