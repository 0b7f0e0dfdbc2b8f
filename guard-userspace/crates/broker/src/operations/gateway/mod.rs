//! Gives each agent with host name rules its gateway, and answers that.
//!
//! A gateway is believed about what its own agent's processes sent, and about nothing else.

mod connections;
pub mod equipment;
mod requests;

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::{Context, bail, ensure};
use guard_common::maps::Redirect;
use guard_common::verdict::{FLOOR_LAYER, Op, Verdict, overridden};
use guard_enforcer::requests as enforcer;
use guard_policy::{Process, Target};
use guard_protocol::gateway::*;
use guard_protocol::services::Request;
use guard_protocol::{Call, Encoded};

use super::names;
use crate::names::{Blame, Objection, Routing, ScopeId, Visit};
use crate::state::{Broker, State};

/// The scope's port, or 0 if it needs no gateway, and what must go there.
pub fn open(state: &mut State, id: ScopeId, earlier: u16) -> anyhow::Result<(u16, Routing)> {
    let (stack, broker) = (&state.scopes[id.serial].stack, state.broker);
    if !stack.needs_gateway() {
        return Ok((0, Routing::default()));
    }
    let port = state.gateways.open(id.agent, earlier, move |it| answer(broker, id.agent, it))?;
    let logins = state.gateways.equipment(id.agent).into_iter().flat_map(|it| &it.logins);
    let with_secrets = equipment::secrets(state, id.serial).flat_map(|(it, _)| &it.sites);
    let mut inspected = Vec::new();
    for site in stack.sites().chain(with_secrets).chain(logins.map(|it| &it.site)) {
        inspected.extend((!inspected.contains(site)).then(|| site.clone()));
    }
    Ok((port, Routing { inspected, proxies: state.gateways.proxies(id.agent).clone() }))
}

async fn answer(broker: &'static Broker, agent: u32, request: Request) -> anyhow::Result<Encoded> {
    let Request::Gateway(request) = request else { bail!("that request is for another service") };
    let uid = broker.lock().scopes.user_of(agent).context("the agent has ended")?;
    if let GatewayRequest::AwaitAnswer(AwaitAnswer { id }) = &request {
        return AwaitAnswer::reply(broker.approvals.outcome(uid, id).await);
    }
    broker.pacer.admit(uid).await;
    let state = &mut *broker.lock();
    match request {
        GatewayRequest::Identify(Identify { cookie }) => {
            Identify::reply(identify(state, agent, cookie))
        }
        GatewayRequest::Open(Open { client, greeting }) => {
            Open::reply(Case::of(state, agent, client)?.open(greeting))
        }
        GatewayRequest::JudgeRequest(JudgeRequest { client, request }) => {
            JudgeRequest::reply(Case::of(state, agent, client)?.judge_request(request)?)
        }
        GatewayRequest::Refuse(Refuse { client, request, reason }) => {
            Refuse::reply(Case::of(state, agent, client)?.refuse(request, reason))
        }
        GatewayRequest::GetRoots(_) => {
            let has_own = state.gateways.equipment(agent).is_some_and(|it| it.authority.is_some());
            GetRoots::reply(has_own.then(|| TrustFile::Bundle.path(agent)))
        }
        GatewayRequest::AwaitAnswer(_) => bail!("the request is out of place"),
    }
}

fn identify(state: &State, agent: u32, cookie: u64) -> Option<Client> {
    let Redirect { server, caller, pid, .. } =
        enforcer::redirect(cookie, state.gateways.port(agent)?).ok()??;
    let is_callers = |it: &u32| state.scopes[*it].record.slot == u32::from(caller & !Redirect::OWN);
    let scope = state.scopes.family(agent).into_iter().find(is_callers)?;
    let octets: [u8; 16] = server.address.map(u32::to_ne_bytes).concat().try_into().ok()?;
    let server = SocketAddr::new(Ipv6Addr::from(octets).to_canonical(), u16::from_be(server.port));
    Some(Client { scope, pid, is_own: caller & Redirect::OWN != 0, server })
}

/// One call about one connection.
struct Case<'a> {
    state: &'a mut State,
    client: Client,
    agent: u32,
    visit: Visit,
}

impl<'a> Case<'a> {
    fn of(state: &'a mut State, agent: u32, client: Client) -> anyhow::Result<Self> {
        let is_agents = state.scopes.get(client.scope).is_some_and(|it| it.lineage[0] == agent);
        ensure!(is_agents, "the scope has ended");
        let process = if client.is_own { Process::Agent } else { Process::Child };
        let visit = state.names.get().and_then(|it| it.visit(client.scope, client.server, process));
        Ok(Self { visit: visit.context("the scope has no host name rules")?, state, client, agent })
    }

    fn actor(&self) -> names::Actor {
        (self.client.scope, self.client.pid, self.client.is_own)
    }

    fn enforcing(&self) -> u16 {
        let enforcing = self.state.scopes[self.client.scope].stack.enforcing;
        if self.state.scopes.is_overridden(self.agent) { overridden(enforcing) } else { enforcing }
    }

    fn objection(
        &self,
        name: &str,
        what: (Op, &Target, &str),
        is_answered: bool,
    ) -> Option<Objection> {
        // Whether an override lasts is a question for the enforcer, which most calls can spare.
        self.visit.judge(name, what, 0, is_answered)?;
        self.visit.judge(name, what, self.enforcing(), is_answered)
    }

    /// Reports a refusal that no rule is the cause of, and gives its text.
    fn refuse(&mut self, request: Option<String>, reason: String) -> String {
        let (peer, actor) = (self.visit.peer, self.actor());
        let host =
            self.visit.names.first().map_or(peer.to_string(), |it| format!("{it}:{}", peer.port()));
        let op = if request.is_some() { Op::Request } else { Op::Connect };
        let blame = Blame {
            target: request.map_or(host, requests::shown),
            rule: None,
            reason: Some(reason),
        };
        let objection = Objection { verdict: Verdict::Deny, layer: FLOOR_LAYER, blame };
        names::report(self.state, actor, op, None, objection).describe()
    }
}
