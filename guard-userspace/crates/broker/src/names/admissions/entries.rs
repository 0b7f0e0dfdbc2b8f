//! One scope's claims, and its entries in the kernel's map.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use guard_common::maps::{Admission, AdmissionKey};
use guard_policy::{Process, Site, fixed_addresses};

use super::Admissions;
use crate::names::claims::{Claim, ClaimLog};
use crate::names::hosts::Hosts;
use crate::names::ports::{Marks, PortMarks, pieces};
use crate::names::rules::{Blame, Rules};
use crate::names::{BootTime, ScopeId, Visit};
use guard_protocol::dns_limits::LISTED_PER_SCOPE;

/// Where block lists in a hosts file send names. Denying such a name must not close loopback.
const SINKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// The gateway tries so many of a name's addresses.
const MAX_ADDRESSES: usize = 4;

struct Entry {
    claim: Claim,
    marks: PortMarks,
    sequence: u64,
}

impl Entry {
    fn new(claim: Claim, rules: &Rules, sequence: u64) -> Self {
        Self { marks: marks_of(&claim, rules), claim, sequence }
    }
}

fn marks_of(claim: &Claim, rules: &Rules) -> PortMarks {
    let mut marks = rules.marks(&claim.name, claim.address);
    rules.routing.mark(&claim.name, claim.address, claim.expires == BootTime::MAX, &mut marks);
    // Whoever owns a name chooses its aliases, so they can take away but not grant.
    if claim.alias { marks.map(|m| Marks { deny: m.deny, ..Marks::default() }) } else { marks }
}

fn words_of(address: IpAddr) -> [u32; 4] {
    let octets = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    std::array::from_fn(|word| u32::from_ne_bytes(octets.as_chunks().0[word]))
}

fn address_of(key: &AdmissionKey) -> IpAddr {
    let octets: [u8; 16] = std::array::from_fn(|at| key.address[at / 4].to_ne_bytes()[at % 4]);
    Ipv6Addr::from(octets).to_canonical()
}

pub struct Entries {
    pub id: ScopeId,
    rules: Rules,
    /// From answers, oldest first.
    answered: VecDeque<Entry>,
    /// From the hosts file.
    listed: Vec<Entry>,
    /// What the map holds.
    keys: HashMap<IpAddr, Vec<AdmissionKey>>,
    /// Addresses whose entries may be out of date.
    stale: BTreeSet<IpAddr>,
    journal: ClaimLog,
}

impl Entries {
    pub fn new(id: ScopeId, rules: Rules, journal: ClaimLog, inherited: Vec<AdmissionKey>) -> Self {
        let mut keys: HashMap<_, Vec<_>> = HashMap::new();
        inherited.into_iter().for_each(|key| keys.entry(address_of(&key)).or_default().push(key));
        let stale = keys.keys().copied().collect();
        Self { id, rules, answered: VecDeque::new(), listed: Vec::new(), keys, stale, journal }
    }

    /// The number of claims from answers.
    pub fn len(&self) -> usize {
        self.answered.len()
    }

    /// The number of entries in the map.
    pub fn keys_in_map(&self) -> usize {
        self.keys.values().map(Vec::len).sum()
    }

    pub fn oldest_sequence(&self) -> Option<u64> {
        self.answered.front().map(|entry| entry.sequence)
    }

    /// Adds a claim, or renews it. A shorter TTL doesn't take back what an earlier answer promised.
    pub fn enter(&mut self, mut claim: Claim, sequence: u64) -> &Claim {
        let same = |Entry { claim: old, .. }: &Entry| {
            (old.address, old.alias, &old.name) == (claim.address, claim.alias, &claim.name)
        };
        if let Some(old) = self.answered.iter().position(same).and_then(|i| self.answered.remove(i))
        {
            claim.expires = claim.expires.max(old.claim.expires);
        }
        self.stale.insert(claim.address);
        &self.answered.push_back_mut(Entry::new(claim, &self.rules, sequence)).claim
    }

