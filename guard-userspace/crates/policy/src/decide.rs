//! The reference matcher: one policy's verdict and its rule, found without the automaton.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use guard_common::verdict::{Op, Verdict};

use crate::filesystem::Filesystem;
use crate::keys::{Key, Process, Role, Tier};
use crate::pattern::{HttpRequest, Matcher, Ports, Push, names_of, normalise_host};
use crate::rules::{List, Resolved, Rule, RuleRef};
use crate::spelling::Spelling;
use crate::target::Target;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// `Allow`, `Ask` or `Deny`. `None` only for a command that no rule matches.
    pub verdict: Option<Verdict>,
    /// `None` for a default.
    pub rule: Option<RuleRef>,
}

impl Decision {
    const DENIED: Self = Self { verdict: Some(Verdict::Deny), rule: None };

    fn allowed_by(rule: RuleRef) -> Self {
        Self { verdict: Some(Verdict::Allow), rule: Some(rule) }
    }
}

/// A rule that covers a host name on some ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRule {
    pub tier: Tier,
    pub ports: RangeInclusive<u16>,
    pub rule: RuleRef,
}

/// One name of a target, in the form that patterns match.
pub(crate) enum TargetName<'a> {
    Path(Vec<&'a [u8]>, bool, Spelling),
    Abstract(&'a [u8]),
    Address(SocketAddr),
    Host(String, u16),
    Facility(u8),
    Port(u16),
    Command(Vec<u8>, bool),
    Request(&'a HttpRequest),
    Push(&'a Push),
}

impl Target {
    pub(crate) fn target_names(&self, spelling: Spelling) -> Vec<TargetName<'_>> {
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
            Self::Facility(facility) => vec![TargetName::Facility(*facility as u8)],
            Self::Request(request) => vec![TargetName::Request(request)],
            Self::Push(push) => vec![TargetName::Push(push)],
            Self::Port(port) => vec![TargetName::Port(*port)],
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

impl Matcher {
    pub(crate) fn covers_name(
        &self,
        target: &TargetName<'_>,
        grants: bool,
        restricts: bool,
    ) -> bool {
        match (self, target) {
            (Self::Path(glob), TargetName::Path(path, directory, spelling)) => {
                glob.may_reach(path)
                    && spelling.apply(glob, restricts).matches(path, *directory, grants)
            }
            (Self::Abstract(words), TargetName::Abstract(name)) => words.matches(name),
            (Self::Address(range), TargetName::Address(address)) => range.contains(*address),
            (Self::Request(ours), TargetName::Request(theirs)) => ours.covers(theirs, restricts),
            (Self::Push(ours), TargetName::Push(theirs)) => ours.covers(theirs, restricts),
            (Self::Facility(ours), TargetName::Facility(theirs)) => ours == theirs,
            (Self::Ports(ports), TargetName::Port(port)) => ports.contains(*port),
            (Self::Host(hosts), TargetName::Host(name, port)) => {
                hosts.covers(name) && hosts.ports.contains(*port)
            }
            (Self::Command { words, piped: needs_pipe }, TargetName::Command(line, piped)) => {
                (*piped || !needs_pipe) && words.matches(line)
            }
            _ => false,
        }
    }

    /// Whether it covers any name of the target. `grants` is true for an allow rule.
    pub(crate) fn covers(&self, target: &Target, grants: bool) -> bool {
        let names = target.target_names(Spelling::Exact);
        names.iter().any(|name| self.covers_name(name, grants, !grants))
    }
}

impl Rule {
    pub(crate) fn covers(&self, target: &TargetName<'_>, grants: bool, restricts: bool) -> bool {
        self.any.iter().any(|matcher| matcher.covers_name(target, grants, restricts))
    }

    fn host_ports<'a>(&'a self, name: &'a str) -> impl Iterator<Item = Ports> + 'a {
        self.any.iter().filter_map(move |matcher| match matcher {
            Matcher::Host(hosts) if hosts.covers(name) => Some(hosts.ports),
            _ => None,
        })
    }
}

impl List {
    /// Without knowing who made a file, it takes the usual case: an `own:` pattern that allows
    /// counts, and one that excepts doesn't.
    pub(crate) fn find(&self, target: &TargetName<'_>) -> Option<&Rule> {
        let allows = self.tier == Tier::Allow;
        let rule = self.rules.iter().find(|rule| rule.covers(target, allows, !allows))?;
        let excepts = |it: &Arc<Rule>| !it.is_own && it.covers(target, false, allows);
        (!self.exceptions.iter().any(excepts)).then_some(rule)
    }

    /// For a push that has no ref yet: the rule that names its repository.
    pub(crate) fn prepares(&self, push: &Push) -> Option<&Rule> {
        let names =
            |it: &Matcher| matches!(it, Matcher::Push(it) if it.names_repository(push, false));
        let rule = self.rules.iter().find(|rule| rule.any.iter().any(names))?;
        push.reference.is_none().then_some(rule)
    }
}

/// The keys whose rules of `tier` bear on `key`: allow rules flow down, the others up.
pub(crate) fn sources(tier: Tier, key: Key) -> &'static [Key] {
    use Key::{Command, Connect, Delete, Exec, Listen, Push, Read, Request, Write};
    match (tier, key) {
        (_, Command) => &[Command],
        (_, Listen) => &[Listen],
        (_, Request) => &[Request],
        (_, Push) => &[Push],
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
    /// What this policy alone says to the agent's own process, whatever its mode. `self` is left out, since it depends on who
    /// listens. No policy allows [`Op::Floor`].
    pub fn decide(&self, op: Op, target: &Target) -> Decision {
        self.decide_as(Process::Agent, None, op, target)
    }

    /// As [`Self::decide`], for either kind of process, and on a filesystem that may ignore case.
    pub fn decide_as(
        &self,
        process: Process,
        filesystem: Option<&Filesystem>,
        op: Op,
        target: &Target,
    ) -> Decision {
        let decide = |op, target: &Target| self.decide_as(process, filesystem, op, target);
        let by_rules =
            |op, target: &Target, or| self.by_rules(process, filesystem, (op, target), or);
        match target {
            // A rule about a host's requests opens the way to the gateway.
            Target::Host { name, port } => {
                let mut opening = self.opened_ports(name).filter(|it| it.ports.contains(port));
                by_rules(op, target, opening.next().map(|it| Decision::allowed_by(it.rule)))
            }
            Target::Request(HttpRequest { origin, .. }) => {
                let host = Target::parse(Op::Connect, &format!("{}:{}", origin.host, origin.port));
                let host = host.map_or(Decision::DENIED, |it| by_rules(Op::Connect, &it, None));
                match host.verdict == Some(Verdict::Deny) && host.rule.is_some() {
                    true => host,
                    false => by_rules(op, target, Some(host)),
                }
            }
            Target::Push(push) => {
                let request = push.request().map(|it| decide(Op::Request, &Target::Request(it)));
                let request = request.unwrap_or(Decision::DENIED);
                let prepares =
                    self.opening_lists().find_map(|list| Some(list.cite(list.prepares(push)?)));
                match request.verdict == Some(Verdict::Deny) && request.rule.is_some() {
                    true => request,
                    false => {
                        by_rules(op, target, Some(prepares.map_or(request, Decision::allowed_by)))
                    }
                }
            }
            _ => by_rules(op, target, None),
        }
    }

    /// By the rules of the operation itself. `fallback` takes the place of the default.
    fn by_rules(
        &self,
        process: Process,
        filesystem: Option<&Filesystem>,
        (op, target): (Op, &Target),
        fallback: Option<Decision>,
    ) -> Decision {
        let key = match target {
            Target::Command { .. } => Some(Key::Command),
            _ => Key::of(op),
        };
        let Some(key) = key else { return Decision::DENIED };
        let mut names = target.target_names(Spelling::of(filesystem));
        let lift = |names: &[TargetName<'_>], over| {
            self.first_rule(process, Tier::Allow, Some(over), key, names)
        };
        let decided = |tier: Tier, (list, rule): (&List, &Rule)| Decision {
            verdict: Some(tier.verdict()),
            rule: Some(list.cite(rule)),
        };
        let lifted = lift(&names, Tier::Deny);
        // The kernel judges each name of a program by itself, and all names of a file together.
        names.retain(|name| match key {
            Key::Command => lift(std::slice::from_ref(name), Tier::Deny).is_none(),
            _ => lifted.is_none(),
        });
        let by_rule = [Tier::Deny, Tier::Ask, Tier::Allow].into_iter().find_map(|tier| {
            Some(decided(tier, self.first_rule(process, tier, None, key, &names)?))
        });
        let default = match target {
            // Nobody can wait for an answer about these.
            Target::Facility(_) | Target::Port(_) => self
                .default_for(Key::Connect)
                .map(|it| if it == Tier::Ask { Tier::Deny } else { it }),
            _ => self.default_for(key),
        };
        let decision = by_rule
            .or(lifted.map(|found| decided(Tier::Allow, found)))
            .or(fallback)
            .unwrap_or(Decision { verdict: default.map(Tier::verdict), rule: None });
        let is_open = matches!(decision.verdict, None | Some(Verdict::Allow));
        let cautions = self.lists.iter().filter(|it| is_open && it.role == Role::Caution);
        let caution = cautions
            .filter(|list| sources(Tier::Ask, key).contains(&list.key))
            .find_map(|list| Some((list, names.iter().find_map(|name| list.find(name))?)));
        let decision = caution.map_or(decision, |found| decided(Tier::Ask, found));
        let answered = (decision.verdict == Some(Verdict::Ask)).then(|| lift(&names, Tier::Ask));
        answered.flatten().map_or(decision, |found| decided(Tier::Allow, found))
    }

    /// The lists that give this kind of process its verdicts.
    pub(crate) fn lists_for(&self, process: Process) -> impl Iterator<Item = &List> {
        let is_child = process == Process::Child;
        let is_private = |it: &List, tier| (it.role, it.tier) == (Role::Private, tier);
        let shared = self.lists.iter().filter(move |it| !is_child || !is_private(it, Tier::Allow));
        shared.chain(self.aside.iter().filter(move |it| is_child && is_private(it, Tier::Deny)))
    }

    fn role_covers(&self, role: Role, key: Key, target: &Target) -> bool {
        let names = target.target_names(Spelling::Exact);
        let mut lists = self.aside.iter().filter(|it| (it.role, it.key) == (role, key));
        lists.any(|list| names.iter().any(|name| list.find(name).is_some()))
    }

    /// The `own:` pattern by which the verdict on a file depends on who made it, if there is one.
    pub fn own_rule(&self, op: Op, target: &Target) -> Option<RuleRef> {
        let (key, names) = (Key::of(op)?, target.target_names(Spelling::Exact));
        self.lists.iter().filter(|list| sources(list.tier, key).contains(&list.key)).find_map(
            |list| {
                let allows = list.tier == Tier::Allow;
                let name = names.iter().find(|name| list.find(name).is_some())?;
                let mut widening = if allows { list.rules.iter() } else { list.exceptions.iter() };
                widening
                    .find(|it| it.is_own && it.covers(name, allows, false))
                    .map(|it| list.cite(it))
            },
        )
    }

    /// Whether `private.program` names this file.
    pub fn names_program(&self, file: &Target) -> bool {
        self.role_covers(Role::Program, Key::Exec, file)
    }

    /// Whether it denies the agent's own process this peer by default, and wants no event for that.
    pub fn is_quiet_about(&self, peer: &Target) -> bool {
        self.decide(Op::Connect, peer) == Decision::DENIED
            && self.role_covers(Role::Quiet, Key::Connect, peer)
    }

    /// The first rule of a tier that bears on `key` and covers one of the names.
    pub(crate) fn first_rule(
        &self,
        process: Process,
        tier: Tier,
        lifts: Option<Tier>,
        key: Key,
        names: &[TargetName<'_>],
    ) -> Option<(&List, &Rule)> {
        sources(tier, key).iter().find_map(|&source| {
            let mut lists = self
                .lists_for(process)
                .filter(|it| it.role != Role::Caution)
                .filter(|it| (it.tier, it.lifts, it.key) == (tier, lifts, source));
            lists.find_map(|list| Some((list, names.iter().find_map(|name| list.find(name))?)))
        })
    }

    /// The lists that let some request or push through, at once or after a question.
    fn opening_lists(&self) -> impl Iterator<Item = &List> {
        let opens =
            |it: &&List| it.key.is_for_gateway() && it.tier != Tier::Deny && it.role.is_rule();
        self.lists.iter().filter(opens)
    }

    fn opened_ports<'a>(&'a self, name: &'a str) -> impl Iterator<Item = HostRule> {
        let rules =
            self.opening_lists().flat_map(|list| list.rules.iter().map(move |it| (list, it)));
        rules.flat_map(move |(list, rule)| {
            let ports = rule.any.iter().filter_map(move |it| it.site()?.ports_of(name));
            ports.map(move |ports| HostRule { tier: Tier::Allow, ports, rule: list.cite(rule) })
        })
    }

    /// The rules that cover a host name, strictest first, less the ports that `!` takes out.
    /// Other ports get the default for `connect`. Approvals are among them as allow rules, and only
    /// [`Self::decide`] tells what they win over.
    pub fn host_rules(&self, name: &str) -> Vec<HostRule> {
        let name = comparable(name);
        let mut found = Vec::from_iter(self.opened_ports(&name));
        found.dedup_by(|a, b| a.ports == b.ports);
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
