//! Where events go: the log, the journal and those who follow them.

mod bus;
mod cursor;
mod histories;
mod journald;
mod kept;
mod log;
mod trail;

pub(crate) use bus::{EventBus, Subscription};
pub(crate) use histories::{Histories, Reader};
pub use log::Snapshot;
pub(crate) use log::{Log, own_files};
pub(crate) use trail::Trail;
