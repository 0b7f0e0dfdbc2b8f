//! Builds the workspace's programs so that they run in guests.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::kernel::Arch;
use crate::{host, toolchain};

/// The version of the oldest guest's C library.
const GUEST_GLIBC: (u32, u32) = (2, 36);

/// Builds the named binaries of this checkout, and returns their directory.
pub fn binaries(profile: &str, arch: Arch, names: &[&str]) -> Result<PathBuf> {
    run(host::cargo(), profile, arch, names)
}

/// As [`binaries`], with a cargo that may be set to another checkout.
pub fn run(mut cargo: Command, profile: &str, arch: Arch, names: &[&str]) -> Result<PathBuf> {
    cargo.args(["build", "--workspace", "--profile", profile]);
    cargo.args(names.iter().flat_map(|name| ["--bin", name]));
    // There are none, but this gives dependencies the features that the unit tests have built them with.
    cargo.args((profile == "dev" && arch == Arch::Amd64).then_some("--examples"));
    if arch == Arch::Arm64 {
        cross_to_arm64(&mut cargo)?;
    } else if host_glibc().is_none_or(|version| version > GUEST_GLIBC) {
        cargo.args(["--target", "x86_64-unknown-linux-gnu"]);
        cargo
            .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    }
    let messages = host::output(cargo.arg("--message-format=json-render-diagnostics"))?;
    let executable = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        Some(Path::new(message["executable"].as_str()?).parent()?.to_owned())
    };
    messages.lines().find_map(executable).context("cargo built no executable")
}

/// The standard library is built from source, so no rustup target is needed.
fn cross_to_arm64(cargo: &mut Command) -> Result<()> {
    host::install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    cargo.args(["--target", "aarch64-unknown-linux-gnu", "-Zbuild-std=std,panic_abort"]);
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    // RUSTC_BOOTSTRAP makes build scripts rerun, so these builds keep apart from the others.
    cargo.env("CARGO_TARGET_DIR", host::root().join("target/arm64"));
    cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", toolchain::rust_src()?);
    Ok(())
}

fn host_glibc() -> Option<(u32, u32)> {
    let version = host::output(Command::new("getconf").arg("GNU_LIBC_VERSION")).ok()?;
    let (major, minor) = version.strip_prefix("glibc ")?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}
