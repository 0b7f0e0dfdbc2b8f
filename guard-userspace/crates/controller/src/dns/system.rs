//! The machine's resolv.conf and hosts file, as they are now.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use resolv_conf::ScopedIp;

use super::lock;
use guard_policy::normalise_host;

/// Tells one content of a file from the next: device, inode, size and time of change.
type Stamp = Option<(u64, u64, u64, i64, i64)>;

type Parser<T> = Box<dyn Fn(&[u8]) -> T + Send + Sync>;

/// A file that is parsed again whenever it has changed.
pub struct Watched<T> {
    path: PathBuf,
    parse: Parser<T>,
    last: Mutex<Option<(Stamp, Arc<T>)>>,
}

impl<T> Watched<T> {
    pub fn new(path: PathBuf, parse: impl Fn(&[u8]) -> T + Send + Sync + 'static) -> Self {
        Self { path, parse: Box::new(parse), last: Mutex::new(None) }
    }

    /// The same `Arc` for as long as the file is the same. A missing file counts as empty.
    pub fn current(&self) -> Arc<T> {
        let metadata = fs::metadata(&self.path).ok();
        let stamp = metadata.map(|m| (m.dev(), m.ino(), m.size(), m.ctime(), m.ctime_nsec()));
        let mut last = lock(&self.last);
        if let Some((_, value)) = last.as_ref().filter(|(seen, _)| *seen == stamp) {
            return value.clone();
        }
        match fs::read(&self.path) {
            Ok(bytes) => last.insert((stamp, Arc::new((self.parse)(&bytes)))).1.clone(),
            Err(error) => {
                if error.kind() != io::ErrorKind::NotFound {
                    tracing::warn!("can't read {}: {error}", self.path.display());
                }
                // Without a stamp, a file that exists is tried again next time.
                last.insert((None, Arc::new((self.parse)(b"")))).1.clone()
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResolvConf {
    /// Never empty.
    pub servers: Vec<SocketAddr>,
    pub search: Vec<String>,
    pub ndots: usize,
    pub timeout: Duration,
    pub attempts: u32,
    pub tcp_only: bool,
}

impl ResolvConf {
    /// Like the C library, it passes over lines that it doesn't understand, and bounds the options.
    pub fn parse(bytes: &[u8], port: u16) -> Self {
        let (config, _) = resolv_conf::Config::parse_with_errors(bytes);
        let mut domains = Vec::from_iter(config.get_last_search_or_domain().cloned());
        if domains.is_empty() {
            let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
            domains.extend(host.split_once('.').map(|(_, domain)| domain.to_owned()));
        }
        Self {
            servers: config
                .get_nameservers_or_local()
                .iter()
                .take(3)
                .map(|ip| server(ip, port))
                .collect(),
            search: domains.iter().filter_map(|domain| normalise_host(domain)).collect(),
            ndots: config.ndots.min(15) as usize,
            timeout: Duration::from_secs(config.timeout.clamp(1, 30).into()),
            attempts: config.attempts.clamp(1, 5),
            tcp_only: config.use_vc,
        }
    }
}

fn server(address: &ScopedIp, port: u16) -> SocketAddr {
    let ScopedIp::V6(address, Some(zone)) = address else {
        return (IpAddr::from(address), port).into();
    };
    let by_name = || {
        let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
        rustix::net::netdevice::name_to_index(socket, zone).ok()
    };
    SocketAddrV6::new(*address, port, 0, zone.parse().ok().or_else(by_name).unwrap_or(0)).into()
}

/// The names of a hosts file, which clients find without DNS.
pub type Hosts = Vec<(String, IpAddr)>;

pub fn parse_hosts(bytes: &[u8]) -> Hosts {
    let mut hosts = Hosts::new();
    for line in String::from_utf8_lossy(bytes).lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let address = words.next().and_then(|word| word.parse::<IpAddr>().ok());
        if let Some(address) = address.map(|a| a.to_canonical()).filter(|a| !a.is_unspecified()) {
            hosts.extend(words.filter_map(normalise_host).map(|name| (name, address)));
        }
    }
    hosts
}
