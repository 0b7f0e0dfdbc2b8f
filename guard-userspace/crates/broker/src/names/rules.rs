//! What a scope's layers say about a host name. Nothing here does I/O.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use guard_common::maps::Admission;
use guard_common::verdict::{AGENT_LAYER, APPROVABLE, Layers, Op, Verdict};

use super::BootTime;
use super::ports::{self, ALL_PORTS, Marks, PortMarks, Ports};
use super::visits::Routing;
use guard_policy::{Decision, HostRule, Process, Resolved, Stack, Target, Tier, normalise_host};
use guard_protocol::events::RuleRef;

/// Cloud metadata services that aren't on a link-local address: AWS's for IPv6, and Alibaba's.
const METADATA: [IpAddr; 2] = [
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
];

/// glibc connects a UDP socket to this port to see which addresses have a route. If that fails for
/// all, it puts IPv6 first, and on an IPv4 network a client that tries only the first one breaks.
const ROUTE_PROBE: Ports = 0..=0;

/// Whether no name may open this address, since whoever controls a name can point it anywhere.
pub fn is_off_limits(address: IpAddr) -> bool {
    match address.to_canonical() {
        address if METADATA.contains(&address) => true,
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// A person's approval of a name on some ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Approval {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) ports: Ports,
    pub(super) expires: BootTime,
    pub(super) once: bool,
}

impl Approval {
    /// `None` unless `target`, as events have it, is a host name with ports.
    pub fn new(id: &str, target: &str, expires: BootTime, once: bool) -> Option<Self> {
        if target.starts_with("unix:") || target.parse::<SocketAddr>().is_ok() {
            return None;
        }
        let (name, ports) = target.rsplit_once(':')?;
        let (name, ports) = (normalise_host(name)?, ports::parse(ports)?);
        Some(Self { id: id.into(), name, ports, expires, once })
    }
}

/// Why a look-up is reported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    /// `Deny`, `Ask` or `WouldDeny`.
    pub verdict: Verdict,
    /// The bit number of the layer that objects.
    pub layer: usize,
    pub blame: Blame,
}

/// The parts of an event that host name rules decide.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blame {
    pub target: String,
    pub rule: Option<RuleRef>,
    pub reason: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub stack: Arc<Stack>,
    pub approvals: Vec<Approval>,
    pub routing: Arc<Routing>,
}

/// One layer's rules for one name, strictest first.
struct Layer<'a> {
    bit: usize,
    policy: &'a Resolved,
    rules: Vec<HostRule>,
}

impl Layer<'_> {
    fn decide(&self, name: &str, port: u16) -> Decision {
        self.policy.decide(Op::Connect, &Target::Host { name: name.into(), port })
    }
}

pub(super) fn keeps_from_children(policy: &Resolved, name: &str, port: u16) -> bool {
    let host = Target::Host { name: name.into(), port };
    let rule = policy.decide_as(Process::Child, None, Op::Connect, &host).rule;
    rule.is_some_and(|rule| rule.tier == "private")
}

/// The rules like `*:443`. They cover addresses too, so the kernel applies them by itself.
fn blanket_rules(policy: &Resolved) -> Vec<RuleRef> {
    policy.host_rules("").into_iter().map(|rule| rule.rule).collect()
}

