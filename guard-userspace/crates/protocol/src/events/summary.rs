//! Many events as a few lines.

use std::collections::HashMap;

use super::Event;

/// Distinct lines kept. Further events are only counted.
const MAX_GROUPS: usize = 10_000;

/// Events grouped by who tried what, whatever the process and the time.
#[derive(Default)]
pub struct Summary {
    groups: Vec<Event>,
    index: HashMap<[String; 4], usize>,
    /// The counts of all events added.
    pub total: u64,
}

impl Summary {
    pub fn add(&mut self, event: Event) {
        self.total += event.count;
        let key = [event.actor(), event.verdict.clone(), event.op.clone(), event.target.clone()];
        if let Some(&index) = self.index.get(&key) {
            let count = self.groups[index].count + event.count;
            self.groups[index] = Event { count, ..event };
        } else if self.groups.len() < MAX_GROUPS {
            self.index.insert(key, self.groups.len());
            self.groups.push(event);
        }
    }

    /// The last event of each group with the group's count, most frequent first.
    pub fn groups(mut self) -> Vec<Event> {
        self.groups.sort_by_key(|event| std::cmp::Reverse(event.count));
        self.groups
    }
}