    /// Enters claims, and keeps them for the next controller.
    pub fn record(&mut self, claims: Vec<Claim>, sequence: u64) {
        let entered: Vec<_> = claims.into_iter().map(|c| self.enter(c, sequence).clone()).collect();
        self.journal.append(entered.iter());
        if self.journal.is_bloated(self.len()) {
            self.compact();
        }
    }

    pub fn compact(&mut self) {
        self.journal.rewrite(self.answered.iter().map(|entry| &entry.claim));
    }

    pub fn revise(&mut self, rules: Rules, hosts: &Hosts) {
        for entry in &mut self.answered {
            entry.marks = marks_of(&entry.claim, &rules);
        }
        let names = rules.routing.inspected.iter().map(Site::name);
        let fixed = names
            .flat_map(|name| fixed_addresses(name).into_iter().map(|it| (name.to_owned(), it)));
        let claimed = hosts.iter().cloned().chain(fixed).map(|(name, address)| {
            Entry::new(Claim { name, address, expires: BootTime::MAX, alias: false }, &rules, 0)
        });
        let is_sunk =
            |entry: &Entry| SINKS.contains(&entry.claim.address) && entry.marks.only_denies();
        self.listed = claimed.filter(|entry| !entry.marks.is_empty() && !is_sunk(entry)).collect();
        if self.listed.len() > LISTED_PER_SCOPE {
            tracing::warn!("a policy matches over {LISTED_PER_SCOPE} names of the hosts file");
            // Leaving out a grant fails closed, which leaving out an objection would not.
            let mut room = LISTED_PER_SCOPE;
            self.listed.retain(|entry| {
                entry.marks.objects() || room.checked_sub(1).inspect(|left| room = *left).is_some()
            });
        }
        self.rules = rules;
        let claimed = self.answered.iter().chain(&self.listed).map(|entry| entry.claim.address);
        self.stale.extend(claimed.chain(self.keys.keys().copied()));
    }

    pub fn expire(&mut self, now: BootTime) {
        let ended = self.answered.iter().filter(|entry| entry.claim.expires <= now);
        self.stale.extend(ended.map(|entry| entry.claim.address));
        self.answered.retain(|entry| now < entry.claim.expires);
    }

    pub fn evict_oldest(&mut self, map: &mut dyn Admissions) -> io::Result<()> {
        let Some(Entry { claim, .. }) = self.answered.pop_front() else { return Ok(()) };
        self.stale.insert(claim.address);
        match self.write(claim.address, map) {
            // It stays stale, and is written once there is room.
            Err(error) if error.raw_os_error() == Some(libc::E2BIG) => Ok(()),
            outcome => outcome,
        }
    }

    /// Writes every stale address. One that fails doesn't keep the others from being withdrawn.
    pub fn flush(&mut self, map: &mut dyn Admissions) -> io::Result<()> {
        let stale = self.stale.clone();
        stale.into_iter().map(|address| self.write(address, map)).fold(Ok(()), Result::and)
    }

    pub fn into_keys(self) -> impl Iterator<Item = AdmissionKey> {
        self.keys.into_values().flatten()
    }

    pub fn blame(&self, peer: SocketAddr, layer: usize, hosts: &Hosts) -> Option<Blame> {
        let relevant = |entry: &&Entry| !entry.claim.alias || entry.marks.at(peer.port()).deny != 0;
        let claimed = self.claimed(peer.ip()).rev().filter(relevant);
        let mut names = Vec::from_iter(claimed.map(|entry| &*entry.claim.name));
        if names.is_empty() && !peer.ip().is_loopback() {
            names.extend(hosts.name_of(peer.ip()));
        }
        self.rules.blame(&names, peer, layer)
    }

    pub fn visit(&self, peer: SocketAddr, process: Process) -> Visit {
        let claims = self.claimed(peer.ip()).rev().map(|entry| &entry.claim);
        let names = claims.filter(|it| !it.alias).map(|it| it.name.clone()).collect();
        Visit { rules: self.rules.clone(), peer, process, names }
    }

