//! Events: their format, and summaries of many.

mod event;
mod history;
mod ocsf;
mod summary;
mod trail;

pub use event::Event;
pub use guard_policy::RuleRef;
pub use history::{Denials, History, Query};
pub use ocsf::ocsf;
pub use summary::Summary;
pub use trail::Milestone;

/// A time as events have it. Such strings sort as the times do.
pub fn timestamp(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(std::time::UNIX_EPOCH)).to_string()
}
