//! Lists what a snapshot is to hold, without reading any file's content.
//!
//! It goes from each directory's descriptor to the next, so no symlink that is put in meanwhile
//! leads it astray, and it asks nothing of another mount, whose server may be gone.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{AtFlags, Dir, FileType, OFlags, ResolveFlags, StatxFlags, readlinkat, statx};
use rustix::io::Errno;

use crate::disk::{self, as_path, bytes};
use crate::ignore::Rules;
use crate::later::LATER;
use crate::progress::Progress;
use crate::roots::Roots;
use crate::snapshot::{Content, Entry, Key, Snapshot, Stat, Why, below, split, within};

/// Beyond this, new directories aren't entered.
const MAX_ENTRIES: usize = 500_000;
const MAX_DEPTH: usize = 200;
const MAX_PATH_BYTES: usize = 3800;

/// What decides about the names in a directory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Zone {
    /// git's rules.
    Project,
    /// All is held: history, and what runs later outside the workspace.
    Whole,
    /// Only what is tracked or runs later is held.
    Ignored,
    /// The same, but an earlier snapshot of the run has said what is tracked.
    Settled,
}

struct Scan<'a> {
    roots: &'a Roots,
    /// The run's other snapshots. What they hold stays held, and what they ignore stays ignored,
    /// whatever has become of `.gitignore` and the index.
    known: &'a [&'a Snapshot],
    ignored: HashSet<(u64, i64)>,
    /// A snapshot whose hashes hold for the files that haven't changed since.
    cache: &'a Snapshot,
    store: &'a [u8],
    rules: Rules,
    progress: Progress,
    depth: usize,
    found: Vec<(Key, Entry)>,
}

/// Files whose content isn't in `cache` are given as [`Why::NoRoom`], until they are saved.
pub fn scan(roots: &Roots, known: &[&Snapshot], cache: &Snapshot, store: &Path) -> Snapshot {
    let taken = SystemTime::now();
    let top = roots.repository.as_deref().unwrap_or(&roots.workspace);
    let mut rules = Rules::new(top, roots.git_dir.as_deref(), roots.history.as_deref());
    let above =
        Vec::from_iter(roots.workspace.ancestors().skip(1).take_while(|it| it.starts_with(top)));
    above.into_iter().rev().for_each(|directory| rules.enter(directory));
    let entries = known.iter().flat_map(|it| it.entries.values());
    let ignored =
        entries.filter(|it| it.unsaved() == Some(Why::Ignored)).filter_map(|it| it.stat.identity());
    let (progress, store) = (Progress::of_files("looking at the workspace"), bytes(store));
    let mut scan = Scan {
        roots,
        known,
        ignored: ignored.collect(),
        cache,
        store,
        rules,
        progress,
        depth: 0,
        found: Vec::new(),
    };
    scan.root(&roots.workspace, Zone::Project);
    let history = roots.history.iter().filter(|it| **it != roots.workspace.join(".git"));
    history
        .chain(roots.outside.iter().map(|it| &it.0))
        .for_each(|root| scan.root(root, Zone::Whole));
    Snapshot { taken, entries: scan.found.into_iter().collect() }
}

