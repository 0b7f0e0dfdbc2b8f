//! The cache of slow results, shared by all checkouts of one user.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

pub fn dir() -> Result<PathBuf> {
    let base = (std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from))
        .or_else(|| Some(std::env::home_dir()?.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is set")?;
    let dir = base.join("agent-guard");
    fs::create_dir_all(&dir).with_context(|| format!("can't create {}", dir.display()))?;
    Ok(dir)
}

/// Excludes other xtask processes until the result is dropped.
pub fn lock(name: &str) -> Result<File> {
    let file = File::create(dir()?.join(format!("{name}.lock")))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            eprintln!("==> Waiting for another xtask that is working on {name}");
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error).context("can't lock the cache"),
    }
    Ok(file)
}

/// The directory that `build` fills for these `inputs`. It is built at most once, and appears
/// only when complete, so an interrupted build is never mistaken for a result.
pub fn entry(
    name: &str,
    inputs: &[&str],
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let key = hex::encode(&Sha256::digest(inputs.join("\0"))[..6]);
    let cache = dir()?;
    let entry = cache.join(format!("{name}-{key}"));
    if entry.exists() {
        return Ok(entry);
    }
    let _lock = lock(name)?;
    if !entry.exists() {
        let staging = tempfile::Builder::new().prefix("incomplete-").tempdir_in(cache)?;
        build(staging.path())?;
        fs::rename(staging.keep(), &entry)?;
    }
    Ok(entry)
}
