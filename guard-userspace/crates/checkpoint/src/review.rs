//! What changed in a run. Looking at a run for the first time closes it.

use std::borrow::Cow;
use std::collections::BTreeSet;

use guard_protocol::journal::Journal;
use rustix::fs::FileType;
use serde_json::Value;

use crate::authors::{Authors, Subagents};
use crate::disk::bytes;
use crate::history::stage_the_same;
use crate::roots::Roots;
use crate::run::Run;
use crate::snapshot::{Content, Entry, Key, Snapshot, Why, split};
use crate::store::Store;

pub(crate) struct Change {
    pub path: Key,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
    /// Empty if the journal doesn't have it.
    pub by: Subagents,
    pub runs_later: bool,
}

pub struct Review {
    pub run: Run,
    /// Whether the agent has processes now.
    pub is_running: bool,
    /// Why it isn't known who made each change, if it isn't.
    pub gap: Option<String>,
    pub(crate) before: Snapshot,
    pub(crate) after: Snapshot,
    pub(crate) authors: Authors,
    /// Those by others too, in the order of their paths.
    pub(crate) changes: Vec<Change>,
}

/// Each value that isn't empty under one of `keys`, however deep, with the way to it.
fn under_keys(value: &Value, keys: &[String], way: &str, found: &mut Vec<(String, Value)>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        let way = format!("{way}/{key}");
        match keys.contains(key) {
            true if inner.as_object().is_some_and(|it| it.is_empty()) => {}
            true => found.push((way, inner.clone())),
            false => under_keys(inner, keys, &way, found),
        }
    }
}

impl Store {
    /// The parts that count of a JSON file that changes all the time, if this is one.
    pub(crate) fn counted_keys(
        &self,
        roots: &Roots,
        path: &[u8],
        entry: Option<&Entry>,
    ) -> Option<Value> {
        let (_, keys) = roots.outside_of(path).filter(|(_, keys)| !keys.is_empty())?;
        let mut found = Vec::new();
        if let Some(entry) = entry {
            under_keys(
                &serde_json::from_slice(&self.read(entry.hash()?).ok()?).ok()?,
                keys,
                "",
                &mut found,
            );
        }
        Some(Value::Object(found.into_iter().collect()))
    }

    /// Whether the two are alike, or are indexes that stage the same.
    pub(crate) fn are_alike(
        &self,
        roots: &Roots,
        path: &[u8],
        a: Option<&Entry>,
        b: Option<&Entry>,
    ) -> bool {
        let (Some(a), Some(b)) = (a, b) else { return a.is_none() && b.is_none() };
        let read = |it: &Entry| self.read(it.hash()?).ok();
        a.is_like(b)
            || roots.in_history(path).is_some_and(|it| it.is_index())
                && read(a).zip(read(b)).is_some_and(|(a, b)| stage_the_same(&a, &b))
    }

    fn differing(&self, roots: &Roots, before: &Snapshot, after: &Snapshot) -> Vec<Key> {
        let is_same = |(path, entry): (&Key, &Entry), other: &Snapshot| {
            other.entries.get(path) == Some(entry)
        };
        let changed = before.entries.iter().filter(|&it| !is_same(it, after));
        let added = after.entries.iter().filter(|(path, _)| !before.entries.contains_key(*path));
        let paths = BTreeSet::from_iter(changed.chain(added).map(|(path, _)| path));
        let differs = |path: &&Key| {
            let (a, b) = (before.at(path), after.at(path));
            let [a, b] = [a.as_deref(), b.as_deref()];
            let keys = self.counted_keys(roots, path, a);
            !self.are_alike(roots, path, a, b)
                && (keys.is_none() || keys != self.counted_keys(roots, path, b))
        };
        paths.into_iter().filter(differs).cloned().collect()
    }

    /// For `run`, whose command has just ended. `journal` fetches the run's.
    pub fn close(
        &self,
        mut run: Run,
        journal: impl FnOnce() -> anyhow::Result<Journal>,
    ) -> anyhow::Result<Review> {
        let before = self.load(&run.before)?;
        let after = self.snapshot(&run.roots, &[&before], &before)?;
        let mut batch = self.batch();
        run.after = Some(batch.add_snapshot(&after)?);
        batch.commit()?;
        let journal = journal();
        if journal.is_err() {
            self.write(&run)?;
        }
        self.attribute(run, before, after, journal)
    }

