//! Keeps the store within its size and its age.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use crate::disk::{Needs, step};
use crate::run::{self, Run, newest_first};
use crate::snapshot::{Hash, Snapshot};
use crate::store::{Store, discard, footprint};

const DAY: Duration = Duration::from_secs(24 * 3600);

impl Store {
    /// Adds a line to the file `size`, whose lines add up to the store's.
    pub(crate) fn count_growth(&self, bytes: u64) -> io::Result<()> {
        step(Needs::Room)?;
        let mut file = File::options().append(true).create(true).open(self.root.join("size"))?;
        file.write_all(format!("{bytes}\n").as_bytes())
    }

    fn is_due(&self) -> bool {
        let sizes = fs::read_to_string(self.root.join("size")).unwrap_or_default();
        let pruned = self.root.join("pruned").metadata().and_then(|it| it.modified());
        sizes.lines().flat_map(str::parse).fold(0, u64::saturating_add) > self.limits.max_bytes
            || !pruned.is_ok_and(|time| time.elapsed().is_ok_and(|it| it < DAY))
    }

    /// The objects that a run needs beyond `held`, and their size.
    fn needs(&self, run: &Run, held: &HashSet<Hash>) -> anyhow::Result<(HashSet<Hash>, u64)> {
        let (mut new, mut bytes) = (HashSet::from_iter(run.authors.map(|it| it.0)), 0);
        let mut add = |hash: Hash, size: u64| {
            let is_new = !held.contains(&hash) && new.insert(hash);
            bytes += if is_new { footprint(size) } else { 0 };
        };
        let parts = run.after.iter().chain([&run.before]).flat_map(|it| &it.parts);
        for part in parts.filter(|part| !held.contains(&part.0)) {
            let content = self.read(&part.0)?;
            add(part.0, content.len() as u64);
            for (_, entry) in Snapshot::decode(&content)? {
                entry.hash().into_iter().for_each(|hash| add(*hash, entry.stat.size));
            }
        }
        Ok((new, bytes))
    }

    /// Removes the oldest runs and what only they need, if that is due and nobody else uses the store.
    /// The newest run stays whatever its size, and so does one that hasn't ended.
    pub fn prune(self) -> anyhow::Result<()> {
        if !self.is_due() || self.lock.0.try_lock().is_err() {
            return Ok(());
        }
        let (mut held, mut total, mut is_full) = (HashSet::new(), 0, false);
        for (index, path) in self.all_runs().iter().enumerate() {
            // An error that may pass must not cost a run its objects.
            let found = match run::read(path).and_then(|run| Ok((self.needs(&run, &held)?, run))) {
                Err(error) if error.downcast_ref::<io::Error>().is_some_and(is_passing) => {
                    return Err(error);
                }
                found => found.ok(),
            };
            let is_old =
                |run: &Run| run.started.elapsed().is_ok_and(|it| it > DAY * self.limits.keep_days);
            if let Some(((new, bytes), run)) = found.filter(|(_, run)| !is_old(run)) {
                // A tenth is left free, so that this isn't due again at once.
                is_full |= total + bytes > self.limits.max_bytes / 10 * 9;
                if index == 0 || !is_full || !run.is_closed() {
                    held.extend(new);
                    total += bytes;
                    continue;
                }
            }
            step(Needs::Nothing)?;
            fs::remove_file(path)?;
            let directory = path.with_file_name("");
            File::open(&directory)?.sync_all()?;
            let _ = fs::remove_dir(directory);
        }
        let is_held = |path: &Path| {
            let mut hash = Hash::default();
            path.file_name()
                .is_some_and(|it| hex::decode_to_slice(it.as_encoded_bytes(), &mut hash).is_ok())
                && held.contains(&hash)
        };
        let files =
            ["objects", "drafts"].into_iter().flat_map(|it| newest_first(&self.root.join(it)));
        files.filter(|path| !is_held(path)).for_each(|path| discard(&path));
        self.replace(&self.root.join("size"), format!("{total}\n").as_bytes())?;
        Ok(self.replace(&self.root.join("pruned"), b"")?)
    }
}

fn is_passing(error: &io::Error) -> bool {
    error.raw_os_error().is_some() && error.kind() != io::ErrorKind::NotFound
}
