//! Where events go: the log and the journal.

mod journal;
mod log;

pub use journal::Journal;
pub use log::{Log, Snapshot, log_files};
