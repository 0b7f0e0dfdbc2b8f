//! The `[approvals]` table of config.toml.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::limits::{DEFAULT_TIMEOUT, MAX_TIMEOUT};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How long a command is held before it is denied.
    #[serde(deserialize_with = "timeout")]
    pub timeout: Duration,
    #[serde(deserialize_with = "web_address")]
    pub web: Option<SocketAddr>,
    pub telegram: Option<Telegram>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Telegram {
    #[serde(deserialize_with = "absolute_path")]
    pub token_file: PathBuf,
    pub chat: i64,
    /// The Telegram user ids whose answers count.
    #[serde(deserialize_with = "user_ids")]
    pub users: Vec<i64>,
    #[serde(default = "default_api_url", deserialize_with = "api_url")]
    pub api_url: String,
    /// An HTTP proxy. Without one, the daemon's `HTTPS_PROXY` and `NO_PROXY` count.
    #[serde(default, deserialize_with = "proxy_url", skip_serializing_if = "Option::is_none")]
    pub proxy: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        let web = Some((Ipv4Addr::LOCALHOST, 9478).into());
        Self { timeout: DEFAULT_TIMEOUT, web, telegram: None }
    }
}

impl Config {
    /// The loopback port that no guarded process may connect to.
    pub fn web_port(&self) -> Option<u16> {
        self.web.map(|address| address.port())
    }

    /// The files that no guarded process may read.
    pub fn secret_files(&self) -> Vec<PathBuf> {
        self.telegram.iter().map(|telegram| telegram.token_file.clone()).collect()
    }
}

fn timeout<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    match humantime::parse_duration(&String::deserialize(input)?) {
        Ok(time) if !time.is_zero() && time <= MAX_TIMEOUT => Ok(time),
        _ => Err(Error::custom("expected a time such as \"90s\" or \"5m\", at most \"24h\"")),
    }
}

fn web_address<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SocketAddr>, D::Error> {
    let text = String::deserialize(input)?;
    match text.parse::<SocketAddr>() {
        _ if text == "off" => Ok(None),
        Ok(address) if !address.ip().is_loopback() => Err(Error::custom(
            "the approval page is served on loopback only; reach it from elsewhere with `ssh -L`",
        )),
        // The floor must know the port before it is bound.
        Ok(address) if address.port() != 0 => Ok(Some(address)),
        _ => Err(Error::custom("expected an address such as \"127.0.0.1:9478\", or \"off\"")),
    }
}

fn absolute_path<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    Some(PathBuf::deserialize(input)?)
        .filter(|path| path.is_absolute())
        .ok_or_else(|| Error::custom("expected an absolute path"))
}

fn user_ids<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<i64>, D::Error> {
    Some(Vec::<i64>::deserialize(input)?)
        .filter(|ids| !ids.is_empty() && ids.iter().all(|id| *id > 0))
        .ok_or_else(|| Error::custom("expected the numeric id of at least one Telegram user"))
}

fn default_api_url() -> String {
    "https://api.telegram.org".into()
}

fn proxy_url<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(input)?;
    match text.parse::<http::Uri>() {
        Ok(uri) if matches!(uri.scheme_str(), Some("http" | "https")) => Ok(Some(text)),
        _ => Err(Error::custom("expected a proxy's URL, such as \"http://proxy.example:3128\"")),
    }
}

/// The bot's token is part of every URL, so it may cross a network only under TLS.
fn api_url<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let text = String::deserialize(input)?;
    let uri: http::Uri = text.parse().map_err(Error::custom)?;
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let loopback = host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    match uri.scheme_str() {
        Some("https") => {}
        Some("http") if loopback => {}
        _ => {
            return Err(Error::custom(
                "expected an https:// URL, or http:// on a loopback address",
            ));
        }
    }
    Ok(text.trim_end_matches('/').into())
}
