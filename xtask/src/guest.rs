//! Runs a script in a guest, for experiments.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::build;
use crate::kernel::Kernel;
use crate::payload::Payload;
use crate::test::BINARIES;
use crate::vm::Vm;

#[derive(clap::Args)]
pub struct Args {
    /// A series such as 6.12, or `oldest` or `newest`; add `-arm64` for that architecture
    #[arg(long, default_value = "newest")]
    kernel: Kernel,
    /// Boot systemd
    #[arg(long)]
    systemd: bool,
    /// Make a guest nanosecond one instruction
    #[arg(long)]
    icount: bool,
    /// Emulate both CPUs at the same time, at the risk of a crash
    #[arg(long, conflicts_with = "icount")]
    parallel: bool,
    /// Add to the kernel's command line
    #[arg(long, value_name = "ARG")]
    append: Vec<String>,
    /// Copy a file or directory into /usr/local/share
    #[arg(long, value_name = "PATH")]
    copy: Vec<PathBuf>,
    /// Don't build or install agent-guard and guard-tests
    #[arg(long)]
    bare: bool,
    #[arg(long, value_name = "SECONDS", default_value = "900")]
    timeout: u64,
    /// The bash script
    #[arg(required = true, last = true)]
    script: Vec<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut payload = if args.bare {
        Payload::empty()?
    } else {
        Payload::with_binaries(&build::binaries("dev", args.kernel.arch, BINARIES)?, BINARIES)?
    };
    for path in &args.copy {
        let name = path.file_name().with_context(|| format!("{} has no name", path.display()))?;
        payload.copy(path, &format!("share/{}", name.display()))?;
    }
    let vm = Vm {
        systemd: args.systemd,
        icount: args.icount,
        parallel: args.parallel,
        kernel_args: args.append.clone(),
        timeout: Duration::from_secs(args.timeout),
        ..Vm::new(args.kernel)
    };
    vm.run(payload, &args.script.join(" "), |line| println!("{line}")).map(ExitCode::from)
}
