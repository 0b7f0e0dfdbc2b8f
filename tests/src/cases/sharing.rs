//! Several users on one machine, and the administrator's say over all of them.

mod limits;
mod policies;
mod rebuilds;
mod services;

use std::fs;

use crate::support::*;

/// An agent of the second user, in a workspace of its own.
fn neighbour() -> Agent {
    let workspace = format!("{}/work", OTHER.home);
    shell(OTHER, &format!("mkdir -p {workspace}; echo secret >{workspace}/.env")).ran().ok();
    Agent::new(&Scratch { home: OTHER.home.into(), workspace }).called_by(OTHER)
}

/// The second user can start an agent, which is guarded and listed.
#[track_caller]
fn assert_neighbour_is_served() {
    let agent = neighbour();
    let mut probe = agent.probe();
    probe.is_denied(&Call::Read(format!("{}/.env", agent.workspace)));
    guard(OTHER, &["status"]).ok().says(&agent.id);
    probe.finish();
    assert_eq!(agent.events().len(), 1);
}

/// The pids of the processes with this name.
fn pids(name: &str) -> Vec<u32> {
    shell(ROOT, &format!("pgrep -x {name}"))
        .ran()
        .stdout
        .lines()
        .map(|pid| pid.parse().unwrap())
        .collect()
}

/// A policy of `count` rules whose wildcards multiply the automaton's states.
fn wildcards(count: usize) -> String {
    let word = |n: usize| format!("{:06x}", (n + 1).wrapping_mul(0x9e37_79b9) & 0xff_ffff);
    format!("[deny]\nread = {:?}", Vec::from_iter((0..count).map(|n| format!("**/*{}*", word(n)))))
}
