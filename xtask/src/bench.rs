//! Measures what the guard costs. The measuring itself is tests/src/bin/guard-bench.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::kernel::{Arch, Kernel};
use crate::payload::Payload;
use crate::vm::{self, Vm};
use crate::{build, host};

#[derive(clap::Args)]
pub struct Args {
    /// Use this machine's kernel, through sudo, in place of guests
    #[arg(long)]
    host: bool,
    /// Use one kernel in place of the oldest and the newest
    #[arg(long, conflicts_with = "host")]
    kernel: Option<Kernel>,
    /// Count instructions under emulation even if KVM is there
    #[arg(long, conflicts_with = "host")]
    icount: bool,
    /// Measure only single calls and launches
    #[arg(long)]
    quick: bool,
    /// Measure only what one user costs another
    #[arg(long, conflicts_with = "quick")]
    sharing: bool,
}

/// Times `check`, which parses, resolves and compiles.
fn time_compiling(guard: &Path) -> Result<()> {
    let dir = tempfile::tempdir()?;
    println!("\n| rules | `check`, wall time on this machine |\n|--:|--:|");
    for count in [1000, 3000, 10_000] {
        let rule = |number| format!("\"/srv/team{}/item{number}/**\",\n", number % 100);
        let rules: String = (0..count).map(rule).collect();
        let file = dir.path().join("large.toml");
        fs::write(
            &file,
            format!("version = 1\nextends = [\"workspace\"]\n[deny]\nread = [\n{rules}]"),
        )?;
        let mut least = Duration::MAX;
        for _ in 0..5 {
            let start = Instant::now();
            host::output(Command::new(guard).arg("check").arg(&file))?;
            least = least.min(start.elapsed());
        }
        println!("| {count} | {} ms |", least.as_millis());
    }
    Ok(())
}

fn on_host(programs: &[&Path], mode: &str) -> Result<()> {
    host::install(&["apparmor", "bubblewrap", "gcc", "git", "make"])?;
    // Every contender may run what lies in /tmp, and the user must be able to reach it.
    let dir = tempfile::tempdir_in("/tmp")?;
    host::run(Command::new("cp").args(programs).arg(dir.path()))?;
    host::run(Command::new("chmod").args(["-R", "go+rX"]).arg(dir.path()))?;
    println!("\nThis machine, in nanoseconds of wall time");
    let script = format!("PATH=$0:$PATH guard-bench {mode} \"${{SUDO_USER:-nobody}}\"");
    host::run(host::as_root("sh").args(["-c", &script]).arg(dir.path()))
}

fn in_guest(programs: &[&Path], vm: &Vm, mode: &str) -> Result<String> {
    let mut payload = Payload::empty()?;
    for program in programs {
        let name = program.file_name().context("a program needs a name")?;
        payload.copy(program, &format!("bin/{}", name.display()))?;
    }
    let unit = if vm.icount { "instructions" } else { "nanoseconds of wall time under KVM" };
    let mut tables = format!("\nLinux {}, in {unit}\n", vm.kernel);
    let status = vm.run(payload, &format!("guard-bench {mode} dev"), |line| {
        eprintln!("[{}] {line}", vm.kernel);
        if !line.starts_with(char::is_lowercase) {
            tables += &format!("{line}\n");
        }
    })?;
    ensure!(status == 0, "the benchmark failed on Linux {}", vm.kernel);
    Ok(tables)
}

pub fn run(args: &Args) -> Result<()> {
    let guard = build::binaries("release", Arch::Amd64, &["agent-guard"])?.join("agent-guard");
    let bench = build::binaries("dev", Arch::Amd64, &["guard-bench"])?.join("guard-bench");
    let programs = &[guard.as_path(), &bench];
    let mode = match args {
        Args { sharing: true, .. } => "sharing",
        Args { quick: true, .. } => "compare --quick",
        _ => "compare",
    };
    if args.host {
        on_host(programs, mode)?;
        return time_compiling(&guard);
    }
    let icount = args.icount || !vm::has_kvm();
    let kernels =
        args.kernel.map_or(vec![Kernel::OLDEST, Kernel::NEWEST], |it| vec![it]).into_iter();
    let measure = |kernel| in_guest(programs, &Vm { icount, ..Vm::new(kernel) }, mode);
    // Guests that share the machine disturb each other's wall time, but not their counts.
    let tables: Result<String> = if icount {
        std::thread::scope(|scope| {
            let guests: Vec<_> = kernels.map(|it| scope.spawn(move || measure(it))).collect();
            guests
                .into_iter()
                .map(|guest| guest.join().expect("a guest's thread panicked"))
                .collect()
        })
    } else {
        kernels.map(measure).collect()
    };
    print!("{}", tables?);
    time_compiling(&guard)
}
