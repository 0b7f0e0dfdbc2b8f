//! The parts that names and commands are made of, and the plain way to match them.

use std::fmt::{self, Write};
use std::str::Chars;

use crate::error::Error;
use crate::text::printable;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Piece {
    Byte(u8),
    /// The end of an argument, or a space in one.
    Gap,
    /// Any run of bytes.
    Star,
    /// One character: a byte that can start one, and any UTF-8 continuation bytes after it.
    Class(Box<Class>),
    /// One byte of the set. Only respelled patterns have this piece and the next.
    OneOf(Box<ByteSet>),
    /// Any run of bytes of the set.
    Run(Box<ByteSet>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ByteSet([u128; 2]);

impl FromIterator<u8> for ByteSet {
    fn from_iter<I: IntoIterator<Item = u8>>(bytes: I) -> Self {
        let mut set = Self::default();
        bytes.into_iter().for_each(|byte| set.0[usize::from(byte >> 7)] |= 1 << (byte & 127));
        set
    }
}

impl ByteSet {
    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte >> 7)] >> (byte & 127) & 1 == 1
    }

    /// Its bytes as inclusive ranges, in order.
    pub fn ranges(&self) -> Vec<(u8, u8)> {
        let bytes: Vec<u8> = (0..=u8::MAX).filter(|&byte| self.contains(byte)).collect();
        bytes.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    /// A bit for each ASCII character listed.
    pub listed: u128,
    pub negated: bool,
}

impl Class {
    /// `?`.
    pub const ANY: Self = Self { listed: 0, negated: true };

    pub fn can_start_with(&self, byte: u8) -> bool {
        match byte {
            0..0x80 => (self.listed >> byte & 1 == 1) != self.negated,
            0x80..0xc0 => false,
            0xc0.. => self.negated,
        }
    }

    /// Reads a class up to its `]`, the `[` being gone.
    pub fn parse(chars: &mut Chars<'_>) -> Result<Self, Error> {
        let negated = chars.as_str().starts_with(['!', '^']);
        if negated {
            chars.next();
        }
        let member = |chars: &mut Chars<'_>| match chars.next() {
            None => Err(Error::new("`[` is never closed").help("write `\\[` for a plain bracket")),
            Some('\\') => unescape(chars),
            Some(c) => Ok(if c.is_ascii() { c as u8 } else { u8::MAX }),
        };
        let mut listed = 0;
        while listed == 0 || !chars.as_str().starts_with(']') {
            if chars.as_str().starts_with("[:") {
                return Err(Error::new("named classes are not supported").help("write `[0-9]`"));
            }
            let first = member(chars)?;
            let mut last = first;
            if chars.as_str().starts_with('-') && !chars.as_str().starts_with("-]") {
                chars.next();
                last = member(chars)?;
            }
            if !first.is_ascii() || !last.is_ascii() {
                return Err(Error::new("`[…]` takes only ASCII").help("write `{é,è}` for others"));
            }
            if first > last {
                return Err(Error::new("the range in `[…]` runs backwards"));
            }
            listed |= (first..=last).fold(0, |bits, byte| bits | 1u128 << byte);
        }
        chars.next();
        Ok(Self { listed, negated })
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::ANY {
            return f.write_char('?');
        }
        let spell = |byte: u8| match byte.is_ascii_alphanumeric() {
            true => char::from(byte).to_string(),
            false => format!("\\x{byte:02x}"),
        };
        f.write_str(if self.negated { "[!" } else { "[" })?;
        let listed: Vec<u8> = (0..128).filter(|byte| self.listed >> byte & 1 == 1).collect();
        for run in listed.chunk_by(|a, b| a + 1 == *b) {
            f.write_str(&spell(run[0]))?;
            if let [_, .., last] = run {
                write!(f, "-{}", spell(*last))?;
            }
        }
        f.write_char(']')
    }
}

/// Reads what follows a backslash: a punctuation mark, a space, or `xNN`.
pub fn unescape(chars: &mut Chars<'_>) -> Result<u8, Error> {
    let byte = match chars.next() {
        Some(c) if c.is_ascii_punctuation() || c == ' ' => Some(c as u8),
        Some('x') => {
            let mut digit = || chars.next()?.to_digit(16);
            digit().zip(digit()).map(|(high, low)| (high * 16 + low) as u8)
        }
        _ => None,
    };
    byte.ok_or_else(|| {
        Error::new("a backslash must come before a punctuation mark, a space or `xNN`")
            .help("write `\\\\` for a plain backslash; names are separated by `/`")
    })
}

/// `bytes` as pattern text, with a backslash before each of `special`.
pub fn escape(bytes: &[u8], special: &str) -> String {
    let mut out = String::with_capacity(bytes.len());
    let hex = |out: &mut String, bytes: &[u8]| {
        out.extend(bytes.iter().map(|byte| format!("\\x{byte:02x}")));
    };
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            let mut buffer = [0; 4];
            let text = &*c.encode_utf8(&mut buffer);
            if c == '\\' || special.contains(c) {
                out.extend(['\\', c]);
            } else if c.is_ascii_graphic()
                || c == ' '
                || !c.is_whitespace() && printable(text) == text
            {
                out.push(c);
            } else {
                hex(&mut out, text.as_bytes());
            }
        }
        hex(&mut out, chunk.invalid());
    }
    out
}

/// `pieces` as pattern text.
pub fn spell(pieces: &[Piece], special: &str) -> String {
    let byte = |piece: &Piece| if let Piece::Byte(byte) = piece { Some(*byte) } else { None };
    let mut out = String::new();
    for run in pieces.chunk_by(|a, b| byte(a).is_some() && byte(b).is_some()) {
        match &run[0] {
            Piece::Byte(_) => out += &escape(&Vec::from_iter(run.iter().filter_map(byte)), special),
            Piece::Gap => out.push(' '),
            Piece::Star | Piece::Run(_) => out.push('*'),
            Piece::OneOf(_) => out.push('?'),
            Piece::Class(class) => out += &class.to_string(),
        }
    }
    out
}

pub fn push_char(pieces: &mut Vec<Piece>, c: char) {
    pieces.extend(c.encode_utf8(&mut [0; 4]).bytes().map(Piece::Byte));
}

/// Whether `pieces` match all of `text`. It tracks every offset reached, so it never backtracks.
pub fn matches(pieces: &[Piece], text: &[u8]) -> bool {
    let mut reached = vec![0];
    for piece in pieces {
        let Some(&first) = reached.first() else { return false };
        let mut advance = |accepts: &dyn Fn(u8) -> bool| {
            reached.retain(|&at| text.get(at).is_some_and(|&byte| accepts(byte)));
            reached.iter_mut().for_each(|at| *at += 1);
        };
        match piece {
            Piece::Byte(expected) => advance(&|byte| byte == *expected),
            Piece::Gap => advance(&|byte| byte == 0 || byte == b' '),
            Piece::Star => reached = (first..=text.len()).collect(),
            Piece::OneOf(set) => advance(&|byte| set.contains(byte)),
            Piece::Run(set) => {
                let run = |at: usize| text[at..].iter().take_while(|&&it| set.contains(it)).count();
                reached = reached.iter().flat_map(|&at| at..=at + run(at)).collect();
                reached.sort_unstable();
                reached.dedup();
            }
            Piece::Class(class) => {
                advance(&|byte| class.can_start_with(byte));
                if class.negated {
                    let tail = |at: usize| text[at..].iter().take_while(|&&b| b >> 6 == 2).count();
                    reached = reached.iter().flat_map(|&at| at..=at + tail(at)).collect();
                }
            }
        }
    }
    reached.last() == Some(&text.len())
}
