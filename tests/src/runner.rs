//! Selects the cases for this guest, and runs each in a process with a time-out.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use libtest_mimic::{Arguments, Failed, Trial};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::registry::{Case, Needs};
use crate::support::{self, daemon};

fn setting(name: &str) -> Option<String> {
    env::var(format!("GUARD_TEST_{name}")).ok()
}

/// Slow groups, each with a guest of its own, so that they can run side by side. A case that asks
/// for a special guest leaves its group.
const GROUPS: [(&str, &str); 20] = [
    ("allow::", "agents"),
    ("personal::", "agents"),
    ("private::", "agents"),
    ("ask::", "asking"),
    ("commands::", "asking"),
    ("harness::real::real_openclaw", "slow-clock"),
    ("harness::", "agents"),
    ("subagents::", "agents"),
    ("differential::", "stress"),
    ("learn::", "work"),
    ("work::", "work"),
    ("cpython::", "stress"),
    ("floods::", "stress"),
    ("lifetime::", "stress"),
    ("names::", "names"),
    ("activity::", "names"),
    ("undo::", "names"),
    ("sharing::", "sharing"),
    ("filesystems::", "filesystems"),
    ("hosts::", "filesystems"),
];

/// What runs on every kernel, and what runs on arm64.
const SHORT: &[&str] = &["smoke::"];
const CORE: &[&str] =
    &["smoke::", "cache::", "exec::", "floor::", "mounts::", "moves::", "network::", "paths::"];

/// Slow groups that are about presets, tools and the daemon more than about the kernel.
const USERSPACE: &[&str] = &[
    "allow::",
    "commands::assistant::",
    "cpython::",
    "floods::hundreds",
    "learn::",
    "names::clients::",
    "personal::",
    "sharing::",
    "undo::",
    "work::",
];

/// Whether the case belongs to this guest, and was asked for.
fn is_selected(case: &Case) -> bool {
    let filter = setting("FILTER").unwrap_or_default();
    let group = GROUPS.iter().find(|(prefix, _)| case.name().starts_with(prefix));
    let group = group.filter(|_| case.needs.guest == Needs::PLAIN.guest);
    let guest = group.map_or(case.needs.guest, |(_, guest)| guest);
    setting("GUEST").is_none_or(|this| this == guest)
        && (filter.is_empty() || filter.split(' ').any(|word| case.name().contains(word)))
}

/// Whether a selected case is left out of this run.
fn is_ignored(case: &Case) -> bool {
    let is_among = |groups: &[&str]| groups.iter().any(|prefix| case.name().starts_with(prefix));
    let within_extent = match setting("EXTENT").as_deref() {
        Some("nothing") => false,
        Some("short") => is_among(SHORT),
        Some("core") => is_among(CORE),
        // A case that the oldest kernel can't run has no other place.
        Some("kernel") => !is_among(USERSPACE) || case.needs.linux > (6, 1),
        _ => true,
    };
    let is_too_old = setting("KERNEL").is_some_and(|version| {
        let mut numbers = version.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < case.needs.linux
    });
    !within_extent || is_too_old || case.needs.setting.is_some_and(|name| setting(name).is_none())
}

/// Cases wipe home directories, fill disks and load BPF programs.
fn require_guest() -> Result<()> {
    let in_guest = Path::new("/sbin/guest-init").exists();
    ensure!(in_guest, "these tests run only in a guest: use `cargo xtask test`");
    Ok(())
}

pub fn run_all() -> Result<ExitCode> {
    let mut args = Arguments::from_args();
    // Cases share the daemon and the users' homes.
    args.test_threads = Some(1);
    if !args.list {
        require_guest()?;
    }
    let mut cases: Vec<_> = inventory::iter::<Case>().filter(|case| is_selected(case)).collect();
    cases.sort_by_key(|case| case.name());
    let (sender, outputs) = mpsc::channel();
    let trial = |case: &'static Case| {
        let sender = sender.clone();
        Trial::test(case.name(), move || Ok(sender.send((case.name(), supervise(case)?))?))
            .with_ignored_flag(is_ignored(case))
    };
    let conclusion = libtest_mimic::run(&args, cases.into_iter().map(trial).collect());
    for (name, output) in
        outputs.try_iter().filter(|(_, text)| args.show_output && !text.is_empty())
    {
        println!("---- {name} ----\n{output}");
    }
    Ok(conclusion.exit_code())
}

pub fn run_here(name: &str) -> Result<()> {
    require_guest()?;
    support::make_state_dir();
    let case = inventory::iter::<Case>().find(|case| case.name() == name);
    (case.with_context(|| format!("no case is named {name}"))?.run)()
}

/// Returns what a passing case printed.
fn supervise(case: &Case) -> Result<String, Failed> {
    support::make_state_dir();
    let log_path = Path::new(support::STATE_DIR).join("case.log");
    let log = File::create(&log_path)?;
    let daemon_log_start = daemon::stderr().len();
    let start = Instant::now();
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
    print!("{:5.1} s ", start.elapsed().as_secs_f64());
    match problem {
        Ok(()) => Ok(output),
        Err(how) => {
            Err(format!("{how}:\n{output}\nthe daemon said:\n{}", indent(&daemon_log)).into())
        }
    }
}

/// The end of a log, set off so that nothing in it reads as a test's result.
fn indent(log: &str) -> String {
    let lines: Vec<_> = log.lines().map(|line| format!("  | {line:.1000}")).collect();
    lines[lines.len().saturating_sub(80)..].join("\n")
}
