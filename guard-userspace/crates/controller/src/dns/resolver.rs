//! The scopes whose DNS is served, and the controller's handle to them.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::consent::Consent;
use super::ledger::{Admissions, Ledger};
use super::limits::UPKEEP;
use super::lookup::Lookups;
use super::peer::Peers;
use super::rules::{Approval, Blame, Objection, Rules};
use super::search::Searches;
use super::server::{Budget, Server};
use super::system::{Hosts, ResolvConf, Watched, parse_hosts};
use super::upstream::Upstream;
use super::{lock, now};
use guard_policy::Stack;

/// What one scope's DNS needs from the controller. It is called with no lock held.
pub trait Host: Send + Sync {
    /// The pid of the process whose socket, with this cookie, the kernel redirected to this scope.
    fn caller(&self, cookie: u64, port: u16) -> Option<u32>;

    /// Whether an `override` of the agent lasts.
    fn is_overridden(&self) -> bool;

    /// Tells of a look-up, before the client has its answer.
    fn report(&self, pid: u32, objection: Objection);

    /// Tells that a once-approval has been used.
    fn consume(&self, approval: &str);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScopeId {
    pub serial: u32,
    /// The serial of the agent that it is, or is below.
    pub agent: u32,
}

pub struct Settings {
    pub resolv_conf: PathBuf,
    pub hosts: PathBuf,
    /// Where to keep what the next controller needs.
    pub directory: PathBuf,
    /// The port of the name servers in `resolv_conf`, which has no syntax for one.
    pub server_port: u16,
}

#[derive(Clone)]
pub struct Resolver(Arc<Shared>);

pub(super) struct Shared {
    runtime: Handle,
    resolv_conf: Watched<ResolvConf>,
    hosts: Watched<Hosts>,
    pub upstream: Upstream,
    state: Mutex<State>,
}

pub(super) struct State {
    pub ledger: Ledger,
    /// Both by serial.
    pub scopes: BTreeMap<u32, Scope>,
    pub agents: BTreeMap<u32, Agent>,
    /// The hosts file that the ledger has.
    hosts: Arc<Hosts>,
    peers: Option<Arc<Peers>>,
    /// Runs only while there are scopes.
    upkeep: JoinSet<()>,
}

pub(super) struct Scope {
    pub id: ScopeId,
    pub stack: Arc<Stack>,
    pub searches: Searches,
    host: Arc<dyn Host>,
    server: Server,
}

#[derive(Default)]
pub(super) struct Agent {
    pub consent: Consent,
    budget: Budget,
}

impl Resolver {
    /// Of what an earlier controller admitted, it keeps that of the scopes that `goes_on` picks.
    pub fn new(
        runtime: Handle,
        map: Box<dyn Admissions>,
        settings: Settings,
        goes_on: impl Fn(u32) -> bool,
    ) -> io::Result<Self> {
        let Settings { resolv_conf, hosts, directory, server_port } = settings;
        let state = State {
            ledger: Ledger::new(map, directory, goes_on)?,
            scopes: BTreeMap::new(),
            agents: BTreeMap::new(),
            hosts: Arc::default(),
            peers: None,
            upkeep: JoinSet::new(),
        };
        Ok(Self(Arc::new(Shared {
            runtime,
            resolv_conf: Watched::new(resolv_conf, move |text| {
                ResolvConf::parse(text, server_port)
            }),
            hosts: Watched::new(hosts, parse_hosts),
            upstream: Upstream::default(),
            state: Mutex::new(state),
        })))
    }

    /// The port at which a scope is served.
    pub fn port(&self, serial: u32) -> Option<u16> {
        Some(self.0.state().scopes.get(&serial)?.server.port)
    }

    /// Starts to serve a scope, and returns its port. `earlier` is the port that an earlier
    /// controller gave it, or 0. [`Self::bind`] must follow.
    pub fn open(
        &self,
        id: ScopeId,
        stack: Arc<Stack>,
        host: Arc<dyn Host>,
        earlier: u16,
    ) -> io::Result<u16> {
        let mut state = self.0.state();
        let peers = match state.peers.clone() {
            Some(peers) => peers,
            None => state.peers.insert(Arc::new(Peers::open().map_err(no_sock_diag)?)).clone(),
        };
        let lookups = Lookups { shared: Arc::downgrade(&self.0), id, host: host.clone(), peers };
        let budget = state.agents.get(&id.agent).map(|a| a.budget.clone()).unwrap_or_default();
        let server = Server::start(&self.0.runtime, earlier, lookups, &budget)?;
        let port = server.port;

        state.agents.entry(id.agent).or_insert(Agent { budget, consent: Consent::default() });
        state.ledger.open(id, Rules { stack: stack.clone(), approvals: Vec::new() });
        let scope = Scope { id, stack, searches: Searches::default(), host, server };
        state.scopes.insert(id.serial, scope);
        if state.upkeep.is_empty() {
            state.upkeep.spawn_on(keep_up(Arc::downgrade(&self.0)), &self.0.runtime);
        }
        Ok(port)
    }

