//! The machine's resolv.conf.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use guard_policy::normalise_host;
use guard_protocol::services::ClientSetup;
use resolv_conf::ScopedIp;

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
    pub fn client_setup(&self) -> ClientSetup {
        ClientSetup { server: self.servers[0], search: self.search.clone(), ndots: self.ndots }
    }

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
