//! Puts secrets into a request's headers, and takes them out of its reply.

use base64::prelude::{BASE64_STANDARD, Engine};
use guard_protocol::gateway::Credentials;
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue, request};
use memchr::memmem;

/// A shorter secret would be found in ordinary text.
const MIN_SCRUBBED_BYTES: usize = 8;
/// If a chunk ends in less of a secret than this, it is sent whole: its reader may wait for it before it says more.
const MIN_HELD_BYTES: usize = 4;
const QUERY_KEYS: [&str; 6] =
    ["access_token", "private_token", "api_key", "apikey", "key", "client_secret"];

pub fn sensitive(text: impl AsRef<[u8]>) -> anyhow::Result<HeaderValue> {
    let mut value = HeaderValue::from_bytes(text.as_ref())?;
    value.set_sensitive(true);
    Ok(value)
}

/// A header's text, or that inside `Basic`, and whether it is the latter.
fn plain(value: &HeaderValue) -> (String, bool) {
    let text = String::from_utf8_lossy(value.as_bytes());
    let basic = text.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("basic"));
    let login =
        basic.and_then(|it| String::from_utf8(BASE64_STANDARD.decode(it.1.trim()).ok()?).ok());
    login.map_or_else(|| (text.to_string(), false), |it| (it, true))
}

fn is_credential(name: &HeaderName) -> bool {
    ["authorization", "api-key", "apikey", "private-token", "auth-token", "access-token"]
        .iter()
        .any(|it| name.as_str().ends_with(it))
}

/// The placeholders that a request has, and whether it has any other credential.
pub fn find(head: &request::Parts, placeholders: &[String]) -> (Vec<String>, bool) {
    let keys =
        head.uri.query().unwrap_or_default().split(['&', ';']).filter_map(|it| it.split_once('='));
    let mut keys = keys.map(|it| {
        percent_encoding::percent_decode_str(it.0).decode_utf8_lossy().to_ascii_lowercase()
    });
    let (mut found, mut has_other) = (Vec::new(), keys.any(|it| QUERY_KEYS.contains(&&*it)));
    for (name, value) in &head.headers {
        let (text, _) = plain(value);
        found.extend(placeholders.iter().filter(|it| text.contains(*it)).cloned());
        // Beside a placeholder there is room for a scheme or a user's name, and none for a token.
        let is_other = |word: &str| !placeholders.iter().any(|it| it == word);
        let others =
            Vec::from_iter(text.split([' ', ':']).filter(|it| !it.is_empty() && is_other(it)));
        let has_own = placeholders.iter().any(|it| text.contains(it));
        has_other |= is_credential(name)
            && !others.is_empty()
            && (!has_own
                || others.len() > 1
                || guard_policy::find_tokens(others[0]).next().is_some());
    }
    found.sort();
    found.dedup();
    (found, has_other)
}

/// Gives what takes the secrets out of the reply, if the request now has any.
pub fn apply(
    headers: &mut HeaderMap,
    credentials: Credentials,
) -> anyhow::Result<Option<Scrubber>> {
    let mut scrubber = Scrubber::default();
    for (placeholder, secret) in &credentials.swaps {
        let has_it = |(name, value): (&HeaderName, _)| {
            plain(value).0.contains(placeholder).then(|| name.clone())
        };
        for name in Vec::from_iter(headers.iter().filter_map(has_it)) {
            let (Some(old), Some(secret)) = (headers.remove(&name), secret) else { continue };
            let (text, is_basic) = plain(&old);
            let mut new = text.replace(placeholder, &secret.0);
            scrubber.add(&secret.0, placeholder);
            if is_basic {
                let encoded = BASE64_STANDARD.encode(new);
                scrubber.add(&encoded, &BASE64_STANDARD.encode(text));
                new = format!("Basic {encoded}");
            }
            headers.insert(name, sensitive(new)?);
        }
    }
    if let Some(login) = credentials.authorization.filter(|_| !headers.contains_key(AUTHORIZATION))
    {
        scrubber.add(login.0.rsplit(' ').next().unwrap_or_default(), "");
        headers.insert(AUTHORIZATION, sensitive(login.0)?);
    }
    if credentials.drops_cookies {
        headers.remove(COOKIE);
    }
    if scrubber.pairs.is_empty() {
        return Ok(None);
    }
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    Ok(Some(scrubber))
}

/// It changes no length, so a reply keeps its `Content-Length`.
#[derive(Default)]
pub struct Scrubber {
    pairs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The end of the stream so far, if that is how a secret starts, and how much of it has been sent.
    tail: Vec<u8>,
    sent: usize,
}

impl Scrubber {
    pub(crate) fn add(&mut self, secret: &str, placeholder: &str) {
        let replacement = placeholder.bytes().chain(std::iter::repeat(b'x')).take(secret.len());
        self.pairs.extend(
            (secret.len() >= MIN_SCRUBBED_BYTES).then(|| (secret.into(), replacement.collect())),
        );
    }

    pub fn held(&self) -> usize {
        self.tail.len() - self.sent
    }

    fn replace(&self, text: &mut [u8]) {
        for (secret, replacement) in &self.pairs {
            for at in Vec::from_iter(memmem::find_iter(text, secret)) {
                text[at..][..secret.len()].copy_from_slice(replacement);
            }
        }
    }

    /// What can be sent now.
    pub fn pass(&mut self, chunk: &[u8], is_last: bool) -> Vec<u8> {
        let mut text = [&self.tail, chunk].concat();
        self.replace(&mut text);
        let start_of = |(secret, _): &(Vec<u8>, _)| {
            (1..secret.len()).rfind(|&length| text.ends_with(&secret[..length]))
        };
        let begun = self.pairs.iter().filter_map(start_of).max().filter(|_| !is_last).unwrap_or(0);
        let (first, cut) = (self.sent, text.len() - begun);
        let end = if begun < MIN_HELD_BYTES { text.len() } else { cut.max(first) };
        (self.tail, self.sent) = (text[cut..].to_vec(), end - cut);
        text.truncate(end);
        text.drain(..first);
        text
    }

    pub fn pass_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut text = value.as_bytes().to_vec();
            self.replace(&mut text);
            *value = HeaderValue::from_bytes(&text).unwrap_or(HeaderValue::from_static(""));
        }
    }
}
