//! Which names led each scope to which addresses. The kernel's map is derived from that and the
//! rules, so it can follow any change of either.

mod entries;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use guard_common::maps::{Admission, AdmissionKey};

pub use self::entries::Entries;
use super::claims::{Claim, ClaimLog};
use super::hosts::Hosts;
use super::limits::CLAIMS_PER_AGENT;
use super::rules::{Blame, Rules};
use super::{BootTime, ScopeId};

/// The kernel's map of admissions.
pub trait Admissions: Send {
    fn keys(&self) -> io::Result<Vec<AdmissionKey>>;

    /// Fails with `E2BIG` if the map is full.
    fn insert(&mut self, key: AdmissionKey, admission: Admission) -> io::Result<()>;

    /// An absent key is no error.
    fn remove(&mut self, key: &AdmissionKey) -> io::Result<()>;
}

pub struct Admitted {
    map: Box<dyn Admissions>,
    directory: PathBuf,
    /// By serial.
    scopes: BTreeMap<u32, Entries>,
    /// What an earlier controller left in the map, by serial, until its scope is opened.
    inherited: HashMap<u32, Vec<AdmissionKey>>,
    /// Orders claims by when they were last made.
    sequence: u64,
}

impl Admitted {
    pub fn new(
        mut map: Box<dyn Admissions>,
        directory: PathBuf,
        goes_on: impl Fn(u32) -> bool,
    ) -> io::Result<Self> {
        ClaimLog::tidy(&directory, &goes_on);
        let mut inherited: HashMap<_, Vec<_>> = HashMap::new();
        for key in map.keys()? {
            if goes_on(key.scope) {
                inherited.entry(key.scope).or_default().push(key);
            } else {
                map.remove(&key)?;
            }
        }
        Ok(Self { map, directory, scopes: BTreeMap::new(), inherited, sequence: 0 })
    }

    /// Starts a scope's entries. They go on where an earlier controller stopped, if one did.
    pub fn open(&mut self, id: ScopeId, rules: Rules) {
        let journal = ClaimLog::new(&self.directory, id.serial);
        let earlier = journal.read();
        let keys = self.inherited.remove(&id.serial).unwrap_or_default();
        let mut entries = Entries::new(id, rules, journal, keys);
        if let Some(claims) = earlier {
            for claim in claims {
                self.sequence += 1;
                entries.enter(claim, self.sequence);
            }
            entries.compact();
        }
        self.scopes.insert(id.serial, entries);
    }

    /// Withdraws all that a scope has, whether or not this controller has opened it.
    pub fn close(&mut self, serial: u32) -> io::Result<()> {
        ClaimLog::new(&self.directory, serial).remove();
        let mut keys = self.inherited.remove(&serial).unwrap_or_default();
        keys.extend(self.scopes.remove(&serial).into_iter().flat_map(Entries::into_keys));
        keys.iter().try_for_each(|key| self.map.remove(key))
    }

    /// Applies new rules, or a new hosts file, to all of a scope's addresses.
    pub fn revise(
        &mut self,
        serial: u32,
        rules: Rules,
        hosts: &Hosts,
        now: BootTime,
    ) -> io::Result<()> {
        let Some(entries) = self.scopes.get_mut(&serial) else { return Ok(()) };
        entries.revise(rules, hosts);
        entries.expire(now);
        self.settle(serial)
    }

    /// Admits the addresses of one answer.
    pub fn claim(&mut self, serial: u32, claims: Vec<Claim>) -> io::Result<()> {
        let entries = self.scopes.get_mut(&serial).ok_or(io::ErrorKind::NotFound)?;
        self.sequence += 1;
        let (agent, sequence) = (entries.id.agent, self.sequence);
        entries.record(claims, sequence);
        let own = |entries: &&Entries| entries.id.agent == agent;
        let held: usize = self.scopes.values().filter(own).map(Entries::len).sum();
        for _ in CLAIMS_PER_AGENT..held {
            self.evict(agent)?;
        }
        self.settle(serial)
    }

    /// Forgets the claims whose time is up, and retries what the kernel refused.
    pub fn expire(&mut self, now: BootTime) -> io::Result<()> {
        let mut outcome = Ok(());
        for entries in self.scopes.values_mut() {
            entries.expire(now);
            outcome = outcome.and(entries.flush(&mut *self.map));
        }
        outcome
    }

    pub fn blame(
        &self,
        serial: u32,
        peer: SocketAddr,
        layer: usize,
        hosts: &Hosts,
    ) -> Option<Blame> {
        let address = peer.ip().to_canonical();
        self.scopes.get(&serial)?.blame((address, peer.port()).into(), layer, hosts)
    }

    pub fn get(&self, serial: u32) -> Option<&Entries> {
        self.scopes.get(&serial)
    }

    pub fn hosts(&self, serial: u32) -> HashMap<IpAddr, String> {
        self.scopes.get(&serial).map(Entries::hosts).unwrap_or_default()
    }

    /// Brings a scope's entries up to date. In a full map, the agent with the most makes way.
    fn settle(&mut self, serial: u32) -> io::Result<()> {
        loop {
            let Some(entries) = self.scopes.get_mut(&serial) else { return Ok(()) };
            match entries.flush(&mut *self.map) {
                Err(error) if error.raw_os_error() == Some(libc::E2BIG) => {
                    if !self.largest_agent().map_or(Ok(false), |agent| self.evict(agent))? {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    fn largest_agent(&self) -> Option<u32> {
        let mut sizes: BTreeMap<u32, usize> = BTreeMap::new();
        for entries in self.scopes.values().filter(|entries| self.oldest(entries).is_some()) {
            *sizes.entry(entries.id.agent).or_default() += entries.keys_in_map();
        }
        sizes.into_iter().max_by_key(|&(_, size)| size).map(|(agent, _)| agent)
    }

    /// The sequence number of a scope's oldest claim, unless that belongs to the answer being given.
    fn oldest(&self, entries: &Entries) -> Option<u64> {
        entries.oldest_sequence().filter(|&sequence| sequence < self.sequence)
    }

    /// Drops an agent's oldest claim. Returns whether it had one.
    fn evict(&mut self, agent: u32) -> io::Result<bool> {
        let own = self.scopes.values().filter(|entries| entries.id.agent == agent);
        let oldest =
            own.filter_map(|entries| Some((self.oldest(entries)?, entries.id.serial))).min();
        let Some(entries) = oldest.and_then(|(_, serial)| self.scopes.get_mut(&serial)) else {
            return Ok(false);
        };
        entries.evict_oldest(&mut *self.map).map(|()| true)
    }
}
