//! Stands between cargo and rustc, to make the eBPF object the same on every machine.
//!
//! Paths get into the object twice: BTF names source files, and cargo derives the hash in symbol
//! names, which also orders functions, from the location of a crate outside the workspace.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, anyhow};

use crate::{ebpf, host};

/// Set when cargo is to call this program as its wrapper. Holds the standard library's location.
const RUST_SRC: &str = "XTASK_WRAPPER_RUST_SRC";

pub fn enable(cargo: &mut Command, rust_src: &Path) -> Result<()> {
    cargo.env("RUSTC_WRAPPER", env::current_exe()?).env(RUST_SRC, rust_src);
    Ok(())
}

pub fn is_active() -> bool {
    env::var_os(RUST_SRC).is_some()
}

/// Becomes rustc, or returns why it couldn't.
pub fn exec() -> anyhow::Error {
    let mut args: Vec<OsString> = env::args_os().skip(1).collect();
    if args.iter().any(|arg| arg == ebpf::TARGET) {
        let var = |name| env::var(name).unwrap_or_default();
        let package = format!("{}-{}", var("CARGO_PKG_NAME"), var("CARGO_PKG_VERSION"));
        for arg in args.iter_mut().filter(|arg| arg.as_encoded_bytes().starts_with(b"metadata=")) {
            *arg = format!("metadata={package}").into();
        }
        // The last match wins. The linker copies source lines into BTF from the files that it
        // finds under the new names: ours, which so show in verifier logs, and no others.
        let (package_dir, rust_src) = (var("CARGO_MANIFEST_DIR"), var(RUST_SRC));
        let renamed = match Path::new(&package_dir).strip_prefix(host::root()) {
            Ok(ours) if ours.components().count() == 1 => format!("../{}", ours.display()),
            _ => format!("/crates/{package}"),
        };
        args.push(format!("--remap-path-prefix={package_dir}={renamed}").into());
        args.push(format!("--remap-path-prefix={rust_src}=/rustc/library").into());
    }
    match args.split_first() {
        Some((rustc, args)) => Command::new(rustc).args(args).exec().into(),
        None => anyhow!("{RUST_SRC} is set, but no compiler is named"),
    }
}
