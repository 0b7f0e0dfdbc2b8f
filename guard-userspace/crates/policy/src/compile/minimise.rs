//! Finds the states that no input can tell apart, by refining a partition.
//!
//! A round looks only at states with an edge into a new block, and the largest part of a split block
//! keeps its number. So a state changes its block at most log n times, as in Hopcroft's algorithm,
//! while edges stay ranges instead of single bytes.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::dfa::Dfa;
use super::numbering::Lists;
use crate::limits::MAX_STATES;

const _: () = assert!(MAX_STATES < 1 << 24, "a block and a byte share 32 bits");

pub struct Minimal {
    pub dfa: Dfa,
    /// For each of its states, the class that it has when only `views` of the outputs are seen.
    pub coarse: Vec<u32>,
}

/// `views` has a number for each output.
pub fn minimise(dfa: &Dfa, views: &[u32]) -> Minimal {
    let predecessors = &Predecessors::new(dfa);
    let seen = Vec::from_iter(dfa.outputs.iter().map(|&output| views[output as usize]));
    let coarse = classes(dfa, predecessors, &seen, &fingerprints(dfa, &seen, predecessors));
    let fine = classes(dfa, predecessors, &dfa.outputs, &coarse);
    let dfa = dfa.merged(&fine);
    let mut merged = vec![0; dfa.len()];
    fine.into_iter().zip(coarse).for_each(|(state, class)| merged[state as usize] = class);
    Minimal { dfa, coarse: merged }
}

