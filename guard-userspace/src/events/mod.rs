//! Events: their format, their log and their way to readers.

mod event;
mod journal;
mod log;
mod summary;

pub use event::{Event, RuleRef};
pub use journal::Journal;
pub use log::{Log, Snapshot, log_files};
pub use summary::Summary;

/// A time as events have it. Such strings sort as the times do.
pub fn timestamp(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(std::time::UNIX_EPOCH)).to_string()
}
