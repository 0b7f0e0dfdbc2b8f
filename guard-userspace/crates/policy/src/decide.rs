//! The reference matcher: one policy's verdict and its rule, found without the automaton.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use guard_common::verdict::{Op, Verdict};

use super::filesystem::Filesystem;
use super::pattern::{Matcher, Ports, names_of, normalise_host};
use super::rules::{Key, List, Resolved, Rule, Tier};
use super::spelling::Spelling;
use super::target::Target;
use crate::rules::RuleRef;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// `Allow`, `Ask` or `Deny`. `None` only for a command that no rule matches.
    pub verdict: Option<Verdict>,
    /// `None` for a default.
    pub rule: Option<RuleRef>,
}

/// A rule that covers a host name on some ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRule {
    pub tier: Tier,
    pub ports: RangeInclusive<u16>,
    pub rule: RuleRef,
}

/// One name of a target, in the form that patterns match.
enum TargetName<'a> {
    Path(Vec<&'a [u8]>, bool, Spelling),
    Abstract(&'a [u8]),
    Address(SocketAddr),
    Host(String, u16),
    Command(Vec<u8>, bool),
}

impl Target {
    fn target_names(&self, spelling: Spelling) -> Vec<TargetName<'_>> {
        match self {
            Self::Path { names, directory } => names
                .iter()
                .map(|name| TargetName::Path(names_of(name), *directory, spelling))
                .collect(),
            Self::Socket { names } => {
                names.iter().map(|name| TargetName::Path(names_of(name), false, spelling)).collect()
            }
            Self::Abstract(name) => vec![TargetName::Abstract(name)],
            Self::Address(address) => vec![TargetName::Address(*address)],
            Self::Host { name, port } => vec![TargetName::Host(comparable(name), *port)],
            Self::Command { names, args, piped } => {
                let line = |name: &Vec<u8>| {
                    let mut line =
                        name.rsplit(|&byte| byte == b'/').next().unwrap_or(name).to_vec();
                    args.iter().for_each(|arg| line.extend(std::iter::once(&0).chain(arg)));
                    TargetName::Command(line, *piped)
                };
                names.iter().map(line).collect()
            }
        }
    }
}

/// A malformed name still meets the wildcard rules of its parent domain.
fn comparable(name: &str) -> String {
    normalise_host(name).unwrap_or_else(|| name.trim_end_matches('.').to_ascii_lowercase())
}

impl Rule {
    fn covers(&self, target: &TargetName<'_>, grants: bool, restricts: bool) -> bool {
        self.any.iter().any(|matcher| match (matcher, target) {
            (Matcher::Path(glob), TargetName::Path(path, directory, spelling)) => {
                glob.may_reach(path)
                    && spelling.apply(glob, restricts).matches(path, *directory, grants)
            }
            (Matcher::Abstract(words), TargetName::Abstract(name)) => words.matches(name),
            (Matcher::Address(range), TargetName::Address(address)) => range.contains(*address),
            (Matcher::Host(hosts), TargetName::Host(name, port)) => {
                hosts.covers(name) && hosts.ports.contains(*port)
            }
            (Matcher::Command { words, piped: needs_pipe }, TargetName::Command(line, piped)) => {
                (*piped || !needs_pipe) && words.matches(line)
            }
            _ => false,
        })
    }

    fn host_ports<'a>(&'a self, name: &'a str) -> impl Iterator<Item = Ports> + 'a {
        self.any.iter().filter_map(move |matcher| match matcher {
            Matcher::Host(hosts) if hosts.covers(name) => Some(hosts.ports),
            _ => None,
        })
    }
}

impl List {
    fn find(&self, target: &TargetName<'_>) -> Option<&Rule> {
        let allows = self.tier == Tier::Allow;
        let rule = self.rules.iter().find(|rule| rule.covers(target, allows, !allows))?;
        (!self.exceptions.iter().any(|it| it.covers(target, false, allows))).then_some(rule)
    }
}