impl Rules {
    fn layers(&self, name: &str) -> Vec<Layer<'_>> {
        let layer =
            |(bit, policy)| Layer { bit, policy, rules: Resolved::host_rules(policy, name) };
        self.stack.policies().map(layer).collect()
    }

    /// Ranges of ports on which nothing differs, each with whether it is approved.
    fn pieces(&self, name: &str, layers: &[Layer<'_>]) -> Vec<(Ports, bool)> {
        let approved = || self.approvals.iter().filter(|a| a.name == name).map(|a| &a.ports);
        let ruled = layers.iter().flat_map(|layer| &layer.rules).map(|rule| &rule.ports);
        let with_approval = |piece: Ports| {
            let is_approved = approved().any(|ports| ports.contains(piece.start()));
            (piece, is_approved)
        };
        ports::pieces(ruled.chain(approved())).into_iter().map(with_approval).collect()
    }

    /// Judges a look-up. It passes if there is a port on which every layer allows the name.
    pub fn judge(&self, name: &str, enforcing: Layers, server: SocketAddr) -> Option<Objection> {
        let mut outcomes = Vec::new();
        for (ports, approved) in self.pieces(name, &self.layers(name)) {
            // Nothing listens on port 0.
            let port @ 1.. = *ports.end() else { continue };
            let explanation = self.stack.explain_lookup(name, port, server);
            let ruling = explanation.ruling();
            let (verdict, causes) =
                if approved { ruling.approved() } else { ruling }.verdict(enforcing);
            let layer = explanation.layers.into_iter().find(|it| causes >> it.bit & 1 == 1)?;
            outcomes.push((verdict, causes, layer.bit, layer.decision.rule, ports));
        }
        // The ports that come closest to being allowed explain the most.
        let (verdict, _, layer, rule, ports) =
            outcomes.iter().max_by_key(|(verdict, causes, _, rule, ports)| {
                (*verdict, Reverse(causes.count_ones()), rule.is_some(), ports.contains(&443))
            })?;
        let alone = outcomes.iter().filter(|outcome| outcome.0 == *verdict).count() == 1;
        let narrow = *verdict == Verdict::Ask && (alone || rule.is_some());
        let policy = self.stack.layer(*layer)?;
        let blame = Blame {
            target: format!("{name}:{}", ports::show(if narrow { ports } else { &ALL_PORTS })),
            rule: rule.clone(),
            reason: (!policy.has_host_rules() && rule.is_none()).then(|| {
                let policy = policy.name();
                format!("no rule of {policy} allows this name or the name server {server}")
            }),
        };
        Some(Objection { verdict: *verdict, layer: *layer, blame })
    }

    /// What the kernel should add to its own verdict on an address that `name` led to.
    pub fn marks(&self, name: &str, address: IpAddr) -> PortMarks {
        let layers = self.layers(name);
        let pieces = self.pieces(name, &layers);
        let mut all = PortMarks::default();
        for layer in &layers {
            let (bit, blanket) = (1 << layer.bit, blanket_rules(layer.policy));
            for (ports, approved) in &pieces {
                let port = *ports.start();
                let answered = *approved && bit & APPROVABLE != 0;
                let decision = layer.decide(name, port);
                let is_lifted = answered && decision.verdict == Some(Verdict::Ask);
                let mut marks = Marks::default();
                let by_pattern = decision.rule.as_ref().is_some_and(RuleRef::is_approval);
                if is_lifted || by_pattern {
                    marks.allow = bit;
                }
                for rule in layer.rules.iter().filter(|rule| rule.ports.contains(&port)) {
                    match (rule.tier, blanket.contains(&rule.rule)) {
                        (Tier::Ask, true) if answered || by_pattern => marks.approved = bit,
                        _ if by_pattern || rule.rule.is_approval() => {}
                        // Marking it would undo an exception like `!10.0.0.0/8:*`.
                        (_, true) => {}
                        (Tier::Deny, _) => marks.deny = bit,
                        // The question takes the place of the default.
                        (Tier::Ask, _) if !answered => (marks.allow, marks.ask) = (bit, bit),
                        (Tier::Ask | Tier::Allow, _) => marks.allow = bit,
                    }
                }
                if keeps_from_children(layer.policy, name, port) {
                    marks.deny |=
                        if layer.bit <= AGENT_LAYER { Admission::private(bit) } else { bit };
                }
                all.add(ports.clone(), marks);
                if is_lifted
                    || (decision.rule.is_some() && decision.verdict == Some(Verdict::Allow))
                {
                    all.add(ROUTE_PROBE, Marks { allow: bit, ..Marks::default() });
                }
            }
        }
        if is_off_limits(address) {
            return all.map(|marks| Marks { allow: 0, approved: 0, ..marks });
        }
        all
    }

    /// Explains a layer's objection to a connection by the names that led to its address, the
    /// latest first. `None` if a rule by address is the cause.
    pub fn blame(&self, names: &[&str], peer: SocketAddr, layer: usize) -> Option<Blame> {
        let (policy, port) = (self.stack.layer(layer)?, peer.port());
        let strictest = |name: &str| {
            let rules = policy.host_rules(name).into_iter();
            rules.filter(|rule| rule.ports.contains(&port) && rule.tier != Tier::Allow).find(
                |rule| {
                    let covers = |a: &Approval| a.name == name && a.ports.contains(&port);
                    rule.tier == Tier::Deny || !self.approvals.iter().any(covers)
                },
            )
        };
        let tier = |rule: &Option<HostRule>| rule.as_ref().map(|rule| rule.tier);
        let ruled = names.iter().map(|name| (name, strictest(name)));
        let (name, rule) = ruled.min_by_key(|(_, rule)| Reverse(tier(rule)))?;

        let by_address = policy.decide(Op::Connect, &Target::Address(peer));
        if let Some(address_rule) = &by_address.rule
            && by_address.verdict != Some(Verdict::Allow)
            && tier(&rule) != Some(Tier::Deny)
            && rule.as_ref().is_none_or(|rule| rule.rule != *address_rule)
        {
            return None;
        }
        if is_off_limits(peer.ip()) && by_address.verdict != Some(Verdict::Allow) {
            let reason = format!("{name} leads there, but only a rule by address can allow it");
            return Some(Blame { target: peer.to_string(), rule: None, reason: Some(reason) });
        }
        Some(Blame { target: format!("{name}:{port}"), rule: rule.map(|r| r.rule), reason: None })
    }
}
