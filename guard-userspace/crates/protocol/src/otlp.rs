//! The `[otlp]` table of config.toml, and what the exporter asks of the controller.

use std::path::PathBuf;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::call::calls;
use crate::events::Event;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The whole URL for logs.
    #[serde(deserialize_with = "logs_url")]
    pub endpoint: String,
    /// Lines of `Name: value`, for each request.
    pub headers_file: Option<PathBuf>,
}

/// Takes a receiver's base URL too, as `OTEL_EXPORTER_OTLP_ENDPOINT` has it.
fn logs_url<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let text = String::deserialize(input)?;
    let is_fit = |uri: http::Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.authority().is_some_and(|it| !it.as_str().contains('@'))
            && uri.query().is_none()
    };
    let base = text.trim_end_matches('/').trim_end_matches("/v1/logs");
    text.parse().is_ok_and(is_fit).then(|| format!("{base}/v1/logs")).ok_or_else(|| {
        Error::custom(
            "expected a URL such as \"https://otel.example:4318\", with no login or query",
        )
    })
}

calls! {
    OtlpRequest:
    GetReceiver {} -> Receiver;
    /// What follows `delivered`, which the controller stores; without it, what follows the stored
    /// one. If nothing does, it first waits a while for news.
    GetBatch { delivered: Option<Position> } -> (Vec<Event>, Position);
}

/// Not `Debug`, because of the headers.
#[derive(Serialize, Deserialize)]
pub struct Receiver {
    pub url: String,
    pub headers: Vec<(String, String)>,
}

/// How far the event log and the trail have been read.
pub type Position = [Option<Cursor>; 2];

/// A place in a log, wherever rotation moves its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub inode: u64,
    /// A hash of the file's first line, since a new file often gets the inode of the oldest.
    pub head: u64,
    pub offset: u64,
}

#[cfg(test)]
#[test]
fn an_endpoint_is_a_base_or_a_whole_url() {
    let url = |text| toml::from_str(&format!("endpoint = '{text}'")).map(|it: Config| it.endpoint);
    for text in ["https://a.test/otlp", "https://a.test/otlp/", "https://a.test/otlp/v1/logs"] {
        assert_eq!(url(text).unwrap(), "https://a.test/otlp/v1/logs");
    }
    for text in ["a.test:4318", "grpc://a.test", "https://me:key@a.test", "http://a.test/?key"] {
        assert!(url(text).is_err(), "{text}");
    }
}
