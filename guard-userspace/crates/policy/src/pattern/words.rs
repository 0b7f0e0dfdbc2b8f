//! Patterns for commands and abstract sockets, in which `*` is any run of characters.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::pieces::{self, Piece};
use super::variables::Variables;
use crate::error::Error;

const SPECIAL: &str = "*{},~|&! ";

/// It is stored as its text, so reading one back checks it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Words(Vec<Piece>);

/// The command pattern that stands for the one word `word` and has no wildcard.
pub fn escape_word(word: impl AsRef<[u8]>) -> String {
    pieces::escape(word.as_ref(), SPECIAL)
}

impl Words {
    pub(super) fn parse(text: &str, variables: Variables<'_>) -> Result<Option<Self>, Error> {
        let mut pieces = Vec::with_capacity(text.len());
        let literal =
            |path: &Path| Vec::from(path.as_os_str().as_bytes()).into_iter().map(Piece::Byte);
        let mut chars = text.chars();
        while let Some(c) = chars.next() {
            let starts_word = matches!(pieces.last(), None | Some(Piece::Gap));
            let rest = chars.as_str();
            match c {
                ' ' | '\t' if starts_word => {}
                ' ' | '\t' => pieces.push(Piece::Gap),
                '*' if pieces.last() == Some(&Piece::Star) => {}
                '*' => pieces.push(Piece::Star),
                '\\' => pieces.push(Piece::Byte(pieces::unescape(&mut chars)?)),
                '~' if starts_word && (rest.is_empty() || rest.starts_with(['/', ' '])) => {
                    pieces.extend(literal(variables.home()?));
                }
                '$' if rest.starts_with('{') => {
                    let (Some(value), rest) = variables.take(&rest[1..])? else { return Ok(None) };
                    pieces.extend(literal(&value));
                    chars = rest.chars();
                }
                _ => pieces::push_char(&mut pieces, c),
            }
        }
        pieces.pop_if(|piece| *piece == Piece::Gap);
        Ok(Some(Self(pieces)))
    }

    /// What a pattern for the names of environment variables stands for.
    pub(crate) fn of_names(text: &str) -> Result<Vec<Self>, Error> {
        let name = |name: &String| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "_*-.".contains(c);
            if name.is_empty() || !name.chars().all(is_plain) {
                return Err(Error::new("this is not the name of a variable")
                    .help("write one name, without `$` or a value; `*` stands for any text"));
            }
            Self::try_from(name.clone())
        };
        super::braces::expand(text)?.iter().map(name).collect()
    }

    pub fn is_literal(&self) -> bool {
        !self.0.contains(&Piece::Star)
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.0
    }

    /// The pattern without its trailing ` *`, which also matches no further argument.
    pub fn without_tail(&self) -> Option<&[Piece]> {
        self.0.strip_suffix(&[Piece::Gap, Piece::Star])
    }

    /// Whether it matches `text`, in which a NUL comes before each argument.
    pub fn matches(&self, text: &[u8]) -> bool {
        pieces::matches(&self.0, text)
            || self.without_tail().is_some_and(|head| pieces::matches(head, text))
    }
}

impl fmt::Display for Words {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&pieces::spell(&self.0, SPECIAL))
    }
}

impl From<Words> for String {
    fn from(words: Words) -> Self {
        words.to_string()
    }
}

impl TryFrom<String> for Words {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        Self::parse(&text, Variables::Forbidden)?.ok_or_else(|| Error::new("a variable is left"))
    }
}
