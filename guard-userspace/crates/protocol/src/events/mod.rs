//! Events: their format, and summaries of many.

mod event;
mod history;
mod summary;

pub use event::Event;
pub use guard_policy::RuleRef;
pub use history::{Denials, History, Query};
pub use summary::Summary;

/// A time as events have it. Such strings sort as the times do.
pub fn timestamp(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(std::time::UNIX_EPOCH)).to_string()
}
