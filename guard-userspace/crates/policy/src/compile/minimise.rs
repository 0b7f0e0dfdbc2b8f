//! Finds the states that no input can tell apart, by refining a partition.
//!
//! A round looks only at states with an edge into a new block, and the largest part of a split block
//! keeps its number. So a state changes its block at most log n times, as in Hopcroft's algorithm,
//! while edges stay ranges instead of single bytes.

use std::ops::Range;

use super::dfa::Dfa;
use super::numbering::Lists;
use crate::limits::MAX_STATES;

const _: () = assert!(MAX_STATES < 1 << 24, "a block and a byte share 32 bits");

/// The class of each state, numbered in the order of their first members.
pub fn classes(dfa: &Dfa, outputs: &[u32]) -> Vec<u32> {
    let predecessors = Predecessors::new(dfa);
    let mut partition = Partition::new(outputs);
    let mut suspects: Vec<u32> = (0..dfa.len() as u32).collect();
    let mut is_suspect = vec![false; dfa.len()];
    let (mut signature, mut entries, mut moved) = (Vec::new(), Vec::new(), Vec::new());
    while !suspects.is_empty() {
        let mut signatures = Lists::default();
        entries.clear();
        for state in suspects.drain(..) {
            is_suspect[state as usize] = false;
            let block = partition.block[state as usize];
            if partition.spans[block as usize].len() == 1 {
                continue;
            }
            // Each edge in one number: the block that it leads to, and its last byte.
            signature.clear();
            for edge in dfa.edges(state) {
                let target = partition.block[edge.target as usize];
                signature.pop_if(|previous| *previous >> 8 == target);
                signature.push(target << 8 | u32::from(edge.last));
            }
            let group = u64::from(block) << 32 | u64::from(signatures.number(&signature));
            entries.push(Suspect { group, state });
        }
        entries.sort_unstable_by_key(|suspect| suspect.group);
        for block in entries.chunk_by(|a, b| a.block() == b.block()) {
            partition.split(
                block[0].block(),
                block.chunk_by(|a, b| a.group == b.group),
                &mut moved,
            );
        }
        for state in moved.drain(..) {
            for &predecessor in predecessors.of(state) {
                if !std::mem::replace(&mut is_suspect[predecessor as usize], true) {
                    suspects.push(predecessor);
                }
            }
        }
    }
    partition.into_classes()
}

/// A state that may no longer belong in its block.
struct Suspect {
    /// Its block, then the number of its edges' signature.
    group: u64,
    state: u32,
}

impl Suspect {
    fn block(&self) -> u32 {
        (self.group >> 32) as u32
    }
}

struct Predecessors {
    starts: Vec<u32>,
    states: Vec<u32>,
}

impl Predecessors {
    fn new(dfa: &Dfa) -> Self {
        let all = || (0..dfa.len() as u32).flat_map(|s| dfa.edges(s).iter().map(move |e| (s, e)));
        let mut starts = vec![0u32; dfa.len() + 1];
        all().for_each(|(_, edge)| starts[edge.target as usize] += 1);
        for index in 1..starts.len() {
            starts[index] += starts[index - 1];
        }
        let mut states = vec![0; starts[dfa.len()] as usize];
        for (state, edge) in all() {
            starts[edge.target as usize] -= 1;
            states[starts[edge.target as usize] as usize] = state;
        }
        Self { starts, states }
    }

    fn of(&self, state: u32) -> &[u32] {
        &self.states[self.starts[state as usize] as usize..self.starts[state as usize + 1] as usize]
    }
}

/// The states, ordered so that each block is one span.
struct Partition {
    order: Vec<u32>,
    index: Vec<usize>,
    block: Vec<u32>,
    spans: Vec<Range<usize>>,
}

impl Partition {
    fn new(outputs: &[u32]) -> Self {
        let mut order: Vec<u32> = (0..outputs.len() as u32).collect();
        order.sort_by_key(|&state| outputs[state as usize]);
        let (mut index, mut block) = (vec![0; order.len()], vec![0; order.len()]);
        let mut spans = Vec::new();
        let mut next = 0;
        for members in order.chunk_by(|&a, &b| outputs[a as usize] == outputs[b as usize]) {
            let start = next;
            for &state in members {
                (index[state as usize], block[state as usize]) = (next, spans.len() as u32);
                next += 1;
            }
            spans.push(start..next);
        }
        Self { order, index, block, spans }
    }

    /// Splits `block` into `groups` and the rest, and adds the states that changed block to `moved`.
    fn split<'a>(
        &mut self,
        block: u32,
        groups: impl Iterator<Item = &'a [Suspect]>,
        moved: &mut Vec<u32>,
    ) {
        let Range { start: mut next, end } = self.spans[block as usize];
        let mut parts = Vec::new();
        for group in groups {
            parts.push(next..next + group.len());
            for suspect in group {
                let (from, displaced) = (self.index[suspect.state as usize], self.order[next]);
                self.order.swap(from, next);
                self.index.swap(suspect.state as usize, displaced as usize);
                next += 1;
            }
        }
        parts.push(next..end);
        let largest = (0..parts.len()).max_by_key(|&part| parts[part].len()).unwrap_or(0);
        self.spans[block as usize] = parts.swap_remove(largest);
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            for &state in &self.order[part.clone()] {
                self.block[state as usize] = self.spans.len() as u32;
                moved.push(state);
            }
            self.spans.push(part);
        }
    }

    fn into_classes(self) -> Vec<u32> {
        let mut numbers = vec![None; self.spans.len()];
        let mut count = 0;
        let number = |block: u32| {
            *numbers[block as usize].get_or_insert_with(|| {
                count += 1;
                count - 1
            })
        };
        self.block.into_iter().map(number).collect()
    }
}
