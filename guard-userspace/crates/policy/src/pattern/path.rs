//! Path patterns.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::pieces::{self, Class, Piece};
use super::variables::Variables;
use crate::error::Error;

const SPECIAL: &str = "*?[{},";

/// An absolute path pattern. It is stored as its text, so reading one back checks it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PathGlob {
    pub names: Vec<Name>,
    pub end: End,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    Literal(Vec<u8>),
    Wild(Vec<Piece>),
    /// `**`: any number of names, or none.
    AnyDepth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// A file or a directory.
    Any,
    /// `/`: only a directory.
    Directory,
    /// `/.`: only a directory, and never its contents.
    Itself,
    /// `/!`: anything but a directory.
    File,
}

impl End {
    pub fn takes(self, is_directory: bool) -> bool {
        self == Self::Any || is_directory != (self == Self::File)
    }
}

/// The names of an absolute path.
pub fn names_of(path: &Path) -> Vec<&[u8]> {
    let name = |component| match component {
        Component::Normal(name) => Some(name.as_bytes()),
        _ => None,
    };
    path.components().filter_map(name).collect()
}

/// The pattern that stands for `path` and has no wildcard.
pub fn escape_path(path: impl AsRef<OsStr>) -> String {
    let text = pieces::escape(path.as_ref().as_bytes(), SPECIAL);
    match text.split_at_checked(text.len().saturating_sub(1)) {
        Some((head, " ")) => format!("{head}\\x20"),
        Some((head, "!")) => format!("{head}\\!"),
        _ => text,
    }
}

fn literals(path: &Path) -> Vec<Name> {
    names_of(path).into_iter().map(|name| Name::Literal(name.to_vec())).collect()
}

impl PathGlob {
    pub fn literal(path: &Path, end: End) -> Self {
        Self { names: literals(path), end }
    }

    /// `None` if the pattern starts with a variable that has no value.
    pub(crate) fn parse(text: &str, variables: Variables<'_>) -> Result<Option<Self>, Error> {
        let (base, rest) = if let Some(variable) = text.strip_prefix("${") {
            variables.take(variable)?
        } else if let Some(rest) = text.strip_prefix('~') {
            (Some(variables.home()?.into()), rest)
        } else if text.starts_with('/') || text.starts_with("**/") {
            (Some("/".into()), text)
        } else {
            return Err(not_absolute(text));
        };
        if rest.len() < text.len() && !rest.is_empty() && !rest.starts_with('/') {
            return Err(Error::new("`~` or a variable must be followed by `/`"));
        }
        let (rest, end) = match rest.strip_suffix("/.") {
            Some(rest) => (rest, End::Itself),
            None if rest.ends_with("/!") => (&rest[..rest.len() - 2], End::File),
            None if rest.ends_with('/') => (rest, End::Directory),
            None => (rest, End::Any),
        };
        let mut names = base.as_deref().map(literals).unwrap_or_default();
        for name in rest.split('/').filter(|name| !name.is_empty()) {
            names.push(Name::parse(name)?);
        }
        names.dedup_by(|a, b| *a == Name::AnyDepth && *b == Name::AnyDepth);
        if base.is_some() && end == End::File && matches!(names[..], [] | [.., Name::AnyDepth]) {
            return Err(Error::new("`/!` must follow a name"));
        }
        Ok(base.map(|_| Self::new(names, end)))
    }

    fn new(mut names: Vec<Name>, end: End) -> Self {
        // The kernel sees these as /proc/PID/…, and the table can't tell whose PID it is.
        if let [Name::Literal(proc), Name::Literal(link), ..] = &names[..]
            && proc == b"proc"
        {
            let digit = Class { listed: 0x3ff << b'0', negated: false };
            let pid = || Name::Wild(vec![Piece::Class(Box::new(digit.clone())), Piece::Star]);
            let mut real = match &link[..] {
                b"self" => vec![pid()],
                b"thread-self" => vec![pid(), Name::Literal(b"task".to_vec()), pid()],
                b"net" | b"mounts" => vec![pid(), names[1].clone()],
                _ => return Self { names, end },
            };
            if names.len() == 2 && matches!(end, End::Any | End::Directory) {
                real.push(Name::AnyDepth);
                names.splice(1.., real);
                return Self { names, end: End::Any };
            }
            names.splice(1..2, real);
        }
        let end = if names.is_empty() && end == End::Any { End::Directory } else { end };
        Self { names, end }
    }

    fn literal_names(&self) -> impl Iterator<Item = &OsStr> {
        self.names.iter().map_while(|name| match name {
            Name::Literal(name) => Some(OsStr::from_bytes(name)),
            _ => None,
        })
    }

    /// The path before the first wildcard.
    pub fn literal_part(&self) -> PathBuf {
        std::iter::once(OsStr::new("/")).chain(self.literal_names()).collect()
    }

    pub fn is_literal(&self) -> bool {
        self.literal_names().count() == self.names.len()
    }

    /// Whether the two differ in a name before either has a wildcard.
    pub fn is_apart_from(&self, other: &Self) -> bool {
        self.literal_names().zip(other.literal_names()).any(|(ours, theirs)| ours != theirs)
    }

