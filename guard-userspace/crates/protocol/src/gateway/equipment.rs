//! What a launch gives the gateway: a CA, the person's secrets, and their company's proxies.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use guard_policy::{Credential, Origin, Site, fixed_addresses};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

/// Text that no log or error may show.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hidden(pub String);

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

impl Hidden {
    /// The value of an `Authorization` header for `USER:PASSWORD`.
    pub fn basic(login: impl AsRef<[u8]>) -> Self {
        Self(format!("Basic {}", BASE64_STANDARD.encode(login)))
    }

    /// Takes the login out of a URL, as the value of such a header.
    pub fn split_url(url: &str) -> (String, Option<Self>) {
        let start = url.find("://").map_or(0, |at| at + 3);
        let Some((login, rest)) = url[start..].rsplit_once('@').filter(|it| !it.0.contains('/'))
        else {
            return (url.into(), None);
        };
        let mut plain = Vec::from_iter(percent_decode_str(login));
        plain.extend((!login.contains(':')).then_some(b':'));
        ([&url[..start], rest].concat(), Some(Self::basic(plain)))
    }
}

/// What a scope's policies want of whoever starts its command.
#[derive(Debug, Serialize, Deserialize)]
pub struct Needs {
    /// The scope's serial, which names its [`TrustFile`]s.
    pub serial: u32,
    pub has_gateway: bool,
    pub is_equipped: bool,
    /// What is decrypted for its rules, and no parent's CA covers.
    pub sites: Vec<Site>,
    pub credentials: Vec<Credential>,
    /// The peers, of those that were asked about and each credential's port 22, that it may reach.
    pub reached: Vec<String>,
    /// Whether it may reach any host at all.
    pub is_open: bool,
}

/// It is kept in a file, and a run outlives an upgrade: add fields only with a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Equipment {
    pub authority: Option<Authority>,
    pub secrets: Vec<Secret>,
    pub logins: Vec<Login>,
    pub proxies: Proxies,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Authority {
    pub sites: Vec<Site>,
    /// Its subject's common name.
    pub name: String,
    /// PKCS #8, in base64.
    pub key: Hidden,
}

/// The value of a [`Credential`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    pub variable: String,
    pub placeholder: String,
    pub value: Hidden,
}

/// A registry's token from the person's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub site: Site,
    /// It is for the paths that start so.
    pub directory: String,
    pub authorization: Hidden,
}

/// The files by which a scope's tools trust its CA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TrustFile {
    /// With all that the person trusts.
    Bundle,
    /// With only what they add to Node's own list.
    Extra,
    Java,
    Wget,
}

impl TrustFile {
    pub const ALL: [Self; 4] = [Self::Bundle, Self::Extra, Self::Java, Self::Wget];

    pub fn path(self, serial: u32) -> PathBuf {
        let extension = ["bundle.pem", "extra.pem", "jks", "wgetrc"][self as usize];
        format!("{}/{serial}.{extension}", crate::paths::TRUST).into()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Delivery {
    pub equipment: Equipment,
    /// Each in base64.
    pub files: Vec<(TrustFile, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proxy {
    pub origin: Origin,
    pub authorization: Option<Hidden>,
}

impl Proxy {
    /// No error shows the URL.
    pub fn parse(url: &str) -> anyhow::Result<Self> {
        let (url, authorization) = Hidden::split_url(url.trim());
        ensure!(!url.starts_with("socks"), "the gateway speaks to HTTP proxies, and not SOCKS");
        let url = if url.contains("://") { url } else { format!("http://{url}") };
        let origin = Origin::of_url(&url).ok().context("it is no proxy's URL")?.0;
        Ok(Self { origin, authorization })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Proxies {
    pub https: Option<Proxy>,
    pub http: Option<Proxy>,
    /// As in `no_proxy`: a name stands for those below it too.
    pub except: Vec<String>,
}

impl Proxies {
    pub fn get(&self, host: &str, is_secure: bool) -> Option<&Proxy> {
        let excepts = |entry: &String| {
            let name = entry.split(':').next().unwrap_or_default().trim_start_matches('*');
            let head = host.strip_suffix(&name.trim_matches('.').to_ascii_lowercase());
            entry == "*" || head.is_some_and(|it| it.is_empty() || it.ends_with('.'))
        };
        let is_direct = self.except.iter().any(excepts) || !fixed_addresses(host).is_empty();
        if is_secure { &self.https } else { &self.http }.as_ref().filter(|_| !is_direct)
    }

    pub fn serve(&self, host: &str) -> bool {
        self.get(host, true).or(self.get(host, false)).is_some()
    }
}

#[cfg(test)]
#[test]
fn a_proxys_url_is_read_as_tools_read_it() {
    let proxy = Proxy::parse(" me:p%40ss@word@proxy.test:3128/").unwrap();
    assert_eq!(proxy.origin.to_string(), "http://proxy.test:3128");
    assert_eq!(proxy.authorization, Some(Hidden::basic("me:p@ss@word")));
    assert!(!format!("{proxy:?}").contains("Basic"));
    assert!(Proxy::parse("socks5://proxy.test:1080").is_err());
    let except = [".Corp.test", "*.b.test", "c.test:443", "::1"].map(String::from).into();
    let proxies = Proxies { https: Some(proxy), http: None, except };
    let served = ["corp.test", "a.corp.test", "a.b.test", "c.test", "localhost", "abc.test"];
    assert_eq!(served.map(|it| proxies.serve(it)), [false, false, false, false, false, true]);
}
