//! What a scope's layers say about a connection that has reached the gateway. Nothing here does I/O.

use std::net::{IpAddr, SocketAddr};

use guard_common::maps::Admission;
use guard_common::verdict::{Layers, Op, Ruling, Verdict};
use guard_policy::{Process, Resolved, Site, Target};
use guard_protocol::gateway::{Proxies, Route, WEB_PORTS, is_placeholder};

use super::ports::{ALL_PORTS, Marks, PortMarks};
use super::rules::{Blame, Objection, Rules, keeps_from_children};

/// What goes through the gateway even where its address is allowed.
#[derive(Debug, Default)]
pub struct Routing {
    /// Those whose requests are judged, or get a secret.
    pub inspected: Vec<Site>,
    pub proxies: Proxies,
}

impl Routing {
    pub(super) fn mark(&self, name: &str, address: IpAddr, is_listed: bool, all: &mut PortMarks) {
        let mut add =
            |ports| all.add(ports, Marks { approved: Admission::GATEWAY, ..Marks::default() });
        self.inspected.iter().filter_map(|site| site.ports_of(name)).for_each(&mut add);
        if !is_listed && !address.is_loopback() && self.proxies.serve(name) {
            match is_placeholder(address, name) {
                true => add(ALL_PORTS),
                false => WEB_PORTS.into_iter().for_each(|port| add(port..=port)),
            }
        }
    }
}

impl Rules {
    /// Whether the kernel would let a connection to `peer` through, given that address's marks.
    pub(super) fn admits(&self, peer: SocketAddr, marks: Marks, process: Process) -> bool {
        let explanation = self.stack.explain(Op::Connect, &Target::Address(peer));
        let by_default = explanation.layers.iter().filter(|it| it.decision.rule.is_none());
        let ruling =
            Ruling { soft: by_default.map(|it| 1 << it.bit).sum(), ..explanation.ruling() };
        let Marks { allow, ask, deny, approved } = marks;
        let admission = Admission { expires: 0, allow, ask, deny, approved };
        let ruling = admission.for_process(process == Process::Agent).apply(ruling);
        ruling.objectors() & self.stack.enforcing == 0
    }
}

/// A connection that the kernel has allowed.
pub struct Visit {
    pub(super) rules: Rules,
    pub peer: SocketAddr,
    pub process: Process,
    /// Those that led to its address, the latest first.
    pub names: Vec<String>,
}

impl Visit {
    pub fn is_inspected(&self, name: &str) -> bool {
        let mut ports = self.rules.routing.inspected.iter().filter_map(|site| site.ports_of(name));
        ports.any(|ports| ports.contains(&self.peer.port()))
    }

    /// Whether a private rule keeps this process from the name.
    pub fn is_kept(&self, name: &str) -> bool {
        let is_kept = |(_, policy)| keeps_from_children(policy, name, self.peer.port());
        self.process == Process::Child && self.rules.stack.policies().any(is_kept)
    }

    /// Whether a layer has let the connection through for another cause than a name: its address, `self` or an approval.
    fn is_by_address(&self, policy: &Resolved) -> bool {
        let has_rule = |name: &String| {
            policy.host_rules(name).iter().any(|it| it.ports.contains(&self.peer.port()))
        };
        policy.decide(Op::Connect, &Target::Address(self.peer)).verdict == Some(Verdict::Allow)
            || !self.names.iter().any(has_rule)
    }

    /// Judges what the client wants of the host `name`. With `is_answered`, a person has said yes.
    pub fn judge(
        &self,
        name: &str,
        (op, target, text): (Op, &Target, &str),
        enforcing: Layers,
        is_answered: bool,
    ) -> Option<Objection> {
        let (port, approvals) = (self.peer.port(), &self.rules.approvals);
        let is_approved = approvals.iter().any(|it| it.name == name && it.ports.contains(&port));
        let host = Target::Host { name: name.into(), port };
        let (mut all, mut rules) = (Ruling::default(), Vec::new());
        for (bit, policy) in self.rules.stack.policies() {
            let decision = policy.decide_as(self.process, None, op, target);
            let mut own = match decision.verdict {
                Some(Verdict::Allow) => continue,
                _ if decision.rule.is_none() && self.is_by_address(policy) => continue,
                Some(Verdict::Ask) => Ruling { ask: 1 << bit, ..Ruling::default() },
                _ => Ruling { deny: 1 << bit, ..Ruling::default() },
            };
            if is_answered || is_approved && decision == policy.decide(Op::Connect, &host) {
                own = own.approved();
            }
            (all.ask, all.deny) = (all.ask | own.ask, all.deny | own.deny);
            rules.push((bit, decision.rule));
        }
        let (verdict, causes) = all.verdict(enforcing);
        let (layer, rule) = rules.into_iter().find(|(bit, _)| causes >> bit & 1 == 1)?;
        Some(Objection { verdict, layer, blame: Blame { target: text.into(), rule, reason: None } })
    }

    /// The way to `name`, which has these addresses. Only TLS and HTTP prefer the proxy, as they do for tools.
    pub fn route(
        &self,
        name: &str,
        (is_web, is_secure): (bool, bool),
        mut addresses: Vec<IpAddr>,
    ) -> Route {
        let (port, proxies) = (self.peer.port(), &self.rules.routing.proxies);
        addresses.retain(|it| !is_placeholder(*it, name));
        let is_local = addresses.first().is_some_and(IpAddr::is_loopback);
        let proxy =
            proxies.get(name, is_secure).filter(|_| is_web && !is_local || addresses.is_empty());
        // What the company's proxy refuses on the web is not tried behind its back.
        addresses.retain(|_| proxy.is_none() || !matches!(port, 80 | 443));
        let origin = guard_policy::Origin { is_secure, host: name.into(), port };
        Route { origin, proxy: proxy.cloned(), addresses }
    }
}
