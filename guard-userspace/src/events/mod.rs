//! Events: their format, their log and their way to readers.

mod event;

pub use event::{Event, RuleRef};
