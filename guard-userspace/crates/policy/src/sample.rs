//! Typical targets of a pattern, by which patterns are compared with one another.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use guard_common::table::Facility;
use guard_common::verdict::Op;

use crate::pattern::{End, Matcher, Name, PathGlob, Piece, names_of};
use crate::target::Target;

/// Stands for a wildcard. No real rule is likely to single it out.
const FILLER: &[u8] = b"q7q";

fn fill(pieces: &[Piece], gap: u8) -> Vec<u8> {
    let bytes = |piece: &Piece| match piece {
        Piece::Byte(byte) => vec![*byte],
        Piece::Gap => vec![gap],
        Piece::Class(class) => Vec::from_iter((b'!'..=b'~').rfind(|&it| class.can_start_with(it))),
        Piece::Star | Piece::OneOf(_) | Piece::Run(_) => FILLER.into(),
    };
    pieces.iter().flat_map(bytes).collect()
}

fn sample_path(glob: &PathGlob) -> Target {
    let name = |name: &Name| match name {
        Name::Literal(bytes) => bytes.clone(),
        Name::Wild(pieces) => fill(pieces, b' '),
        Name::AnyDepth => FILLER.into(),
    };
    let inside = (glob.end == End::Directory && glob.covers_contents(true)).then(|| FILLER.into());
    let directory = !glob.end.takes(false) && inside.is_none();
    let mut path = PathBuf::from("/");
    path.extend(glob.names.iter().map(name).chain(inside).map(OsString::from_vec));
    Target::Path { names: vec![path], directory }
}

impl Matcher {
    /// One target that it covers; for a range, the first and the last.
    pub(crate) fn samples(&self) -> Vec<Target> {
        match self {
            Self::Path(glob) => vec![sample_path(glob)],
            Self::Abstract(words) => vec![Target::Abstract(fill(words.pieces(), b' '))],
            Self::Address(range) => [(range.first, range.ports.0), (range.last, range.ports.1)]
                .map(|(address, port)| {
                    Target::Address(SocketAddr::new(address.to_canonical(), port))
                })
                .into(),
            Self::Host(hosts) => {
                let label = if hosts.below { "q7q." } else { "" };
                let name = format!("{label}{}", hosts.name);
                [hosts.ports.0, hosts.ports.1]
                    .map(|port| Target::Host { name: name.clone(), port })
                    .into()
            }
            Self::Request(_) | Self::Push(_) => {
                let op = if matches!(self, Self::Push(_)) { Op::Push } else { Op::Request };
                let text = self.to_string().replace(":*", ":1").replacen(
                    "* ",
                    "GET ",
                    usize::from(op == Op::Request),
                );
                Vec::from_iter(Target::parse(op, &text.replace('*', "q7q")))
            }
            Self::Own => Vec::new(),
            Self::Facility(index) => vec![Target::Facility(Facility::ALL[usize::from(*index)])],
            Self::Ports(ports) => [ports.0, ports.1].map(Target::Port).into(),
            Self::Command { words, piped } => {
                let line = fill(words.pieces(), 0);
                let mut words = line.split(|&byte| byte == 0).map(Vec::from);
                let names = Vec::from_iter(words.next());
                vec![Target::Command { names, args: words.collect(), piped: *piped }]
            }
        }
    }

    /// Whether this pattern, as an allow rule, plainly covers something that the deny rule `other`
    /// does. Two patterns that both have wildcards may meet where this doesn't look.
    pub(crate) fn meets(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Address(ours), Self::Address(theirs)) => {
                ours.first <= theirs.last
                    && theirs.first <= ours.last
                    && ours.ports.0 <= theirs.ports.1
                    && theirs.ports.0 <= ours.ports.1
            }
            (Self::Path(ours), Self::Path(theirs)) if ours.is_apart_from(theirs) => false,
            (Self::Path(ours), Self::Path(theirs))
                if theirs.is_literal() && ours.leads_into(&names_of(&theirs.literal_part())) =>
            {
                true
            }
            _ => {
                self.samples().iter().any(|sample| other.covers(sample, false))
                    || other.samples().iter().any(|sample| self.covers(sample, true))
            }
        }
    }
}
