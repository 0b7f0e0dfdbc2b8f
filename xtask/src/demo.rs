//! Runs a scripted, misbehaving agent under the real guard.

use anyhow::{Result, ensure};

use crate::kernel::Kernel;
use crate::payload::Payload;
use crate::vm::{self, Vm};
use crate::{build, host};

const BINARY: &[&str] = &["agent-guard"];

#[derive(clap::Args)]
pub struct Args {
    /// Use this machine's kernel, through sudo, in place of a guest
    #[arg(long)]
    host: bool,
    #[arg(long, default_value = "newest", conflicts_with = "host")]
    kernel: Kernel,
}

pub fn run(args: &Args) -> Result<()> {
    let binaries = build::binaries("dev", args.kernel.arch, BINARY)?;
    let demo = host::root().join("xtask/demo");
    if args.host {
        return host::run(host::as_root(demo.join("run.sh")).arg(binaries.join("agent-guard")));
    }
    let mut payload = Payload::with_binaries(&binaries, BINARY)?;
    payload.copy(&demo, "demo")?;
    let speed = if vm::has_kvm() { "with KVM" } else { "emulated, so allow a minute" };
    eprintln!("==> Booting Linux {} in QEMU ({speed})", args.kernel);
    let script = "SUDO_USER=dev /usr/local/demo/run.sh /usr/local/bin/agent-guard";
    let status = Vm::new(args.kernel).run(payload, script, |line| println!("{line}"))?;
    ensure!(status == 0, "the demo failed with status {status}");
    Ok(())
}
