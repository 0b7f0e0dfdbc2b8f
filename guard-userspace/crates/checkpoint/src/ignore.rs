//! Which files git ignores, by the repository's own files. No program is asked, since the workspace
//! configures git.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use gix_glob::pattern::Case;
use gix_glob::search::pattern::List;
use gix_ignore::search::{Ignore, pattern_matching_relative_path};
use gix_index::State;
use guard_policy::real_path;

use crate::disk::{self, bytes};
use crate::history::{MAX_INDEX_BYTES, parse_index};
use crate::snapshot::within;

/// Of a longer file, the rest ignores nothing.
const MAX_RULES_BYTES: u64 = 64 << 10;

/// The rules of one repository, or of a workspace that has none.
pub struct Rules {
    root: Vec<u8>,
    git_dir: Option<PathBuf>,
    index: OnceCell<Option<State>>,
    /// Outermost first, each with the length of its directory's path.
    lists: Vec<(usize, List<Ignore>)>,
}

impl Rules {
    /// `history` is the git directory that all worktrees share.
    pub fn new(root: &Path, git_dir: Option<&Path>, history: Option<&Path>) -> Self {
        let (git_dir, index, lists) = (git_dir.map(Path::to_owned), OnceCell::new(), Vec::new());
        let mut rules = Self { root: bytes(root).into(), git_dir, index, lists };
        history.into_iter().for_each(|it| rules.add(root, &it.join("info/exclude")));
        rules
    }

    /// For a directory that has a `.git`.
    pub fn nested(root: &Path) -> Self {
        let dot_git = root.join(".git");
        let pointer = disk::read(bytes(&dot_git), 4096);
        let named = pointer.as_deref().and_then(|it| it.strip_prefix(b"gitdir:"));
        let git_dir =
            named.map_or(dot_git, |it| real_path(&root.join(disk::as_path(it.trim_ascii()))));
        Self::new(root, Some(&git_dir), Some(&git_dir))
    }

    fn add(&mut self, directory: &Path, file: &Path) {
        let text = disk::read(bytes(file), MAX_RULES_BYTES);
        let list =
            text.and_then(|it| List::from_bytes(&it, PathBuf::new(), None, Ignore::default()).ok());
        self.lists.extend(list.map(|list| (bytes(&directory.join("")).len(), list)));
    }

    /// Reads the `.gitignore` of a directory that is being entered.
    pub fn enter(&mut self, directory: &Path) {
        self.add(directory, &directory.join(".gitignore"));
    }

    pub fn leave(&mut self, directory: &[u8]) {
        self.lists.pop_if(|(length, _)| *length > directory.len());
    }

    pub fn ignores(&self, path: &[u8], is_directory: bool) -> bool {
        let verdict = |(length, list): &(usize, List<Ignore>)| {
            let relative = path.get(*length..)?;
            let name = relative.iter().rposition(|&byte| byte == b'/').map(|at| at + 1);
            let found = pattern_matching_relative_path(
                list,
                relative.into(),
                name,
                Some(is_directory),
                Case::Sensitive,
            )?;
            Some(!found.pattern.is_negative())
        };
        self.lists.iter().rev().find_map(verdict).unwrap_or(false)
    }

    /// Whether the index has this file, or anything in this directory.
    pub fn tracks(&self, path: &[u8], is_directory: bool) -> bool {
        let read = || {
            parse_index(&disk::read(bytes(&self.git_dir.as_ref()?.join("index")), MAX_INDEX_BYTES)?)
        };
        let (Some(index), Some(relative)) =
            (self.index.get_or_init(read), within(path, &self.root))
        else {
            return false;
        };
        match is_directory {
            true => index.prefixed_entries([relative, b"/"].concat().as_slice().into()).is_some(),
            false => index.entry_range(relative.into()).is_some(),
        }
    }
}
