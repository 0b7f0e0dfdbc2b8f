//! Runs the unit tests here and the tests/ suite in guests.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Result, ensure};

use crate::image::Kernel;
use crate::payload::{self, Payload};
use crate::vm::{self, Death, Vm};
use crate::{agents, host};

pub const BINARIES: &[&str] = &["agent-guard", "guard-tests"];

/// A guest whose clock counts instructions if it is emulated. OpenClaw gives its own threads
/// 5 seconds to start, which emulation in real time can't meet.
const SLOW_CLOCK: &str = "slow-clock";

/// A guest for races, whose CPUs should run at the same time even if it is emulated.
const PARALLEL: &str = "parallel";

/// How often a guest is booted if the emulator keeps crashing it.
const BOOTS: u32 = 4;

/// The kinds of guest that a case can ask for, by the runner's names, with their kernel arguments.
const GUESTS: [(&str, &str); 9] = [
    ("plain", "preempt=full"),
    (PARALLEL, "preempt=full"),
    ("asking", "preempt=full"),
    ("agents", "preempt=full"),
    ("work", "preempt=full"),
    ("stress", "preempt=full"),
    ("names", "preempt=full"),
    (SLOW_CLOCK, "preempt=full"),
    // Ubuntu's default: BPF programs attach, and enforce nothing.
    ("no-bpf-lsm", "lsm=landlock,lockdown,yama,integrity,apparmor"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose name contains one of these
    filter: Vec<String>,
    /// Use one kernel in place of both
    #[arg(long)]
    kernel: Option<Kernel>,
    #[arg(long, conflicts_with = "unit_only")]
    guest_only: bool,
    #[arg(long)]
    unit_only: bool,
    /// Show what passing guest tests print, too
    #[arg(long)]
    show_output: bool,
}

#[derive(Default)]
pub struct Tally {
    pub passed: usize,
    /// The names of the tests that failed.
    pub failed: Vec<String>,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed.extend(other.failed);
    }

    /// Counts a line of the form `test NAME ... ok`.
    fn read(&mut self, place: &str, line: &str) {
        match line.strip_prefix("test ").and_then(|rest| rest.split_once(" ... ")) {
            Some((_, result)) if result.ends_with("ok") => self.passed += 1,
            Some((name, result)) if result.ends_with("FAILED") => {
                self.failed.push(format!("{place} {}", name.trim()));
            }
            _ => {}
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut tally = Tally::default();
    if !args.guest_only {
        tally.add(unit_tests(args)?);
    }
    if !args.unit_only {
        tally.add(guest_tests(args)?);
    }
    println!();
    for name in &tally.failed {
        println!("FAILED {name}");
    }
    println!("{} passed, {} failed", tally.passed, tally.failed.len());
    ensure!(tally.failed.is_empty(), "some tests failed");
    ensure!(tally.passed > 0, "no test matches the filter");
    Ok(())
}

fn unit_tests(args: &Args) -> Result<Tally> {
    let mut cargo = host::cargo();
    cargo.args(["test", "--workspace", "--no-fail-fast", "--"]).args(&args.filter);
    let mut cargo = cargo.stdout(Stdio::piped()).spawn()?;
    let mut tally = Tally::default();
    for line in BufReader::new(cargo.stdout.take().expect("stdout is piped")).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        tally.read("[unit]", &line);
    }
    if !cargo.wait()?.success() && tally.failed.is_empty() {
        tally.failed.push("[unit] cargo test".into());
    }
    Ok(tally)
}

fn guest_tests(args: &Args) -> Result<Tally> {
    let binaries = &payload::build("dev", BINARIES)?;
    Vm::prepare()?;
    let on_kernel = |kernel| {
        let mut tally = Tally::default();
        for guest in GUESTS {
            tally.add(in_guest(args, binaries, kernel, guest)?);
        }
        anyhow::Ok(tally)
    };
    let kernels = Kernel::ALL.into_iter().filter(|&k| args.kernel.is_none_or(|only| only == k));
    thread::scope(|scope| {
        let threads: Vec<_> = kernels.map(|k| scope.spawn(move || on_kernel(k))).collect();
        let mut tally = Tally::default();
        for thread in threads {
            tally.add(thread.join().expect("a guest's thread panicked")?);
        }
        Ok(tally)
    })
}

fn in_guest(
    args: &Args,
    binaries: &Path,
    kernel: Kernel,
    (guest, kernel_args): (&str, &str),
) -> Result<Tally> {
    let mut settings: Vec<_> =
        std::env::vars().filter(|(name, _)| name.starts_with("GUARD_TEST_")).collect();
    settings.push(("GUARD_TEST_GUEST".into(), guest.into()));
    settings.push(("GUARD_TEST_KERNEL".into(), kernel.to_string()));
    settings.push(("GUARD_TEST_FILTER".into(), args.filter.join(" ")));

    let mut list = Command::new(binaries.join("guard-tests"));
    let listing = host::output(list.arg("--list").envs(settings.clone()))?;
    let cases: Vec<_> =
        listing.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect();
    if cases.is_empty() {
        return Ok(Tally::default());
    }

    let mut script = String::new();
    for (name, value) in &settings {
        script += &format!("export {name}='{}'\n", value.replace('\'', r"'\''"));
    }
    script += if args.show_output { "guard-tests --show-output" } else { "guard-tests" };

    let place = format!("[{kernel} {guest}]");
    let vm = Vm {
        kernel_args: vec![kernel_args.into()],
        icount: guest == SLOW_CLOCK && !vm::has_kvm(),
        // What crashes Linux 6.12 makes 6.1 spin in silence, which can't be told from a real hang.
        parallel: guest == PARALLEL && !vm::has_kvm() && kernel != Kernel::V6_1,
        ..Vm::new(kernel)
    };
    let mut boots = 0;
    loop {
        let mut payload = Payload::with_binaries(binaries, BINARIES)?;
        agents::add_to(&mut payload, &cases)?;
        eprintln!("==> {place} Booting a guest for {} tests", cases.len());
        boots += 1;
        let mut tally = Tally::default();
        let outcome = vm.run(payload, &script, |line| {
            println!("{place} {line}");
            tally.read(&place, line);
        });
        let (reported, total) = (tally.passed + tally.failed.len(), cases.len());
        let none_failed = tally.failed.is_empty();
        let problem = match outcome {
            // A test that has failed gets no second chance.
            Err(error) if is_emulator_fault(&vm, &error) && none_failed && boots < BOOTS => {
                eprintln!("warning: {place} QEMU ran stale code, so all starts again: {error}");
                continue;
            }
            Err(error) => Some(format!("{error:#}")),
            Ok(status) => (reported != total || (status != 0 && none_failed))
                .then(|| format!("status {status} after {reported} of {total} tests")),
        };
        tally.failed.extend(problem.map(|problem| format!("{place} {problem}")));
        return Ok(tally);
    }
}

fn is_emulator_fault(vm: &Vm, error: &anyhow::Error) -> bool {
    vm.parallel && error.downcast_ref().is_some_and(Death::is_stale_breakpoint)
}
