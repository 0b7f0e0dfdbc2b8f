//! Makes one event of a report's repeats. The first goes out at once, and the rest follow as a count.

use std::collections::HashMap;
use std::sync::Arc;

use guard_protocol::events::Event;

use super::describe::time_of;
use crate::kernel::Decoded;

/// Memory for one agent's reports that may yet repeat.
const AGENT_BYTES: usize = 256 << 10;

struct Fold {
    scope: u32,
    first: Arc<Event>,
    repeats: u64,
    last: u64,
}

#[derive(Default)]
struct AgentFolds {
    open: HashMap<Vec<u8>, Fold>,
    bytes: usize,
}

/// By the agent's serial.
#[derive(Default)]
pub struct Folds(HashMap<u32, AgentFolds>);

impl Folds {
    pub fn has(&self, agent: u32) -> bool {
        self.0.contains_key(&agent)
    }

    pub fn agents(&self) -> Vec<u32> {
        self.0.keys().copied().collect()
    }

    /// Counts the report if it is a repeat, and says whether it was.
    pub fn count(&mut self, agent: u32, report: &Decoded) -> bool {
        let fold = self.0.get_mut(&agent).and_then(|folds| folds.open.get_mut(report.identity));
        fold.map(|fold| (fold.repeats, fold.last) = (fold.repeats + 1, report.head.time)).is_some()
    }

    /// Returns whether the agent's folds are to be closed now, for their size.
    pub fn open(&mut self, agent: u32, report: &Decoded, first: Arc<Event>) -> bool {
        let folds = self.0.entry(agent).or_default();
        let fold = Fold { scope: report.head.scope, first, repeats: 0, last: 0 };
        folds.bytes += report.identity.len();
        folds.open.insert(report.identity.to_vec(), fold);
        folds.bytes > AGENT_BYTES
    }

    /// The events for an agent's repeats, oldest first, each with its scope.
    pub fn close(&mut self, agent: u32) -> Vec<(u32, Event)> {
        let folds = self.0.remove(&agent).unwrap_or_default().open.into_values();
        let mut repeated: Vec<Fold> = folds.filter(|fold| fold.repeats > 0).collect();
        repeated.sort_by_key(|fold| fold.last);
        let event = |Fold { scope, first, repeats, last }| {
            (scope, Event { time: time_of(last), count: repeats, ..Arc::unwrap_or_clone(first) })
        };
        repeated.into_iter().map(event).collect()
    }
}
