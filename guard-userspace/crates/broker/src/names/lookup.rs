//! Answers the resolver. It may lie about where a name leads, as any name server may, but the rules
//! alone decide what a name opens.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use guard_common::verdict::{FLOOR_LAYER, Verdict, overridden};
use guard_protocol::services::{
    Admit, ClientSetup, GetCaller, Judge, Lookup, Malformed, ResolverRequest,
};
use guard_protocol::{Call, Encoded};

use super::claims::Claim;
use super::limits::{GRACE, MAX_ALIASES, MAX_TTL, RECORDS_PER_ANSWER};
use super::rules::{Blame, Objection, Rules};
use super::scopes::{Host, Names};
use super::search::Query;
use super::{after, now};

const MAX_NAME_BYTES: usize = 253;

/// Whether it is spelled as the resolver spells host names.
fn is_host_name(name: &str) -> bool {
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    name.len() <= MAX_NAME_BYTES
        && name.split('.').all(|it| !it.is_empty() && it.bytes().all(is_plain))
}

fn is_below(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|head| head.is_empty() || head.ends_with('.'))
}

/// What becomes of a question.
#[derive(Default)]
struct Outcome {
    lookup: Lookup,
    report: Option<Objection>,
    /// The ids of the once-approvals that it used.
    spent: Vec<String>,
}

impl Names {
    /// The scope's host and port.
    fn host_of(&self, scope: u32) -> anyhow::Result<(Arc<dyn Host>, u16)> {
        let state = self.state();
        let scope = state.scopes.get(&scope).context("the scope has ended")?;
        Ok((scope.host.clone(), scope.sockets.port))
    }

    pub fn answer(&self, request: ResolverRequest) -> anyhow::Result<Encoded> {
        match request {
            ResolverRequest::GetCaller(GetCaller { scope, cookie }) => {
                let (host, port) = self.host_of(scope)?;
                GetCaller::reply(host.caller(cookie, port))
            }
            ResolverRequest::Judge(Judge { scope, pid, name, kind, setup }) => {
                ensure!(is_host_name(&name), "that is not a host name");
                let (host, _) = self.host_of(scope)?;
                let query = Query { pid, name: &name, kind, allowed: false };
                let outcome =
                    self.judge(scope, query, &setup, host.is_overridden()).unwrap_or_default();
                outcome.spent.iter().for_each(|approval| host.consume(approval));
                outcome.report.into_iter().for_each(|objection| host.report(pid, objection));
                Judge::reply(outcome.lookup)
            }
            // No rule can be applied to such a name, so no policy or mode lets it out.
            ResolverRequest::Malformed(Malformed { scope, pid, text }) => {
                let reason = Some("it is not a host name".into());
                let blame = Blame { target: format!("{text}:*"), rule: None, reason };
                let objection = Objection { verdict: Verdict::Deny, layer: FLOOR_LAYER, blame };
                self.host_of(scope)?.0.report(pid, objection);
                Malformed::reply(())
            }
            ResolverRequest::Admit(Admit { scope, name, aliases, addresses }) => {
                Admit::reply(self.admit(scope, &name, &aliases, &addresses)?)
            }
        }
    }

    /// `None` if the scope has ended.
    fn judge(
        &self,
        serial: u32,
        query: Query,
        setup: &ClientSetup,
        relaxed: bool,
    ) -> Option<Outcome> {
        let (Query { pid, name, .. }, now) = (query, now());
        let mut guard = self.state();
        let state = &mut *guard;
        let scope = state.scopes.get_mut(&serial)?;
        let agent = scope.id.agent;
        let approvals = state.approvals.get_mut(&agent)?;
        let enforcing = scope.stack.enforcing;
        let enforcing = if relaxed { overridden(enforcing) } else { enforcing };
        let judge =
            |name: &str| {
                let approvals = approvals.for_lookup(name, pid, now);
                Rules { stack: scope.stack.clone(), approvals, routing: scope.routing.clone() }
                    .judge(name, enforcing, setup.server)
            };

        let objection = judge(name);
        let passes = objection.as_ref().is_none_or(|found| found.verdict == Verdict::WouldDeny);
        let lookup = match passes {
            true if scope.routing.proxies.serve(name) => Lookup::Proxied,
            true => Lookup::Allowed,
            false => Lookup::Refused,
        };
        // Programs look addresses up only to show them, and do without.
        let is_reverse = is_below(name, "in-addr.arpa") || is_below(name, "ip6.arpa");
        let query = Query { allowed: objection.is_none() || is_reverse, ..query };
        let meant = scope.searches.note(&query, setup, now);
        let report = meant.and_then(|meant| if meant == name { objection } else { judge(meant) });

        let spent = approvals.spend(|approved| passes && approved == name, Some(pid), now);
        if !spent.is_empty()
            && let Err(error) = state.revise(|other| other.agent == agent)
        {
            tracing::error!("can't apply the approval of {name}: {error}");
        }
        Some(Outcome { lookup, report, spent })
    }

    fn admit(
        &self,
        scope: u32,
        name: &str,
        aliases: &[String],
        addresses: &[(IpAddr, u32)],
    ) -> anyhow::Result<()> {
        ensure!(
            aliases.len() <= MAX_ALIASES
                && addresses.len() <= RECORDS_PER_ANSWER
                && is_host_name(name)
                && aliases.iter().all(|alias| is_host_name(alias)),
            "the answer is malformed or too large"
        );
        let mut claims = Vec::new();
        for &(address, ttl) in addresses {
            let address = address.to_canonical();
            let expires = after(now(), Duration::from_secs(ttl.min(MAX_TTL).into()) + GRACE);
            let claim = |name: &str, alias| Claim { name: name.into(), address, expires, alias };
            claims
                .extend(aliases.iter().map(|alias| claim(alias, true)).chain([claim(name, false)]));
        }
        self.state().admitted.claim(scope, claims).context("admitting its addresses")
    }
}
