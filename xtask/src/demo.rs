//! Runs a scripted, misbehaving agent under the real guard.

use anyhow::{Result, ensure};

use crate::host;
use crate::image::Kernel;
use crate::payload::{self, Payload};
use crate::vm::{self, Vm};

const BINARY: &[&str] = &["agent-guard"];

#[derive(clap::Args)]
pub struct Args {
    /// Use this machine's kernel, through sudo, in place of a guest
    #[arg(long)]
    host: bool,
    #[arg(long, default_value = "6.12", conflicts_with = "host")]
    kernel: Kernel,
}

pub fn run(args: &Args) -> Result<()> {
    let binaries = payload::build("dev", BINARY)?;
    let demo = host::root().join("xtask/demo");
    if args.host {
        return host::run(host::as_root(demo.join("run.sh")).arg(binaries.join("agent-guard")));
    }
    Vm::prepare()?;
    let mut payload = Payload::with_binaries(&binaries, BINARY)?;
    payload.copy(&demo, "demo")?;
    let speed = if vm::has_kvm() { "with KVM" } else { "emulated, so allow a minute" };
    eprintln!("==> Booting Linux {} in QEMU ({speed})", args.kernel);
    let script = "SUDO_USER=dev /usr/local/demo/run.sh /usr/local/bin/agent-guard";
    let status = Vm::new(args.kernel).run(payload, script, |line| println!("{line}"))?;
    ensure!(status == 0, "the demo failed with status {status}");
    Ok(())
}