    /// Whether, as an allow rule, it covers the directory with these names or anything in it.
    pub fn leads_into(&self, directory: &[&[u8]]) -> bool {
        for (index, actual) in directory.iter().enumerate() {
            match self.names.get(index) {
                None => return self.covers_contents(true),
                Some(Name::AnyDepth) => return true,
                Some(name) if !name.matches(actual) => return false,
                Some(_) => {}
            }
        }
        true
    }

    pub fn with_literal_part(&self, path: &Path) -> Self {
        let mut names = literals(path);
        names.extend_from_slice(&self.names[self.literal_names().count()..]);
        Self::new(names, self.end)
    }

    pub fn size(&self) -> usize {
        let size = |name: &Name| match name {
            Name::Literal(bytes) => bytes.len() + 1,
            Name::Wild(pieces) => pieces.len() + 1,
            Name::AnyDepth => 3,
        };
        self.names.iter().map(size).sum()
    }

    /// Whether a directory that matches brings its contents with it.
    pub fn covers_contents(&self, grants: bool) -> bool {
        let wild = matches!(self.names.last(), Some(Name::Wild(_) | Name::AnyDepth));
        matches!(self.end, End::Any | End::Directory) && !(grants && wild)
    }

    /// Whether the pattern covers the path. `grants` is true for an allow rule.
    pub fn matches(&self, path: &[&[u8]], directory: bool, grants: bool) -> bool {
        let mut reached = vec![0];
        for name in &self.names {
            let Some(&first) = reached.first() else { return false };
            if *name == Name::AnyDepth {
                reached = (first..=path.len()).collect();
                continue;
            }
            reached.retain(|&at| path.get(at).is_some_and(|actual| name.matches(actual)));
            reached.iter_mut().for_each(|at| *at += 1);
        }
        reached.into_iter().any(|at| match at == path.len() {
            true => self.end.takes(directory),
            false => self.covers_contents(grants),
        })
    }
}

impl Name {
    fn parse(text: &str) -> Result<Self, Error> {
        if text == "**" {
            return Ok(Self::AnyDepth);
        }
        let mut pieces = Vec::with_capacity(text.len());
        let mut chars = text.chars();
        while let Some(c) = chars.next() {
            match c {
                '*' if pieces.last() == Some(&Piece::Star) => {
                    let error = Error::new("`**` must be a whole name");
                    return Err(error.help("write `*` within a name, as in `dir/**/*.key`"));
                }
                '*' => pieces.push(Piece::Star),
                '?' => pieces.push(Piece::Class(Box::new(Class::ANY))),
                '[' => pieces.push(Piece::Class(Box::new(Class::parse(&mut chars)?))),
                '\\' => pieces.push(Piece::Byte(pieces::unescape(&mut chars)?)),
                '$' if chars.as_str().starts_with('{') => {
                    return Err(Error::new("a variable can only start a path"));
                }
                '{' | '}' => {
                    let error = Error::new("braces must be paired and hold a comma, as in `{a,b}`");
                    return Err(error.help(format!("write `\\{c}` for a plain brace")));
                }
                _ => pieces::push_char(&mut pieces, c),
            }
        }
        if pieces.contains(&Piece::Byte(0)) || pieces.contains(&Piece::Byte(b'/')) {
            return Err(Error::new("a name can't hold a NUL or a `/`"));
        }
        let byte = |piece: &Piece| if let Piece::Byte(byte) = piece { Some(*byte) } else { None };
        match pieces.iter().map(byte).collect::<Option<Vec<u8>>>() {
            Some(name) if name == b"." || name == b".." => {
                Err(Error::new("a pattern can't go through `.` or `..`")
                    .help("write the real path"))
            }
            Some(name) => Ok(Self::Literal(name)),
            None => Ok(Self::Wild(pieces)),
        }
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        match self {
            Self::Literal(literal) => literal == name,
            Self::Wild(pieces) => pieces::matches(pieces, name),
            Self::AnyDepth => true,
        }
    }
}

fn not_absolute(text: &str) -> Error {
    let error = Error::new("a path starts with `/`, `~`, `${workspace}` or `**/`");
    let relative = text.trim_start_matches("./");
    error.help(match text {
        "*" | "**" => "write `/**` for everything".to_owned(),
        "." => "write `${workspace}`".to_owned(),
        _ if text.starts_with("$HOME") => format!("write `{}`", text.replacen("$HOME", "~", 1)),
        _ if text.starts_with('$') => {
            "write a variable like `${workspace}` or `${env:NAME}`".to_owned()
        }
        _ => format!("write `${{workspace}}/{relative}`, or `**/{relative}` for any directory"),
    })
}

impl fmt::Display for PathGlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for name in &self.names {
            match name {
                Name::Literal(name) => write!(f, "/{}", escape_path(OsStr::from_bytes(name)))?,
                Name::Wild(pieces) => write!(f, "/{}", pieces::spell(pieces, SPECIAL))?,
                Name::AnyDepth => f.write_str("/**")?,
            }
        }
        f.write_str(match self.end {
            End::Any => "",
            End::Directory => "/",
            End::Itself => "/.",
            End::File => "/!",
        })
    }
}

impl From<PathGlob> for String {
    fn from(glob: PathGlob) -> Self {
        glob.to_string()
    }
}

impl TryFrom<String> for PathGlob {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        Self::parse(&text, Variables::Forbidden)?.ok_or_else(|| not_absolute(&text))
    }
}