/// The class of each state, numbered in the order of their first members. States of one class have
/// the same fingerprint.
fn classes(
    dfa: &Dfa,
    predecessors: &Predecessors,
    outputs: &[u32],
    fingerprints: &[u32],
) -> Vec<u32> {
    let mut partition = Partition::new(outputs, fingerprints);
    let mut suspects: Vec<u32> = (0..dfa.len() as u32).collect();
    let mut is_suspect = vec![false; dfa.len()];
    let (mut signatures, mut signature) = (Lists::default(), Vec::new());
    let (mut groups, mut moved) = (Vec::new(), Vec::new());
    while !suspects.is_empty() {
        suspects.iter().for_each(|&state| is_suspect[state as usize] = false);
        suspects.retain(|&state| !partition.is_alone(state));
        signatures.clear_for(suspects.len());
        groups.clear();
        for &state in &suspects {
            // Its block, then each edge in one number: the block that it leads to, and its last byte.
            signature.clear();
            signature.push(partition.block[state as usize]);
            let mut previous = u32::MAX;
            for edge in dfa.edges(state) {
                let target = partition.block[edge.target as usize];
                if std::mem::replace(&mut previous, target) == target {
                    signature.pop();
                }
                signature.push(target << 8 | u32::from(edge.last));
            }
            groups.push(signatures.number(&signature));
        }
        partition.split(&suspects, &groups, signatures.len(), &mut moved);
        suspects.clear();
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

/// For each state, a hash of the first of the shortest inputs that change its output, and of the
/// output that it leads to. States that can't be told apart have the same, and few others do, which
/// leaves little to refine.
fn fingerprints(dfa: &Dfa, outputs: &[u32], predecessors: &Predecessors) -> Vec<u32> {
    let mix =
        |hash: u32, byte: u8| (hash.rotate_left(9) ^ u32::from(byte)).wrapping_mul(0x9e37_79b1);
    let (mut hashes, mut distances) = (vec![0; dfa.len()], vec![u32::MAX; dfa.len()]);
    let mut queue = Vec::with_capacity(dfa.len());
    for (state, &output) in outputs.iter().enumerate() {
        let change = dfa.ranges(state as u32).find(|&(.., to)| outputs[to as usize] != output);
        if let Some((byte, _, to)) = change {
            (hashes[state], distances[state]) = (mix(!outputs[to as usize], byte), 0);
            queue.push(state as u32);
        }
    }
    let mut done = 0;
    while let Some(&state) = queue.get(done) {
        done += 1;
        let distance = distances[state as usize];
        if let Some(less) = distance.checked_sub(1)
            && let Some((byte, _, to)) =
                dfa.ranges(state).find(|&(.., to)| distances[to as usize] == less)
        {
            hashes[state as usize] = mix(hashes[to as usize], byte);
        }
        for &predecessor in predecessors.of(state) {
            if distances[predecessor as usize] == u32::MAX {
                distances[predecessor as usize] = distance + 1;
                queue.push(predecessor);
            }
        }
    }
    hashes
}

struct Predecessors {
    starts: Vec<u32>,
    states: Vec<u32>,
}

impl Predecessors {
    fn new(dfa: &Dfa) -> Self {
        let mut starts = vec![0u32; dfa.len() + 1];
        dfa.all_edges().iter().for_each(|edge| starts[edge.target as usize] += 1);
        for index in 1..starts.len() {
            starts[index] += starts[index - 1];
        }
        let mut states = vec![0; starts[dfa.len()] as usize];
        for state in 0..dfa.len() as u32 {
            for edge in dfa.edges(state) {
                let start = &mut starts[edge.target as usize];
                *start -= 1;
                states[*start as usize] = state;
            }
        }
        Self { starts, states }
    }

    fn of(&self, state: u32) -> &[u32] {
        &self.states[self.starts[state as usize] as usize..self.starts[state as usize + 1] as usize]
    }
}

struct Partition {
    /// By state.
    block: Vec<u32>,
    blocks: Vec<Block>,
    members: Vec<u32>,
}

#[derive(Clone, Default)]
struct Block {
    size: u32,
    /// In [`Partition::members`]. Those that have left the block are still listed.
    listed: Range<u32>,
    /// During a split: the states that no group has taken, and the largest group with its size.
    rest: u32,
    largest: (u32, u32),
}

impl Partition {
    fn new(outputs: &[u32], fingerprints: &[u32]) -> Self {
        let mut numbers =
            FxHashMap::with_capacity_and_hasher(outputs.len() / 2, Default::default());
        let mut blocks = Vec::new();
        let number = |(&output, &fingerprint): (&u32, &u32)| {
            let key = u64::from(output) << 32 | u64::from(fingerprint);
            let block = *numbers.entry(key).or_insert_with(|| {
                blocks.push(Block::default());
                blocks.len() as u32 - 1
            });
            blocks[block as usize].size += 1;
            block
        };
        let block = outputs.iter().zip(fingerprints).map(number).collect();
        let mut partition = Self { block, blocks, members: Vec::new() };
        partition.list(0, 0..outputs.len() as u32);
        partition
    }

    /// Lists `states`, which are all the members of the blocks from `first` on.
    fn list(&mut self, first: usize, states: impl Iterator<Item = u32>) {
        let mut end = self.members.len() as u32;
        for block in &mut self.blocks[first..] {
            block.listed = end..end;
            end += block.size;
        }
        self.members.resize(end as usize, 0);
        for state in states {
            let listed = &mut self.blocks[self.block[state as usize] as usize].listed;
            self.members[listed.end as usize] = state;
            listed.end += 1;
        }
    }

    fn is_alone(&self, state: u32) -> bool {
        self.blocks[self.block[state as usize] as usize].size == 1
    }

    fn add_block(&mut self, size: u32) -> u32 {
        self.blocks.push(Block { size, ..Block::default() });
        self.blocks.len() as u32 - 1
    }

    /// Parts each group of `suspects` from the rest of its block, and puts the states that changed
    /// block into `moved`.
    fn split(&mut self, suspects: &[u32], groups: &[u32], count: usize, moved: &mut Vec<u32>) {
        const TAKEN: u32 = u32::MAX;
        // Each group's block and size.
        let mut parts = vec![(0, 0); count];
        for (&state, &group) in suspects.iter().zip(groups) {
            let block = std::mem::replace(&mut self.block[state as usize], TAKEN);
            parts[group as usize] = (block, parts[group as usize].1 + 1);
        }
        for &(block, _) in &parts {
            let block = &mut self.blocks[block as usize];
            (block.rest, block.largest) = (block.size, (0, 0));
        }
        for (&(block, size), group) in parts.iter().zip(0..) {
            let block = &mut self.blocks[block as usize];
            (block.rest, block.largest) = (block.rest - size, block.largest.max((size, group)));
        }
        let first_new = self.blocks.len();
        for ((block, size), group) in parts.iter_mut().zip(0..) {
            let Block { listed, rest, largest, .. } = self.blocks[*block as usize].clone();
            if largest != (*size, group) || *size <= rest {
                self.blocks[*block as usize].size -= *size;
                *block = self.add_block(*size);
            } else if rest > 0 {
                // This group keeps the block, and the rest leaves.
                let (new, mut kept) = (self.add_block(rest), listed.start);
                for index in listed {
                    let state = self.members[index as usize];
                    if self.block[state as usize] == *block {
                        self.block[state as usize] = new;
                        moved.push(state);
                    } else if self.block[state as usize] == TAKEN {
                        self.members[kept as usize] = state;
                        kept += 1;
                    }
                }
                let block = &mut self.blocks[*block as usize];
                (block.size, block.listed.end) = (block.size - rest, kept);
            }
        }
        for (&state, &group) in suspects.iter().zip(groups) {
            let block = parts[group as usize].0;
            self.block[state as usize] = block;
            moved.extend((block as usize >= first_new).then_some(state));
        }
        self.list(first_new, moved.iter().copied());
    }

    fn into_classes(self) -> Vec<u32> {
        let mut numbers = vec![None; self.blocks.len()];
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
