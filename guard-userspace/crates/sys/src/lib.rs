//! The parts of Linux that agent-guard asks about: cgroups, processes, users and mounts.

pub mod cgroup;
#[cfg(test)]
#[path = "../../seeded.rs"]
mod fuzz;
pub mod memory;
pub mod mountinfo;
pub mod paths;
pub mod process;
pub mod subordinate;
pub mod users;
pub mod watched;