/// The keys whose rules of `tier` bear on `key`: allow rules flow down, the others up.
fn sources(tier: Tier, key: Key) -> &'static [Key] {
    use Key::{Command, Connect, Delete, Exec, Read, Write};
    match (tier, key) {
        (_, Command) => &[Command],
        (Tier::Allow, Read) => &[Read, Write, Exec],
        (Tier::Allow, Write) => &[Write],
        (Tier::Allow, Delete) => &[Delete, Write],
        (Tier::Allow, Exec) => &[Exec],
        (Tier::Allow, Connect) => &[Connect],
        (_, Read) => &[Read],
        (_, Write) => &[Write, Read],
        (_, Delete) => &[Delete, Write, Read],
        (_, Exec) => &[Exec, Read],
        (_, Connect) => &[Connect, Read],
    }
}

impl Resolved {
    /// What this policy alone says, whatever its mode. `self` is left out, since it depends on who
    /// listens. No policy allows [`Op::Floor`].
    pub fn decide(&self, op: Op, target: &Target) -> Decision {
        self.decide_on(None, op, target)
    }

    /// As [`Self::decide`], for a file on a filesystem that may ignore case.
    pub fn decide_on(&self, filesystem: Option<&Filesystem>, op: Op, target: &Target) -> Decision {
        let key = match target {
            Target::Command { .. } => Some(Key::Command),
            _ => Key::ALL.into_iter().find(|key| key.op() == op),
        };
        let Some(key) = key else { return Decision { verdict: Some(Verdict::Deny), rule: None } };
        let target_names = target.target_names(Spelling::of(filesystem));
        for tier in [Tier::Deny, Tier::Ask, Tier::Allow] {
            for &source in sources(tier, key) {
                for list in self.lists.iter().filter(|list| list.tier == tier && list.key == source)
                {
                    if let Some(rule) = target_names.iter().find_map(|target| list.find(target)) {
                        return Decision {
                            verdict: Some(tier.verdict()),
                            rule: Some(list.cite(rule)),
                        };
                    }
                }
            }
        }
        Decision { verdict: self.default_for(key).map(Tier::verdict), rule: None }
    }

    /// The rules that cover a host name, strictest first, less the ports that `!` takes out.
    /// Other ports get the default for `connect`.
    pub fn host_rules(&self, name: &str) -> Vec<HostRule> {
        let name = comparable(name);
        let mut found = Vec::new();
        for list in self.lists.iter().filter(|list| list.key == Key::Connect) {
            let mut holes =
                Vec::from_iter(list.exceptions.iter().flat_map(|r| r.host_ports(&name)));
            holes.sort_by_key(|ports| ports.0);
            for rule in &list.rules {
                for ports in rule.host_ports(&name).flat_map(|ports| subtract(ports, &holes)) {
                    found.push(HostRule { tier: list.tier, ports, rule: list.cite(rule) });
                }
            }
        }
        found.sort_by_key(|rule| std::cmp::Reverse(rule.tier));
        found
    }

    /// Whether a rule, rather than a default, allows this address.
    pub fn names_address(&self, address: SocketAddr) -> bool {
        let decision = self.decide(Op::Connect, &Target::Address(address));
        decision.verdict == Some(Verdict::Allow) && decision.rule.is_some()
    }
}

/// What is left of `ports` without `holes`, which are sorted by their start.
fn subtract(ports: Ports, holes: &[Ports]) -> Vec<RangeInclusive<u16>> {
    let mut left = Vec::new();
    let mut next = ports.0;
    for hole in holes.iter().filter(|hole| hole.0 <= ports.1) {
        if hole.0 > next {
            left.push(next..=hole.0 - 1);
        }
        if hole.1 >= ports.1 {
            return left;
        }
        next = next.max(hole.1 + 1);
    }
    left.push(next..=ports.1);
    left
}
