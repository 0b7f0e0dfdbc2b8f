//! Writes the runs' journals, and keeps each user's within their share.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use guard_common::report::flag;
use guard_protocol::journal::{Line, VERSION, is_run_id};
use guard_protocol::paths::JOURNALS;

use super::Source;
use crate::kernel::Decoded;

/// `run` reads its journal as it ends. Later only a killed one needs it, and the web page its summary.
const KEEP_TIME: Duration = Duration::from_secs(30 * 24 * 3600);
const KEEP_FILES: usize = 200;

pub(super) fn path(root: &Path, uid: u32, run: &str) -> PathBuf {
    root.join(uid.to_string()).join(run).with_extension("jsonl")
}

pub fn open(uid: u32, run: &str) -> anyhow::Result<File> {
    ensure!(is_run_id(run), "the run's id is malformed");
    File::open(path(JOURNALS.as_ref(), uid, run)).context("the guard has no journal of that run")
}

/// The files in a directory with their sizes, newest first.
pub(super) fn newest_first(directory: &Path) -> Vec<(SystemTime, u64, PathBuf)> {
    let look = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let mut files =
        Vec::from_iter(fs::read_dir(directory).into_iter().flatten().flatten().filter_map(look));
    files.sort_by(|a, b| b.cmp(a));
    files
}

struct Open {
    uid: u32,
    slot: u32,
    path: PathBuf,
    /// Hashes of the changes that it has, under this controller.
    seen: HashSet<u64>,
    pending: Vec<u8>,
}

impl Open {
    fn push(&mut self, line: &Line) {
        if serde_json::to_writer(&mut self.pending, line).is_ok() {
            self.pending.push(b'\n');
        }
    }

    fn write(&mut self) -> io::Result<()> {
        let pending = std::mem::take(&mut self.pending);
        File::options().append(true).open(&self.path)?.write_all(&pending)
    }
}

pub struct Journals {
    root: PathBuf,
    share: u64,
    /// By the agent's serial.
    open: HashMap<u32, Open>,
    /// What is left of each user's share.
    room: HashMap<u32, u64>,
}

impl Journals {
    pub fn new(root: PathBuf, share: u64) -> Self {
        Self { root, share, open: HashMap::new(), room: HashMap::new() }
    }

    pub fn begin(&mut self, agent: u32, uid: u32, run: &str) {
        if self.open.contains_key(&agent) {
            return;
        }
        let path = path(&self.root, uid, run);
        let mut open = Open { uid, slot: 0, path, seen: HashSet::new(), pending: Vec::new() };
        let made =
            DirBuilder::new().recursive(true).mode(0o700).create(open.path.with_file_name(""));
        match made.and_then(|()| File::create_new(&open.path)) {
            Ok(_) => open.push(&Line::Version(VERSION)),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => tracing::error!("a run has no journal: {}: {error}", open.path.display()),
        }
        self.open.insert(agent, open);
        self.prune(uid, self.share / 2);
    }

    /// Removes the user's oldest journals of ended runs, until all take no more than `bytes`.
    fn prune(&mut self, uid: u32, bytes: u64) {
        let is_open = |path: &Path| self.open.values().any(|it| it.path == path);
        let files = newest_first(&self.root.join(uid.to_string()));
        let (open, ended): (Vec<_>, Vec<_>) = files.into_iter().partition(|it| is_open(&it.2));
        let mut used: u64 = open.iter().map(|it| it.1).sum();
        for (index, (time, size, path)) in ended.into_iter().enumerate() {
            if index < KEEP_FILES
                && used + size <= bytes
                && !time.elapsed().is_ok_and(|it| it > KEEP_TIME)
            {
                used += size;
            } else {
                let _ = fs::remove_file(path);
            }
        }
        self.room.insert(uid, self.share.saturating_sub(used));
    }

    /// Adds a change under each of its names, unless it is there. Returns false if that failed.
    pub fn note(
        &mut self,
        source: &Source,
        report: &Decoded,
        names: impl FnOnce() -> Vec<PathBuf>,
    ) -> bool {
        let (uid, subagent) =
            (source.blank.uid, source.blank.subagent.as_deref().unwrap_or_default());
        source.blank.run.iter().for_each(|run| self.begin(source.agent, uid, run));
        let (Some(open), Some(room)) = (self.open.get_mut(&source.agent), self.room.get_mut(&uid))
        else {
            return false;
        };
        let is_moved = report.has(flag::RENAMED) && report.has(flag::DIRECTORY);
        let hash = open.seen.hasher().hash_one((
            subagent,
            is_moved,
            report.head.target_filesystem,
            report.target,
        ));
        if open.seen.contains(&hash) {
            return true;
        }
        if *room == 0 || report.has(flag::TRUNCATED) {
            return false;
        }
        open.seen.insert(hash);
        open.slot = source.slot;
        let (before, line) =
            (open.pending.len(), if is_moved { Line::Moved } else { Line::Changed });
        for name in names() {
            open.push(&line(name.into_os_string().into_vec().into(), subagent.to_owned()));
        }
        *room = room.saturating_sub((open.pending.len() - before) as u64);
        if *room > 0 {
            return true;
        }
        let is_written = open.write().is_ok();
        self.prune(uid, 0);
        is_written
    }

    /// Tells `lost` the slot of each agent whose lines couldn't be written, and their number.
    pub fn flush(&mut self, lost: impl Fn(u32, u64)) {
        for open in self.open.values_mut().filter(|open| !open.pending.is_empty()) {
            let lines = open.pending.iter().filter(|&&byte| byte == b'\n').count();
            if open.write().is_err() {
                lost(open.slot, lines as u64);
            }
        }
    }

    /// A journal whose end can't be written counts as incomplete.
    pub fn end(&mut self, agent: u32, time: SystemTime, lost: u64) {
        if let Some(mut open) = self.open.remove(&agent) {
            open.push(&Line::Ended { time, lost });
            let _ = open.write();
            if !self.open.values().any(|other| other.uid == open.uid) {
                self.room.remove(&open.uid);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_run_makes_room_among_its_own_users_ended_journals() {
        let dir = tempfile::tempdir().unwrap();
        let mut journals = Journals::new(dir.path().into(), 200);
        let runs = [(1, 1000, "00000001"), (2, 1000, "00000002"), (3, 1001, "00000003")];
        runs.iter().for_each(|&(agent, uid, run)| journals.begin(agent, uid, run));
        journals.flush(|_, _| panic!());
        [2, 3].into_iter().for_each(|agent| journals.end(agent, SystemTime::now(), 0));
        journals.begin(4, 1000, "00000004");
        assert_eq!(
            runs.map(|(_, uid, run)| path(dir.path(), uid, run).exists()),
            [true, false, true]
        );
    }
}
