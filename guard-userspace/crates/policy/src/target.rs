//! What an operation acts on, and how events and people spell it.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use guard_common::table::Facility;
use guard_common::verdict::Op;

use crate::error::Error;
use crate::pattern::{HttpRequest, Push, normalise_host};

/// What an operation acts on. Where it has several names, the rules of all of them add up.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Path {
        names: Vec<PathBuf>,
        directory: bool,
    },
    Socket {
        names: Vec<PathBuf>,
    },
    Abstract(Vec<u8>),
    Address(SocketAddr),
    Host {
        name: String,
        port: u16,
    },
    /// Objects of this kind that no agent made.
    Facility(Facility),
    /// A port of the agent's, to which another machine connects.
    Port(u16),
    /// `names` are paths or base names of the program. `args` leaves out `argv[0]`.
    Command {
        names: Vec<Vec<u8>>,
        args: Vec<Vec<u8>>,
        piped: bool,
    },
    Request(HttpRequest),
    Push(Push),
}

impl Target {
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self::Path { names: vec![path.into()], directory: false }
    }

    /// Reads the `target` of an event. It doesn't look at the filesystem.
    pub fn parse(op: Op, text: &str) -> Result<Self, Error> {
        let path = |text: &str| PathBuf::from(OsString::from_vec(to_bytes(text)));
        match op {
            Op::Floor => Err(Error::new("no policy rules on the floor")),
            Op::Command => {
                let after_pipe = text.strip_prefix("| ");
                let line = after_pipe.unwrap_or(text);
                // An event's command may have been cut inside a quotation.
                let words =
                    shlex::split(line).unwrap_or_else(|| line.split(' ').map(Into::into).collect());
                let mut words = words.iter().map(|word| to_bytes(word));
                let program = words.next().ok_or_else(|| Error::new("the command is empty"))?;
                Ok(Self::Command {
                    names: vec![program],
                    args: words.collect(),
                    piped: after_pipe.is_some(),
                })
            }
            Op::Request => HttpRequest::parse(text).map(Self::Request),
            Op::Push => Push::parse(text).map(Self::Push),
            Op::Listen => (text.parse().map(Self::Port))
                .map_err(|_| Error::new(format!("`{text}` is not a port"))),
            Op::Connect => match text.strip_prefix("unix:") {
                Some(name) if name.starts_with('@') => Ok(Self::Abstract(to_bytes(&name[1..]))),
                Some(name) => Ok(Self::Socket { names: vec![path(name)] }),
                None => Self::parse_peer(text),
            },
            _ => Ok(Self::Path { names: vec![path(text)], directory: text.ends_with('/') }),
        }
    }

    fn parse_peer(text: &str) -> Result<Self, Error> {
        if let Some(facility) = Facility::named(text) {
            return Ok(Self::Facility(facility));
        }
        if let Ok(address) = text.parse() {
            return Ok(Self::Address(address));
        }
        let host = text
            .rsplit_once(':')
            .and_then(|(name, port)| Some((normalise_host(name)?, port.parse().ok()?)));
        match host {
            Some((name, port)) if name == "localhost" => Ok(Self::Address(([127, 0, 0, 1], port).into())),
            Some((name, port)) => Ok(Self::Host { name, port }),
            None => Err(Error::new(format!("`{text}` is nothing to connect to"))
                .help("write it like `10.0.0.1:443`, `[::1]:80`, `example.com:443`, `unix:PATH` or `unix:@NAME`")),
        }
    }
}

/// Undoes [`crate::text::from_bytes`], which spells only bytes beyond ASCII as `\xNN`.
fn to_bytes(text: &str) -> Vec<u8> {
    let mut parts = text.split("\\x");
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let byte = part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        match byte.filter(|byte| !byte.is_ascii()) {
            Some(byte) => bytes.extend([byte].iter().chain(&part.as_bytes()[2..])),
            None => bytes.extend(b"\\x".iter().chain(part.as_bytes())),
        }
    }
    bytes
}
