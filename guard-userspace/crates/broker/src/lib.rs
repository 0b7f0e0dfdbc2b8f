//! The part of the daemon that decides. It serves both sockets, and has no privileges: whatever
//! needs root, it asks of the enforcer. It speaks no HTTP, TLS or DNS, compiles nothing, and follows
//! no user's path on its event loop.
//!
//! Each module uses only those in the rows below its own.
//!
//! | modules | job |
//! |---|---|
//! | `daemon`, `control` | the process, and its two sockets |
//! | `operations` | what takes more than one owner: a launch, a rebuild, a denial's way to an event |
//! | `state` | the owners, side by side |
//! | `activity`, `reports`, `reviews`, `counters`, `offline` | owners that read the scopes; emergency commands |
//! | `scopes` | agents and subagents, their layers and their records on disk |
//! | `policies`, `tables`, `supervisor`, `gateways` | root's policies; compiled ones in the kernel; the services' processes; the agents' gateways |
//! | `workers`, `mounts`, `library`, `approvals`, `names`, `events` | one kind of state each |
//! | `files`, `child`, `shares`, `pacing`, `coverage`, `sync`, `readiness`, `terminals` | limits and plumbing |

mod activity;
pub mod approvals;
mod child;
mod control;
mod counters;
mod coverage;
pub mod daemon;
pub mod events;
mod files;
mod gateways;
pub mod library;
pub mod mounts;
mod names;
pub mod offline;
mod operations;
mod pacing;
mod policies;
mod readiness;
mod reports;
mod reviews;
mod scopes;
mod shares;
mod state;
mod supervisor;
mod sync;
mod tables;
mod terminals;
mod workers;

pub use self::reports::Decoded;
pub use self::scopes::stack::{first_stack, floor};
