//! The trail: agents' starts and ends, and people's answers. It has a log of its own, so that a
//! flood of denials rotates none of it away.

use std::sync::{Arc, Mutex, MutexGuard};

use guard_protocol::events::Event;

use super::{EventBus, Log};
use crate::sync::lock;

/// Answers come from threads, so it has its own lock. No other is taken under that.
#[derive(Clone)]
pub struct Trail(Arc<Mutex<EventBus>>);

impl Trail {
    pub fn new(log: Log) -> Self {
        Self(Arc::new(EventBus::new(log).into()))
    }

    pub fn bus(&self) -> MutexGuard<'_, EventBus> {
        lock(&self.0)
    }

    pub fn add(&self, entries: impl IntoIterator<Item = Event>) {
        let mut bus = self.bus();
        entries.into_iter().for_each(|entry| bus.publish(&[], entry));
        bus.flush();
    }
}
