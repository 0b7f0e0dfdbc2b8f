//! Measures what the guard costs. The measuring itself is tests/src/bin/guard-bench.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::kernel::{Arch, Kernel};
use crate::payload::Payload;
use crate::vm::{self, Vm};
use crate::{agents, build, host};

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
    /// Measure only these [default: all]
    #[arg(value_parser = SECTIONS)]
    sections: Vec<String>,
}

const SECTIONS: [&str; 8] =
    ["calls", "jobs", "launches", "checkpoints", "sharing", "gateway", "containers", "compiling"];

/// Six letters that look random.
fn word(number: u64) -> String {
    let mixed = (number + 1) * 2_654_435_761 * 40_503;
    (0..6).map(|place| char::from(b'a' + (mixed / 26_u64.pow(place) % 26) as u8)).collect()
}

/// Times `check`, which parses, resolves and compiles.
fn time_compiling(guard: &Path) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("large.toml");
    println!("\n`check`, in wall time on this machine\n");
    for (count, shape) in [
        (10_000, "/srv/teamTEAM/WORD/**"),
        (120, "**/*WORD*"),
        (10_000, "/srv/teamTEAM/*/WORD*/**/*.key"),
        (2000, "/srv/WORD/**/TEAMWORD*"),
    ] {
        let rule = |n: u64| shape.replace("TEAM", &(n % 100).to_string()).replace("WORD", &word(n));
        let rules = Vec::from_iter((0..count).map(rule));
        fs::write(&file, format!("version = 1\nextends = ['workspace']\ndeny.read = {rules:#?}"))?;
        let mut least = Duration::MAX;
        for _ in 0..5 {
            let start = Instant::now();
            host::output(Command::new(guard).arg("check").arg(&file))?;
            least = least.min(start.elapsed());
        }
        println!("| {count} like `{}` | {} ms |", rules[0], least.as_millis());
    }
    Ok(())
}

fn on_host(programs: &[&Path], sections: &str) -> Result<()> {
    host::install(&[
        "apparmor",
        "bubblewrap",
        "cargo",
        "gcc",
        "git",
        "make",
        "npm",
        "python3-pip",
    ])?;
    // Every contender may run what lies in /tmp, and the user must be able to reach it.
    let dir = tempfile::tempdir_in("/tmp")?;
    host::run(Command::new("cp").args(programs).arg(dir.path()))?;
    host::run(Command::new("chmod").args(["-R", "go+rX"]).arg(dir.path()))?;
    println!("\nThis machine, in nanoseconds of wall time");
    let script = format!("PATH=$0:$PATH guard-bench compare \"${{SUDO_USER:-nobody}}\" {sections}");
    host::run(host::as_root("sh").args(["-c", &script]).arg(dir.path()))
}

fn in_guest(programs: &[&Path], vm: &Vm, sections: &str) -> Result<String> {
    let mut payload = Payload::empty()?;
    for program in programs {
        let name = program.file_name().context("a program needs a name")?;
        payload.copy(program, &format!("bin/{}", name.display()))?;
    }
    if sections.contains("gateway") {
        agents::add_wheels(&mut payload, &["mitmproxy==12.3.2"], "mitmproxy")?;
    }
    let unit = if vm.icount { "instructions" } else { "nanoseconds of wall time under KVM" };
    let mut tables = format!("\nLinux {}, in {unit}\n", vm.kernel);
    let status = vm.run(payload, &format!("guard-bench compare dev {sections}"), |line| {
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
    let wanted = SECTIONS
        .into_iter()
        .filter(|it| args.sections.is_empty() || args.sections.contains(&it.to_string()));
    // These change the machine that they run on.
    let wanted = wanted.filter(|it| !args.host || !["gateway", "containers"].contains(it));
    let (compiling, others): (Vec<_>, Vec<_>) = wanted.partition(|it| *it == "compiling");
    if !others.is_empty() {
        let bench = build::binaries("dev", Arch::Amd64, &["guard-bench"])?.join("guard-bench");
        let (programs, sections) = (&[guard.as_path(), &bench], &others.join(" "));
        if args.host { on_host(programs, sections) } else { in_guests(args, programs, sections) }?;
    }
    if compiling.is_empty() { Ok(()) } else { time_compiling(&guard) }
}

fn in_guests(args: &Args, programs: &[&Path], sections: &str) -> Result<()> {
    let icount = args.icount || !vm::has_kvm();
    let kernels =
        args.kernel.map_or(vec![Kernel::OLDEST, Kernel::NEWEST], |it| vec![it]).into_iter();
    let measure = |kernel| {
        in_guest(
            programs,
            &Vm {
                icount,
                is_slow: sections.contains("containers"),
                timeout: Duration::from_secs(3 * 3600),
                ..Vm::new(kernel)
            },
            sections,
        )
    };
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
    Ok(())
}
