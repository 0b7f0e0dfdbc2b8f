//! Lists the cases, and runs each in a process with a time-out.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::registry::Case;
use crate::support::{self, daemon};

/// What runs on every kernel, and what runs on arm64.
const SMOKE: &[&str] = &["smoke::", "floor::the_newest_system_calls"];
const CORE: &[&str] =
    &["smoke::", "cache::", "exec::", "floor::", "mounts::", "moves::", "network::", "paths::"];

/// Groups that are about presets, tools and the daemon more than about the kernel.
const USERSPACE: &[&str] = &[
    "allow::",
    "commands::assistant::",
    "cpython::",
    "floods::hundreds",
    "gateway::clients::",
    "gateway::credentials::",
    "gateway::github::",
    "gateway::hostile::",
    "harness::",
    "learn::",
    "names::clients::",
    "personal::",
    "sharing::",
    "trail::",
    "undo::",
    "work::",
];

fn all_cases() -> Vec<&'static Case> {
    let mut cases = Vec::from_iter(inventory::iter::<Case>);
    cases.sort_by_key(|case| case.name());
    cases
}

fn find(name: &str) -> Result<&'static Case> {
    let case = inventory::iter::<Case>().find(|case| case.name() == name);
    case.with_context(|| format!("no case is named {name}"))
}

/// Prints each case after the kind of guest that it needs, or after `ignored` if it is left out at
/// this extent or on this kernel.
pub fn list(extent: &str, kernel: &str) {
    let mut numbers = kernel.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    let linux = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    for case in all_cases() {
        let is_among = |groups: &[&str]| groups.iter().any(|it| case.name().starts_with(it));
        let is_within_extent = match extent {
            "smoke" => is_among(SMOKE),
            "core" => is_among(CORE),
            "kernel" => !is_among(USERSPACE),
            _ => true,
        };
        let is_set = |name| env::var_os(format!("GUARD_TEST_{name}")).is_some();
        let runs =
            is_within_extent && linux >= case.needs.linux && case.needs.setting.is_none_or(is_set);
        println!("{} {}", if runs { case.needs.guest } else { "ignored" }, case.name());
    }
}

/// Cases wipe home directories, fill disks and load BPF programs.
fn require_guest() -> Result<()> {
    let in_guest = Path::new("/sbin/guest-init").exists();
    ensure!(in_guest, "these tests run only in a guest: use `cargo xtask test`");
    Ok(())
}

/// `words` are the names of cases, and perhaps `--show-output`.
pub fn run(words: &[String]) -> Result<ExitCode> {
    require_guest()?;
    let (flags, names): (Vec<_>, Vec<_>) = words.iter().partition(|it| *it == "--show-output");
    let mut status = ExitCode::SUCCESS;
    // Cases share the daemon and the users' homes, so they take turns.
    for name in names {
        let start = Instant::now();
        let (has_passed, output) = supervise(find(name)?)?;
        let result = if has_passed { "ok" } else { "FAILED" };
        println!("test {name} ... {:.1} s {result}", start.elapsed().as_secs_f64());
        if !has_passed {
            status = ExitCode::FAILURE;
        }
        if !output.is_empty() && (!has_passed || !flags.is_empty()) {
            println!("{output}");
        }
    }
    Ok(status)
}

pub fn run_here(name: &str) -> Result<()> {
    require_guest()?;
    support::make_state_dir();
    (find(name)?.run)()
}

/// Returns whether the case passed, and what it printed.
fn supervise(case: &Case) -> Result<(bool, String)> {
    support::make_state_dir();
    let log_path = Path::new(support::STATE_DIR).join("case.log");
    let log = File::create(&log_path)?;
    let daemon_log_start = daemon::stderr().len();
    let mut child = Command::new(env::current_exe()?)
        .args(["case", case.name()])
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .process_group(0)
        .spawn()?;
    let group = Pid::from_child(&child);
    let (sender, ended) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait()));
    let problem = match ended.recv_timeout(Duration::from_secs(case.needs.seconds)) {
        Ok(status) => status?.success().then_some(()).ok_or("failed"),
        Err(_) => Err("timed out"),
    };
    // It fails if the case left nothing behind.
    let _ = kill_process_group(group, Signal::KILL);
    let daemon_log = daemon::stderr().get(daemon_log_start..).unwrap_or_default().to_owned();
    daemon::clean_up_after_case();

    let output = indent(&String::from_utf8_lossy(&fs::read(log_path)?));
    Ok(match problem {
        Ok(()) => (true, output),
        Err(how) => (false, format!("{how}:\n{output}\nthe daemon said:\n{}", indent(&daemon_log))),
    })
}

/// The end of a log, set off so that nothing in it reads as a test's result.
fn indent(log: &str) -> String {
    let lines: Vec<_> = log.lines().map(|line| format!("  | {line:.1000}")).collect();
    lines[lines.len().saturating_sub(80)..].join("\n")
}
