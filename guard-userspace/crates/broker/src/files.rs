//! Root's files, which the broker gets from the enforcer.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use guard_enforcer::requests::{self as enforcer, FileChange};
pub use guard_enforcer::requests::{FileInfo, Open};
use guard_harness::machine::OsSystem;
use guard_policy::{Context, Entry, Symlinks, System};

pub fn open(path: &Path, how: Open) -> io::Result<File> {
    Ok(enforcer::open(path.into(), how)?.0.into())
}

/// `None` in place of the error for a file that isn't there.
pub fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path, Open::Read)?.read_to_end(&mut bytes).map(|_| bytes)
}

/// The text of a file that only root may read.
pub fn read_secret(path: &Path) -> anyhow::Result<String> {
    let (file, mut text) = (open(path, Open::Read)?, String::new());
    let metadata = file.metadata()?;
    anyhow::ensure!(
        metadata.is_file()
            && [0, rustix::process::geteuid().as_raw()].contains(&metadata.uid())
            && metadata.mode() & 0o077 == 0,
        "a secret must be in a file that root owns, with mode 0600"
    );
    file.take(64 << 10).read_to_string(&mut text)?;
    Ok(text.trim_start_matches('\u{feff}').trim().into())
}

/// Opens a file of lines for appending. A crash may have torn the last, which must not swallow the next.
pub fn open_lines(path: &Path) -> io::Result<File> {
    let (mut file, mut last) = (open(path, Open::Append)?, *b"\n");
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, end)?;
    }
    file.write_all(if last == *b"\n" { b"" } else { b"\n" }).map(|()| file)
}

/// Replaces a file in one step.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let written = open(&draft, Open::Truncate).and_then(|mut it| it.write_all(bytes));
    written.and_then(|()| rename(&draft, path)).inspect_err(|_| drop(remove(&draft)))
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    enforcer::change_file(from.into(), FileChange::Rename(to.into()))
}

pub fn remove(path: &Path) -> io::Result<()> {
    enforcer::change_file(path.into(), FileChange::Remove)
}

pub fn list(directory: &Path) -> io::Result<Vec<FileInfo>> {
    enforcer::look(directory.into(), true)
}

/// What `path` leads to.
pub fn look(path: &Path) -> io::Result<FileInfo> {
    enforcer::look(path.into(), false)?.pop().ok_or(ErrorKind::NotFound.into())
}

/// The machine as root's settings and policies see it, even if only root can read them.
pub struct AsRoot;

fn or_as_root<T>(own: io::Result<T>, as_root: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    own.or_else(|it| if it.kind() == ErrorKind::PermissionDenied { as_root() } else { Err(it) })
}

impl System for AsRoot {
    fn entry(&self, path: &Path) -> Entry {
        OsSystem.entry(path)
    }

    fn lstat(&self, path: &Path) -> io::Result<()> {
        or_as_root(OsSystem.lstat(path), || {
            let is_listed = list(&path.with_file_name(""))?.iter().any(|it| it.path == path);
            is_listed.then_some(()).ok_or(ErrorKind::NotFound.into())
        })
    }

    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        or_as_root(OsSystem.read(path, limit), || {
            let mut bytes = Vec::new();
            open(path, Open::Read)?.take(limit as u64).read_to_end(&mut bytes).map(|_| bytes)
        })
    }

    fn real_file(&self, path: &Path) -> Option<PathBuf> {
        look(path)
            .ok()
            .filter(|it| it.mode & libc::S_IFMT == libc::S_IFREG)
            .map(|it| it.path.into())
    }

    fn real_path(&self, path: &Path) -> PathBuf {
        look(path).map_or_else(|_| OsSystem.real_path(path), |it| it.path.into())
    }

    fn is_exposed(&self, path: &Path, context: &Context, symlinks: &mut Symlinks) -> bool {
        OsSystem.is_exposed(path, context, symlinks)
    }

    fn find_context(&self, home: &Path, workspace: Option<&Path>) -> Option<Context> {
        OsSystem.find_context(home, workspace)
    }
}
