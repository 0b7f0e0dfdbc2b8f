//! Answers one question of one scope: judge, ask upstream, admit, and only then reply.

use std::sync::Arc;
use std::time::Duration;

use guard_protocol::gateway::placeholder_address;
use guard_protocol::rpc::Channel;
use guard_protocol::services::{Admit, GetCaller, Judge, Lookup, Malformed};
use guard_sys::watched::Watched;
use hickory_proto::rr::RecordType;

use super::peer::{Flow, Peers};
use super::resolv_conf::ResolvConf;
use super::server::Service;
use super::upstream::Upstream;
use super::wire::{Answer, Question, host_name};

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

/// Behind a proxy, the name servers may not answer for outside names at all.
const PROXIED_TIME: Duration = Duration::from_secs(1);

/// What all scopes' look-ups have in common.
pub struct Shared {
    pub controller: Channel,
    pub peers: Peers,
    pub resolv_conf: Watched<ResolvConf>,
    pub upstream: Upstream,
}

pub struct Lookups {
    pub shared: Arc<Shared>,
    pub scope: u32,
}

impl Service for Lookups {
    async fn caller(&self, flow: Flow) -> Option<u32> {
        let cookie = self.shared.peers.cookie(flow).ok()?;
        self.shared.controller.call(GetCaller { scope: self.scope, cookie }).await.ok()?
    }

    async fn answer(&self, pid: u32, question: Question) -> Answer {
        self.try_answer(pid, &question).await.unwrap_or_else(|error| {
            tracing::error!("can't answer for {}: {error:#}", question.name.to_ascii());
            Answer::FAILURE
        })
    }
}

impl Lookups {
    async fn try_answer(&self, pid: u32, question: &Question) -> anyhow::Result<Answer> {
        let scope = self.scope;
        let Some(name) = host_name(&question.name) else {
            if !question.name.is_root() {
                let text = question.name.to_ascii().trim_end_matches('.').to_owned();
                self.shared.controller.call(Malformed { scope, pid, text }).await?;
            }
            return Ok(Answer::NO_SUCH_NAME);
        };
        let answer = if name.rsplit('.').next() == Some("localhost") {
            Answer::loopback(question)
        } else {
            let conf = self.shared.resolv_conf.current();
            let (kind, setup) = (question.kind.into(), conf.client_setup());
            let judge = Judge { scope, pid, name: name.clone(), kind, setup };
            let lookup = self.shared.controller.call(judge).await?;
            if lookup == Lookup::Refused {
                // Any other code makes clients retry, or give up before their next search domain.
                return Ok(Answer::NO_SUCH_NAME);
            }
            if !FORWARDED.contains(&question.kind) {
                return Ok(Answer::NO_RECORDS);
            }
            let asked = self.shared.upstream.ask(&conf, question);
            let is_address = matches!(question.kind, RecordType::A | RecordType::AAAA);
            // A name without a dot is on its way through the search domains.
            if lookup == Lookup::Proxied && is_address && name.contains('.') {
                let answer = tokio::time::timeout(PROXIED_TIME, asked).await.ok();
                let found = answer.filter(|it| it.addresses().next().is_some());
                found.unwrap_or_else(|| Answer::only(question, placeholder_address(&name)))
            } else {
                asked.await
            }
        };
        let (aliases, addresses) = (answer.aliases().collect(), Vec::from_iter(answer.addresses()));
        if !addresses.is_empty() {
            self.shared.controller.call(Admit { scope, name, aliases, addresses }).await?;
        }
        Ok(answer)
    }
}
