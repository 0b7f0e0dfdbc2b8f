//! Spells rules, the floor and grants into the trie.
//!
//! A file is spelled as its filesystem's [`Spelling::tag`] and its absolute name; the other keys as
//! the kernel spells them.

use std::path::PathBuf;
use std::sync::Arc;

use guard_common::table::tag;
use guard_common::verdict::Layers;
use rustc_hash::FxHashMap;

use super::dfa::TooLarge;
use super::nfa::{EXCEPTIONS, LINKS, Label, PARTS, Token, Trie};
use super::records::{FloorRule, Meaning};
use crate::filesystem::Filesystem;
use crate::keys::{Role, Tier};
use crate::limits::MAX_STATES;
use crate::pattern::{
    Addresses, ByteSet, End, Matcher, Name, PathGlob, Piece, Ports, Words, address_key, names_of,
};
use crate::rules::{List, Rule};
use crate::spelling::Spelling;
use crate::stack::{Floor, Grant, GrantTarget, Stack};

const ANY: &[(u8, u8)] = &[(0, u8::MAX)];
const IN_NAME: &[(u8, u8)] = &[(0, b'/' - 1), (b'/' + 1, u8::MAX)];
const GAP: &[(u8, u8)] = &[(0, 0), (b' ', b' ')];
const CONTINUATION: &[(u8, u8)] = &[(0x80, 0xbf)];

/// What a label stands for.
pub struct Labelled {
    pub meaning: Meaning,
    pub layers: Layers,
    /// The lists whose match makes this one's say nothing new.
    pub superiors: Vec<Label>,
}

/// Each list once, with the layers that have it. Copies would multiply the states.
fn lists_of(stack: &Stack) -> Vec<(&List, Layers)> {
    let mut lists: Vec<(&List, Layers)> = Vec::new();
    for (layer, policy) in stack.policies() {
        // A layer that only audits holds nothing.
        let reviewed = policy.reviewed.iter().filter(|_| stack.enforcing >> layer & 1 == 1);
        let earlier = lists.len();
        for list in policy.lists.iter().chain(&policy.aside).chain(&policy.recorded).chain(reviewed)
        {
            match lists[..earlier].iter_mut().find(|it| it.0 == list) {
                Some((_, layers)) => *layers |= 1 << layer,
                None => lists.push((list, 1 << layer)),
            }
        }
    }
    lists
}

pub fn lower(stack: &Stack, filesystems: &[Filesystem]) -> Result<(Trie, Vec<Labelled>), TooLarge> {
    let points = Spelling::ALL.map(|spelling| {
        let alike = filesystems.iter().filter(|it| Spelling::of(Some(it)) == spelling);
        alike.flat_map(|it| &it.mounts).map(|mount| names_of(&mount.point)).collect()
    });
    let (trie, lists, plain) = Default::default();
    let mut lowering = Lowering { trie, lists, plain, points };
    lists_of(stack).into_iter().try_for_each(|(list, layers)| lowering.list(list, layers))?;
    lowering.floor(&stack.floor)?;
    lowering.ambiguous_names(filesystems)?;
    stack.grants.iter().try_for_each(|grant| lowering.grant(grant))?;
    lowering.rank();
    Ok((lowering.trie, lowering.lists))
}

/// Those of the rules that say `own:`, or else of the others.
fn matchers<'a>(
    rules: impl Iterator<Item = &'a Arc<Rule>>,
    is_own: bool,
) -> impl Iterator<Item = &'a Matcher> {
    rules.filter(move |rule| rule.is_own == is_own).flat_map(|rule| &rule.any)
}

struct Lowering<'a> {
    trie: Trie,
    lists: Vec<Labelled>,
    /// Lists without exceptions need not be told apart, which saves states.
    plain: FxHashMap<(Meaning, Layers), Label>,
    /// The mount points of each [`Spelling`].
    points: [Vec<Vec<&'a [u8]>>; Spelling::ALL.len()],
}

