//! The cases of tests/, each in the kind of guest that it asks for.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use super::{Args, BINARIES, Job, Tally};
use crate::kernel::{Arch, Kernel};
use crate::payload::Payload;
use crate::vm::{self, Death, Vm};
use crate::{agents, build, host};

/// How much of the suite runs. The runner knows which cases belong to each.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Extent {
    #[value(hide = true)]
    Nothing,
    /// Loading, and real work with a denial by each of the four main hooks
    Short,
    /// Files, programs, the network and the floor
    Core,
    /// All but the slow tests of presets, tools and the daemon
    Kernel,
    Whole,
}

/// A guest whose clock counts instructions if it is emulated. OpenClaw gives its own threads
/// 5 seconds to start, which emulation in real time can't meet.
const SLOW_CLOCK: &str = "slow-clock";

/// A guest for races, whose CPUs should run at the same time even if it is emulated.
const PARALLEL: &str = "parallel";

/// How often a guest is booted if the emulator keeps crashing it.
const BOOTS: u32 = 4;

/// The kinds of guest that a case can ask for, by the runner's names, with their kernel arguments.
const GUESTS: [(&str, &str); 12] = [
    ("plain", "preempt=full"),
    ("work", "preempt=full"),
    ("stress", "preempt=full"),
    ("asking", "preempt=full"),
    ("agents", "preempt=full"),
    ("filesystems", "preempt=full"),
    ("names", "preempt=full"),
    ("sharing", "preempt=full"),
    (PARALLEL, "preempt=full"),
    (SLOW_CLOCK, "preempt=full"),
    // Ubuntu's default: BPF programs attach, and enforce nothing.
    ("no-bpf-lsm", "lsm=landlock,lockdown,yama,integrity,apparmor"),
    ("lockdown", "lockdown=confidentiality"),
];

/// `native` is the directory of this machine's own binaries.
pub fn jobs<'a>(
    args: &'a Args,
    native: &'a Path,
    kernel: Kernel,
    extent: Extent,
) -> impl Iterator<Item = Job<'a>> {
    GUESTS.into_iter().map(move |guest| -> Job<'a> {
        Box::new(move || in_guest(args, native, kernel, extent, guest))
    })
}

fn in_guest(
    args: &Args,
    native: &Path,
    kernel: Kernel,
    extent: Extent,
    (guest, kernel_args): (&str, &str),
) -> Result<Tally> {
    let extent_name = extent.to_possible_value().expect("no extent is skipped").get_name().into();
    let mut settings: Vec<_> =
        std::env::vars().filter(|(name, _)| name.starts_with("GUARD_TEST_")).collect();
    settings.push(("GUARD_TEST_GUEST".into(), guest.into()));
    settings.push(("GUARD_TEST_KERNEL".into(), kernel.to_string()));
    settings.push(("GUARD_TEST_EXTENT".into(), extent_name));
    settings.push(("GUARD_TEST_FILTER".into(), args.filter.join(" ")));
    let list = |flags: &[&str]| -> Result<Vec<String>> {
        let mut runner = Command::new(native.join("guard-tests"));
        let listing = host::output(runner.arg("--list").args(flags).envs(settings.clone()))?;
        Ok(listing.lines().filter_map(|it| it.strip_suffix(": test")).map(String::from).collect())
    };
    let (mut cases, ignored) = (list(&[])?, list(&["--ignored"])?);
    cases.retain(|case| !ignored.contains(case));

    let place = format!("[{kernel} {guest}]");
    // Where most of the suite is left out, the count says enough.
    for name in ignored.iter().filter(|_| extent >= Extent::Kernel) {
        println!("{place} test {name} ... ignored");
    }
    if cases.is_empty() {
        return Ok(Tally { ignored: ignored.len(), ..Tally::default() });
    }

    let mut script = String::new();
    for (name, value) in &settings {
        script += &format!("export {name}='{}'\n", value.replace('\'', r"'\''"));
    }
    script += "uname -rm; guard-tests";
    script += if args.show_output { " --show-output" } else { "" };

    let binaries = match kernel.arch {
        Arch::Amd64 => native.to_owned(),
        Arch::Arm64 => build::binaries("dev", kernel.arch, BINARIES)?,
    };
    let vm = Vm {
        kernel_args: vec![kernel_args.into()],
        icount: guest == SLOW_CLOCK && !vm::has_kvm(),
        // What crashes later kernels makes 6.1 spin in silence, which can't be told from a real hang.
        parallel: guest == PARALLEL && !vm::has_kvm() && !kernel.is_6_1(),
        ..Vm::new(kernel)
    };
    let mut boots = 0;
    loop {
        let mut payload = Payload::with_binaries(&binaries, BINARIES)?;
        agents::add_to(&mut payload, &cases)?;
        eprintln!("==> {place} Booting a guest for {} tests", cases.len());
        boots += 1;
        let mut tally = Tally { ignored: ignored.len(), ..Tally::default() };
        let outcome = vm.run(payload, &script, |line| {
            if !line.ends_with("... ignored") {
                println!("{place} {line}");
                tally.read(&place, line);
            }
        });
        // A test that has failed gets no second chance.
        if let Err(error) = &outcome
            && is_emulator_fault(&vm, error)
            && tally.failed.is_empty()
            && boots < BOOTS
        {
            eprintln!("warning: {place} QEMU ran stale code, so all starts again: {error}");
            continue;
        }
        tally.conclude(&place, outcome, cases.len());
        return Ok(tally);
    }
}

fn is_emulator_fault(vm: &Vm, error: &anyhow::Error) -> bool {
    vm.parallel && error.downcast_ref().is_some_and(Death::is_stale_breakpoint)
}
