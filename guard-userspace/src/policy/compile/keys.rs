//! From the automaton over names to the one over the kernel's keys.
//!
//! The kernel spells a file from its filesystem's root. Each time that walk passes the root of a
//! mount the file gains a name, so a state here holds one state of the name automaton for each.

use std::collections::BTreeMap;
use std::path::Path;

use guard_common::table::tag;

use super::dfa::{Budget, Dfa, Numbering, Search, TooLarge, close_cuts};
use super::records::{Facts, Judge, Kind, Record};
use crate::policy::filesystem::Filesystem;
use crate::policy::pattern::names_of;
use crate::policy::stack::Stack;

/// In place of a node of the [`Prefixes`]: the key has left them.
const OUTSIDE: u32 = u32::MAX;

/// A trie of the tags, the filesystems' keys and the roots of their mounts.
struct Prefixes(Vec<Prefix>);

#[derive(Default)]
struct Prefix {
    children: BTreeMap<u8, u32>,
    /// What the key is from here on.
    kind: Option<Kind>,
    /// Names that start here.
    names: Vec<u32>,
    /// Names of a key that ends here: mounts of a single file.
    file_names: Vec<u32>,
}

impl Prefixes {
    fn new(filesystems: &[Filesystem], names: &Dfa) -> Self {
        let mut prefixes = Self(vec![Prefix::default()]);
        for (tag, kind) in [
            (tag::ADDRESS, Kind::Peer),
            (tag::ABSTRACT, Kind::Peer),
            (tag::COMMAND, Kind::Program),
            (tag::PIPED_COMMAND, Kind::PipedProgram),
        ] {
            let prefix = prefixes.at(&[tag]);
            prefix.kind = Some(kind);
            prefix.names.push(names.step(0, tag));
        }
        for filesystem in filesystems {
            let key = [&[tag::FILE][..], &filesystem.key.to_le_bytes()].concat();
            let kind = if filesystem.is_sealed() { Kind::SealedFile } else { Kind::File };
            let prefix = prefixes.at(&key);
            prefix.kind = prefix.kind.max(Some(kind));
            for mount in &filesystem.mounts {
                let root = directory_key(&key, &mount.root);
                let point = directory_key(&[tag::FILE, b'/'], &mount.point);
                prefixes.at(&root).names.push(names.feed(0, &point));
                if root.len() > key.len() {
                    let file = names.feed(0, &point[..(point.len() - 1).max(2)]);
                    prefixes.at(&root[..root.len() - 1]).file_names.push(file);
                }
            }
        }
        prefixes
    }

    fn at(&mut self, bytes: &[u8]) -> &mut Prefix {
        let mut node = 0;
        for &byte in bytes {
            let fresh = self.0.len() as u32;
            node = *self.0[node].children.entry(byte).or_insert(fresh) as usize;
            if node == self.0.len() {
                self.0.push(Prefix::default());
            }
        }
        &mut self.0[node]
    }
}

fn directory_key(start: &[u8], path: &Path) -> Vec<u8> {
    let mut key = start.to_vec();
    names_of(path).into_iter().for_each(|name| key.extend(name.iter().chain(b"/")));
    key
}

/// The automaton over keys, and the records that its outputs index.
///
/// A state is described by its node of the prefixes, its kind, and the states of its names.
pub fn combine(
    stack: &Stack,
    filesystems: &[Filesystem],
    names: &Dfa,
    facts: &[Facts],
) -> Result<(Dfa, Vec<Record>), TooLarge> {
    let prefixes = Prefixes::new(filesystems, names);
    let judge = Judge::new(stack);
    let budget = Budget::for_size(names.len() + prefixes.0.len());
    let mut search = Search::new(&[0, Kind::Unknown as u32], budget)?;
    let mut situations = Numbering::default();
    let (mut cuts, mut next, mut next_names) = (Vec::new(), Vec::new(), Vec::new());
    while let Some(state) = search.pending() {
        let (prefix, kind) = (prefixes.0.get(state[0] as usize), Kind::ALL[state[1] as usize]);
        let current = &state[2..];
        let program_tag = match kind {
            Kind::Program => Some(tag::COMMAND),
            Kind::PipedProgram => Some(tag::PIPED_COMMAND),
            _ => None,
        };
        cuts.clear();
        cuts.extend(current.iter().flat_map(|&name| names.edges(name)).map(|edge| edge.last));
        let branches = prefix.into_iter().flat_map(|prefix| prefix.children.keys());
        let special = branches.chain(if program_tag.is_some() { &b"\0/"[..] } else { &[] });
        cuts.extend(special.flat_map(|&byte| [byte.wrapping_sub(1), byte]));
        close_cuts(&mut cuts);
        for &byte in &cuts {
            let node = prefix.and_then(|prefix| prefix.children.get(&byte)).map_or(OUTSIDE, |n| *n);
            let mut kind = kind;
            next_names.clear();
            next_names.extend(current.iter().map(|&name| names.step(name, byte)));
            match (program_tag, byte) {
                // All that came before was the program's directory.
                (Some(tag), b'/') => next_names.fill(names.step(0, tag)),
                (Some(_), 0) => kind = Kind::Arguments,
                _ => {}
            }
            if let Some(prefix) = prefixes.0.get(node as usize) {
                kind = prefix.kind.unwrap_or(kind);
                next_names.extend(&prefix.names);
            }
            search.spend(next_names.len())?;
            next_names.sort_unstable();
            next_names.dedup();
            next.clear();
            next.extend([node, kind as u32]);
            next.extend(&next_names);
            let target = search.number(&next)?;
            search.dfa.push_edge(byte, target);
        }
        let all = current.iter().chain(prefix.into_iter().flat_map(|prefix| &prefix.file_names));
        let known =
            all.map(|&name| facts[names.outputs[name as usize] as usize]).reduce(Facts::union);
        search.dfa.finish_state(situations.number((kind, known)));
    }
    let mut records = Numbering::default();
    let judged = situations.values.iter().map(|(kind, facts)| judge.record(*kind, facts.as_ref()));
    let numbers: Vec<u32> = judged.map(|record| records.number(record)).collect();
    search.dfa.outputs.iter_mut().for_each(|output| *output = numbers[*output as usize]);
    Ok((search.dfa, records.values))
}
