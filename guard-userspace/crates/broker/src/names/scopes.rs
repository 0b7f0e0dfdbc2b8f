//! The scopes that have host name rules, and the controller's handle to them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use guard_policy::{Process, Stack};
use guard_protocol::services::Assignment;
use guard_sys::watched::Watched;
use tokio::net::UnixDatagram;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::admissions::{Admissions, Admitted};
use super::approvals::Approvals;
use super::hosts::{Hosts, parse_hosts};
use super::limits::UPKEEP;
use super::rules::{Blame, Objection, Rules};
use super::search::Searches;
use super::sockets::{Sockets, assign};
use super::{Routing, ScopeId, Visit, lock, now};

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

#[derive(Clone)]
pub struct Names(Arc<Shared>);

struct Shared {
    runtime: Handle,
    hosts: Watched<Hosts>,
    state: Mutex<State>,
    /// Tells that a scope has come or gone.
    changed: watch::Sender<()>,
}

pub(super) struct State {
    pub admitted: Admitted,
    /// By serial.
    pub scopes: BTreeMap<u32, Scope>,
    /// By the agent's serial.
    pub approvals: BTreeMap<u32, Approvals>,
    /// The hosts file that `admitted` has.
    hosts: Arc<Hosts>,
    /// Runs only while there are scopes.
    upkeep: JoinSet<()>,
}

pub(super) struct Scope {
    pub id: ScopeId,
    pub stack: Arc<Stack>,
    pub routing: Arc<Routing>,
    pub searches: Searches,
    pub host: Arc<dyn Host>,
    pub sockets: Arc<Sockets>,
}