    /// Gives an open scope its rules and its agent's approvals, and makes the kernel's map agree:
    /// what they no longer allow is withdrawn.
    pub fn bind(&self, id: ScopeId, stack: Arc<Stack>, approvals: Vec<Approval>) -> io::Result<()> {
        let hosts = self.0.hosts.current();
        let mut guard = self.0.state();
        let state = &mut *guard;
        let (Some(scope), Some(agent)) =
            (state.scopes.get_mut(&id.serial), state.agents.get_mut(&id.agent))
        else {
            return Ok(());
        };
        scope.stack = stack;
        let host = scope.host.clone();
        let changed = agent.consent.replace(approvals);
        // No look-up will come for these.
        let is_listed = |name: &str| hosts.iter().any(|(listed, _)| listed == name);
        let spent = agent.consent.spend(is_listed, None, now());
        state.note_hosts(hosts);
        let revised = state.revise(|other| other == id || changed && other.agent == id.agent);
        drop(guard);
        spent.iter().for_each(|approval| host.consume(approval));
        revised
    }

    /// Stops serving a scope, and withdraws all that it was admitted to.
    pub fn close(&self, serial: u32) -> io::Result<()> {
        let mut state = self.0.state();
        if let Some(Scope { id, .. }) = state.scopes.remove(&serial)
            && state.scopes.values().all(|scope| scope.id.agent != id.agent)
        {
            state.agents.remove(&id.agent);
        }
        if state.scopes.is_empty() {
            state.upkeep = JoinSet::new();
        }
        state.ledger.close(serial)
    }

    /// Explains by a host name why a layer objected to a connection, if a name led to `peer`.
    pub fn blame(&self, serial: u32, peer: SocketAddr, layer: usize) -> Option<Blame> {
        self.0.state().ledger.blame(serial, peer, layer)
    }
}

fn no_sock_diag(error: io::Error) -> io::Error {
    let needs = "host name rules need a loopback interface and the modules tcp_diag and udp_diag";
    io::Error::new(error.kind(), format!("{needs}: {error}"))
}

impl Shared {
    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn resolv_conf(&self) -> Arc<ResolvConf> {
        self.resolv_conf.current()
    }
}

impl State {
    /// Applies the current rules and approvals to the scopes that `chosen` picks.
    pub fn revise(&mut self, chosen: impl Fn(ScopeId) -> bool) -> io::Result<()> {
        let mut outcome = Ok(());
        for Scope { id, stack, .. } in self.scopes.values().filter(|scope| chosen(scope.id)) {
            let approvals = self.agents.get(&id.agent).map(|a| a.consent.for_connections());
            let rules = Rules { stack: stack.clone(), approvals: approvals.unwrap_or_default() };
            outcome = outcome.and(self.ledger.revise(id.serial, rules, &self.hosts, now()));
        }
        outcome
    }

    fn note_hosts(&mut self, hosts: Arc<Hosts>) {
        if !Arc::ptr_eq(&hosts, &self.hosts) {
            self.hosts = hosts;
            log(self.revise(|_| true));
        }
    }
}

fn log(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::error!("can't update the addresses that host names admit: {error}");
    }
}

/// Follows the hosts file, and clears away what has expired. The kernel checks expiry by itself.
async fn keep_up(shared: Weak<Shared>) {
    loop {
        tokio::time::sleep(UPKEEP).await;
        let Some(shared) = shared.upgrade() else { return };
        let hosts = shared.hosts.current();
        let (mut state, now) = (shared.state(), now());
        state.note_hosts(hosts);
        let agents = state.agents.iter_mut();
        let changed: Vec<u32> =
            agents.filter_map(|(&serial, a)| a.consent.expire(now).then_some(serial)).collect();
        log(state.revise(|id| changed.contains(&id.agent)));
        log(state.ledger.expire(now));
    }
}
