//! All patterns as one nondeterministic automaton: a trie whose equal tails are then shared.
//!
//! Shared heads keep the sets of the subset construction small. Shared tails keep their number
//! small: after `*a*` or `*b*` of one list has matched, it no longer matters which did.

use rustc_hash::FxHashMap;

use super::numbering::Numbering;

/// Twice the number of a list, plus one for its exceptions.
pub type Label = u32;

/// Inclusive ranges of bytes, in order.
pub type Ranges = Vec<(u8, u8)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Token {
    Byte(u8),
    /// One byte of the set with this number.
    Set(u32),
    /// Any number of bytes of the set.
    Repeat(u32),
    /// Any number of names, each with its `/`.
    Directories,
    /// The key matches if it ends here.
    Accept(Label),
    /// The key matches whatever follows.
    AcceptRest(Label),
}

impl Token {
    /// Whether it can be passed without reading a byte.
    fn is_free(self) -> bool {
        !matches!(self, Self::Byte(_) | Self::Set(_))
    }
}

pub struct Trie {
    children: FxHashMap<(u32, Token), u32>,
    /// The parent of each node but the root, and the token between them.
    parents: Vec<(u32, Token)>,
    sets: Numbering<Ranges>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Node {
    /// The token that leads here, if it is one that repeats or accepts.
    pub role: Option<Token>,
    /// Edges that read a byte.
    pub edges: Vec<(Token, u32)>,
    /// Nodes that are reached with this one.
    pub free: Vec<u32>,
    /// The only label that can be reached from here, if there is just one.
    pub sole_label: Option<Label>,
}

pub struct Nfa {
    pub nodes: Vec<Node>,
    pub root: u32,
    pub sets: Vec<Ranges>,
}

impl Trie {
    pub const ROOT: u32 = 0;

    pub fn new() -> Self {
        Self { children: FxHashMap::default(), parents: Vec::new(), sets: Numbering::default() }
    }

    pub fn len(&self) -> usize {
        self.parents.len() + 1
    }

    pub fn child(&mut self, node: u32, token: Token) -> u32 {
        *self.children.entry((node, token)).or_insert_with(|| {
            self.parents.push((node, token));
            self.parents.len() as u32
        })
    }

    pub fn bytes(&mut self, node: u32, bytes: &[u8]) -> u32 {
        bytes.iter().fold(node, |node, &byte| self.child(node, Token::Byte(byte)))
    }

    pub fn one_of(&mut self, node: u32, ranges: &[(u8, u8)]) -> u32 {
        let set = self.sets.number(ranges.to_vec());
        self.child(node, Token::Set(set))
    }

    pub fn repeat(&mut self, node: u32, ranges: &[(u8, u8)]) -> u32 {
        let set = self.sets.number(ranges.to_vec());
        self.child(node, Token::Repeat(set))
    }

    /// Shares equal subtrees. A child always has a higher number than its parent.
    pub fn finish(self) -> Nfa {
        drop(self.children);
        let mut children: Vec<Vec<(Token, u32)>> = vec![Vec::new(); self.parents.len() + 1];
        let mut nodes = Numbering::<Node>::default();
        let mut share = |role: Option<Token>, mut edges: Vec<(Token, u32)>| {
            edges.sort_unstable();
            let mut labels =
                edges.iter().map(|&(_, child)| nodes.values[child as usize].sole_label);
            let sole_label = match role {
                Some(Token::Accept(label) | Token::AcceptRest(label)) => Some(label),
                _ => labels.next().flatten().filter(|&first| labels.all(|l| l == Some(first))),
            };
            let reading = edges.partition_point(|(token, _)| !token.is_free());
            let free = edges.drain(reading..).map(|(_, child)| child).collect();
            nodes.number(Node { role, edges, free, sole_label })
        };
        for &(parent, token) in self.parents.iter().rev() {
            let node = share(token.is_free().then_some(token), children.pop().unwrap_or_default());
            children[parent as usize].push((token, node));
        }
        let root = share(None, children.pop().unwrap_or_default());
        Nfa { nodes: nodes.values, root, sets: self.sets.values }
    }
}
