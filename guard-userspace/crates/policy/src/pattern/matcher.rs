//! One pattern, of whatever kind its key takes.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

use guard_common::table::Facility;
use serde::{Deserialize, Serialize};

use super::braces;
use super::network::{Addresses, Hosts, Ports, normalise_host, parse_network};
use super::path::PathGlob;
use super::pieces::Piece;
use super::variables::Variables;
use super::web::{PushPattern, RequestPattern, Site};
use super::words::Words;
use crate::error::Error;
use crate::keys::{Key, Tier};
use crate::limits::MAX_PATTERN_BYTES;

/// One pattern without braces or variables.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Matcher {
    /// A file; under `connect`, a Unix socket.
    Path(PathGlob),
    Abstract(Words),
    Address(Addresses),
    Host(Hosts),
    /// `self`.
    Own,
    /// `ipc`, `keyring` or `containers`, by its index in [`Facility::ALL`].
    Facility(u8),
    /// Under `listen`.
    Ports(Ports),
    Command {
        words: Words,
        piped: bool,
    },
    Request(Box<RequestPattern>),
    Push(Box<PushPattern>),
}

impl Matcher {
    /// The patterns of `connect` that name no peer.
    pub const WORDS: [&str; 4] =
        ["self", Facility::Ipc.name(), Facility::Keyring.name(), Facility::Containers.name()];

    /// All that `text`, a pattern of `key` without its `!`, stands for.
    pub fn parse(key: Key, text: &str, variables: Variables<'_>) -> Result<Vec<Self>, Error> {
        if text.len() >= MAX_PATTERN_BYTES {
            return Err(Error::new(format!("a pattern must be under {MAX_PATTERN_BYTES} bytes")));
        }
        if text.trim().is_empty() {
            return Err(Error::new("the pattern is empty"));
        }
        if key != Key::Command && text.trim() != text {
            let error = Error::new("the pattern starts or ends with a space");
            return Err(error.help("remove it, or write `\\x20` if the name has one"));
        }
        let mut matchers = Vec::new();
        for text in braces::expand(text)? {
            match key {
                Key::Command => matchers.extend(parse_command(&text, variables)?),
                Key::Listen => matchers.push(Self::Ports(Ports::parse(&text)?)),
                Key::Request => matchers.push(Self::Request(Box::new(text.try_into()?))),
                Key::Push => matchers.push(Self::Push(Box::new(text.try_into()?))),
                Key::Connect => matchers.extend(parse_peer(&text, variables)?),
                _ => matchers.extend(PathGlob::parse(&text, variables)?.map(Self::Path)),
            }
        }
        Ok(matchers)
    }

    /// Whether [`Self::parse`] could have made this for such a list.
    pub fn fits(&self, tier: Tier, key: Key, except: bool) -> bool {
        match self {
            Self::Path(_) => key.is_for_files() || key == Key::Connect,
            Self::Ports(Ports(first, last)) => key == Key::Listen && first <= last,
            Self::Facility(index) => {
                key == Key::Connect && usize::from(*index) < Facility::ALL.len()
            }
            Self::Command { .. } => key == Key::Command,
            Self::Request(_) => key == Key::Request,
            Self::Push(_) => key == Key::Push,
            Self::Abstract(_) => key == Key::Connect,
            Self::Address(range) => key == Key::Connect && range.is_valid(),
            Self::Host(hosts) => key == Key::Connect && hosts.is_valid(),
            Self::Own => key == Key::Connect && tier == Tier::Allow && !except,
        }
    }

    /// About its length in bytes.
    pub fn size(&self) -> usize {
        match self {
            Self::Path(glob) => glob.size(),
            Self::Abstract(words) | Self::Command { words, .. } => words.pieces().len(),
            Self::Host(hosts) => hosts.name.len(),
            Self::Request(pattern) => pattern.text().len(),
            Self::Push(pattern) => pattern.text().len(),
            Self::Address(_) | Self::Own | Self::Facility(_) | Self::Ports(_) => 18,
        }
    }

    /// The pattern as a list of `key` would spell it.
    pub fn spell(&self, key: Key) -> String {
        match self {
            Self::Path(glob) if key == Key::Connect => format!("unix:{glob}"),
            _ => self.to_string(),
        }
    }

    /// The servers whose requests it is about.
    pub fn site(&self) -> Option<&Site> {
        match self {
            Self::Request(pattern) => Some(&pattern.site),
            Self::Push(pattern) => Some(&pattern.site),
            _ => None,
        }
    }

    pub fn needs_resolver(&self) -> bool {
        // `*:*` reaches any name server by itself, but `*:443` would be of no use without one.
        matches!(self, Self::Host(hosts) if !hosts.name.is_empty() || !hosts.ports.contains(53))
            || self.site().is_some()
    }
}

