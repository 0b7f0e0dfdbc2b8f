//! Host name rules on this machine: the kernel's map, and names in events.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use guard_common::maps::{Admission, AdmissionKey};
use guard_common::report::{Reason, flag};
use guard_common::verdict::Op;
use guard_enforcer::requests as enforcer;
use guard_policy::{Process, Stack, Target};
use guard_protocol::events::Event;
use guard_protocol::paths::NAMES;

use super::admissions::Admissions;
use super::scopes::Names;
use crate::reports::Decoded;

struct KernelMap;

impl Admissions for KernelMap {
    fn keys(&self) -> io::Result<Vec<AdmissionKey>> {
        enforcer::admissions()
    }

    fn insert(&mut self, key: AdmissionKey, admission: Admission) -> io::Result<()> {
        enforcer::admit(key, Some(admission))
    }

    fn remove(&mut self, key: &AdmissionKey) -> io::Result<()> {
        enforcer::admit(*key, None)
    }
}

/// It has its [`Names`] once some scope has had host name rules.
#[derive(Default)]
pub struct HostNames(Option<Names>);

impl HostNames {
    /// Also gives whether they are new. `goes_on` is as for [`Names::new`].
    pub fn open(&mut self, goes_on: impl Fn(u32) -> bool) -> io::Result<(Names, bool)> {
        if let Some(names) = &self.0 {
            return Ok((names.clone(), false));
        }
        let (runtime, map) = (tokio::runtime::Handle::current(), Box::new(KernelMap));
        let names = Names::new(runtime, map, "/etc/hosts".into(), NAMES.into(), goes_on)?;
        Ok((self.0.insert(names).clone(), true))
    }

    pub fn get(&self) -> Option<&Names> {
        self.0.as_ref()
    }

    /// The name by which a scope found each address.
    pub fn hosts(&self, serial: u32) -> HashMap<IpAddr, String> {
        self.0.as_ref().map(|it| it.hosts(serial)).unwrap_or_default()
    }

    /// Called for each new event, before an asked one becomes a request for `event.target`.
    /// A connection to an address that the scope looked up is told by the name.
    pub fn name_host(
        &self,
        report: &Decoded,
        stack: &Stack,
        target: Option<&Target>,
        event: &mut Event,
    ) {
        let (Some(names), Some(&Target::Address(peer)), Op::Connect, Reason::Policy) =
            (&self.0, target, report.op, report.reason)
        else {
            return;
        };
        let serial = report.head.scope;
        let causes = stack.policies().filter(|(bit, _)| report.head.layers >> bit & 1 != 0);
        // If any layer objects to the address itself, approving the name would not help.
        let blames: Option<Vec<_>> =
            causes.map(|(bit, policy)| Some((names.blame(serial, peer, bit)?, policy))).collect();
        let blames = blames.into_iter().flatten();
        if let Some((blame, policy)) = blames.min_by_key(|(blame, _)| blame.rule.is_none()) {
            (event.target, event.rule, event.reason) = (blame.target, blame.rule, blame.reason);
            (event.policy, event.policy_hash) = (policy.name().into(), policy.hash().into());
            if event.rule.is_none()
                && !report.has(flag::OWN)
                && let Ok(host) = Target::parse(Op::Connect, &event.target)
            {
                let rule = policy.decide_as(Process::Child, None, Op::Connect, &host).rule;
                event.rule = rule.filter(|rule| rule.tier == "private");
            }
        }
    }
}
