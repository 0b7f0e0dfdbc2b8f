//! Who changed each path, by the kernel's word.

use std::collections::{BTreeMap, BTreeSet};

use guard_protocol::journal::Journal;
use serde::{Deserialize, Serialize};

use crate::disk::bytes;
use crate::roots::Roots;
use crate::snapshot::{Key, Snapshot, ancestors, below};

/// Subagents' paths. The agent itself has the empty one.
pub type Subagents = BTreeSet<String>;

/// What a run's journal says about the paths that its snapshots know.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Authors {
    pub by_path: BTreeMap<Key, Subagents>,
    /// git's configuration, where the run's listener made the change after vetting it.
    pub vetted: BTreeSet<Key>,
    /// Paths that somebody else may have changed after the agent, before a snapshot saw them.
    pub doubtful: BTreeSet<Key>,
    /// Whether the journal had every change.
    pub is_whole: bool,
    /// The agent still had processes at the closing snapshot.
    pub outlived: bool,
}

fn at<'a>(set: &'a BTreeSet<(Key, String)>, path: &'a [u8]) -> impl Iterator<Item = &'a String> {
    set.range((path.to_vec(), String::new())..).take_while(move |it| it.0 == path).map(|it| &it.1)
}

impl Authors {
    /// `differing` are the paths at which the snapshots differ.
    pub fn of(
        journal: &Journal,
        roots: &Roots,
        snapshots: [&Snapshot; 2],
        differing: &[Key],
    ) -> Self {
        let mut authors =
            Self { is_whole: journal.is_whole, outlived: journal.is_running, ..Self::default() };
        for path in differing {
            let moved = ancestors(path).chain([&path[..]]).flat_map(|it| at(&journal.moved, it));
            let mut by = Subagents::from_iter(at(&journal.changed, path).chain(moved).cloned());
            if by.is_empty() && path.ends_with(b"/config") && roots.in_history(path).is_some() {
                by.extend(at(&journal.changed, &[path, &b".lock"[..]].concat()).cloned());
                authors.vetted.extend((!by.is_empty()).then(|| path.clone()));
            }
            authors.by_path.extend((!by.is_empty()).then(|| (path.clone(), by)));
        }
        // Of a directory that isn't held whole, only the journal can tell that it has changed.
        let entries = snapshots.iter().flat_map(|it| &it.entries);
        let unsaved = entries
            .filter(|(_, it)| it.is_directory() && it.unsaved().is_some())
            .map(|it| &it.0[..]);
        let is_held = |path: &Key| {
            snapshots.iter().any(|it| it.entries.get(path).is_some_and(|it| it.unsaved().is_none()))
        };
        for directory in BTreeSet::from_iter(unsaved.chain(roots.caches.iter().map(|it| bytes(it))))
        {
            let range = below(directory);
            let range = (range.start, String::new())..(range.end, String::new());
            let inside = [&journal.changed, &journal.moved]
                .into_iter()
                .flat_map(|it| it.range(range.clone()));
            for (_, subagent) in inside.filter(|(path, _)| !is_held(path)) {
                let by = authors.by_path.entry(directory.into()).or_default();
                by.extend((!by.contains(subagent)).then(|| subagent.clone()));
            }
        }
        authors
    }
}
