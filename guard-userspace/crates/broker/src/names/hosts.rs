//! The machine's hosts file.

use std::collections::HashMap;
use std::net::IpAddr;

use guard_policy::normalise_host;

/// The names of a hosts file, which clients find without DNS.
#[derive(Default)]
pub struct Hosts {
    all: Vec<(String, IpAddr)>,
    /// Where in `all` each address first stands.
    first: HashMap<IpAddr, usize>,
}

impl Hosts {
    pub fn iter(&self) -> impl Iterator<Item = &(String, IpAddr)> {
        self.all.iter()
    }

    pub fn name_of(&self, address: IpAddr) -> Option<&str> {
        Some(&self.all[*self.first.get(&address)?].0)
    }
}

pub fn parse_hosts(bytes: &[u8]) -> Hosts {
    let mut all = Vec::new();
    for line in String::from_utf8_lossy(bytes).lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let address = words.next().and_then(|word| word.parse::<IpAddr>().ok());
        if let Some(address) = address.map(|a| a.to_canonical()).filter(|a| !a.is_unspecified()) {
            all.extend(words.filter_map(normalise_host).map(|name| (name, address)));
        }
    }
    let first = all.iter().enumerate().rev().map(|(index, it)| (it.1, index)).collect();
    Hosts { all, first }
}
