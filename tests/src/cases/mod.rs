//! The cases, by subject. Each is named after the promise that it checks.

mod ask;
mod commands;
mod differential;
mod harness;
mod learn;
mod names;
mod rig;
mod subagents;
mod work;