    pub fn review(
        &self,
        run: Run,
        journal: impl FnOnce() -> anyhow::Result<Journal>,
    ) -> anyhow::Result<Review> {
        let before = self.load(&run.before)?;
        let Some(after) = &run.after else {
            let after = self.snapshot(&run.roots, &[&before], &before)?;
            return self.attribute(run, before, after, journal());
        };
        let mut after = self.load(after)?;
        let Some(name) = &run.authors else { return self.attribute(run, before, after, journal()) };
        let (mut authors, mut is_running) =
            (postcard::from_bytes::<Authors>(&self.read(&name.0)?)?, false);
        if authors.outlived
            && let Ok(journal) = journal()
        {
            // What its last processes have changed since is listed too.
            let now = self.snapshot(&run.roots, &[&before, &after], &after)?;
            let later = Authors::of(
                &journal,
                &run.roots,
                [&after, &now],
                &self.differing(&run.roots, &after, &now),
            );
            for (path, by) in later
                .by_path
                .into_iter()
                .filter(|(path, _)| !authors.by_path.contains_key(path))
                .collect::<Vec<_>>()
            {
                after.entries.remove(&path);
                after.entries.extend(now.entries.get(&path).map(|it| (path.clone(), it.clone())));
                authors.doubtful.insert(path.clone());
                authors.by_path.insert(path, by);
            }
            is_running = journal.is_running;
        }
        let differing = self.differing(&run.roots, &before, &after);
        Ok(Review { is_running, ..Review::new(run, [before, after], authors, differing) })
    }

    /// Finds out who made the changes, and keeps that once it can't change any more.
    fn attribute(
        &self,
        mut run: Run,
        before: Snapshot,
        after: Snapshot,
        journal: anyhow::Result<Journal>,
    ) -> anyhow::Result<Review> {
        let differing = self.differing(&run.roots, &before, &after);
        let journal = match journal {
            Ok(journal) => journal,
            Err(error) => {
                let gap = Some(format!("{error:#}"));
                return Ok(Review {
                    gap,
                    ..Review::new(run, [before, after], Authors::default(), differing)
                });
            }
        };
        let mut authors = Authors::of(&journal, &run.roots, [&before, &after], &differing);
        if let Some(ended) = journal.ended.filter(|_| !run.is_closed()) {
            // `run` was killed, and this snapshot comes late.
            let is_later = |path: &&Key| {
                after.entries.get(*path).is_some_and(|it| it.stat.change_time() > ended)
            };
            authors.doubtful = differing.iter().filter(is_later).cloned().collect();
        }
        if run.is_closed() || !journal.is_running {
            let mut batch = self.batch();
            run.after = Some(run.after.take().map_or_else(|| batch.add_snapshot(&after), Ok)?);
            run.authors = Some(batch.add_bytes(&postcard::to_allocvec(&authors)?)?);
            batch.commit()?;
            self.write(&run)?;
        }
        Ok(Review {
            is_running: journal.is_running,
            ..Review::new(run, [before, after], authors, differing)
        })
    }
}

impl Review {
    fn new(
        run: Run,
        [before, after]: [Snapshot; 2],
        authors: Authors,
        differing: Vec<Key>,
    ) -> Self {
        let roots = &run.roots;
        let change = |path: Key| {
            let is_cache = roots.caches.iter().any(|it| bytes(it) == path);
            let cache = || is_cache.then(|| Entry::unknown(FileType::Directory, Why::Cache));
            let [old, new] =
                [&before, &after].map(|it| it.at(&path).map(Cow::into_owned).or_else(cache));
            let all = |test: fn(&Entry) -> bool| old.iter().chain(&new).all(test);
            // An ignored directory stands for those in it, and a socket that has gone is no loss.
            let is_inner = [&before, &after].iter().any(|it| {
                it.entries.get(split(&path).0).is_some_and(|it| it.unsaved() == Some(Why::Ignored))
            });
            if is_inner && all(|it| it.unsaved() == Some(Why::Ignored))
                || old.is_some() && all(|it| it.content == Content::Special)
            {
                return None;
            }
            // An empty directory runs nothing, and neither does a file that has gone.
            let may_run = new.as_ref().is_some_and(|it| it.content != Content::Directory);
            let runs_later = may_run && roots.runs_later(&path) && !authors.vetted.contains(&path);
            let by = authors.by_path.get(&path).cloned().unwrap_or_default();
            Some(Change { path, before: old, after: new, by, runs_later })
        };
        let paths =
            BTreeSet::from_iter(differing.into_iter().chain(authors.by_path.keys().cloned()));
        let changes = paths.into_iter().filter_map(change).collect();
        let gap = (!authors.is_whole).then(|| "some of the run's records were lost".to_owned());
        Self { run, is_running: false, gap, before, after, authors, changes }
    }

    /// Whether the agent made the change, or may have.
    pub(crate) fn is_agents(&self, change: &Change) -> bool {
        !change.by.is_empty() || self.gap.is_some()
    }

    /// The number of paths that somebody else changed during the run.
    pub fn changed_by_others(&self) -> usize {
        let is_in_project = |it: &Change| {
            self.run.roots.in_project(&it.path).is_some()
                && self.run.roots.in_history(&it.path).is_none()
        };
        self.changes.iter().filter(|it| !self.is_agents(it) && is_in_project(it)).count()
    }
}
