//! The files that one guest gets on top of the root image. It finds them in /usr/local.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::host;

/// The version of the guests' C library.
const GUEST_GLIBC: (u32, u32) = (2, 36);

/// Builds the named binaries of the workspace so that they run in a guest, and returns their
/// directory.
pub fn build(profile: &str, binaries: &[&str]) -> Result<PathBuf> {
    let mut cargo = host::cargo();
    cargo.args(["build", "--workspace", "--profile", profile]);
    cargo.args(binaries.iter().flat_map(|name| ["--bin", name]));
    if host_glibc().is_none_or(|version| version > GUEST_GLIBC) {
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

fn host_glibc() -> Option<(u32, u32)> {
    let version = host::output(Command::new("getconf").arg("GNU_LIBC_VERSION")).ok()?;
    let (major, minor) = version.strip_prefix("glibc ")?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

pub struct Payload(TempDir);

impl Payload {
    pub fn empty() -> Result<Self> {
        Ok(Self(tempfile::Builder::new().prefix("agent-guard-payload-").tempdir()?))
    }

    /// A payload with `binaries`, from the directory that [`build`] returned, on the guest's PATH.
    pub fn with_binaries(dir: &Path, binaries: &[&str]) -> Result<Self> {
        let mut payload = Self::empty()?;
        for name in binaries {
            payload.copy(&dir.join(name), &format!("bin/{name}"))?;
        }
        Ok(payload)
    }

    /// Copies a file or a directory tree to /usr/local/`name`.
    pub fn copy(&mut self, source: &Path, name: &str) -> Result<()> {
        let mut cp = Command::new("cp");
        cp.args(["--recursive", "--no-target-directory", "--preserve=timestamps"]);
        host::run(cp.arg(source).arg(self.place(name)?))
    }

    /// Writes an executable file to /usr/local/`name`.
    pub fn write(&mut self, name: &str, content: &str) -> Result<()> {
        let path = self.place(name)?;
        fs::write(&path, content)?;
        Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
    }

    fn place(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().context("a payload file needs a name")?)?;
        Ok(path)
    }

    /// Makes the disk. The file is sparse, so its size costs nothing.
    pub fn into_disk(self, disk: &Path) -> Result<()> {
        host::run(Command::new("chmod").args(["-R", "go+rX,go-w"]).arg(self.0.path()))?;
        let mut mke2fs = Command::new("/sbin/mke2fs");
        mke2fs.args(["-q", "-t", "ext4", "-O", "^has_journal", "-d"]);
        host::run_quietly(mke2fs.arg(self.0.path()).arg(disk).arg("4G"))
    }
}
