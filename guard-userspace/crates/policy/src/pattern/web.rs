//! Patterns for `request` and `push`.
//!
//! One that grants must match every reading of a path, in its own case. One that restricts matches
//! any reading, in any case.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::network::{Hosts, Ports};
use super::pieces::{self, Piece};
use super::url::{self, HttpRequest, Origin, Push, Readings, STAR};
use crate::error::Error;

/// The servers that a pattern or a credential names.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    /// Only the port tells requests apart. This says whether a secret needs TLS.
    pub is_secure: bool,
    pub(super) hosts: Hosts,
}

/// It is stored as its text, so reading one back checks it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RequestPattern {
    text: String,
    method: String,
    pub site: Site,
    readings: Readings,
    mutation: Option<String>,
}

/// It too is stored as its text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PushPattern {
    text: String,
    pub site: Site,
    repository: Vec<String>,
    reference: Vec<String>,
}

impl Site {
    /// Also gives the URL's path, which may be empty.
    pub fn of_url(url: &str) -> Result<(Self, &str), Error> {
        let (is_secure, host, ports, path) = url::split_url(url)?;
        let parent = host.strip_prefix("*.");
        let name = url::url_host(parent.unwrap_or(host)).ok_or_else(|| {
            Error::new("this names no host").help("write it like `example.com` or `*.example.com`")
        })?;
        let hosts = Hosts { name, below: parent.is_some(), ports: Ports::parse(ports)? };
        Ok((Self { is_secure, hosts }, path))
    }

    /// Its host, or the domain that its hosts are below.
    pub fn name(&self) -> &str {
        &self.hosts.name
    }

    /// Without a path. Of several ports it has the first.
    pub fn url(&self) -> String {
        let Hosts { name, below, ports } = &self.hosts;
        let host = format!("{}{name}", if *below { "*." } else { "" });
        Origin { is_secure: self.is_secure, host, port: ports.0 }.to_string()
    }

    pub fn is_wildcard(&self) -> bool {
        self.hosts.below
    }

    /// The ports on which it covers a host.
    pub fn ports_of(&self, host: &str) -> Option<std::ops::RangeInclusive<u16>> {
        self.hosts.covers(host).then_some(self.hosts.ports.0..=self.hosts.ports.1)
    }

    pub fn covers(&self, Origin { host, port, .. }: &Origin) -> bool {
        self.ports_of(host).is_some_and(|ports| ports.contains(port))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_secure { "" } else { "http://" }, self.hosts)
    }
}

fn segment_matches(pattern: &str, segment: &str, any_case: bool) -> bool {
    if !pattern.contains(STAR) {
        return pattern == segment || any_case && pattern.eq_ignore_ascii_case(segment);
    }
    let fold = |byte: u8| if any_case { byte.to_ascii_lowercase() } else { byte };
    let piece = |byte| if byte == STAR as u8 { Piece::Star } else { Piece::Byte(fold(byte)) };
    let text = Vec::from_iter(segment.bytes().map(fold));
    pieces::matches(&Vec::from_iter(pattern.bytes().map(piece)), &text)
}

/// `**` is any number of segments. It tracks every offset reached, so it never backtracks.
fn matches(pattern: &[String], path: &[impl AsRef<str>], any_case: bool) -> bool {
    let mut reached = vec![0];
    for part in pattern {
        let Some(&first) = reached.first() else { return false };
        if part.chars().eq([STAR; 2]) {
            reached = (first..=path.len()).collect();
            continue;
        }
        let fits =
            |at: usize| path.get(at).is_some_and(|it| segment_matches(part, it.as_ref(), any_case));
        reached.retain_mut(|at| (fits(*at), *at += 1).0);
    }
    reached.last() == Some(&path.len())
}

fn refuse_variables(text: &str) -> Result<(), Error> {
    match text.contains("${") {
        true => Err(Error::new("a URL takes no variable but `${env:NAME}`")),
        false => Ok(()),
    }
}

impl TryFrom<String> for RequestPattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        refuse_variables(&text)?;
        let (method, url, mutation) = url::split_request(&text)?;
        let (site, path) = Site::of_url(url)?;
        if path.is_empty() {
            let help = format!("write `{url}/**` for every path, or `{url}/` for the top one");
            return Err(Error::new("the path is missing").help(help));
        }
        let (method, mutation) = (method.into(), mutation.map(|it| it.replace('*', "\0")));
        Ok(Self { method, site, readings: url::readings(path, true)?, mutation, text })
    }
}

impl RequestPattern {
    pub fn covers(&self, request: &HttpRequest, restricts: bool) -> bool {
        let methods = (&*self.method, &*request.method);
        let read = |it: usize| matches(&self.readings[it], &request.readings[it], restricts);
        let is_mutation = |pattern: &String| match &request.mutation {
            Some(name) => segment_matches(pattern, name, restricts),
            // What the gateway couldn't read may be any mutation.
            None => restricts && request.method != "QUERY",
        };
        (methods.0 == methods.1
            || matches!(methods, ("*", _) | ("GET", "HEAD") | ("POST", "QUERY")))
            && self.site.covers(&request.origin)
            && if restricts { read(0) || read(1) } else { read(0) && read(1) }
            && self.mutation.as_ref().is_none_or(is_mutation)
    }
}

impl TryFrom<String> for PushPattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        refuse_variables(&text)?;
        let (url, reference) = url::split_push(&text);
        let Some(reference) = reference.filter(|it| !it.contains(char::is_whitespace)) else {
            return Err(Error::new("a push is a repository and a branch")
                .help("write it like `github.com/acme/app agent/**`, with `**` for every branch"));
        };
        let (site, path) = Site::of_url(url)?;
        let [reference, _] = url::readings(&format!("/{reference}"), true)?;
        Ok(Self { site, repository: url::repository(path, true)?, reference, text })
    }
}

impl PushPattern {
    pub fn names_repository(&self, push: &Push, restricts: bool) -> bool {
        self.site.covers(&push.origin) && matches(&self.repository, &push.repository, restricts)
    }

    pub fn covers(&self, push: &Push, restricts: bool) -> bool {
        let is_ref =
            |it: &String| matches(&self.reference, &Vec::from_iter(it.split('/')), restricts);
        self.names_repository(push, restricts) && push.reference.as_ref().is_some_and(is_ref)
    }
}

macro_rules! as_text {
    ($($pattern:ty),*) => {$(
        impl $pattern {
            pub fn text(&self) -> &str {
                &self.text
            }
        }

        impl From<$pattern> for String {
            fn from(pattern: $pattern) -> Self {
                pattern.text
            }
        }
    )*};
}
as_text!(RequestPattern, PushPattern);
