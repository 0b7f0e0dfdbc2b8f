//! agent-guard's command line, and under their first paths, the library items of its crates.
//!
//! The command line, the policy format, events and metrics are the stable interface.

pub mod cli;
mod embedded;
mod roles;

pub use guard_harness as harness;
pub use guard_policy as policy;
pub use guard_policy::learn;

pub use self::embedded::{approvals, dns};

/// Events: their format, their log and their way to readers.
pub mod events {
    pub use guard_controller::events::{Journal, Log, Snapshot, log_files};
    pub use guard_protocol::events::{Event, RuleRef, Summary, timestamp};
}
