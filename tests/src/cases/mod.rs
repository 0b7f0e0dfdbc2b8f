//! The cases, by subject. Each is named after the promise that it checks.

mod ask;
mod attach;
mod callers;
mod commands;
mod cpython;
mod differential;
mod exec;
mod floods;
mod floor;
mod harness;
mod learn;
mod lifetime;
mod mounts;
mod moves;
mod names;
mod network;
mod operations;
mod paths;
mod reporting;
mod rig;
mod run;
mod subagents;
mod work;