    /// The addresses of `name` that the kernel would let a visit's process reach: its own first.
    pub fn addresses(&self, name: &str, Visit { peer, process, .. }: &Visit) -> Vec<IpAddr> {
        let claims = self.listed.iter().chain(&self.answered).map(|entry| &entry.claim);
        let mut all =
            Vec::from_iter(claims.filter(|it| !it.alias && it.name == name).map(|it| it.address));
        all.sort_by_key(|&it| (it != peer.ip(), it.is_ipv4() == peer.is_ipv4(), it));
        all.dedup();
        let is_open = |&address: &IpAddr| {
            let marks = self.marks(address).at(peer.port());
            address == peer.ip()
                || self.rules.admits((address, peer.port()).into(), marks, *process)
        };
        all.into_iter().filter(is_open).take(MAX_ADDRESSES).collect()
    }

    /// The name that led to each address. Of several, the one that was looked up last.
    pub fn hosts(&self) -> HashMap<IpAddr, String> {
        let claims = self.listed.iter().chain(&self.answered).map(|entry| &entry.claim);
        claims.filter(|it| !it.alias).map(|it| (it.address, it.name.to_string())).collect()
    }

    fn claimed(&self, address: IpAddr) -> impl DoubleEndedIterator<Item = &Entry> {
        self.listed.iter().chain(&self.answered).filter(move |entry| entry.claim.address == address)
    }

    /// The rules of all an address's names add up. But where children may reach one of its names and
    /// not another, the gateway tells the two apart.
    fn marks(&self, address: IpAddr) -> PortMarks {
        let (mut all, claimed) = (PortMarks::default(), Vec::from_iter(self.claimed(address)));
        for ports in pieces(claimed.iter().flat_map(|entry| entry.marks.ranges())) {
            let each = || claimed.iter().map(|it| (it.claim.alias, it.marks.at(*ports.start())));
            let open = each().filter(|(_, it)| it.deny == 0).fold(0, |sum, (_, it)| sum | it.allow);
            let sum = each().fold(Marks::default(), |sum, (is_alias, mut it)| {
                if !is_alias && it.deny & Admission::private(open) != 0 {
                    it.deny &= !Admission::private(open);
                    it.approved |= Admission::GATEWAY;
                }
                sum | it
            });
            all.add(ports, sum);
        }
        all
    }

    /// The entries for an address, smallest block first.
    fn wanted(&self, address: IpAddr) -> Vec<(AdmissionKey, Admission)> {
        let (mut expires, mut approved_until) = (0, BootTime::MAX);
        for entry in self.claimed(address).filter(|entry| !entry.marks.is_empty()) {
            expires = expires.max(entry.claim.expires);
            for approval in self.rules.approvals.iter().filter(|a| a.name == entry.claim.name) {
                approved_until = approved_until.min(approval.expires);
            }
        }
        // An approval must end on time even if no controller is running then.
        let expires = expires.min(approved_until);
        let entries = self.marks(address).blocks().into_iter().map(|block| {
            let Marks { allow, ask, deny, approved } = block.marks;
            let key = AdmissionKey::new(self.id.serial, words_of(address), block.port, block.bits);
            (key, Admission { expires, allow, ask, deny, approved })
        });
        entries.collect()
    }

    /// Small blocks are written first and removed last, so that each port goes from its old marks
    /// straight to its new ones. If that fails, the address loses all its entries.
    fn write(&mut self, address: IpAddr, map: &mut dyn Admissions) -> io::Result<()> {
        let wanted = self.wanted(address);
        let keys = self.keys.entry(address).or_default();
        let written = wanted.iter().try_for_each(|&(key, admission)| {
            map.insert(key, admission)?;
            keys.extend((!keys.contains(&key)).then_some(key));
            Ok(())
        });
        let is_wanted = |key: &AdmissionKey| written.is_ok() && wanted.iter().any(|w| w.0 == *key);
        keys.sort_by_key(|key| Reverse(key.bits));
        keys.iter().filter(|key| !is_wanted(key)).try_for_each(|key| map.remove(key))?;
        keys.retain(is_wanted);
        if keys.is_empty() {
            self.keys.remove(&address);
        }
        if written.is_ok() {
            self.stale.remove(&address);
        }
        written
    }
}
