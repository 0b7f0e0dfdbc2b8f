//! Gives each scope with host name rules its resolver.

mod link;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use guard_common::report::Reason;
use guard_common::verdict::{Op, Verdict};

use self::link::{KernelAdmissions, Link, Redirects};
use super::Controller;
use super::asking::deadline;
use crate::approvals::{Standing, Subject};
use crate::dns::{Approval, Blame, Objection, Resolver, ScopeId, Settings};
use crate::kernel::Decoded;
use guard_policy::Target;
use guard_protocol::events::Event;
use guard_protocol::paths;

/// Where the DNS of a scope goes if it can't be served: the port of the discard service.
const NOWHERE: u16 = 9;

/// Empty until some scope has host name rules.
#[derive(Default)]
pub struct Names(Option<Service>);

#[derive(Clone)]
struct Service {
    resolver: Resolver,
    redirects: Arc<Redirects>,
}

/// The process that made a look-up, as far as it is known.
struct Client {
    pid: u32,
    uid: Option<u32>,
    exe: String,
}

fn approval(standing: &Standing) -> Option<Approval> {
    let Subject::Connect { target } = &standing.subject else { return None };
    Approval::new(&standing.id, target, deadline(standing.expires), standing.once)
}

impl Controller {
    /// Called when a scope is new or restored, has a new stack, or its approvals have changed.
    pub(super) fn sync_names(&mut self, serial: u32) -> anyhow::Result<()> {
        let scope = &self.scopes[&serial];
        let (id, slot) = (ScopeId { serial, agent: scope.lineage[0] }, scope.record.slot);
        let stack = scope.stack.clone();
        if !stack.policies().any(|(_, policy)| policy.has_host_rules()) {
            if self.dns_port(serial) != 0 {
                // The old table must not be in force for a moment without its host name rules.
                self.kernel.scopes.bind(slot, scope.binding);
                self.forget_names(serial);
                self.kernel.scopes.set_dns_port(slot, 0);
            }
            return Ok(());
        }
        let (resolver, port) = self.serve_names(id).map_err(|error| {
            // Left to itself, the scope could resolve a name that it is denied.
            self.kernel.scopes.set_dns_port(slot, NOWHERE);
            error.context("starting the resolver for host name rules")
        })?;
        let standing = self.approvals.standing(&self.agent_of(serial).owner());
        let bound = resolver.bind(id, stack, standing.iter().filter_map(approval).collect());
        self.kernel.scopes.set_dns_port(slot, port);
        bound.context("admitting addresses by host name")
    }

    /// The port to which the kernel sends a scope's DNS, or 0.
    fn dns_port(&self, serial: u32) -> u16 {
        self.scopes.get(&serial).map_or(0, |scope| self.kernel.scopes.dns_port(scope.record.slot))
    }

    fn name_service(&mut self) -> anyhow::Result<Service> {
        if let Some(service) = &self.names.0 {
            return Ok(service.clone());
        }
        let settings = Settings {
            resolv_conf: "/etc/resolv.conf".into(),
            hosts: "/etc/hosts".into(),
            directory: Path::new(paths::RUN_DIR).join("names"),
            server_port: 53,
        };
        let (runtime, map) =
            (tokio::runtime::Handle::current(), KernelAdmissions::of(&self.kernel)?);
        // All scopes of an earlier controller are restored before the first of them comes here.
        let goes_on = |serial| self.dns_port(serial) != 0;
        let resolver = Resolver::new(runtime, Box::new(map), settings, goes_on)?;
        Ok(self
            .names
            .0
            .insert(Service { resolver, redirects: Arc::new(Redirects::open()?) })
            .clone())
    }

    /// Makes sure that a scope has its listeners: at the port that an earlier controller gave it,
    /// if that is free.
    fn serve_names(&mut self, id: ScopeId) -> anyhow::Result<(Resolver, u16)> {
        let Service { resolver, redirects } = self.name_service()?;
        if let Some(port) = resolver.port(id.serial) {
            return Ok((resolver, port));
        }
        let (controller, approvals) = (self.this.clone(), self.approvals.clone());
        let link = Arc::new(Link { controller, approvals, redirects, id });
        let earlier = Some(self.dns_port(id.serial)).filter(|&port| port != NOWHERE).unwrap_or(0);
        let port = resolver.open(id, self.scopes[&id.serial].stack.clone(), link, earlier)?;
        let reserved = self.kernel.reserved_ports.insert(u32::from(port), 0, 0);
        reserved.inspect_err(|_| drop(resolver.close(id.serial)))?;
        Ok((resolver, port))
    }

    /// Called just before a scope is removed. It may have ended while no controller ran.
    pub(super) fn forget_names(&mut self, serial: u32) {
        if self.dns_port(serial) != 0
            && let Err(error) = self.stop_serving_names(serial)
        {
            tracing::error!("can't withdraw the addresses that host names admitted: {error:#}");
        }
    }

    fn stop_serving_names(&mut self, serial: u32) -> anyhow::Result<()> {
        let Service { resolver, .. } = self.name_service()?;
        let port = resolver.port(serial);
        let closed = resolver.close(serial);
        port.map(|port| self.kernel.reserved_ports.remove(&port.into())).transpose()?;
        Ok(closed?)
    }

    /// Called for each new event, before an asked one becomes a request for `event.target`.
    /// A connection to an address that the scope looked up is told by the name.
    pub(super) fn name_host(&self, report: &Decoded, target: Option<&Target>, event: &mut Event) {
        let (Some(&Target::Address(peer)), Op::Connect, Reason::Policy) =
            (target, report.op, report.reason)
        else {
            return;
        };
        let Some(Service { resolver, .. }) = &self.names.0 else { return };
        let serial = report.head.scope;
        let policies = self.scopes[&serial].stack.policies();
        let causes = policies.filter(|(bit, _)| report.head.layers >> bit & 1 != 0);
        // If any layer objects to the address itself, approving the name would not help.
        let blames: Option<Vec<_>> = causes
            .map(|(bit, policy)| Some((resolver.blame(serial, peer, bit)?, policy)))
            .collect();
        let blames = blames.into_iter().flatten();
        if let Some((blame, policy)) = blames.min_by_key(|(blame, _)| blame.rule.is_none()) {
            (event.target, event.rule, event.reason) = (blame.target, blame.rule, blame.reason);
            (event.policy, event.policy_hash) = (policy.name().into(), policy.hash().into());
        }
    }

    fn report_lookup(&mut self, serial: u32, client: Client, objection: Objection) {
        let Some(scope) = self.scopes.get(&serial) else { return };
        let Objection { verdict, layer, blame: Blame { target, rule, reason } } = objection;
        let event = self.event(serial, Op::Connect, verdict, scope.stack.layer(layer));
        let (pid, uid, exe) = (client.pid, client.uid.unwrap_or(event.uid), client.exe);
        let mut event = Event { pid, uid, exe, target, rule, reason, ..event };
        self.count(serial, Op::Connect, verdict);
        if verdict == Verdict::Ask {
            // The request takes the name and the ports from the event.
            let host = Target::Host { name: event.target.clone(), port: 0 };
            self.leave_request(serial, Op::Connect, Some(host), &mut event);
        }
        self.publish(serial, event);
        self.feed.flush();
    }
}
