//! The kernel's array of compiled tables.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use aya::maps::{Array, ArrayOfMaps, IterableMap, Map, MapData};
use guard_common::limits::{MAX_TABLE_CELLS, MAX_TABLES};

use super::pins::open_map;
use super::shared::Shared;
use super::{ScopeMaps, syscall};
use crate::lock;

const INNER_MAP: u32 = 1 << 12;
const MMAPABLE: u32 = 1 << 10;
/// The broker keeps well below this, with its idle tables and those that a reload replaces.
const MAX_BYTES: u64 = 2 << 30;

/// The size of the table at each index that is in use.
type Sizes = Arc<Mutex<BTreeMap<u16, u64>>>;

pub struct Tables {
    sizes: Sizes,
    doomed: Sender<u16>,
}

/// Empties indexes on a thread of its own, since each waits for an RCU grace period.
fn clear_forever(map: &MapData, doomed: &Receiver<u16>, sizes: &Sizes) {
    while let Ok(first) = doomed.recv() {
        let batch: Vec<u16> = std::iter::once(first).chain(doomed.try_iter()).collect();
        // A hook that read the old binding must still find the table, or it would deny.
        std::thread::sleep(Duration::from_secs(1));
        for index in batch {
            // If this fails, the next table at this index replaces the old one.
            let _ = syscall::clear_index(map.fd().as_fd(), index.into());
            lock(sizes).remove(&index);
        }
    }
}

fn fill(index: u16, cells: &File, count: u32) -> anyhow::Result<()> {
    let array = Array::<MapData, u64>::create(count, INNER_MAP | MMAPABLE)?;
    cells.read_exact_at(Shared::of::<u64>(array.map())?.bytes_mut(), 0)?;
    // The pin may be a new one.
    let mut tables: ArrayOfMaps<MapData, MapData> =
        Map::ArrayOfMaps(open_map("TABLES")?).try_into()?;
    Ok(tables.set(index.into(), array.map(), 0)?)
}

impl Tables {
    /// The tables of an earlier daemon's scopes stay until they are removed.
    pub fn open() -> anyhow::Result<Self> {
        let (maps, map, (doomed, to_clear)) = (ScopeMaps::get()?, open_map("TABLES")?, channel());
        let bindings = maps.used_slots().chain([0]).map(|slot| maps.scope(slot).binding);
        let used = bindings.filter(|it| it.0 != 0).map(|it| (it.table() as u16, 0));
        let sizes = Arc::new(Mutex::new(used.collect()));
        let (clearer, cleared) = (std::thread::Builder::new().name("tables".into()), sizes.clone());
        clearer.spawn(move || clear_forever(&map, &to_clear, &cleared))?;
        Ok(Self { sizes, doomed })
    }

    /// Only their number is checked: the programs check every index that they read from a table.
    pub fn add(&self, cells: &File) -> anyhow::Result<(u16, u32)> {
        let bytes = cells.metadata()?.len();
        let is_whole = bytes % 8 == 0 && (1..=MAX_TABLE_CELLS as u64).contains(&(bytes / 8));
        ensure!(is_whole, "the table is malformed");
        // The directory cache goes by the stamp, so it must never repeat. The odd factor keeps
        // serials distinct, from each other and from the stamps of earlier builds' tables.
        let stamp = ScopeMaps::get()?.next_serial()?.wrapping_mul(0x9e37_79b1);
        let mut sizes = lock(&self.sizes);
        ensure!(
            sizes.values().sum::<u64>() + bytes <= MAX_BYTES,
            "the tables take too much memory"
        );
        let index = (0..MAX_TABLES as u16).find(|index| !sizes.contains_key(index));
        let index = index.with_context(|| format!("{MAX_TABLES} tables are in use"))?;
        sizes.insert(index, bytes);
        drop(sizes);
        fill(index, cells, (bytes / 8) as u32).inspect_err(|_| self.remove(index))?;
        Ok((index, stamp))
    }

    pub fn remove(&self, index: u16) {
        let _ = self.doomed.send(index);
    }
}
