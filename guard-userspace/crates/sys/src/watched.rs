//! Settings files that change under a running process.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

/// Tells one content of a file from the next: device, inode, size and time of change.
type Stamp = Option<(u64, u64, u64, i64, i64)>;

type Parser<T> = Box<dyn Fn(&[u8]) -> T + Send + Sync>;

/// A file that is parsed again whenever it has changed.
pub struct Watched<T> {
    path: PathBuf,
    parse: Parser<T>,
    last: Mutex<Option<(Stamp, Arc<T>)>>,
}

impl<T> Watched<T> {
    pub fn new(path: PathBuf, parse: impl Fn(&[u8]) -> T + Send + Sync + 'static) -> Self {
        Self { path, parse: Box::new(parse), last: Mutex::new(None) }
    }

    /// The same `Arc` for as long as the file is the same. A missing file counts as empty.
    pub fn current(&self) -> Arc<T> {
        let metadata = fs::metadata(&self.path).ok();
        let stamp = metadata.map(|m| (m.dev(), m.ino(), m.size(), m.ctime(), m.ctime_nsec()));
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, value)) = last.as_ref().filter(|(seen, _)| *seen == stamp) {
            return value.clone();
        }
        match fs::read(&self.path) {
            Ok(bytes) => last.insert((stamp, Arc::new((self.parse)(&bytes)))).1.clone(),
            Err(error) => {
                if error.kind() != io::ErrorKind::NotFound {
                    tracing::warn!("can't read {}: {error}", self.path.display());
                }
                // Without a stamp, a file that exists is tried again next time.
                last.insert((None, Arc::new((self.parse)(b"")))).1.clone()
            }
        }
    }
}
