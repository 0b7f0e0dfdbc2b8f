//! Works out what an undo will do, and what it must leave alone.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;

use guard_protocol::journal::ChangeRow;

use crate::disk::bytes;
use crate::history::InHistory;
use crate::review::{Change, Review};
use crate::rows::{renames, rows};
use crate::snapshot::{Content, Entry, Key, Snapshot, ancestors, below, split, within};
use crate::store::Store;

/// Which of a run's changes are meant. By default, all of the agent's.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Absolute. A directory brings its contents.
    pub paths: Vec<PathBuf>,
    /// A subagent's path or id. It brings those that the subagent started.
    pub subagent: Option<String>,
    /// Changes that the journal doesn't have too.
    pub by_anyone: bool,
    /// Conflicts too.
    pub force: bool,
}

impl Selection {
    fn names(&self, subagent: &str) -> bool {
        self.subagent.as_ref().is_none_or(|id| format!("/{subagent}/").contains(&format!("/{id}/")))
    }
}

/// Why a change isn't undone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Left {
    ChangedSince,
    Unattributed,
    Shared,
    Irreversible,
    NotSaved,
    NotEmpty,
    Blocked,
}

impl Left {
    pub fn text(self) -> &'static str {
        match self {
            Self::ChangedSince => "changed since the run",
            Self::Unattributed => "the run's records are incomplete, so the change may be yours",
            Self::Shared => "the agent or another subagent changed it too",
            Self::Irreversible => "what is there now can't be saved first",
            Self::NotSaved => "the checkpoint doesn't hold it",
            Self::NotEmpty => "the directory holds files that stay",
            Self::Blocked => "its directory has been replaced, or can't be read",
        }
    }

    /// Whether `--force` would undo it.
    pub fn is_conflict(self) -> bool {
        self <= Self::Irreversible
    }
}

pub struct Plan {
    /// The state that it was made for, and the state that it leads to.
    pub(crate) present: Snapshot,
    pub(crate) result: Snapshot,
    /// The directories in which an undo that crashed has left its draft.
    pub(crate) littered: Vec<Key>,
    /// What the checkpoint doesn't hold is moved back, if it was only renamed. That comes first.
    pub(crate) moves: Vec<(Key, Key)>,
    /// For each path to change, what is there after the moves.
    pub(crate) steps: BTreeMap<Key, Option<Entry>>,
    pub(crate) left: BTreeMap<Key, Left>,
}

impl Review {
    pub(crate) fn selected(&self, selection: &Selection) -> Vec<&Change> {
        let is_meant = |it: &&Change| match selection.subagent {
            Some(_) => it.by.iter().any(|by| selection.names(by)),
            None => selection.by_anyone || self.is_agents(it),
        };
        let mut changes = Vec::from_iter(self.changes.iter().filter(is_meant));
        if !selection.paths.is_empty() {
            let is_named =
                |path: &Key| selection.paths.iter().any(|it| within(path, bytes(it)).is_some());
            // Either name of a rename brings the other.
            let renames = renames(&self.run.roots, &changes).into_iter();
            let both = renames
                .filter(|(new, old)| is_named(new) || is_named(old))
                .flat_map(<[_; 2]>::from);
            let both = HashSet::<_>::from_iter(both);
            changes.retain(|it| is_named(&it.path) || both.contains(&it.path));
        }
        changes
    }

    /// What a plan changes, as rows of their own.
    pub fn planned(&self, plan: &Plan) -> Vec<ChangeRow> {
        let step = |(path, now): (&Key, &Option<Entry>)| Change {
            path: path.clone(),
            before: now.clone(),
            after: plan.result.entries.get(path).cloned(),
            by: self.authors.by_path.get(path).cloned().unwrap_or_default(),
            runs_later: false,
        };
        let (roots, steps) = (&self.run.roots, Vec::from_iter(plan.steps.iter().map(step)));
        let moved = plan.moves.iter().map(|(from, to)| ChangeRow {
            change: "renamed".into(),
            path: roots.shown(to),
            from: Some(roots.shown(from)),
            by: Vec::new(),
            runs_later: false,
            unsaved: None,
        });
        let rows = rows(roots, &self.run.agent, &Vec::from_iter(&steps));
        moved.chain(rows.into_iter().map(|row| ChangeRow { unsaved: None, ..row })).collect()
    }

    /// What a plan leaves alone, by the reason.
    pub fn left(&self, plan: &Plan) -> BTreeMap<Left, Vec<String>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (path, why) in &plan.left {
            groups.entry(*why).or_default().push(self.run.roots.shown(path));
        }
        groups
    }
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.moves.is_empty()
    }

    /// Whether it would do the same to the same files.
    pub fn is_like(&self, other: &Self) -> bool {
        let contents = |plan: &'_ Self| {
            Vec::from_iter(
                plan.steps.iter().map(|(path, now)| (path.clone(), now.as_ref().map(|it| it.mode))),
            )
        };
        self.moves == other.moves && contents(self) == contents(other)
    }
}

