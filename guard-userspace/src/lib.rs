//! agent-guard's user side: the policy compiler, the controller and the command line.
//!
//! The command line, the policy format, events and metrics are the stable interface. This library
//! exists for the binary and its tests.

pub mod approvals;
pub mod cli;
pub mod dns;
pub mod events;
pub mod harness;
pub mod learn;
pub mod policy;

mod cgroup;
mod config;
mod control;
mod controller;
mod coverage;
mod daemon;
#[cfg(test)]
mod fuzz;
mod kernel;
mod memory;
mod metrics;
mod mounts;
mod paths;
mod process;
mod readiness;
mod text;
mod users;
