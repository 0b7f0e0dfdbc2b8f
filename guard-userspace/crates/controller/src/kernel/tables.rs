//! Compiled tables in the kernel. Equal tables are shared, and a few unused ones are kept.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use anyhow::{Context, ensure};
use aya::maps::{Array, ArrayOfMaps, Map, MapData};
use guard_common::limits::MAX_TABLES;
use guard_common::maps::Binding;
use guard_common::verdict::Layers;
use sha2::{Digest as _, Sha256};

use super::pins::open_map;
use super::serials::Serials;
use super::shared::Shared;
use super::syscall;

/// Unused tables kept for the next run in the same workspace.
const IDLE_TABLES: usize = 16;
/// Kernel memory for all tables together.
const MAX_BYTES: usize = 512 << 20;
const INNER_MAP: u32 = 1 << 12;
const MMAPABLE: u32 = 1 << 10;

/// Identifies the inputs or the cells of a table.
pub type Digest = [u8; 32];

struct Entry {
    stamp: u32,
    bytes: usize,
    users: u32,
    /// Its cells' digest, then those of the inputs that were last compiled to it.
    digests: Vec<Digest>,
}

pub struct Tables {
    map: ArrayOfMaps<MapData, MapData>,
    serials: Serials,
    entries: HashMap<u16, Entry>,
    by_digest: HashMap<Digest, u16>,
    idle: VecDeque<u16>,
    free: BTreeSet<u16>,
    doomed: Sender<u16>,
    cleared: Receiver<u16>,
}

/// Empties indexes on a thread of its own, since each waits for an RCU grace period.
fn clear_forever(map: &MapData, doomed: &Receiver<u16>, cleared: &Sender<u16>) {
    while let Ok(first) = doomed.recv() {
        let batch: Vec<u16> = std::iter::once(first).chain(doomed.try_iter()).collect();
        // A hook that read the old binding must still find the table, or it would deny.
        std::thread::sleep(Duration::from_secs(1));
        for index in batch {
            // If this fails, the next table at this index replaces the old one.
            let _ = syscall::clear_index(map.fd().as_fd(), index.into());
            let _ = cleared.send(index);
        }
    }
}

impl Tables {
    /// `inherited` are the bindings of an earlier controller's scopes. Each counts as one use.
    pub fn open(inherited: impl Iterator<Item = Binding>) -> anyhow::Result<Self> {
        let mut entries = HashMap::new();
        for binding in inherited {
            let entry = Entry { stamp: binding.stamp(), bytes: 0, users: 0, digests: Vec::new() };
            entries.entry(binding.table() as u16).or_insert(entry).users += 1;
        }
        let ((doomed, to_clear), (on_cleared, cleared)) = (channel(), channel());
        let map = open_map("TABLES")?;
        let clearer = std::thread::Builder::new().name("tables".into());
        clearer.spawn(move || clear_forever(&map, &to_clear, &on_cleared))?;
        Ok(Self {
            map: Map::ArrayOfMaps(open_map("TABLES")?).try_into()?,
            free: (0..MAX_TABLES as u16).filter(|index| !entries.contains_key(index)).collect(),
            serials: Serials::open()?,
            entries,
            by_digest: HashMap::new(),
            idle: VecDeque::new(),
            doomed,
            cleared,
        })
    }

    /// Takes one use of the table that `inputs` were compiled to, if it is still there.
    pub fn reuse(&mut self, inputs: &Digest, enforcing: Layers) -> Option<Binding> {
        let index = *self.by_digest.get(inputs)?;
        let entry = self.entries.get_mut(&index)?;
        entry.users += 1;
        self.idle.retain(|&idle| idle != index);
        Some(Binding::new(index, enforcing, entry.stamp))
    }

    /// Takes one use of a table with these cells.
    pub fn acquire(
        &mut self,
        inputs: Digest,
        cells: &[u64],
        enforcing: Layers,
    ) -> anyhow::Result<Binding> {
        const REMEMBERED_INPUTS: usize = 16;
        let bytes: Vec<u8> = cells.iter().flat_map(|cell| cell.to_ne_bytes()).collect();
        let digest: Digest = Sha256::digest(bytes).into();
        let index = match self.by_digest.get(&digest) {
            Some(&index) => index,
            None => self.install(digest, cells).context("loading the policy into the kernel")?,
        };
        let entry = self.entries.get_mut(&index).context("a table went missing")?;
        if entry.digests.len() > REMEMBERED_INPUTS {
            self.by_digest.remove(&entry.digests.remove(1));
        }
        entry.digests.push(inputs);
        self.by_digest.insert(inputs, index);
        self.reuse(&inputs, enforcing).context("a table went missing")
    }

    fn install(&mut self, digest: Digest, cells: &[u64]) -> anyhow::Result<u16> {
        let bytes = size_of_val(cells);
        let used: usize = self.entries.values().map(|entry| entry.bytes).sum();
        ensure!(used + bytes <= MAX_BYTES, "all policies together exceed {} MiB", MAX_BYTES >> 20);
        self.free.extend(self.cleared.try_iter());
        let index =
            *self.free.first().with_context(|| format!("{MAX_TABLES} tables are in use"))?;

        let array = Array::<MapData, u64>::create(cells.len().try_into()?, INNER_MAP | MMAPABLE)?;
        let data = aya::maps::IterableMap::map(&array);
        let memory = Shared::of::<u64>(data)?;
        memory.words().iter().zip(cells).for_each(|(to, &cell)| to.store(cell, Relaxed));
        drop(memory);
        self.map.set(index.into(), data, 0)?;

        // The directory cache goes by the stamp, so it must never repeat. The odd factor keeps
        // serials distinct, from each other and from the stamps of earlier builds' tables.
        let stamp = self.serials.next()?.wrapping_mul(0x9e37_79b1);
        self.free.remove(&index);
        self.entries.insert(index, Entry { stamp, bytes, users: 0, digests: vec![digest] });
        self.by_digest.insert(digest, index);
        Ok(index)
    }

    /// Gives back one use.
    pub fn release(&mut self, binding: Binding) {
        let index = binding.table() as u16;
        let Some(entry) = self.entries.get_mut(&index) else { return };
        entry.users = entry.users.saturating_sub(1);
        if entry.users > 0 {
            return;
        }
        self.idle.push_back(index);
        if self.idle.len() > IDLE_TABLES
            && let Some(oldest) = self.idle.pop_front()
            && let Some(entry) = self.entries.remove(&oldest)
        {
            for digest in &entry.digests {
                self.by_digest.remove(digest);
            }
            let _ = self.doomed.send(oldest);
        }
    }
}