struct Planner<'a> {
    store: &'a Store,
    review: &'a Review,
    selection: &'a Selection,
    /// The run's closing snapshot and the present one, both as if the moves were made.
    after: Snapshot,
    now: Snapshot,
    /// For each git directory that the run made, whether it is still as the agent left it.
    new_repositories: HashMap<Key, bool>,
    steps: BTreeMap<Key, Option<Entry>>,
    left: BTreeMap<Key, Left>,
}

impl Store {
    /// Saves the present state, so that the undo can be undone, and compares it with the run's.
    pub fn plan(&self, review: &Review, selection: &Selection) -> anyhow::Result<Plan> {
        let (roots, after) = (&review.run.roots, review.after.clone());
        let mut present =
            self.snapshot(roots, &[&review.before, &after], &self.latest(&roots.workspace))?;
        let draft = review.run.draft_name();
        let drafts = present.entries.extract_if(.., |path, _| split(path).1 == draft.as_bytes());
        let littered = drafts.map(|(path, _)| split(&path).0.into()).collect();
        let (new_repositories, steps, left) = Default::default();
        let mut planner = Planner {
            store: self,
            review,
            selection,
            after,
            now: present.clone(),
            new_repositories,
            steps,
            left,
        };
        let changes = review.selected(selection);
        let moves = planner.moves(&changes);
        let is_moved = HashSet::<_>::from_iter(moves.iter().flat_map(|(from, to)| [from, to]));
        changes
            .into_iter()
            .filter(|it| !is_moved.contains(&it.path))
            .for_each(|change| planner.consider(change));
        planner.spare_full_directories();
        let result = planner.result(&moves);
        Ok(Plan { present, result, littered, moves, steps: planner.steps, left: planner.left })
    }
}

