//! These test the logic, and the server on real loopback sockets. That the kernel obeys the map is
//! shown in guests, by tests/src/cases/names.

mod admissions;
mod rules;
mod search;
mod serving;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use guard_common::maps::{Admission, AdmissionKey};
use guard_common::verdict::{AGENT_LAYER, CEILING, Layers, with_floor};

use super::rules::Rules;
use super::{Admissions, Approval, BootTime, lock};
use guard_policy::{Context, EmptySystem, Resolved, Stack, load_text};

const AGENT: Layers = 1 << AGENT_LAYER;

fn policy(tables: &str) -> Arc<Resolved> {
    let parsed = load_text("test", &format!("version = 1\n{tables}")).unwrap();
    let context = Context { home: "/home/u".into(), ..Context::default() };
    Arc::new(parsed.resolve(&context, &EmptySystem).unwrap())
}

/// An agent and its subagents, all enforced.
fn stack(layers: &[&str]) -> Stack {
    let enforcing = with_floor((AGENT << layers.len()) - AGENT);
    Stack {
        layers: layers.iter().map(|tables| policy(tables)).collect(),
        enforcing,
        ..Stack::default()
    }
}

fn under_ceiling(ceiling: &str, stack: Stack) -> Stack {
    Stack { ceiling: Some(policy(ceiling)), enforcing: stack.enforcing | CEILING, ..stack }
}

fn rules(stack: Stack, approved: &[&str]) -> Rules {
    let approval = |target: &&str| Approval::new("id", target, BootTime::MAX, false).unwrap();
    Rules {
        stack: Arc::new(stack),
        approvals: approved.iter().map(approval).collect(),
        routing: Arc::default(),
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Stands where the kernel's map would, to show what is written to it.
#[derive(Clone)]
struct Map {
    entries: Arc<Mutex<HashMap<AdmissionKey, Admission>>>,
    room: usize,
}

impl Map {
    fn with_room(room: usize) -> Self {
        Self { entries: Arc::default(), room }
    }

    /// The number of entries, but for those that only open port 0.
    fn len(&self) -> usize {
        lock(&self.entries).keys().filter(|key| (key.port, key.bits) != (0, 0)).count()
    }

    fn find(&self, scope: u32, peer: &str) -> Option<Admission> {
        let peer: SocketAddr = peer.parse().unwrap();
        let octets = match peer.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let address = std::array::from_fn(|word| u32::from_ne_bytes(octets.as_chunks().0[word]));
        let keys =
            AdmissionKey::BITS.map(|bits| AdmissionKey::new(scope, address, peer.port(), bits));
        keys.iter().find_map(|key| lock(&self.entries).get(key).copied())
    }

    fn admits(&self, scope: u32, peer: &str) -> bool {
        self.find(scope, peer)
            .is_some_and(|found| found.allow == AGENT && found.ask | found.deny == 0)
    }
}

impl Admissions for Map {
    fn keys(&self) -> io::Result<Vec<AdmissionKey>> {
        Ok(lock(&self.entries).keys().copied().collect())
    }

    fn insert(&mut self, key: AdmissionKey, admission: Admission) -> io::Result<()> {
        let mut entries = lock(&self.entries);
        if entries.len() >= self.room && !entries.contains_key(&key) {
            return Err(io::Error::from_raw_os_error(libc::E2BIG));
        }
        entries.insert(key, admission);
        Ok(())
    }

    fn remove(&mut self, key: &AdmissionKey) -> io::Result<()> {
        lock(&self.entries).remove(key);
        Ok(())
    }
}