impl Scan<'_> {
    fn root(&mut self, path: &Path, zone: Zone) {
        if let Ok(parent) = disk::open_directory(split(bytes(path)).0) {
            self.hold(parent.as_fd(), bytes(path).into(), FileType::Unknown, Some(zone));
        }
    }

    /// Adds an entry. `inner` is the zone that a directory would be; without one, it is ignored.
    fn hold(&mut self, parent: BorrowedFd, path: Key, kind: FileType, inner: Option<Zone>) {
        self.progress.add(1);
        let name = split(&path).1;
        let crossing = if self.depth == 0 { ResolveFlags::empty() } else { ResolveFlags::NO_XDEV };
        let opened = matches!(kind, FileType::Directory | FileType::Unknown)
            .then(|| disk::open_in(parent, name, OFlags::RDONLY | OFlags::DIRECTORY, crossing));
        if let Some(Err(error)) = &opened
            && Errno::from_io_error(error) == Some(Errno::XDEV)
        {
            return self.found.push((path, Entry::unknown(FileType::Directory, Why::Mount)));
        }
        let stat = match statx(
            parent,
            name,
            AtFlags::SYMLINK_NOFOLLOW,
            StatxFlags::BASIC_STATS | StatxFlags::BTIME,
        ) {
            Ok(stat) => stat,
            Err(Errno::NOENT) => return,
            Err(_) => return self.found.push((path, Entry::unknown(kind, Why::Unreadable))),
        };
        let (mode, stat) = (u32::from(stat.stx_mode), Stat::of(&stat));
        let was_ignored = stat.identity().is_some_and(|it| self.ignored.contains(&it))
            && self.was_held(&path) != Some(true)
            && !self.roots.runs_later(&path);
        let inner = if was_ignored { Some(Zone::Settled) } else { inner };
        let is_ignored = !matches!(inner, Some(Zone::Project | Zone::Whole));
        let content = match (FileType::from_raw_mode(mode), opened, inner) {
            (FileType::Directory, Some(Ok(directory)), Some(zone)) => {
                match self.enter(directory, &path, zone) {
                    _ if is_ignored => Content::Unsaved(Why::Ignored),
                    entered => entered.map_or_else(Content::Unsaved, |()| Content::Directory),
                }
            }
            _ if is_ignored => Content::Unsaved(Why::Ignored),
            (FileType::Directory, ..) => Content::Unsaved(Why::Unreadable),
            (FileType::RegularFile, ..) => {
                let cached = self
                    .cache
                    .entries
                    .get(&path)
                    .filter(|it| it.stat == stat && !stat.is_since(self.cache.taken));
                cached
                    .and_then(Entry::hash)
                    .map_or(Content::Unsaved(Why::NoRoom), |hash| Content::File(*hash))
            }
            (FileType::Symlink, ..) => readlinkat(parent, name, Vec::new())
                .map_or(Content::Unsaved(Why::Unreadable), |target| {
                    Content::Link(target.into_bytes())
                }),
            _ => Content::Special,
        };
        self.found.push((path, Entry { content, mode, stat }));
    }

    /// Whether the run's other snapshots hold the path or ignore it, if they have it.
    fn was_held(&self, path: &[u8]) -> Option<bool> {
        self.known
            .iter()
            .filter_map(|it| it.entries.get(path))
            .map(|it| it.unsaved() != Some(Why::Ignored))
            .max()
    }

    fn enter(&mut self, directory: OwnedFd, path: &[u8], zone: Zone) -> Result<(), Why> {
        if self.depth >= MAX_DEPTH || path.len() > MAX_PATH_BYTES {
            return Err(Why::TooDeep);
        }
        if self.found.len() >= MAX_ENTRIES && self.was_held(path).is_none() {
            return Err(Why::NoRoom);
        }
        let mut listing = Dir::new(directory).map_err(|_| Why::Unreadable)?;
        let names = listing.by_ref().collect::<Result<Vec<_>, _>>().map_err(|_| Why::Unreadable)?;
        let directory = listing.fd().map_err(|_| Why::Unreadable)?;
        let has = |name: &[u8]| {
            zone == Zone::Project && names.iter().any(|it| it.file_name().to_bytes() == name)
        };
        let outer = (self.depth > 0 && has(b".git"))
            .then(|| std::mem::replace(&mut self.rules, Rules::nested(as_path(path))));
        let has_rules = has(b".gitignore");
        if has_rules {
            self.rules.enter(as_path(path));
        }
        self.depth += 1;
        for entry in &names {
            let name = entry.file_name().to_bytes();
            let inner = [path, b"/", name].concat();
            if name != b"." && name != b".." && inner != self.store {
                self.visit(directory, inner, entry.file_type(), zone);
            }
        }
        self.depth -= 1;
        match outer {
            Some(outer) => self.rules = outer,
            None if has_rules => self.rules.leave(path),
            None => {}
        }
        Ok(())
    }

    fn visit(&mut self, parent: BorrowedFd, path: Key, kind: FileType, zone: Zone) {
        // Some filesystems don't give the type with the name.
        let is_directory = kind == FileType::Directory
            || kind == FileType::Unknown
                && disk::open_in(
                    parent,
                    split(&path).1,
                    OFlags::PATH | OFlags::DIRECTORY,
                    ResolveFlags::NO_XDEV,
                )
                .is_ok();
        if zone == Zone::Whole || zone == Zone::Project && path.ends_with(b"/.git") {
            return self.hold(parent, path, kind, Some(Zone::Whole));
        }
        let was_held = self.was_held(&path);
        // Most files were held last time too, which saves trying each rule on them.
        let is_kept = || {
            !is_directory && self.cache.entries.get(&path).is_some_and(|it| it.hash().is_some())
                || !self.rules.ignores(&path, is_directory)
        };
        if was_held.unwrap_or_else(|| zone == Zone::Project && is_kept()) {
            return self.hold(parent, path, kind, Some(Zone::Project));
        }
        let relative = within(&path, bytes(&self.roots.workspace)).unwrap_or_default();
        let is_settled = zone == Zone::Settled || was_held.is_some();
        let is_tracked = !is_settled && self.rules.tracks(&path, is_directory);
        let may_run = !LATER.excepts(relative);
        if may_run && LATER.has(relative) || is_tracked && !is_directory {
            return self.hold(parent, path, kind, Some(Zone::Project));
        }
        let is_top = zone == Zone::Project;
        let leads_on = is_directory
            && (is_tracked
                || may_run && (is_top || LATER.leads_through(relative))
                || self.known_below(&path));
        if leads_on || is_top {
            let inner = if is_settled { Zone::Settled } else { Zone::Ignored };
            self.hold(parent, path, kind, leads_on.then_some(inner));
        }
    }

    fn known_below(&self, path: &[u8]) -> bool {
        self.known.iter().any(|it| it.entries.range(below(path)).next().is_some())
    }
}
