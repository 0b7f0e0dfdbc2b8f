//! Scrapes the daemon's metrics.

use std::io::{self, Read, Write};
use std::net::TcpStream;

pub(super) const ADDRESS: &str = "127.0.0.1:9477";

/// Returns the status and the body.
pub fn http_get(address: &str, path: &str) -> io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let parse = || {
        let (head, body) = response.split_once("\r\n\r\n")?;
        Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
    };
    parse().ok_or_else(|| io::Error::other(format!("not HTTP: {response:?}")))
}

pub struct Metrics(pub String);

impl Metrics {
    #[track_caller]
    pub fn scrape() -> Self {
        let (status, body) = http_get(ADDRESS, "/metrics").unwrap();
        assert_eq!(status, 200, "{body}");
        Self(body)
    }

    /// For while the service may be dying.
    pub fn try_scrape() -> Option<Self> {
        http_get(ADDRESS, "/metrics").ok().map(|(_, body)| Self(body))
    }

    /// The status of /healthz.
    pub fn health() -> Option<u16> {
        http_get(ADDRESS, "/healthz").ok().map(|(status, _)| status)
    }

    /// The sum of the series of `agent_guard_<name>` that have these labels, if there are any.
    pub fn get(&self, name: &str, labels: &[(&str, &str)]) -> Option<u64> {
        let name = format!("agent_guard_{name}");
        let has_labels = |line: &str| {
            labels.iter().all(|(label, value)| line.contains(&format!("{label}=\"{value}\"")))
        };
        (self.0.lines())
            .filter(|line| line.split(['{', ' ']).next() == Some(&name) && has_labels(line))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64)
            .reduce(|sum, value| sum + value)
    }
}
