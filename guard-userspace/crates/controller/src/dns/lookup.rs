//! Answers one question of one scope: judge, ask upstream, admit, and only then reply.

use std::sync::{Arc, Weak};
use std::time::Duration;

use guard_common::verdict::{FLOOR_LAYER, Verdict, overridden};
use hickory_proto::rr::RecordType;

use super::journal::Claim;
use super::limits::GRACE;
use super::peer::{Flow, Peers};
use super::resolver::{Host, ScopeId, Shared};
use super::rules::{Blame, Objection, Rules};
use super::search::Query;
use super::server::Service;
use super::system::ResolvConf;
use super::wire::{Answer, Question, host_name};
use super::{after, now};

/// The types that are asked upstream. Others are answered as empty: HTTPS and SVCB records
/// carry addresses of their own, and ANY and zone transfers are of no use to a client.
const FORWARDED: [RecordType; 7] = [
    RecordType::A,
    RecordType::AAAA,
    RecordType::CNAME,
    RecordType::MX,
    RecordType::PTR,
    RecordType::SRV,
    RecordType::TXT,
];

pub struct Lookups {
    pub shared: Weak<Shared>,
    pub id: ScopeId,
    pub host: Arc<dyn Host>,
    pub peers: Arc<Peers>,
}

fn is_below(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|head| head.is_empty() || head.ends_with('.'))
}

/// What becomes of a question.
#[derive(Default)]
struct Outcome {
    passes: bool,
    report: Option<Objection>,
    /// The ids of the once-approvals that it used.
    spent: Vec<String>,
}

impl Service for Lookups {
    fn caller(&self, flow: Flow) -> Option<u32> {
        self.host.caller(self.peers.cookie(flow).ok()?, flow.server.port())
    }

    async fn answer(&self, pid: u32, question: Question) -> Answer {
        let Some(shared) = self.shared.upgrade() else { return Answer::FAILURE };
        let Some(name) = host_name(&question.name) else {
            self.report_malformed(pid, &question);
            return Answer::NO_SUCH_NAME;
        };
        let answer = if is_below(&name, "localhost") {
            Answer::loopback(&question)
        } else {
            let conf = shared.resolv_conf();
            let outcome = self.judge(&shared, pid, &name, question.kind, &conf).unwrap_or_default();
            outcome.spent.iter().for_each(|approval| self.host.consume(approval));
            if let Some(objection) = outcome.report {
                self.host.report(pid, objection);
            }
            if !outcome.passes {
                // Any other code makes clients retry, or give up before their next search domain.
                return Answer::NO_SUCH_NAME;
            }
            if !FORWARDED.contains(&question.kind) {
                return Answer::NO_RECORDS;
            }
            shared.upstream.ask(&conf, &question).await
        };
        let claims = claims(&name, &answer);
        if !claims.is_empty()
            && let Err(error) = shared.state().ledger.claim(self.id.serial, claims)
        {
            tracing::error!("can't admit the addresses of {name}: {error}");
            return Answer::FAILURE;
        }
        answer
    }
}

fn claims(name: &str, answer: &Answer) -> Vec<Claim> {
    let mut claims = Vec::new();
    for (address, ttl) in answer.addresses() {
        let expires = after(now(), Duration::from_secs(ttl.into()) + GRACE);
        claims.extend(answer.aliases().map(|name| Claim { name, address, expires, alias: true }));
        claims.push(Claim { name: name.to_owned(), address, expires, alias: false });
    }
    claims
}

impl Lookups {
    /// `None` if the scope has ended.
    fn judge(
        &self,
        shared: &Shared,
        pid: u32,
        name: &str,
        kind: RecordType,
        conf: &ResolvConf,
    ) -> Option<Outcome> {
        let (relaxed, now, server) = (self.host.is_overridden(), now(), *conf.servers.first()?);
        let mut guard = shared.state();
        let state = &mut *guard;
        let scope = state.scopes.get_mut(&self.id.serial)?;
        let consent = &mut state.agents.get_mut(&self.id.agent)?.consent;
        let enforcing = scope.stack.enforcing;
        let enforcing = if relaxed { overridden(enforcing) } else { enforcing };
        let judge = |name: &str| {
            let approvals = consent.for_lookup(name, pid, now);
            Rules { stack: scope.stack.clone(), approvals }.judge(name, enforcing, server)
        };

        let objection = judge(name);
        let passes = objection.as_ref().is_none_or(|found| found.verdict == Verdict::WouldDeny);
        // Programs look addresses up only to show them, and do without.
        let is_reverse = is_below(name, "in-addr.arpa") || is_below(name, "ip6.arpa");
        let query = Query { pid, name, kind, allowed: objection.is_none() || is_reverse };
        let meant = scope.searches.note(&query, conf, now);
        let report = meant.and_then(|meant| if meant == name { objection } else { judge(meant) });

        let spent = consent.spend(|approved| passes && approved == name, Some(pid), now);
        if !spent.is_empty()
            && let Err(error) = state.revise(|other| other.agent == self.id.agent)
        {
            tracing::error!("can't apply the approval of {name}: {error}");
        }
        Some(Outcome { passes, report, spent })
    }

    /// No rule can be applied to such a name, so no policy or mode lets it out.
    fn report_malformed(&self, pid: u32, question: &Question) {
        if !question.name.is_root() {
            let target = format!("{}:*", question.name.to_ascii().trim_end_matches('.'));
            let blame = Blame { target, rule: None, reason: Some("it is not a host name".into()) };
            self.host.report(pid, Objection { verdict: Verdict::Deny, layer: FLOOR_LAYER, blame });
        }
    }
}
