//! Follows the symlinks of a path one at a time, also where its end doesn't exist yet.

use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};

use rustc_hash::FxHashMap;

/// The kernel's own limit on links in one look-up.
const MAX_HOPS: usize = 40;

/// One symlink on the way.
pub(super) struct Hop {
    /// Where it really lies.
    pub link: PathBuf,
    /// The whole path with this link replaced, unless that needs a later link to make sense.
    pub path: Option<PathBuf>,
}

#[derive(Clone, PartialEq)]
enum Entry {
    Link(PathBuf),
    Other,
    Missing,
}

impl Entry {
    fn at(path: &Path) -> Self {
        match fs::read_link(path) {
            Ok(target) => Self::Link(target),
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Self::Other,
            Err(_) => Self::Missing,
        }
    }
}

/// Remembers what it has looked at, since rules share most of their directories.
#[derive(Default)]
pub(super) struct Symlinks(FxHashMap<OsString, Entry>);

/// The real path of the file that the absolute `path` names, or would name if it were created.
pub fn real_path(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| Symlinks::default().walk(path).1)
}

impl Symlinks {
    pub fn hops(&mut self, path: &Path) -> Vec<Hop> {
        self.walk(path).0
    }

    /// Whether every path that it has looked at still looks the same.
    pub fn are_unchanged(&self) -> bool {
        self.0.iter().all(|(path, entry)| Entry::at(path.as_ref()) == *entry)
    }

    fn walk(&mut self, path: &Path) -> (Vec<Hop>, PathBuf) {
        let mut hops: Vec<Hop> = Vec::new();
        let mut real = PathBuf::from("/");
        let mut rest = path.to_owned();
        'path: loop {
            let mut components = rest.components();
            let mut exists = true;
            while let Some(component) = components.next() {
                match component {
                    Component::RootDir => real = PathBuf::from("/"),
                    Component::ParentDir => {
                        real.pop();
                        exists = true;
                    }
                    Component::CurDir | Component::Prefix(_) => {}
                    Component::Normal(name) => {
                        real.push(name);
                        // What a link in /proc means depends on who follows it, and when.
                        if !exists || real.starts_with("/proc") || hops.len() == MAX_HOPS {
                            continue;
                        }
                        match self.look(&real) {
                            Entry::Other => {}
                            Entry::Missing => exists = false,
                            Entry::Link(target) => {
                                let tail = components.as_path();
                                let climbs = tail.components().any(|c| c == Component::ParentDir);
                                if let Some(last) = hops.last_mut().filter(|_| !climbs) {
                                    last.path = Some(real.join(tail));
                                }
                                hops.push(Hop { link: real.clone(), path: None });
                                real.pop();
                                rest = target.join(tail);
                                continue 'path;
                            }
                        }
                    }
                }
            }
            if let Some(last) = hops.last_mut() {
                last.path = Some(real.clone());
            }
            return (hops, real);
        }
    }

    fn look(&mut self, path: &Path) -> Entry {
        if let Some(entry) = self.0.get(path.as_os_str()) {
            return entry.clone();
        }
        let entry = Entry::at(path);
        self.0.insert(path.into(), entry.clone());
        entry
    }
}
