//! The JSON lines log.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Take, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::thread::JoinHandle;

use guard_protocol::config;
use guard_protocol::events::Event;
use rustc_hash::FxHashMap as HashMap;

use super::kept;
use crate::files::{self, Open, if_found};
use crate::sync::lock;

/// `path`, then its rotated files from newest to oldest.
fn log_files(config: &config::Log) -> impl DoubleEndedIterator<Item = PathBuf> {
    (0..=config.keep).map(|number| match number {
        0 => config.path.clone(),
        _ => config.path.with_added_extension(number.to_string()),
    })
}

/// Every file that the log may make.
pub fn own_files(config: &config::Log) -> impl Iterator<Item = PathBuf> {
    log_files(config).chain(kept::files(config))
}

/// Unlike the log's path, this takes no right to search its directory.
fn name_of(file: &File) -> io::Result<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

pub struct Log {
    config: config::Log,
    /// With the name that it had when it was opened.
    file: Option<(File, PathBuf)>,
    pending: Vec<u8>,
    /// The denials in `pending`.
    pub unflushed: u64,
    /// Events that couldn't be written.
    pub errors: u64,
    /// Whether the last write failed.
    pub failing: bool,
    /// Bytes of each user's events that rotation spares.
    share: u64,
    /// Bytes by uid, since the last rotation.
    written: HashMap<u32, usize>,
    sparing: Option<JoinHandle<()>>,
}

impl Log {
    pub fn new(config: config::Log) -> Self {
        Self::sparing(config, config::Shares::default().log_bytes)
    }

    pub(crate) fn sparing(config: config::Log, share: u64) -> Self {
        let (file, pending, written, sparing) = Default::default();
        Self {
            config,
            file,
            pending,
            unflushed: 0,
            errors: 0,
            failing: false,
            share,
            written,
            sparing,
        }
    }

    pub fn push(&mut self, event: &Event) {
        self.unflushed += event.count;
        self.push_line(event.uid, |line| drop(serde_json::to_writer(line, event)));
    }

    /// Adds the event of `uid`'s that `write` appends as JSON.
    pub fn push_line(&mut self, uid: u32, write: impl FnOnce(&mut Vec<u8>)) {
        let before = self.pending.len();
        write(&mut self.pending);
        self.pending.push(b'\n');
        *self.written.entry(uid).or_default() += self.pending.len() - before;
        if self.pending.len() as u64 >= self.config.max_bytes.min(1 << 20) / 16 {
            self.flush();
        }
    }

    /// Writes what was pushed. A failure is counted and said once; it holds nothing else up.
    pub fn flush(&mut self) {
        if self.pending.is_empty() {
            return;
        }
        let lines = std::mem::take(&mut self.pending);
        let result = self.append(&lines);
        if let Err(error) = &result {
            self.errors += lines.iter().filter(|&&byte| byte == b'\n').count() as u64;
            if !self.failing {
                tracing::error!(
                    "events are not being logged: {}: {error}",
                    self.config.path.display()
                );
            }
        }
        (self.failing, self.unflushed) = (result.is_err(), 0);
        self.pending = lines;
        self.pending.clear();
    }

    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        // Somebody else may have rotated or removed the file.
        let current = |(file, name): &(File, PathBuf)| name_of(file).is_ok_and(|now| now == *name);
        let (mut file, mut name) =
            self.file.take().filter(current).map_or_else(|| self.open(), Ok)?;
        let mut length = file.metadata()?.len();
        if length > 0 && length + lines.len() as u64 > self.config.max_bytes {
            self.rotate()?;
            ((file, name), length) = (self.open()?, 0);
        }
        // On a full disk, leave no half line behind.
        file.write_all(lines).inspect_err(|_| drop(file.set_len(length)))?;
        self.file = Some((file, name));
        Ok(())
    }

    fn open(&self) -> io::Result<(File, PathBuf)> {
        let file = files::open_lines(&self.config.path)?;
        name_of(&file).map(|name| (file, name))
    }

    fn rotate(&mut self) -> io::Result<()> {
        // Reading a file takes far less time than filling the next, so this hardly ever waits.
        self.finish_sparing();
        let [_, dropped, _] = kept::files(&self.config);
        let files: Vec<PathBuf> = log_files(&self.config).chain([dropped.clone()]).collect();
        files
            .windows(2)
            .rev()
            .try_for_each(|pair| if_found(files::rename(&pair[0], &pair[1])).map(drop))?;
        let busiest = self.written.drain().max_by_key(|&(_, bytes)| bytes).map(|(uid, _)| uid);
        if files::look(&dropped).is_ok() {
            let (config, share) = (self.config.clone(), self.share);
            let spare = move || {
                if let Err(error) = kept::spare(&config, share, busiest) {
                    tracing::error!("users' older events are rotated away: {error}");
                    kept::files(&config)[1..].iter().for_each(|file| drop(files::remove(file)));
                }
            };
            self.sparing = Some(std::thread::Builder::new().name("rotate".into()).spawn(spare)?);
        }
        Ok(())
    }

    pub(super) fn finish_sparing(&mut self) {
        self.sparing.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.finish_sparing();
    }
}

