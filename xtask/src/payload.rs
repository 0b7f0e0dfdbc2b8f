//! The files that one guest gets on top of the root image. It finds them in /usr/local.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::host;

pub struct Payload(TempDir);

impl Payload {
    pub fn empty() -> Result<Self> {
        Ok(Self(tempfile::Builder::new().prefix("agent-guard-payload-").tempdir()?))
    }

    /// A payload with `binaries`, from the directory `dir`, on the guest's PATH.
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
        mke2fs.args(["-q", "-t", "ext4", "-O", "^has_journal", "-L", "payload", "-d"]);
        host::run_quietly(mke2fs.arg(self.0.path()).arg(disk).arg("4G"))
    }
}
