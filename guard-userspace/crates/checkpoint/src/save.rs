//! Takes a snapshot, and puts the content of its new files into the store.

use std::io::Read;

use anyhow::Context;
use rustix::fs::{AtFlags, StatxFlags, statx};

use crate::disk::{self, as_path};
use crate::progress::Progress;
use crate::roots::Roots;
use crate::scan::scan;
use crate::snapshot::{Content, Entry, Snapshot, Stat, Why};
use crate::store::{Batch, Store, footprint};

fn save(batch: &mut Batch, path: &[u8], entry: &mut Entry) -> anyhow::Result<()> {
    let Ok(file) = disk::open_file(path) else {
        entry.content = Content::Unsaved(Why::Unreadable);
        return Ok(());
    };
    // It may have been replaced since the scan. If it is written from now on, its times will differ.
    let stat = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let planned = entry.stat.size;
    (entry.mode, entry.stat) = (stat.stx_mode.into(), Stat::of(&stat));
    if entry.stat.size <= planned.saturating_mul(2).saturating_add(1 << 20) {
        let hash = batch.add(file.take(entry.stat.size));
        entry.content =
            Content::File(hash.with_context(|| format!("saving {}", as_path(path).display()))?);
    }
    Ok(())
}

impl Store {
    /// `known` are the run's other snapshots. Hashes are taken from `cache` where they still hold.
    pub(crate) fn snapshot(
        &self,
        roots: &Roots,
        known: &[&Snapshot],
        cache: &Snapshot,
    ) -> anyhow::Result<Snapshot> {
        let mut snapshot = scan(roots, known, cache, self.root.parent().unwrap_or(&self.root));
        let held = snapshot
            .entries
            .values()
            .filter(|it| it.hash().is_some())
            .map(|it| footprint(it.stat.size));
        let mut room =
            self.limits.max_bytes.saturating_sub(held.sum()).min(self.half_of_free_space()?);
        let is_new = |it: &Entry| it.unsaved() == Some(Why::NoRoom) && !it.is_directory();
        let mut new =
            Vec::from_iter(snapshot.entries.iter_mut().filter(|(_, entry)| is_new(entry)));
        // If room runs out, the fewest files go without.
        new.sort_by_key(|(_, entry)| entry.stat.size);
        new.retain_mut(|(path, entry)| {
            let is_pack = || path.ends_with(b".pack") && roots.in_history(path).is_some();
            if entry.stat.size > self.limits.max_file_bytes && !is_pack() {
                entry.content = Content::Unsaved(Why::TooLarge);
                return false;
            }
            room.checked_sub(footprint(entry.stat.size)).inspect(|left| room = *left).is_some()
        });
        let total = new.iter().map(|(_, entry)| entry.stat.size).sum();
        let (mut batch, mut progress) =
            (self.batch(), Progress::of_bytes("saving the workspace", total));
        for (path, entry) in new {
            save(&mut batch, path, entry)?;
            progress.add(entry.stat.size);
        }
        batch.commit().with_context(|| format!("writing to {}", self.root.display()))?;
        Ok(snapshot)
    }
}
