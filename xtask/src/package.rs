//! Builds the Debian package.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{cache, host};

const CARGO_DEB_VERSION: &str = "3.8.0";

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: &Args) -> Result<()> {
    let mut build = host::cargo();
    build.args(["build", "--locked", "--release", "--bin", "agent-guard"]);
    let messages = host::output(build.arg("--message-format=json-render-diagnostics"))?;
    let executable = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    let binary = messages.lines().find_map(executable).context("cargo built no executable")?;
    let output = host::root().join("target/debian/");
    fs::create_dir_all(&output)?;
    println!("{}", pack(&binary, &output, &[])?.display());
    Ok(())
}

/// Packages an `agent-guard` binary as `output`, a file or a directory, with these options for
/// cargo-deb. Returns the package's path.
pub fn pack(binary: &Path, output: &Path, options: &[&str]) -> Result<PathBuf> {
    host::install(&["dpkg-dev", "xz-utils"])?;
    let cargo_deb = cargo_deb()?;
    // cargo-deb takes built files from the release directory, so it is given one of its own. That
    // works for a binary of any profile, and leaves no page of an earlier build in the package.
    let target = tempfile::tempdir()?;
    let release = target.path().join("release");
    fs::create_dir(&release)?;
    fs::copy(binary, release.join("agent-guard"))?;
    host::run(Command::new(binary).arg("generate").arg(release.join("generated")))?;
    host::run(Command::new("gzip").arg("-9nr").arg(release.join("generated/man")))?;

    let mut command = Command::new(cargo_deb);
    command.current_dir(host::root()).env("CARGO_TARGET_DIR", target.path());
    command.args(["--package", "guard-userspace", "--no-build", "--strip", "--no-dbgsym"]);
    command.args(["--compress-system", "--output"]).arg(output).args(options);
    host::output(&mut command).map(PathBuf::from)
}

/// Unoptimised, because it then compiles in a fraction of the time and leaves the work to xz(1).
fn cargo_deb() -> Result<PathBuf> {
    let install = |dir: &Path| {
        let mut cargo = host::cargo();
        cargo.args(["install", "cargo-deb", "--version", CARGO_DEB_VERSION, "--locked"]);
        cargo.args(["--debug", "--config", "profile.dev.debug=false", "--no-default-features"]);
        host::step("Installing cargo-deb (once)", || {
            host::run_quietly(cargo.arg("--root").arg(dir))
        })
    };
    Ok(cache::entry("cargo-deb", &[CARGO_DEB_VERSION], install)?.join("bin/cargo-deb"))
}
