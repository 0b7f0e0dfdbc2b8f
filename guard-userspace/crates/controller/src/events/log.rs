//! The JSON lines log.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Take, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use guard_protocol::config;
use guard_protocol::events::Event;

/// `path`, then its rotated files from newest to oldest.
pub fn log_files(config: &config::Log) -> impl DoubleEndedIterator<Item = PathBuf> {
    (0..=config.keep).map(|number| match number {
        0 => config.path.clone(),
        _ => config.path.with_added_extension(number.to_string()),
    })
}

pub struct Log {
    config: config::Log,
    file: Option<File>,
    pending: Vec<u8>,
    /// Events that couldn't be written.
    pub errors: u64,
    failing: bool,
}

impl Log {
    pub fn new(config: config::Log) -> Self {
        Self { config, file: None, pending: Vec::new(), errors: 0, failing: false }
    }

    pub fn push(&mut self, event: &Event) {
        if serde_json::to_writer(&mut self.pending, event).is_ok() {
            self.pending.push(b'\n');
        }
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
        self.failing = result.is_err();
    }

    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        // Somebody else may have rotated or removed the file.
        let named = self.config.path.metadata().map(|named| named.ino()).ok();
        let current = |file: &File| file.metadata().is_ok_and(|own| Some(own.ino()) == named);
        let mut file = self.file.take().filter(current).map_or_else(|| self.open(), Ok)?;
        let mut length = file.metadata()?.len();
        if length > 0 && length + lines.len() as u64 > self.config.max_bytes {
            self.rotate()?;
            (file, length) = (self.open()?, 0);
        }
        // On a full disk, leave no half line behind.
        file.write_all(lines).inspect_err(|_| drop(file.set_len(length)))?;
        self.file = Some(file);
        Ok(())
    }

    fn open(&self) -> io::Result<File> {
        fs::create_dir_all(self.config.path.with_file_name(""))?;
        let mut options = OpenOptions::new();
        let mut file =
            options.read(true).append(true).create(true).mode(0o640).open(&self.config.path)?;
        // A crash may have torn the last line, which must not swallow the next.
        if let Some(last) = file.metadata()?.len().checked_sub(1) {
            let mut byte = [0];
            file.read_exact_at(&mut byte, last)?;
            if byte != *b"\n" {
                file.write_all(b"\n")?;
            }
        }
        Ok(file)
    }

    fn rotate(&self) -> io::Result<()> {
        let files: Vec<PathBuf> = log_files(&self.config).collect();
        if files.len() == 1 {
            return fs::remove_file(&files[0]);
        }
        files.windows(2).rev().try_for_each(|pair| match fs::rename(&pair[0], &pair[1]) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        })
    }
}

/// The log as it was at one moment, whatever is appended or rotated later.
pub struct Snapshot(Vec<Take<File>>);

impl Snapshot {
    pub const DAMAGED: &str = "skipped a damaged line of the log";

    pub fn take(config: &config::Log) -> io::Result<Self> {
        let mut files = Vec::new();
        for path in log_files(config).rev() {
            match File::open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                file => {
                    let file = file?;
                    let length = file.metadata()?.len();
                    files.push(file.take(length));
                }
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
