//! agent-guard's user side: the policy compiler, the controller and the command line.

pub mod approvals;
pub mod cli;
pub mod dns;
pub mod events;
pub mod harness;
pub mod learn;
pub mod policy;
pub mod text;