/// The log as it was at one moment, whatever is appended or rotated later.
pub struct Snapshot(pub(super) Vec<Take<File>>);

impl Snapshot {
    pub const DAMAGED: &str = "skipped a damaged line of the log";

    pub fn take(config: &config::Log) -> io::Result<Self> {
        let (mut files, [kept, dropped, _]) = (Vec::new(), kept::files(config));
        let _moving = lock(&kept::MOVING);
        for path in [kept, dropped].into_iter().chain(log_files(config).rev()) {
            if let Some(file) = if_found(files::open(&path, Open::Read))? {
                let length = file.metadata()?.len();
                files.push(file.take(length));
            }
        }
        Ok(Self(files))
    }

    /// Its events, oldest first. `None` stands for a line that is damaged or can't be read.
    pub fn events(self) -> impl Iterator<Item = Option<Event>> {
        self.0.into_iter().flat_map(|file| {
            // A read error repeats for ever, so it ends its file.
            let mut failed = false;
            let lines = BufReader::new(file).split(b'\n');
            let lines =
                lines.take_while(move |line| !std::mem::replace(&mut failed, line.is_err()));
            lines.map(|line| serde_json::from_slice(&line.ok()?).ok())
        })
    }

    /// Its events and those of another log, by their times.
    pub fn merged(self, other: Option<Self>) -> impl Iterator<Item = Option<Event>> {
        let other = other.unwrap_or(Self(Vec::new()));
        let [mut ours, mut theirs] = [self, other].map(|it| it.events().peekable());
        std::iter::from_fn(move || {
            let is_earlier = |it: &Option<Event>| match (it, ours.peek()) {
                (Some(it), Some(Some(ours))) => it.time < ours.time,
                _ => true,
            };
            theirs.next_if(is_earlier).or_else(|| ours.next())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(config: &config::Log, counts: std::ops::Range<u64>) -> Log {
        let mut log = Log::new(config.clone());
        for count in counts {
            log.push(&Event { count, ..Event::default() });
            log.flush();
        }
        log
    }

    fn counts(config: &config::Log) -> Vec<Option<u64>> {
        Snapshot::take(config).unwrap().events().map(|event| Some(event?.count)).collect()
    }

    #[test]
    fn rotation_keeps_the_newest_events_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let config = config::Log { path: dir.path().join("e.jsonl"), max_bytes: 400, keep: 2 };
        write(&config, 0..20);
        assert_eq!(counts(&config), (14..20).map(Some).collect::<Vec<_>>());
    }

    #[test]
    fn a_flood_leaves_other_users_their_newest_events() {
        let dir = tempfile::tempdir().unwrap();
        let config = config::Log { path: dir.path().join("e.jsonl"), max_bytes: 4000, keep: 1 };
        let event = |uid, count| Event { uid, count, ..Event::default() };
        let line = serde_json::to_vec(&event(1001, 0)).unwrap().len() as u64 + 1;
        let mut log = Log::sparing(config.clone(), 3 * line);
        (0..5).for_each(|count| log.push(&event(1001, count)));
        (100..1000).for_each(|count| log.push(&event(1000, count)));
        log.flush();
        drop(log);
        let counts: Vec<u64> = counts(&config).into_iter().flatten().collect();
        assert_eq!((&counts[..3], counts.last()), (&[2, 3, 4][..], Some(&999)));
        assert!(counts[3] > 900, "{counts:?}");
    }

    #[test]
    fn a_torn_line_costs_only_itself() {
        let dir = tempfile::tempdir().unwrap();
        let config = config::Log { path: dir.path().join("e.jsonl"), ..Default::default() };
        fs::write(&config.path, "{\"version\":1,\"ti").unwrap();
        write(&config, 7..8);
        assert_eq!(counts(&config), [None, Some(7)]);
    }

    #[test]
    fn unwritable_events_are_counted() {
        let config = config::Log { path: "/dev/full".into(), ..Default::default() };
        assert_eq!(write(&config, 0..3).errors, 3);
    }
}
