//! What has to be known of git's own files.

use gix_index::{State, decode};

use crate::roots::Roots;
use crate::snapshot::{Key, ancestors};

/// An agent may have written the index.
pub const MAX_INDEX_BYTES: u64 = 256 << 20;

pub fn parse_index(bytes: &[u8]) -> Option<State> {
    let options =
        decode::Options { alloc_limit_bytes: Some(MAX_INDEX_BYTES as usize), ..Default::default() };
    let parse = |kind| State::from_bytes(bytes, std::time::UNIX_EPOCH.into(), kind, options).ok();
    Some([gix_hash::Kind::Sha1, gix_hash::Kind::Sha256].into_iter().find_map(parse)?.0)
}

/// Whether two indexes stage the same. Every `git status` may write the file anew.
pub fn stage_the_same(a: &[u8], b: &[u8]) -> bool {
    fn staged(index: &State) -> impl Iterator<Item = impl PartialEq> {
        index.entries().iter().map(move |it| (it.path(index), it.id, it.mode, it.flags))
    }
    parse_index(a).zip(parse_index(b)).is_some_and(|(a, b)| staged(&a).eq(staged(&b)))
}

/// A path at or below a git directory.
pub struct InHistory {
    /// The outermost git directory.
    pub top: Key,
    /// The names below that.
    names: Vec<Vec<u8>>,
}

impl Roots {
    pub(crate) fn in_history(&self, path: &[u8]) -> Option<InHistory> {
        let inner = self.in_project(path)?;
        let mut names = inner.split(|&byte| byte == b'/');
        names.find(|name| *name == b".git")?;
        let names = Vec::from_iter(names.map(Vec::from));
        let top = [path].into_iter().chain(ancestors(path)).nth(names.len())?.into();
        Some(InHistory { top, names })
    }
}

impl InHistory {
    fn position(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|it| it == name.as_bytes())
    }

    fn is_named(&self, names: &[&str]) -> bool {
        self.names.last().is_some_and(|last| names.iter().any(|it| it.as_bytes() == last))
    }

    /// Objects are named by their content, and anything may have come to need one.
    pub fn is_object(&self) -> bool {
        self.position("refs").is_none()
            && self
                .position("objects")
                .is_some_and(|at| self.names.get(at + 1).is_none_or(|it| it != b"info"))
    }

    pub fn is_index(&self) -> bool {
        self.is_named(&["index"]) && self.position("refs").is_none()
    }

    /// For a branch or a tag, the file that holds it once it has none of its own.
    pub fn packed_refs(&self) -> Option<Key> {
        let at = self.position("refs").filter(|_| self.position("logs").is_none())?;
        let names = [&self.top].into_iter().chain(&self.names[..at]).map(Vec::as_slice);
        Some(Vec::from_iter(names.chain([&b"packed-refs"[..]])).join(&b'/'))
    }

    /// Whether a person would want to hear of it by name.
    pub fn is_notable(&self) -> bool {
        self.packed_refs().is_some()
            || self.position("logs").is_none()
                && self.is_named(&["HEAD", "config", "index", "packed-refs"])
    }
}
