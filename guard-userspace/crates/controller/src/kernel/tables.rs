//! The kernel's array of compiled tables.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use anyhow::Context;
use aya::maps::{Array, ArrayOfMaps, Map, MapData};
use guard_common::limits::MAX_TABLES;

use super::pins::open_map;
use super::serials::Serials;
use super::shared::Shared;
use super::syscall;

const INNER_MAP: u32 = 1 << 12;
const MMAPABLE: u32 = 1 << 10;

/// Hands out the array's indexes.
pub struct TableSlots {
    serials: Serials,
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

impl TableSlots {
    pub fn open(is_used: impl Fn(u16) -> bool) -> anyhow::Result<Self> {
        let ((doomed, to_clear), (on_cleared, cleared)) = (channel(), channel());
        let map = open_map("TABLES")?;
        let clearer = std::thread::Builder::new().name("tables".into());
        clearer.spawn(move || clear_forever(&map, &to_clear, &on_cleared))?;
        let free = (0..MAX_TABLES as u16).filter(|&index| !is_used(index)).collect();
        Ok(Self { serials: Serials::open()?, free, doomed, cleared })
    }

    /// A free index, and a stamp for the table that will be there.
    pub fn reserve(&mut self) -> anyhow::Result<(u16, u32)> {
        // The directory cache goes by the stamp, so it must never repeat. The odd factor keeps
        // serials distinct, from each other and from the stamps of earlier builds' tables.
        let stamp = self.serials.next()?.wrapping_mul(0x9e37_79b1);
        self.free.extend(self.cleared.try_iter());
        Ok((
            self.free.pop_first().with_context(|| format!("{MAX_TABLES} tables are in use"))?,
            stamp,
        ))
    }

    pub fn release(&self, index: u16) {
        let _ = self.doomed.send(index);
    }

    /// Puts cells at a reserved index. It waits for an RCU grace period.
    pub fn fill(index: u16, cells: &[u8]) -> anyhow::Result<()> {
        let (cells, _) = cells.as_chunks();
        let array = Array::<MapData, u64>::create(cells.len().try_into()?, INNER_MAP | MMAPABLE)?;
        let data = aya::maps::IterableMap::map(&array);
        let memory = Shared::of::<u64>(data)?;
        memory
            .words()
            .iter()
            .zip(cells)
            .for_each(|(to, &cell)| to.store(u64::from_ne_bytes(cell), Relaxed));
        drop(memory);
        let mut tables: ArrayOfMaps<MapData, MapData> =
            Map::ArrayOfMaps(open_map("TABLES")?).try_into()?;
        Ok(tables.set(index.into(), data, 0)?)
    }
}
