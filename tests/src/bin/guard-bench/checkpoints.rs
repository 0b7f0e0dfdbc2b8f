//! What a checkpoint of unchanged files costs.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::controller::launch_times;
use crate::tree::{Tree, WORKSPACE};

const RUN: &str = "agent-guard run --checkpoint -- /usr/bin/true";

/// Runs a command, and returns the most memory that one of its processes had, in MB.
fn peak_memory(command: &mut Command) -> Result<f64> {
    let (pid, mut status) = (command.stdout(Stdio::null()).spawn()?.id() as i32, 0);
    // SAFETY: the structure is plain integers, and the call only fills it and `status`.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::wait4(pid, &mut status, 0, &mut usage);
        usage
    };
    ensure!(status == 0, "{command:?} failed");
    Ok(usage.ru_maxrss as f64 * 1024.0 / 1e6)
}

pub fn report(tree: &Tree, daemon: u32) -> Result<()> {
    let mut rows = String::new();
    for count in [10_000, 100_000] {
        let (directory, home) = (format!("saved{count}"), format!("{WORKSPACE}/home{count}"));
        tree.repository(&directory, count)?;
        tree.shell(&format!("mkdir {home}; sleep 1; git -C {directory} status >/dev/null"))?;
        let command = || {
            let mut command = tree.command();
            command.current_dir(format!("{WORKSPACE}/{directory}")).env("HOME", &home);
            command
        };
        let stored = || -> Result<u64> {
            let output = Command::new("du").args(["-sk", &home]).output()?.stdout;
            Ok(String::from_utf8(output)?.split('\t').next().context("du failed")?.parse()?)
        };
        let start = Instant::now();
        peak_memory(command().args(RUN.split(' ')))?;
        let (first, before) = (start.elapsed().as_secs_f64() * 1e3, stored()?);
        let (memory, growth) = (peak_memory(command().args(RUN.split(' ')))?, stored()? - before);
        let time = |line: &str| launch_times(command(), daemon, 2, line).map(|it| it[0] / 1e6);
        let (status, plain) = (time("git status")?, time("agent-guard run -- /usr/bin/true")?);
        let both = time(RUN)? - plain;
        let times = both / 2.0 / status;
        rows += &format!(
            "| {count} | {status:.0}M | {both:.0}M | {times:.1} | {memory:.0} MB | {growth} KiB | {first:.0}M |\n"
        );
    }
    println!(
        "\n| files | `git status` | both snapshots | each, times `git status` | memory | stored | the first run |\n\
         |--:|--:|--:|--:|--:|--:|--:|\n{rows}"
    );
    Ok(())
}