/// The pattern as a policy would spell it, but for the `unix:` before a socket's path.
impl fmt::Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(glob) => glob.fmt(f),
            Self::Abstract(words) => write!(f, "unix:@{words}"),
            Self::Address(range) => range.fmt(f),
            Self::Host(hosts) => hosts.fmt(f),
            Self::Request(pattern) => f.write_str(pattern.text()),
            Self::Push(pattern) => f.write_str(pattern.text()),
            Self::Own => f.write_str("self"),
            Self::Facility(index) => f.write_str(Facility::ALL[usize::from(*index)].name()),
            Self::Ports(ports) => ports.fmt(f),
            Self::Command { words, piped: true } => write!(f, "| {words}"),
            Self::Command { words, piped: false } => words.fmt(f),
        }
    }
}

fn parse_peer(text: &str, variables: Variables<'_>) -> Result<Vec<Matcher>, Error> {
    if text == "self" {
        return Ok(vec![Matcher::Own]);
    }
    if let Some(facility) = Facility::named(text) {
        return Ok(vec![Matcher::Facility(facility as u8)]);
    }
    if let Some(name) = text.strip_prefix("unix:@") {
        return Ok(Vec::from_iter(Words::parse(name, variables)?.map(Matcher::Abstract)));
    }
    if let Some(path) = text.strip_prefix("unix:") {
        return Ok(Vec::from_iter(PathGlob::parse(path, variables)?.map(Matcher::Path)));
    }
    if text.starts_with(['/', '~', '@', '$']) {
        return Err(Error::new("a socket starts with `unix:`").help(format!("write `unix:{text}`")));
    }
    if text.contains("://") {
        let error = Error::new("`connect` takes a host and a port, not a URL");
        return Err(error.help("write it like `example.com:443`, or use a `request` rule"));
    }
    let Some((host, ports)) = text.rsplit_once(':').filter(|(_, ports)| !ports.contains(']'))
    else {
        let help = format!("write `{text}:443`, or `{text}:*` for every port");
        return Err(Error::new("the port is missing").help(help));
    };
    if host.contains(':') && !host.starts_with('[') {
        return Err(
            Error::new("an IPv6 address goes in brackets").help("write it like `[::1]:443`")
        );
    }
    let ports = Ports::parse(ports)?;
    let range = |(first, last): (u128, u128)| {
        Matcher::Address(Addresses { first: first.into(), last: last.into(), ports })
    };
    let hosts = |name, below| Matcher::Host(Hosts { name, below, ports });
    if host == "*" {
        return Ok(vec![range((0, u128::MAX)), hosts(String::new(), true)]);
    }
    let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    if host.contains(['[', '/']) || last_label.bytes().all(|c| c.is_ascii_digit()) {
        return Ok(parse_network(host)?.into_iter().map(range).collect());
    }
    let parent = host.strip_prefix("*.");
    let name = normalise_host(parent.unwrap_or(host)).ok_or_else(|| {
        Error::new(format!("`{host}` is not a host name"))
            .help("write it like `example.com`, `*.example.com` or `10.0.0.0/8`")
    })?;
    // Clients find this name without DNS, so the guard would never see it.
    if name == "localhost" && parent.is_none() {
        let loopback = [Ipv4Addr::LOCALHOST.to_ipv6_mapped(), Ipv6Addr::LOCALHOST];
        return Ok(loopback.map(|address| range((address.into(), address.into()))).into());
    }
    Ok(vec![hosts(name, parent.is_some())])
}

/// `None` if the pattern has a variable that has no value.
fn parse_command(text: &str, variables: Variables<'_>) -> Result<Option<Matcher>, Error> {
    let after_pipe = text.trim_start().strip_prefix("| ");
    let text = after_pipe.unwrap_or(text);
    if let Some(operator) = text.split(' ').find(|word| ["|", "||", "&&"].contains(word)) {
        let error = Error::new(format!("a command rule sees one program, so never `{operator}`"));
        return Err(error.help("write a rule for each program; `| sh` is sh reading from a pipe"));
    }
    let Some(words) = Words::parse(text, variables)? else { return Ok(None) };
    let program = words.pieces().split(|piece| *piece == Piece::Gap).next().unwrap_or_default();
    if program.is_empty() {
        return Err(Error::new("the command has no program"));
    }
    if program.contains(&Piece::Byte(b'/')) {
        let error = Error::new("a command starts with the program's base name, not its path");
        return Err(error.help("leave the directory out, or use an `exec` rule"));
    }
    Ok(Some(Matcher::Command { words, piped: after_pipe.is_some() }))
}
