//! Gives equal values equal numbers, in the order in which they are first seen.

use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap};

pub struct Numbering<T> {
    numbers: FxHashMap<T, u32>,
    pub values: Vec<T>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self { numbers: FxHashMap::default(), values: Vec::new() }
    }
}

impl<T: Clone + Eq + Hash> Numbering<T> {
    pub fn number(&mut self, value: T) -> u32 {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        })
    }
}

/// The same for short lists of numbers, of which there may be a million. They share one array:
/// with an allocation each, looking them up took a third of the compiler's time.
#[derive(Default)]
pub struct Lists {
    items: Vec<u32>,
    ends: Vec<u32>,
    /// An open-addressed table of each list's hash and its number plus one. At most half is used.
    slots: Vec<(u32, u32)>,
    indexed: usize,
}

impl Lists {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, number: usize) -> &[u32] {
        let start = number.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.items[start as usize..self.ends[number] as usize]
    }

    /// Forgets every list, and makes room for `count`.
    pub fn clear_for(&mut self, count: usize) {
        self.items.clear();
        self.ends.clear();
        self.slots.clear();
        self.slots.resize((2 * count + 1).next_power_of_two(), (0, 0));
        self.indexed = 0;
    }

    /// Numbers a list that the caller knows to be new, and that [`Self::number`] will never be given.
    pub fn push(&mut self, list: &[u32]) -> u32 {
        self.items.extend_from_slice(list);
        self.ends.push(self.items.len() as u32);
        self.len() as u32 - 1
    }

    pub fn number(&mut self, list: &[u32]) -> u32 {
        if 2 * self.indexed >= self.slots.len() {
            self.grow();
        }
        let hash = FxBuildHasher.hash_one(list) as u32;
        let slot = self.probe(hash, |number| self.get(number) == list);
        if self.slots[slot].1 == 0 {
            self.slots[slot] = (hash, self.push(list) + 1);
            self.indexed += 1;
        }
        self.slots[slot].1 - 1
    }

    /// The first slot for `hash` that is free, or holds a list that `is_it` accepts.
    fn probe(&self, hash: u32, is_it: impl Fn(usize) -> bool) -> usize {
        let mask = self.slots.len() - 1;
        let mut slot = hash as usize & mask;
        loop {
            match self.slots[slot] {
                (_, 0) => return slot,
                (known, number) if known == hash && is_it(number as usize - 1) => return slot,
                _ => slot = (slot + 1) & mask,
            }
        }
    }

    fn grow(&mut self) {
        let larger = vec![(0, 0); (4 * self.slots.len()).max(16)];
        for entry in std::mem::replace(&mut self.slots, larger) {
            if entry.1 != 0 {
                let slot = self.probe(entry.0, |_| false);
                self.slots[slot] = entry;
            }
        }
    }
}
