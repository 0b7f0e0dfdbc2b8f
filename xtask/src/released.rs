//! The last release's package, from which tests upgrade.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::kernel::Arch;
use crate::package::Tree;
use crate::{build, cache, host};

const COMMIT: &str = "dec589c";

pub fn package() -> Result<PathBuf> {
    let entry = cache::entry("released", &[COMMIT], |dir| {
        host::step(&format!("Building the release {COMMIT} (once)"), || {
            let source = tempfile::tempdir()?;
            let archive = source.path().join("source.tar");
            let mut git = Command::new("git");
            git.current_dir(host::root()).args(["archive", COMMIT, "--output"]).arg(&archive);
            host::run(&mut git).context("a shallow clone needs `git fetch --unshallow`")?;
            host::run(Command::new("tar").arg("-xf").arg(archive).current_dir(&source))?;

            // A copy of the target directory brings most dependencies, and keeps ours untouched.
            let target = source.path().join("target");
            fs::create_dir(&target)?;
            let built = host::root().join("target/debug");
            host::run(Command::new("cp").args(["-a", "--reflink=auto"]).arg(built).arg(&target))?;
            let mut cargo = host::cargo();
            cargo
                .current_dir(&source)
                .env("CARGO_TARGET_DIR", target)
                .env("CARGO_INCREMENTAL", "0");
            let ours = ["-p", "guard-common", "-p", "guard-userspace"];
            host::run_quietly(
                host::cargo()
                    .arg("clean")
                    .args(ours)
                    .arg("--target-dir")
                    .arg(source.path().join("target")),
            )?;
            let binary =
                build::run(cargo, "dev", Arch::Amd64, &["agent-guard"])?.join("agent-guard");
            let tree = Tree::stage(source.path(), &binary, &binary, Arch::Amd64)?;
            tree.deb(0, &dir.join("released.deb"))
        })
    })?;
    Ok(entry.join("released.deb"))
}
