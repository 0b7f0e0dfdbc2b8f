//! The tools that build the eBPF object. Its bytes depend on their exact versions.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{cache, host};

pub const RUST: &str = "1.95.0";
const BPF_LINKER: &str = "0.10.3";
const LIBRARY: &str = "lib/rustlib/src/rust/library";

fn rustc(args: &[&str]) -> Result<String> {
    host::output(Command::new("rustc").args(args))
}

pub fn require_pinned_rust() -> Result<()> {
    let found = rustc(&["--version"])?;
    ensure!(
        found.split(' ').nth(1) == Some(RUST),
        "the eBPF object is built with Rust {RUST}, and this is {found}: \
         run `rustup toolchain install {RUST}`, then `cargo +{RUST} xtask ebpf`"
    );
    Ok(())
}

/// The llvm-objcopy that comes with rustc.
pub fn objcopy() -> Result<PathBuf> {
    Ok(Path::new(&rustc(&["--print", "target-libdir"])?).with_file_name("bin/rust-objcopy"))
}

/// The directory that holds bpf-linker.
pub fn bpf_linker() -> Result<PathBuf> {
    let entry = cache::entry("bpf-linker", &[BPF_LINKER, RUST], |dir| {
        host::step("Building bpf-linker (once; about 3 minutes)", || {
            let mut cargo = host::cargo();
            cargo.args(["install", "bpf-linker", "--locked", "--version", BPF_LINKER, "--root"]);
            host::run_quietly(cargo.arg(dir))
        })
    })?;
    Ok(entry.join("bin"))
}

/// The standard library's source: `core` isn't distributed for the BPF target.
pub fn rust_src() -> Result<PathBuf> {
    let in_sysroot = Path::new(&rustc(&["--print", "sysroot"])?).join(LIBRARY);
    if in_sysroot.exists() {
        return Ok(in_sysroot);
    }
    let entry = cache::entry("rust-src", &[RUST], |dir| {
        host::step("Fetching the standard library's source", || {
            let by_rustup =
                host::run_quietly(Command::new("rustup").args(["component", "add", "rust-src"]));
            if by_rustup.is_ok() || !host::has_program("micromamba") {
                by_rustup.context("can't get rust-src, from rustup or with micromamba")?;
                let library = dir.join("env").join(LIBRARY);
                std::fs::create_dir_all(library.parent().expect("LIBRARY is nested"))?;
                return host::run(Command::new("cp").arg("-r").arg(&in_sysroot).arg(library));
            }
            host::conda(&format!("rust-src={RUST}"), &dir.join("env"), false)
        })
    })?;
    Ok(entry.join("env").join(LIBRARY))
}