impl Planner<'_> {
    fn is_unchanged(&self, path: &[u8]) -> bool {
        let (after, now) = (self.after.at(path), self.now.at(path));
        self.store.are_alike(&self.review.run.roots, path, after.as_deref(), now.as_deref())
    }

    fn moves(&mut self, changes: &[&Change]) -> Vec<(Key, Key)> {
        let identity =
            |entry: Option<&Entry>| entry.filter(|it| it.unsaved().is_some())?.stat.identity();
        let new = changes.iter().filter(|it| it.before.is_none());
        let mut places: HashMap<_, _> = new
            .filter_map(|it| Some((identity(self.now.entries.get(&it.path))?, &it.path)))
            .collect();
        let mut moves = Vec::new();
        for change in changes.iter().filter(|_| self.review.gap.is_none() || self.selection.force) {
            let has_way = |now: &Snapshot| {
                ancestors(&change.path)
                    .all(|it| now.entries.get(it).is_none_or(Entry::is_directory))
            };
            if let Some(from) = identity(change.before.as_ref()).and_then(|it| places.remove(&it))
                && self.now.at(&change.path).is_none()
                && self.now.entries.contains_key(from)
                && within(&change.path, from).is_none()
                && has_way(&self.now)
            {
                self.now.rename(from, &change.path);
                self.after.rename(from, &change.path);
                moves.push((from.clone(), change.path.clone()));
            }
        }
        moves
    }

    /// Whether a repository that the run made can go without taking anybody's work along.
    fn can_drop_repository(&mut self, top: &Key) -> bool {
        if let Some(&known) = self.new_repositories.get(top) {
            return known;
        }
        let inside = [&self.after, &self.now].map(|it| it.entries.range(below(top)));
        let is_agents = |path: &Key| {
            self.review.authors.by_path.contains_key(path) || self.review.gap.is_some()
        };
        // An undo that was cut short has removed some of it.
        let is_gone = |path: &Key| !self.now.entries.contains_key(path);
        let can = inside
            .into_iter()
            .flatten()
            .all(|(path, _)| is_gone(path) || is_agents(path) && self.is_unchanged(path));
        *self.new_repositories.entry(top.clone()).or_insert(can)
    }

    fn conflict(&mut self, change: &Change, now: Option<&Entry>) -> Option<Left> {
        let (path, before, review) = (&change.path, change.before.as_ref(), self.review);
        let (after, history) =
            (self.after.at(path).map(Cow::into_owned), review.run.roots.in_history(path));
        // An undo that was cut short may have got this far.
        let is_halfway = match (before, &after, now) {
            (Some(before), Some(after), None) => before.is_directory() != after.is_directory(),
            (Some(before), _, Some(now)) => {
                before.is_directory() && now.mode == before.mode | 0o700
            }
            (None, Some(after), Some(now)) => {
                after.is_directory() && now.mode == after.mode | 0o700
            }
            _ => false,
        };
        // A branch that has been packed since would be set back by a file of its own.
        let is_repacked = now.is_none()
            && history.as_ref().and_then(|it| it.packed_refs()).is_some_and(|it| {
                let (before, now) = (review.before.entries.get(&it), self.now.entries.get(&it));
                !self.is_unchanged(&it)
                    && !self.store.are_alike(&review.run.roots, &it, before, now)
            });
        let is_in_used_repository = history.is_some_and(|it| {
            !review.before.entries.contains_key(&it.top) && !self.can_drop_repository(&it.top)
        });
        let is_unsaved = |now: &Entry| {
            now.unsaved().is_some()
                && !before.is_some_and(|it| {
                    it.stat.has_data_of(&now.stat) || it.is_directory() && now.is_directory()
                })
        };
        if review.gap.is_some() {
            Some(Left::Unattributed)
        } else if !(self.is_unchanged(path) || is_halfway)
            || review.authors.doubtful.contains(path)
            || is_repacked
            || is_in_used_repository
        {
            Some(Left::ChangedSince)
        } else if !change.by.iter().all(|by| self.selection.names(by)) {
            Some(Left::Shared)
        } else {
            now.is_some_and(is_unsaved).then_some(Left::Irreversible)
        }
    }

    fn consider(&mut self, change: &Change) {
        let (path, before, review) = (&change.path, change.before.as_ref(), self.review);
        let now = self.now.at(path).map(Cow::into_owned);
        let is_unsaved = |it: &Entry| it.unsaved().is_some() || it.content == Content::Special;
        let is_kept_object =
            |it: InHistory| it.is_object() && review.before.entries.contains_key(&it.top);
        let left = if before.is_some_and(|it| it.is_directory() && is_unsaved(it)) {
            Some(Left::NotSaved)
        } else if self.store.are_alike(&review.run.roots, path, before, now.as_ref())
            || before.is_none() && review.run.roots.in_history(path).is_some_and(is_kept_object)
        {
            return;
        } else if before.is_some_and(is_unsaved)
            || before.is_none() && now.as_ref().is_some_and(|it| it.unsaved().is_some())
        {
            Some(Left::NotSaved)
        } else if now.is_some() && !self.now.entries.contains_key(path) {
            // It lies in a directory that can't be looked into.
            Some(Left::Blocked)
        } else {
            self.conflict(change, now.as_ref()).filter(|_| !self.selection.force)
        };
        match left {
            Some(why) => drop(self.left.insert(path.clone(), why)),
            None => drop(self.steps.insert(path.clone(), now)),
        }
    }

    fn spare_full_directories(&mut self) {
        let before = &self.review.before.entries;
        let goes = |path: &Key, now: &Option<Entry>| {
            now.as_ref().is_some_and(Entry::is_directory)
                && !before.get(path).is_some_and(Entry::is_directory)
        };
        let directories = Vec::from_iter(
            self.steps.iter().filter(|(path, now)| goes(path, now)).map(|it| it.0.clone()),
        );
        for directory in directories.into_iter().rev() {
            let mut inside = self.now.entries.range(below(&directory));
            if self.now.entries[&directory].unsaved().is_some()
                || inside.any(|(path, _)| !self.steps.contains_key(path))
            {
                self.steps.remove(&directory);
                // The innermost one says it for all.
                let is_told = self.left.range(below(&directory)).next().is_some();
                if !is_told && self.review.run.roots.in_history(&directory).is_none() {
                    self.left.insert(directory, Left::NotEmpty);
                }
            }
        }
    }

    /// The state after the undo. It adds the directories that restored files need, and leaves out
    /// the files whose directory can't be had.
    fn result(&mut self, moves: &[(Key, Key)]) -> Snapshot {
        let (before, mut result) = (&self.review.before.entries, self.now.clone());
        let paths = Vec::from_iter(self.steps.keys().chain(moves.iter().map(|it| &it.1)).cloned());
        for path in paths {
            let Some(entry) = before.get(&path) else {
                result.entries.remove(&path);
                continue;
            };
            let above = Vec::from_iter(ancestors(&path).take_while(|it| before.contains_key(*it)));
            if above.iter().any(|it| result.entries.get(*it).is_some_and(|it| !it.is_directory())) {
                self.steps.remove(&path);
                self.left.insert(path, Left::Blocked);
                continue;
            }
            for directory in above {
                if !result.entries.contains_key(directory) {
                    result.entries.insert(directory.into(), before[directory].clone());
                    self.steps.insert(directory.into(), None);
                }
            }
            if self.steps.contains_key(&path) {
                result.entries.insert(path, entry.clone());
            }
        }
        result
    }
}
