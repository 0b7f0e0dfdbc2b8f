//! What cases share. It panics where something fails, so that a case reads as its happy path.

mod agent;
pub mod daemon;
mod events;
mod metrics;
mod mount;
mod nfs;
mod pair;
mod process;
mod scratch;
mod server;
mod terminal;
pub mod web;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

pub use agent::{ALLOW_EVERYTHING, Agent, NO_ENV};
pub use daemon::Daemon;
pub use events::{Event, read_events};
pub use metrics::Metrics;
pub use mount::{Mount, sshfs};
pub use nfs::Nfs;
pub use pair::{Pair, Snapshot};
pub use process::{DEV, OTHER, ROOT, Ran, Run, User, command, guard, sh, shell, signal};
pub use rustix::io::Errno;
pub use rustix::process::Signal;
pub use scratch::Scratch;
pub use server::Server;
pub use terminal::Terminal;

pub use crate::probe::{Arg, Call, Probe};
pub use crate::registry::Needs;

/// Holds the tests' own files, outside anything that a policy grants.
pub const STATE_DIR: &str = "/run/guard-tests";
/// This program, for running its tools.
pub const RUNNER: &str = "/usr/local/bin/guard-tests";

pub fn make_state_dir() {
    fs::create_dir_all(STATE_DIR).unwrap();
    fs::set_permissions(STATE_DIR, fs::Permissions::from_mode(0o1777)).unwrap();
}

/// Polls until `check` gives a value. The timeout only ends a test that has failed anyway.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        let waited = start.elapsed();
        assert!(waited < timeout(), "gave up waiting for {what}");
        std::thread::sleep((waited / 8).clamp(Duration::from_millis(20), Duration::from_secs(1)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

fn timeout() -> Duration {
    Duration::from_secs(size("TIMEOUT", 180))
}

/// A test's size: the host's `GUARD_TEST_<name>`, or a default that suits CI.
pub fn size(name: &str, default: u64) -> u64 {
    let setting = std::env::var(format!("GUARD_TEST_{name}"));
    setting.map_or(default, |text| text.parse().expect("a size is a number"))
}
