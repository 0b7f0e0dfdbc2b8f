//! Requests and pushes as the gateway judges them, and the ways in which a server may read a path.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::network::normalise_host;
use crate::error::Error;

/// What a reading has for a pattern's `*`. No path may hold it.
pub(super) const STAR: char = '\0';
const BRANCHES: &str = "refs/heads/";
const RECEIVE_PACK: &str = "git-receive-pack";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    pub is_secure: bool,
    /// As [`url_host`] gives it.
    pub host: String,
    pub port: u16,
}

/// `METHOD URL`, without the query.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HttpRequest {
    pub method: String,
    pub origin: Origin,
    /// As it was sent.
    pub path: String,
    /// The name of a GraphQL mutation.
    pub mutation: Option<String>,
    pub(super) readings: Readings,
}

/// `HOST/REPOSITORY BRANCH`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Push {
    pub origin: Origin,
    /// Without `.git`.
    pub repository: Vec<String>,
    /// In full. `None` while git only asks what the repository has.
    pub reference: Option<String>,
}

/// A path's decoded segments. The first reading takes them as they were sent. The second also
/// splits at `%2F`, and leaves out `;parameters` and empty segments.
pub(super) type Readings = [Vec<String>; 2];

fn has_escape(text: &str) -> impl Iterator<Item = bool> {
    let is_hex = |rest: &str| rest.get(..2).is_some_and(|it| hex::decode(it).is_ok());
    text.split('%').skip(1).map(is_hex)
}

/// Refuses a path on which servers differ in any other way.
pub(super) fn readings(path: &str, is_pattern: bool) -> Result<Readings, Error> {
    let ambiguous = |why| Error::new(format!("servers differ on what a path means that has {why}"));
    let decode = |text: &str| {
        let plain =
            percent_decode_str(text).decode_utf8().map_err(|_| ambiguous("invalid UTF-8"))?;
        if !has_escape(text).all(|it| it) || has_escape(&plain).any(|it| it) {
            return Err(ambiguous("a stray `%`, or is encoded twice"));
        }
        match plain.contains(|c: char| c.is_control() || c == '\\') {
            true => Err(ambiguous("a backslash or a control character")),
            false => Ok(plain.into_owned()),
        }
    };
    let segment = |text: &str| match is_pattern {
        true => Ok(text.split('*').map(decode).collect::<Result<Vec<_>, _>>()?.join("\0")),
        false => decode(text),
    };
    let rest = path.strip_prefix('/').ok_or_else(|| Error::new("the path must start with `/`"))?;
    let exact: Vec<String> = rest.split('/').map(segment).collect::<Result<_, _>>()?;
    let parts = exact.iter().flat_map(|it| it.split('/')).filter_map(|it| it.split(';').next());
    let loose = Vec::from_iter(parts.map(str::trim).filter(|it| !it.is_empty()).map(String::from));
    match loose.iter().any(|it| it == "." || it == "..") {
        true => Err(ambiguous("`.` or `..`")),
        false => Ok([exact, loose]),
    }
}

/// A URL's host as rules have it. 127.0.0.1 and ::1 are `localhost`.
pub fn url_host(host: &str) -> Option<String> {
    let bare = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host);
    match bare.parse().map(|it: IpAddr| it.to_canonical()) {
        Ok(it) if it == Ipv4Addr::LOCALHOST || it == Ipv6Addr::LOCALHOST => {
            Some("localhost".into())
        }
        Ok(IpAddr::V4(address)) => Some(address.to_string()),
        Ok(IpAddr::V6(address)) => Some(format!("[{address}]")),
        Err(_) => normalise_host(host),
    }
}

/// The addresses of a host that needs no look-up.
pub fn fixed_addresses(host: &str) -> Vec<IpAddr> {
    match host {
        "localhost" => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
        _ => Vec::from_iter(host.trim_matches(['[', ']']).parse().ok()),
    }
}

