//! Reads a log on from where an earlier read stopped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};

use guard_protocol::events::Event;
use guard_protocol::otlp::Cursor;
use sha2::{Digest, Sha256};

use super::Snapshot;

/// One read ends with the line that reaches this.
const BATCH_BYTES: u64 = 512 << 10;

fn start_of(file: &File) -> io::Result<Cursor> {
    let mut bytes = [0; 1024];
    let length = file.read_at(&mut bytes, 0)?;
    let hash = Sha256::digest(bytes[..length].split(|&it| it == b'\n').next().unwrap_or_default());
    let head = u64::from_le_bytes(std::array::from_fn(|at| hash[at]));
    Ok(Cursor { inode: file.metadata()?.ino(), head, offset: 0 })
}

impl Snapshot {
    /// The next events, and moves the cursor past them. If its file has gone, they are the oldest there are.
    pub(crate) fn read_on(self, cursor: &mut Option<Cursor>) -> io::Result<Vec<Event>> {
        let starts = self.0.iter().map(|file| start_of(file.get_ref()));
        let mut places = starts.collect::<io::Result<Vec<_>>>()?;
        let found = cursor.and_then(|cursor| {
            let at = places.iter().position(|it| *it == Cursor { offset: 0, ..cursor })?;
            places[at] = cursor;
            Some(at)
        });
        if found.is_none() && cursor.take().is_some() {
            tracing::error!("a log was rotated past its export, which may lack some events");
        }
        let (mut events, mut bytes) = (Vec::new(), 0);
        for (file, mut place) in self.0.into_iter().zip(places).skip(found.unwrap_or(0)) {
            let (left, mut file) = (file.limit().saturating_sub(place.offset), file.into_inner());
            file.seek(SeekFrom::Start(place.offset))?;
            let (mut lines, mut line) = (BufReader::new(file.take(left)), Vec::new());
            while bytes < BATCH_BYTES && lines.read_until(b'\n', &mut line)? > 0 {
                events.extend(serde_json::from_slice::<Event>(&line).ok());
                place.offset += line.len() as u64;
                bytes += line.len() as u64;
                *cursor = Some(place);
                line.clear();
            }
        }
        Ok(events)
    }
}

#[cfg(test)]
#[test]
fn each_event_is_read_once_through_rotations_until_the_log_loses_it() {
    let dir = tempfile::tempdir().unwrap();
    let config =
        guard_protocol::config::Log { path: dir.path().join("e"), max_bytes: 400, keep: 2 };
    let (mut log, mut cursor) = (super::Log::sparing(config.clone(), 0), None);
    for (written, read) in [(0..0, 0..0), (0..3, 0..3), (3..3, 3..3), (3..7, 3..7), (7..20, 14..20)]
    {
        for count in written {
            log.push(&Event { count, ..Event::default() });
            log.flush();
        }
        log.finish_sparing();
        let events = Snapshot::take(&config).unwrap().read_on(&mut cursor).unwrap();
        assert_eq!(Vec::from_iter(events.iter().map(|it| it.count)), Vec::from_iter(read));
    }
}
