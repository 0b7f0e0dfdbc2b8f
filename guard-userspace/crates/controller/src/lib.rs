//! The part of agent-guard that runs as root: programs and maps, scopes, tables, approvals and the
//! log.

pub mod approvals;
mod control;
pub mod controller;
mod coverage;
pub mod daemon;
pub mod dns;
pub mod events;
#[cfg(test)]
#[path = "../../seeded.rs"]
mod fuzz;
pub mod kernel;
mod metrics;
mod readiness;
