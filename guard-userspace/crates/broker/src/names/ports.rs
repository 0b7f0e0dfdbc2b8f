//! What host name rules say on each port, and how that is laid out in the kernel's map.

use std::ops::{BitOr, RangeInclusive};

use guard_common::maps::{Admission, AdmissionKey};
use guard_common::verdict::Layers;

pub type Ports = RangeInclusive<u16>;

pub const ALL_PORTS: Ports = 0..=u16::MAX;

/// `443`, `8000-8999` or `*`.
pub fn show(ports: &Ports) -> String {
    match (*ports.start(), *ports.end()) {
        (0 | 1, u16::MAX) => "*".into(),
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    }
}

pub fn parse(text: &str) -> Option<Ports> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    if text == "*" { Some(ALL_PORTS) } else { Some(first.parse().ok()?..=last.parse().ok()?) }
}

/// Cuts all ports into pieces, each of which is wholly inside or outside each of `ranges`.
pub fn pieces<'a>(ranges: impl Iterator<Item = &'a Ports>) -> Vec<Ports> {
    let edges = ranges.flat_map(|ports| [Some(*ports.start()), ports.end().checked_add(1)]);
    let mut starts: Vec<u16> = edges.flatten().chain([0]).collect();
    starts.sort_unstable();
    starts.dedup();
    let ends = starts.iter().skip(1).map(|next| next - 1).chain([u16::MAX]);
    starts.iter().zip(ends).map(|(&first, last)| first..=last).collect()
}

/// The sets of layers in an [`Admission`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub allow: Layers,
    pub ask: Layers,
    pub deny: Layers,
    pub approved: Layers,
}

impl BitOr for Marks {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            allow: self.allow | other.allow,
            ask: self.ask | other.ask,
            deny: self.deny | other.deny,
            approved: self.approved | other.approved,
        }
    }
}

/// One entry of the kernel's map, for some address: `1 << bits` ports from `port` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub port: u16,
    pub bits: u16,
    pub marks: Marks,
}

/// Marks on ranges of ports. Where ranges overlap, their marks add up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortMarks(Vec<(Ports, Marks)>);

impl PortMarks {
    pub fn add(&mut self, ports: Ports, marks: Marks) {
        let span = (ports, marks);
        if marks != Marks::default() && !self.0.contains(&span) {
            self.0.push(span);
        }
    }

    pub fn ranges(&self) -> impl Iterator<Item = &Ports> {
        self.0.iter().map(|(ports, _)| ports)
    }

    pub fn map(self, change: impl Fn(Marks) -> Marks) -> Self {
        let mut changed = Self::default();
        self.0.into_iter().for_each(|(ports, marks)| changed.add(ports, change(marks)));
        changed
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether some port is denied, asked about or inspected.
    pub fn objects(&self) -> bool {
        self.0
            .iter()
            .any(|(_, marks)| marks.deny | marks.ask | marks.approved & Admission::GATEWAY != 0)
    }

    pub fn only_denies(&self) -> bool {
        self.0.iter().all(|(_, marks)| marks.deny != 0)
    }

    pub fn at(&self, port: u16) -> Marks {
        let covering = self.0.iter().filter(|(ports, _)| ports.contains(&port));
        covering.fold(Marks::default(), |sum, (_, marks)| sum | *marks)
    }

    /// Entries that give the kernel these marks, each before any that contains it.
    pub fn blocks(&self) -> Vec<Block> {
        let pieces = pieces(self.ranges());
        let spans: Vec<_> = pieces.into_iter().map(|p| (self.at(*p.start()), p)).collect();
        let mut blocks = Vec::new();
        cover(&spans, 0, AdmissionKey::BITS.len() - 1, Marks::default(), &mut blocks);
        blocks
    }
}

/// Gives a block the marks of its longest span, and leaves the rest to smaller blocks.
fn cover(spans: &[(Marks, Ports)], port: u16, size: usize, outer: Marks, out: &mut Vec<Block>) {
    let bits = AdmissionKey::BITS[size];
    let last = port + ((1_u32 << bits) - 1) as u16;
    let inside = &spans[spans.partition_point(|(_, ports)| *ports.end() < port)..];
    let inside = &inside[..inside.partition_point(|(_, ports)| *ports.start() <= last)];
    let length = |ports: &Ports| last.min(*ports.end()) - port.max(*ports.start());
    let marks = inside.iter().max_by_key(|(_, ports)| length(ports)).map_or(outer, |span| span.0);
    if inside.len() > 1 {
        for part in (port..=last).step_by(1 << AdmissionKey::BITS[size - 1]) {
            cover(inside, part, size - 1, marks, out);
        }
    }
    if marks != outer {
        out.push(Block { port, bits, marks });
    }
}