impl Lowering<'_> {
    fn label(&mut self, meaning: Meaning, layers: Layers) -> Label {
        self.lists.push(Labelled { meaning, layers, superiors: Vec::new() });
        PARTS * (self.lists.len() as Label - 1)
    }

    fn plain_label(&mut self, meaning: Meaning, layers: Layers) -> Label {
        let known = self.plain.get(&(meaning, layers)).copied();
        let label = known.unwrap_or_else(|| self.label(meaning, layers));
        self.plain.insert((meaning, layers), label);
        label
    }

    /// Gives superiors to the lists of files under review, whose `**` would multiply each other's states.
    fn rank(&mut self) {
        for (list, own) in self.lists.iter_mut().zip((0..).step_by(PARTS as usize)) {
            if matches!(list.meaning, Meaning::Review | Meaning::Caution { .. }) {
                let superiors = self.plain.iter().filter(|&(&(meaning, layers), &label)| {
                    meaning == list.meaning && list.layers & !layers == 0 && label != own
                        || meaning == Meaning::Floor(FloorRule::Ambiguous)
                });
                list.superiors = superiors.map(|it| *it.1).collect();
            }
        }
    }

    fn list(&mut self, list: &List, layers: Layers) -> Result<(), TooLarge> {
        let (tier, key) = (list.tier, list.key);
        let meaning = match (list.lifts, list.role) {
            (Some(over), _) => Meaning::Lift { over, key },
            (None, Role::Rule) => Meaning::Rule { tier, key },
            (None, Role::Private) => Meaning::Private { tier, key },
            (None, Role::Program) => Meaning::Program,
            (None, Role::Quiet) => Meaning::Quiet { key },
            (None, Role::Record) => Meaning::Record { key },
            (None, Role::Review) => Meaning::Review,
            (None, Role::Caution) => Meaning::Caution { key },
        };
        let allows = tier == Tier::Allow;
        let label = match list.exceptions.is_empty() && !list.rules.iter().any(|it| it.is_own) {
            true => self.plain_label(meaning, layers),
            false => self.label(meaning, layers),
        };
        // The patterns that say `own:` are a list of their own, right after this one.
        let own = Vec::from_iter(matchers(list.rules.iter().chain(&list.exceptions), true));
        if !own.is_empty() {
            let label = self.label(Meaning::Own { tier, key }, layers);
            own.into_iter().try_for_each(|it| self.matcher(it, label, allows, false))?;
            for matcher in matchers(list.exceptions.iter(), false).filter(|_| allows) {
                self.matcher(matcher, label + EXCEPTIONS, false, true)?;
            }
        }
        for matcher in matchers(list.rules.iter(), false) {
            self.matcher(matcher, label, allows, !allows)?;
            // The kernel knows no names. It records the ports, and the controller picks.
            if let (Role::Record, Matcher::Host(hosts)) = (list.role, matcher) {
                let (first, last) = (0.into(), u128::MAX.into());
                self.addresses(&Addresses { first, last, ports: hosts.ports }, label);
            }
        }
        for prefix in
            list.globs().filter(|_| list.role == Role::Review).flat_map(PathGlob::prefixes)
        {
            self.path(&prefix, label + LINKS, false, true);
        }
        matchers(list.exceptions.iter(), false).try_for_each(|it| match (it, list.role) {
            // Another spelling of git's data is that data, or else a file that nothing runs.
            // To tell the spellings of a directory apart would multiply the states below it.
            (Matcher::Path(glob), Role::Review | Role::Caution) => {
                for spelling in self.spellings_of(glob) {
                    let loose =
                        (spelling != Spelling::Exact).then(|| glob.with_plain_names_respelled());
                    let contents = glob.covers_contents(false);
                    self.spell(
                        spelling,
                        loose.as_ref().unwrap_or(glob),
                        label + EXCEPTIONS,
                        contents,
                    );
                }
                self.within_limit()
            }
            _ => self.matcher(it, label + EXCEPTIONS, false, allows),
        })
    }

    fn within_limit(&self) -> Result<(), TooLarge> {
        if self.trie.len() > MAX_STATES { Err(TooLarge) } else { Ok(()) }
    }

    fn matcher(
        &mut self,
        matcher: &Matcher,
        label: Label,
        grants: bool,
        restricts: bool,
    ) -> Result<(), TooLarge> {
        match matcher {
            Matcher::Path(glob) => self.path(glob, label, glob.covers_contents(grants), restricts),
            Matcher::Abstract(words) => self.words(tag::ABSTRACT, words, label),
            Matcher::Address(range) => self.addresses(range, label),
            Matcher::Facility(index) => {
                let node = self.trie.bytes(Trie::ROOT, &[tag::FACILITY, *index]);
                self.trie.child(node, Token::Accept(label));
            }
            Matcher::Ports(ports) => {
                let start = self.trie.bytes(Trie::ROOT, &[tag::PORT]);
                self.ports(start, *ports, label);
            }
            Matcher::Command { words, piped } => {
                self.words(tag::PIPED_COMMAND, words, label);
                if !piped {
                    self.words(tag::COMMAND, words, label);
                }
            }
            // The resolver judges names, the gateway requests, and the kernel knows who listens.
            Matcher::Host(_) | Matcher::Request(_) | Matcher::Push(_) | Matcher::Own => {}
        }
        self.within_limit()
    }

    fn floor(&mut self, floor: &Floor) -> Result<(), TooLarge> {
        let protected = floor.unwritable.iter().chain(&floor.unreadable);
        let ancestors = protected.flat_map(|path| path.ancestors().skip(1)).map(PathBuf::from);
        for (rule, paths, contents) in [
            (FloorRule::Unwritable, &floor.unwritable, true),
            (FloorRule::Unreadable, &floor.unreadable, true),
            (FloorRule::Immovable, &ancestors.collect(), false),
            (FloorRule::Closed, &floor.closed_sockets, false),
            (FloorRule::Open, &floor.open_sockets, false),
            (FloorRule::Quiet, &floor.quiet_sockets, false),
            (FloorRule::Runnable, &floor.runnable, false),
        ] {
            let label = self.label(Meaning::Floor(rule), 0);
            let restricts =
                !matches!(rule, FloorRule::Open | FloorRule::Quiet | FloorRule::Runnable);
            for path in paths {
                self.path(&PathGlob::literal(path, End::Any), label, contents, restricts);
                self.within_limit()?;
            }
        }
        Ok(())
    }

    fn ambiguous_names(&mut self, filesystems: &[Filesystem]) -> Result<(), TooLarge> {
        let label = self.plain_label(Meaning::Floor(FloorRule::Ambiguous), 0);
        for spelling in Spelling::ALL {
            if !self.points[spelling as usize].is_empty() {
                spelling.ambiguous().for_each(|glob| self.spell(spelling, glob, label, true));
            }
        }
        for filesystem in filesystems {
            for directory in filesystem.remounted() {
                let spelling = Spelling::of(Some(filesystem));
                let label = self.label(Meaning::Floor(FloorRule::Ambiguous), 0);
                self.spell(spelling, &directory.respelled(), label, true);
                self.spell(spelling, &directory, label + EXCEPTIONS, true);
                self.within_limit()?;
            }
        }
        Ok(())
    }

    fn grant(&mut self, grant: &Grant) -> Result<(), TooLarge> {
        let label = self.label(Meaning::Grant(grant.number), 0);
        let mut exactly = |parts: &[&[u8]]| {
            let node = self.trie.bytes(Trie::ROOT, &parts.concat());
            self.trie.child(node, Token::Accept(label));
        };
        match &grant.target {
            GrantTarget::Abstract(name) => exactly(&[&[tag::ABSTRACT], name]),
            GrantTarget::Address(address) => {
                let octets = address_key(address.ip()).octets();
                exactly(&[&[tag::ADDRESS], &octets, &address.port().to_be_bytes()]);
            }
            GrantTarget::Path(path) => {
                self.path(&PathGlob::literal(path, End::Any), label, false, false)
            }
        }
        self.within_limit()
    }

    /// Those of the filesystems that a pattern may reach.
    fn spellings_of(&self, glob: &PathGlob) -> Vec<Spelling> {
        let is_reached = |&it: &Spelling| {
            it == Spelling::Exact
                || self.points[it as usize].iter().any(|point| glob.may_reach(point))
        };
        Spelling::ALL.into_iter().filter(is_reached).collect()
    }

    fn path(&mut self, glob: &PathGlob, label: Label, contents: bool, restricts: bool) {
        for spelling in self.spellings_of(glob) {
            self.spell(spelling, &spelling.apply(glob, restricts), label, contents);
        }
    }

    fn spell(&mut self, spelling: Spelling, glob: &PathGlob, label: Label, contents: bool) {
        let (names, contents) = match glob.names.split_last() {
            Some((Name::AnyDepth, head)) if glob.end == End::Any => (head, true),
            _ => (&glob.names[..], contents),
        };
        // The node after the last `/`, and the one before it if a name ends there.
        let mut directory = self.trie.bytes(Trie::ROOT, &[spelling.tag(), b'/']);
        let mut file = None;
        for (index, name) in names.iter().enumerate() {
            file = match name {
                Name::Literal(bytes) => Some(self.trie.bytes(directory, bytes)),
                Name::Wild(pieces) => {
                    // A name is never empty: `dir/*` must not match `dir/`.
                    if pieces[..] == [Piece::Star] {
                        directory = self.trie.one_of(directory, IN_NAME);
                    }
                    // The rest of a name and all below it is anything at all. Said so, the list is
                    // settled at once, and its other patterns add no more states.
                    let takes_all = contents && glob.end == End::Any && index + 1 == names.len();
                    if let (true, Some(head)) = (takes_all, pieces.strip_suffix(&[Piece::Star])) {
                        let node = self.pieces(directory, head, IN_NAME);
                        self.trie.child(node, Token::AcceptRest(label));
                        return;
                    }
                    Some(self.pieces(directory, pieces, IN_NAME))
                }
                Name::AnyDepth => None,
            };
            directory = match file {
                Some(_) if index + 1 == names.len() && !glob.end.takes(true) => break,
                Some(file) => self.trie.child(file, Token::Byte(b'/')),
                None => self.trie.child(directory, Token::Directories),
            };
        }
        if let Some(file) = file.filter(|_| glob.end.takes(false)) {
            self.trie.child(file, Token::Accept(label));
        }
        if glob.end.takes(true) {
            let accept = if contents { Token::AcceptRest(label) } else { Token::Accept(label) };
            self.trie.child(directory, accept);
        }
    }

    fn words(&mut self, tag: u8, words: &Words, label: Label) {
        let start = self.trie.bytes(Trie::ROOT, &[tag]);
        for pieces in words.without_tail().into_iter().chain([words.pieces()]) {
            let (pieces, accept) = match pieces.strip_suffix(&[Piece::Star]) {
                Some(head) => (head, Token::AcceptRest(label)),
                None => (pieces, Token::Accept(label)),
            };
            let end = self.pieces(start, pieces, ANY);
            self.trie.child(end, accept);
        }
    }

    /// `starred` is what a star may cover.
    fn pieces(&mut self, start: u32, pieces: &[Piece], starred: &[(u8, u8)]) -> u32 {
        pieces.iter().fold(start, |node, piece| match piece {
            Piece::Byte(byte) => self.trie.child(node, Token::Byte(*byte)),
            Piece::Gap => self.trie.one_of(node, GAP),
            Piece::Star => self.trie.repeat(node, starred),
            Piece::OneOf(set) => self.trie.one_of(node, &set.ranges()),
            Piece::Run(set) => self.trie.repeat(node, &set.ranges()),
            Piece::Class(class) => {
                let starts = |byte: &u8| *byte != b'/' && class.can_start_with(*byte);
                let bytes = ByteSet::from_iter((0..=u8::MAX).filter(starts));
                let node = self.trie.one_of(node, &bytes.ranges());
                if class.negated { self.trie.repeat(node, CONTINUATION) } else { node }
            }
        })
    }

    fn addresses(&mut self, range: &Addresses, label: Label) {
        let start = self.trie.bytes(Trie::ROOT, &[tag::ADDRESS]);
        for address in self.between(start, &range.first.octets(), &range.last.octets()) {
            self.ports(address, range.ports, label);
        }
    }

    fn ports(&mut self, start: u32, Ports(first, last): Ports, label: Label) {
        for end in self.between(start, &first.to_be_bytes(), &last.to_be_bytes()) {
            self.trie.child(end, Token::Accept(label));
        }
    }

    /// Spells the big-endian numbers from `low` to `high`, and returns the nodes where they end.
    fn between(&mut self, node: u32, low: &[u8], high: &[u8]) -> Vec<u32> {
        let ([first, low @ ..], [last, high @ ..]) = (low, high) else { return vec![node] };
        let (mut first, mut last) = (*first, *last);
        let (zeros, ones) = (&[0; 16][..low.len()], &[u8::MAX; 16][..low.len()]);
        let mut parts = Vec::new();
        if first == last {
            parts.push(((first, last), low, high));
        } else {
            if low != zeros {
                parts.push(((first, first), low, ones));
                first += 1;
            }
            if high != ones {
                parts.push(((last, last), zeros, high));
                last -= 1;
            }
            parts.extend((first <= last).then_some(((first, last), zeros, ones)));
        }
        let mut ends = Vec::new();
        for (bytes, low, high) in parts {
            let child = self.trie.one_of(node, &[bytes]);
            ends.extend(self.between(child, low, high));
        }
        ends
    }
}