/// Whether it says https or nothing, its host, its port, and the rest.
pub(super) fn split_url(url: &str) -> Result<(bool, &str, &str, &str), Error> {
    let (is_secure, rest) = match url.split_once("://").filter(|it| !it.0.contains('/')) {
        Some(("http", rest)) => (false, rest),
        Some(("https", rest)) => (true, rest),
        Some(_) => return Err(Error::new("a URL starts with `https://` or `http://`")),
        None => (true, url),
    };
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let (host, port) = (authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')))
        .unwrap_or((authority, if is_secure { "443" } else { "80" }));
    Ok((is_secure, host, port, path))
}

/// The method, the URL and the mutation of `METHOD URL#MUTATION`.
pub(super) fn split_request(text: &str) -> Result<(&str, &str, Option<&str>), Error> {
    let example = "write it like `GET https://example.com/api/**`";
    let [method, url] = Vec::from_iter(text.split_whitespace())[..] else {
        return Err(Error::new("a request is a method and a URL").help(example));
    };
    if method != "*" && !method.bytes().all(|c| c.is_ascii_uppercase() || c == b'-') {
        return Err(Error::new("a method is in upper case").help(example));
    }
    if url.contains('?') {
        return Err(Error::new("rules don't see a URL's query").help("end it before the `?`"));
    }
    let (url, mutation) = url.split_once('#').map_or((url, None), |(a, b)| (a, Some(b)));
    Ok((method, url, mutation))
}

/// The URL and the full ref of `HOST/REPOSITORY BRANCH`.
pub(super) fn split_push(text: &str) -> (&str, Option<String>) {
    let (url, branch) = text.split_once(' ').map_or((text, None), |(a, b)| (a, Some(b.trim())));
    let full = |it: &str| if it.starts_with("refs/") { it.into() } else { [BRANCHES, it].concat() };
    (url, branch.map(full))
}

/// A ref as people write it.
pub(super) fn short_ref(full: &str) -> &str {
    full.strip_prefix(BRANCHES).filter(|it| !it.starts_with("refs/")).unwrap_or(full)
}

/// A repository's segments, without `.git`.
pub(super) fn repository(path: &str, is_pattern: bool) -> Result<Vec<String>, Error> {
    let path = path.trim_end_matches('/');
    let end = path.len().saturating_sub(4);
    let has_suffix = path.get(end..).is_some_and(|it| it.eq_ignore_ascii_case(".git"));
    let path = if has_suffix { path[..end].trim_end_matches('/') } else { path };
    match (!path.is_empty()).then(|| readings(path, is_pattern)).transpose()? {
        Some([exact, loose]) if exact == loose => Ok(exact),
        _ => Err(Error::new("the repository's name is missing or ambiguous")
            .help("write it like `github.com/acme/app main`")),
    }
}

/// `text` with what patterns or URLs give a meaning percent-encoded.
pub(super) fn escape(text: &str) -> String {
    let spell = |c: char| match "*{},$\\ ?#".contains(c) {
        true => format!("%{:02X}", c as u8),
        false => c.to_string(),
    };
    text.chars().map(spell).collect()
}

impl Origin {
    /// Also gives the URL's path, which may be empty.
    pub fn of_url(url: &str) -> Result<(Self, &str), Error> {
        let (is_secure, host, port, path) = split_url(url)?;
        let origin = url_host(host).zip(port.parse().ok());
        let (host, port) = origin.ok_or_else(|| Error::new("the URL's host or port is invalid"))?;
        Ok((Self { is_secure, host, port }, path))
    }

    fn authority(&self, usual: u16) -> String {
        if self.port == usual { self.host.clone() } else { format!("{}:{}", self.host, self.port) }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, usual) = if self.is_secure { ("https", 443) } else { ("http", 80) };
        write!(f, "{scheme}://{}", self.authority(usual))
    }
}

impl HttpRequest {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (method, url, mutation) = split_request(text)?;
        let (origin, path) = Origin::of_url(url)?;
        let path = if path.is_empty() { "/" } else { path };
        let (method, mutation) = (method.into(), mutation.map(Into::into));
        Ok(Self { method, origin, path: path.into(), mutation, readings: readings(path, false)? })
    }

    /// Whether a server may take its path to end in these segments.
    pub fn ends_in(&self, last: &[&str]) -> bool {
        let mut segments = self.readings[1].iter().rev();
        last.iter().rev().all(|it| segments.next().is_some_and(|own| own.eq_ignore_ascii_case(it)))
    }

    /// The push that git makes or prepares by this request, without its ref.
    pub fn push(&self, query: Option<&str>) -> Option<Result<Push, Error>> {
        let asks = query.and_then(|it| it.strip_prefix("service=")) == Some(RECEIVE_PACK);
        let is_read = matches!(&*self.method, "GET" | "HEAD");
        let last: &[&str] = if is_read && asks { &["info", "refs"] } else { &[RECEIVE_PACK] };
        self.ends_in(last).then(|| {
            let path = self.path.strip_suffix(&format!("/{}", last.join("/"))).unwrap_or_default();
            Ok(Push {
                origin: self.origin.clone(),
                repository: repository(path, false)?,
                reference: None,
            })
        })
    }

    /// The pattern that stands for it alone.
    pub(crate) fn pattern(&self) -> String {
        Self { path: escape(&self.path), ..self.clone() }.to_string()
    }

    /// The pattern for the same method below its directory, unless that is the whole host.
    pub fn pattern_for_its_like(&self) -> Option<String> {
        let directory = self.path.rsplit_once('/').map(|it| it.0).filter(|it| !it.is_empty())?;
        Some(format!("{} {}{}/**", self.method, self.origin, escape(directory)))
    }
}

impl fmt::Display for HttpRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.method, self.origin, self.path)?;
        self.mutation.iter().try_for_each(|name| write!(f, "#{name}"))
    }
}

impl Push {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (url, reference) = split_push(text);
        let (origin, path) = Origin::of_url(url)?;
        Ok(Self { origin, repository: repository(path, false)?, reference })
    }

    fn url(&self) -> String {
        format!("{}/{}", self.origin.authority(443), escape(&self.repository.join("/")))
    }

    /// The request that carries it.
    pub(crate) fn request(&self) -> Option<HttpRequest> {
        HttpRequest::parse(&format!("POST {}.git/{RECEIVE_PACK}", self.url())).ok()
    }

    /// The pattern that stands for it alone. Without a ref, that for every branch.
    pub(crate) fn pattern(&self) -> String {
        let branch = self.reference.as_deref().map(|it| escape(&short_ref(it).replace('%', "%25")));
        format!("{} {}", self.url(), branch.as_deref().unwrap_or("**"))
    }
}

impl fmt::Display for Push {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url())?;
        self.reference.iter().try_for_each(|it| write!(f, " {}", short_ref(it)))
    }
}
