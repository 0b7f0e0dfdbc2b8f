//! Requests about files. The broker owns none: the logs and all state stay root's, and it gets them
//! opened. It can make no link and set no mode, so a path below one of these stays there.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Component, Path};
use std::sync::OnceLock;
use std::time::SystemTime;

use anyhow::ensure;
use guard_sys::paths::{CONFIG_DIR, GATEWAYS, HELD_FILES, NAMES, RECORDS, STATE_DIR, TRUST};
use serde::{Deserialize, Serialize};

use crate::control::OPTIONS;
use crate::wire::Fd;

#[derive(Debug, Serialize, Deserialize)]
pub struct Paths {
    /// Each stands for itself, and for its name with one more extension.
    pub logs: Vec<OsString>,
    /// Files and directories to read.
    pub settings: Vec<OsString>,
}

static PATHS: OnceLock<Paths> = OnceLock::new();

/// All but the first two make the file and its directories if need be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Open {
    Read,
    Extend,
    /// For reading too.
    Append,
    Truncate,
    New,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileChange {
    Rename(OsString),
    Remove,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileInfo {
    /// In a listing its own, and else that with no symlink in it.
    pub path: OsString,
    pub bytes: u64,
    pub modified: SystemTime,
    pub uid: u32,
    pub mode: u32,
}

fn is_plain(path: &Path) -> bool {
    path.is_absolute() && !path.components().any(|it| it == Component::ParentDir)
}

impl Paths {
    fn has_log(&self, path: &Path) -> bool {
        let is_ours = |it: &OsStr| {
            ["kept", "dropped", "draft"].iter().any(|own| it == *own)
                || it.to_str().is_some_and(|it| it.parse::<u8>().is_ok())
        };
        let stem = path.extension().is_some_and(is_ours).then(|| path.with_extension(""));
        self.logs.iter().map(Path::new).any(|log| log == path || Some(log) == stem.as_deref())
    }
}

fn is_state(path: &Path) -> bool {
    let is_held = path.as_os_str().as_encoded_bytes().rsplit(|&it| it == b'/').any(|name| {
        name.starts_with(Path::new(HELD_FILES).file_name().unwrap_or_default().as_encoded_bytes())
    });
    let directories = [STATE_DIR, RECORDS, NAMES, GATEWAYS, TRUST];
    is_plain(path) && !is_held && directories.iter().any(|it| path.starts_with(it))
}

fn is_log(path: &Path) -> bool {
    PATHS.get().is_some_and(|it| it.has_log(path))
}

/// Outside the daemon the caller has only its own rights, and any file will do.
fn may_change(path: &Path) -> bool {
    OPTIONS.get().is_none() || is_state(path) || is_log(path)
}

fn is_setting(path: &Path) -> bool {
    let named = PATHS.get().into_iter().flat_map(|it| &it.settings);
    let mut named = named.chain(OPTIONS.get().and_then(|it| it.config_file.as_ref()));
    is_plain(path) && path.starts_with(CONFIG_DIR)
        || named
            .any(|it| path.strip_prefix(it).is_ok_and(|rest| is_plain(&Path::new("/").join(rest))))
}

/// A policy of root's may lie anywhere, and may extend any other.
fn open_policy(path: &Path) -> anyhow::Result<File> {
    let found = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let (own, metadata) = (format!("/proc/self/fd/{}", found.as_raw_fd()), found.metadata()?);
    ensure!(
        metadata.is_file()
            && (metadata.uid(), metadata.nlink()) == (0, 1)
            && fs::read_link(&own)?.extension().is_some_and(|it| it == "toml"),
        "only root can read it, so it must be root's and end in .toml"
    );
    Ok(File::open(own)?)
}

pub fn configure(paths: Paths) -> anyhow::Result<()> {
    ensure!(PATHS.set(paths).is_ok(), "the paths are set already");
    Ok(())
}

pub fn open(path: OsString, how: Open) -> anyhow::Result<Fd> {
    let (path, mut options) = (Path::new(&path), File::options());
    if how == Open::Read && !may_change(path) && !is_setting(path) {
        return Ok(Fd(open_policy(path)?.into()));
    }
    ensure!(how == Open::Read || may_change(path), "{} isn't the broker's", path.display());
    match how {
        Open::Read => options.read(true).custom_flags(libc::O_NONBLOCK),
        Open::Extend => options.append(true),
        Open::Append => options.read(true).append(true).create(true),
        Open::Truncate => options.write(true).truncate(true).create(true),
        Open::New => options.write(true).create_new(true),
    };
    // Log shippers read as the group of the logs' directory.
    let is_log = is_log(path) || path.starts_with(guard_sys::paths::LOG_DIR);
    let (mode, directory_mode) = match (path.starts_with(TRUST), is_log) {
        (true, _) => (0o644, 0o711),
        (_, true) => (0o640, 0o755),
        _ => (0o600, 0o700),
    };
    let file = match options.mode(mode).open(path) {
        Err(error)
            if error.kind() == ErrorKind::NotFound && !matches!(how, Open::Read | Open::Extend) =>
        {
            DirBuilder::new()
                .recursive(true)
                .mode(directory_mode)
                .create(path.with_file_name(""))?;
            options.open(path)?
        }
        file => file?,
    };
    Ok(Fd(file.into()))
}

pub fn change_file(path: OsString, change: FileChange) -> anyhow::Result<()> {
    let require_own = |path: &OsString| {
        ensure!(may_change(path.as_ref()), "{} isn't the broker's", path.display());
        Ok(())
    };
    require_own(&path)?;
    match change {
        FileChange::Rename(to) => {
            require_own(&to)?;
            // A directory would take along what isn't the broker's.
            ensure!(!fs::symlink_metadata(&path)?.is_dir(), "{} is a directory", path.display());
            Ok(fs::rename(path, to)?)
        }
        FileChange::Remove => Ok(fs::remove_file(path)?),
    }
}

pub fn look(path: OsString, list: bool) -> anyhow::Result<Vec<FileInfo>> {
    let describe = |path: std::path::PathBuf, it: fs::Metadata| FileInfo {
        path: path.into(),
        bytes: it.len(),
        modified: it.modified().unwrap_or(SystemTime::UNIX_EPOCH),
        uid: it.uid(),
        mode: it.mode(),
    };
    if !list {
        return Ok(vec![describe(fs::canonicalize(&path)?, fs::metadata(&path)?)]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        match entry.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            metadata => files.push(describe(entry.path(), metadata?)),
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_state_and_the_logs_are_the_brokers() {
        let logs = ["/var/log/events.jsonl", "/srv/activity"].map(OsString::from).into();
        let paths = Paths { logs, settings: Vec::new() };
        let is_own = |path: &&str| is_state(path.as_ref()) || paths.has_log(path.as_ref());
        let own = "/var/log/events.jsonl /var/log/events.jsonl.3 /srv/activity.kept \
            /var/lib/agent-guard/changes/1000/1.jsonl /run/agent-guard/state/7.json";
        let others = "/var/log/events /var/log/events.jsonl.sh /srv/activity/1 /run/agent-guard/lock \
            /var/lib/agent-guard/../../../etc/passwd /var/lib/agent-guard/held.json \
            /var/lib/agent-guard/./held.json.new/ /var/lib/agent-guard2 var/lib/agent-guard/x";
        assert_eq!(own.split(' ').find(|it| !is_own(it)), None);
        assert_eq!(others.split(' ').find(is_own), None);
    }

    #[test]
    fn a_policy_must_be_called_one_by_its_real_name() {
        let dir = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("/etc/passwd", dir.path().join("a.toml")).unwrap();
        assert!(open_policy(&dir.path().join("a.toml")).is_err());
    }
}