impl Names {
    /// `directory` keeps what the next controller needs. Of what an earlier one admitted, this
    /// keeps that of the scopes that `goes_on` picks.
    pub fn new(
        runtime: Handle,
        map: Box<dyn Admissions>,
        hosts: PathBuf,
        directory: PathBuf,
        goes_on: impl Fn(u32) -> bool,
    ) -> io::Result<Self> {
        let state = Mutex::new(State {
            admitted: Admitted::new(map, directory, goes_on)?,
            scopes: BTreeMap::new(),
            approvals: BTreeMap::new(),
            hosts: Arc::default(),
            upkeep: JoinSet::new(),
        });
        let hosts = Watched::new(hosts, parse_hosts);
        Ok(Self(Arc::new(Shared { runtime, hosts, state, changed: watch::Sender::new(()) })))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    /// The port at which a scope is served.
    pub fn port(&self, serial: u32) -> Option<u16> {
        Some(self.state().scopes.get(&serial)?.sockets.port)
    }

    /// Gives a scope its sockets, and returns their port. `earlier` is the port that an earlier
    /// controller gave it, or 0. [`Self::bind`] must follow.
    pub fn open(
        &self,
        id: ScopeId,
        stack: Arc<Stack>,
        host: Arc<dyn Host>,
        earlier: u16,
    ) -> io::Result<u16> {
        let sockets = Arc::new(Sockets::bind(earlier, true)?);
        let (port, mut state) = (sockets.port, self.state());
        state.approvals.entry(id.agent).or_default();
        let (searches, routing, approvals) = <(_, Arc<Routing>, _)>::default();
        state
            .admitted
            .open(id, Rules { stack: stack.clone(), approvals, routing: routing.clone() });
        state.scopes.insert(id.serial, Scope { id, stack, routing, searches, host, sockets });
        if state.upkeep.is_empty() {
            state.upkeep.spawn_on(keep_up(Arc::downgrade(&self.0)), &self.0.runtime);
        }
        self.0.changed.send_replace(());
        Ok(port)
    }

    /// Hands each scope's sockets to a resolver that has just started, now and as scopes come and
    /// go. It ends when that resolver does.
    pub async fn assign_to(self, resolver: UnixDatagram) -> io::Result<()> {
        let (mut changed, mut assigned) = (self.0.changed.subscribe(), BTreeSet::new());
        loop {
            let (ended, new): (Vec<u32>, Vec<_>) = {
                let scopes = &self.state().scopes;
                let ended =
                    assigned.extract_if(.., |serial| !scopes.contains_key(serial)).collect();
                let new = scopes.values().filter(|scope| assigned.insert(scope.id.serial));
                (ended, new.map(|scope| (scope.id, scope.sockets.clone())).collect())
            };
            for scope in ended {
                assign(&resolver, Assignment::Stop { scope }, &[]).await?;
            }
            for (ScopeId { serial: scope, agent }, sockets) in new {
                assign(&resolver, Assignment::Serve { scope, agent }, &sockets.all).await?;
            }
            changed.changed().await.map_err(io::Error::other)?;
        }
    }

    /// Gives an open scope its rules and its agent's approvals, and makes the kernel's map agree:
    /// what they no longer allow is withdrawn.
    pub fn bind(&self, id: ScopeId, Rules { stack, approvals, routing }: Rules) -> io::Result<()> {
        let hosts = self.0.hosts.current();
        let mut guard = self.state();
        let state = &mut *guard;
        let (Some(scope), Some(granted)) =
            (state.scopes.get_mut(&id.serial), state.approvals.get_mut(&id.agent))
        else {
            return Ok(());
        };
        (scope.stack, scope.routing) = (stack, routing);
        let host = scope.host.clone();
        let changed = granted.replace(approvals);
        // No look-up will come for these.
        let is_listed = |name: &str| hosts.iter().any(|(listed, _)| listed == name);
        let spent = granted.spend(is_listed, None, now());
        state.note_hosts(hosts);
        let revised = state.revise(|other| other == id || changed && other.agent == id.agent);
        drop(guard);
        spent.iter().for_each(|approval| host.consume(approval));
        revised
    }

    /// Stops serving a scope, and withdraws all that it was admitted to.
    pub fn close(&self, serial: u32) -> io::Result<()> {
        let mut state = self.state();
        if let Some(Scope { id, .. }) = state.scopes.remove(&serial)
            && state.scopes.values().all(|scope| scope.id.agent != id.agent)
        {
            state.approvals.remove(&id.agent);
        }
        if state.scopes.is_empty() {
            state.upkeep = JoinSet::new();
        }
        self.0.changed.send_replace(());
        state.admitted.close(serial)
    }

    /// Explains by a host name why a layer objected to a connection, if a name led to `peer`.
    pub fn blame(&self, serial: u32, peer: SocketAddr, layer: usize) -> Option<Blame> {
        let state = self.state();
        state.admitted.blame(serial, peer, layer, &state.hosts)
    }

    pub fn visit(&self, serial: u32, peer: SocketAddr, process: Process) -> Option<Visit> {
        Some(self.state().admitted.get(serial)?.visit(peer, process))
    }

    /// The addresses at which a visit may reach `name`. It has none unless the scope has looked it up.
    pub fn addresses(&self, serial: u32, name: &str, visit: &Visit) -> Vec<IpAddr> {
        self.state().admitted.get(serial).map(|it| it.addresses(name, visit)).unwrap_or_default()
    }

    /// The name by which a scope found each address.
    pub fn hosts(&self, serial: u32) -> HashMap<IpAddr, String> {
        self.state().admitted.hosts(serial)
    }
}

impl State {
    /// Applies the current rules and approvals to the scopes that `chosen` picks.
    pub fn revise(&mut self, chosen: impl Fn(ScopeId) -> bool) -> io::Result<()> {
        let mut outcome = Ok(());
        for Scope { id, stack, routing, .. } in
            self.scopes.values().filter(|scope| chosen(scope.id))
        {
            let approvals = self.approvals.get(&id.agent).map(Approvals::for_connections);
            let rules = Rules {
                stack: stack.clone(),
                approvals: approvals.unwrap_or_default(),
                routing: routing.clone(),
            };
            outcome = outcome.and(self.admitted.revise(id.serial, rules, &self.hosts, now()));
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
        let (mut state, now) = (lock(&shared.state), now());
        state.note_hosts(hosts);
        let agents = state.approvals.iter_mut();
        let changed: Vec<u32> =
            agents.filter_map(|(&serial, a)| a.expire(now).then_some(serial)).collect();
        log(state.revise(|id| changed.contains(&id.agent)));
        log(state.admitted.expire(now));
    }
}
