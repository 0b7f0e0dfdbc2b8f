//! The scopes that exist, and how they nest.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::ops::Index;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, ensure};
use guard_common::maps::{Ports, Tally};
use guard_common::verdict::{Op, Verdict};
use guard_enforcer::requests::ScopeChange;
use guard_policy::{Boundary, Discovery, Stack};
use guard_protocol::requests::StepTaken;
use guard_sys::process::Process;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::Interest;
use tokio::sync::{Notify, mpsc, oneshot};

use super::granted::{GrantEntries, GrantRules};
use super::records::{AgentRecord, Layer, ScopeRecord};
use crate::approvals::{Installing, Owner};
use crate::counters::Series;
use crate::mounts::View;
use crate::readiness::Readiness;
use crate::shares::Quota;
use crate::tables::Lease;

/// Who is asking, by the kernel's word.
pub struct Caller {
    pub uid: u32,
    pub process: Process,
}

/// A stack and its table, not yet in force.
pub struct Built {
    pub stack: Arc<Stack>,
    pub table: Lease,
}

/// The label of a checkpoint's step, and the way back to whoever asked for it.
pub type StepRequest = (String, oneshot::Sender<StepTaken>);

pub struct Scope {
    pub record: ScopeRecord,
    /// The serials of the agent and of each subagent down to this one.
    pub lineage: Vec<u32>,
    /// A subagent's ids from the agent down, joined by `/`.
    pub path: Option<String>,
    pub stack: Arc<Stack>,
    pub table: Lease,
    pub ports: Ports,
    pub has_containers: bool,
    /// What it takes of its user's shares.
    _quotas: [Quota; 2],
}

impl Scope {
    /// An agent's counts of denials, with their labels.
    pub fn series(&self) -> Series {
        let labels = (self.record.id.clone(), self.stack.layers[0].name().to_owned());
        (labels, self.record.change(ScopeChange::None).denials)
    }
}

/// What an agent has beyond its scope.
pub struct Agent {
    /// The names that its files have now, and those that its tables know.
    pub view: Arc<View>,
    pub compiled_view: Arc<View>,
    pub rules: GrantRules,
    pub entries: GrantEntries,
    /// The serials of its subagents, least recently entered first.
    pub subagents: Vec<u32>,
    /// Asks that a stored approval answered. The kernel counts them but no event is logged, so they
    /// aren't lost events.
    pub settled: u64,
    /// Held while tables are built for it, so that they are all built from the same state.
    pub building: Arc<tokio::sync::Mutex<()>>,
    /// The number of the reload that its policies come from. `None` for an earlier broker's.
    pub generation: Option<u64>,
    /// Something has changed since the last rebuild of its tables began, or that one failed.
    pub is_stale: bool,
    /// Wakes the task that rebuilds them, while there is one.
    pub rebuilder: Option<Arc<Notify>>,
    /// Why the last rebuild failed, if it did.
    pub failure: Option<String>,
    /// Keeps a person's answer waiting while the tables lack its rule.
    pub installing: Option<Installing>,
    /// Its ways out, once a denial has needed them.
    pub boundary: OnceLock<Boundary>,
    /// The way to the process that keeps its run's checkpoint.
    pub keeper: Option<mpsc::Sender<StepRequest>>,
}

impl Agent {
    pub fn new(view: Arc<View>, rules: GrantRules, generation: Option<u64>) -> Self {
        Self {
            compiled_view: view.clone(),
            view,
            rules,
            entries: GrantEntries::default(),
            subagents: Vec::new(),
            settled: 0,
            building: Arc::default(),
            generation,
            is_stale: false,
            rebuilder: None,
            failure: None,
            installing: None,
            boundary: OnceLock::new(),
            keeper: None,
        }
    }

    /// How many of these denials events should have told of.
    pub fn told(&self, denials: &[u64]) -> u64 {
        denials.iter().sum::<u64>().saturating_sub(self.settled)
    }
}

/// An agent's serial, id and record.
pub struct AgentRef<'a> {
    pub serial: u32,
    pub id: &'a str,
    pub record: &'a AgentRecord,
}

impl AgentRef<'_> {
    pub fn owner(&self) -> Owner {
        self.record.owner(self.id)
    }
}

pub struct Scopes {
    /// Where cgroup v2 is mounted.
    root: PathBuf,
    /// By serial, so parents come before their subagents.
    scopes: BTreeMap<u32, Scope>,
    agents: BTreeMap<u32, Agent>,
    by_cgroup: HashMap<PathBuf, u32>,
    /// Tells when the cgroup of a run empties. `watches` leads to the agent.
    inotify: OwnedFd,
    watches: HashMap<i32, u32>,
}

impl Index<u32> for Scopes {
    type Output = Scope;

    fn index(&self, serial: u32) -> &Scope {
        &self.scopes[&serial]
    }
}

impl Scopes {
    pub fn new(root: PathBuf) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (scopes, agents, by_cgroup, watches) = Default::default();
        Ok(Self { root, scopes, agents, by_cgroup, inotify, watches })
    }

    pub fn get(&self, serial: u32) -> Option<&Scope> {
        self.scopes.get(&serial)
    }

    pub fn get_mut(&mut self, serial: u32) -> Option<&mut Scope> {
        self.scopes.get_mut(&serial)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Scope> {
        self.scopes.values()
    }

    pub fn is_empty(&self) -> bool {
        self.scopes.is_empty()
    }

    /// The state of the agent that a scope is, or is below.
    pub fn state(&self, serial: u32) -> Option<&Agent> {
        self.agents.get(&self.get(serial)?.lineage[0])
    }

    pub fn state_mut(&mut self, serial: u32) -> Option<&mut Agent> {
        self.agents.get_mut(&self.scopes.get(&serial)?.lineage[0])
    }

    /// The agent of a scope that exists.
    pub fn agent_of(&self, serial: u32) -> AgentRef<'_> {
        let ScopeRecord { serial, id, .. } = &self[self[serial].lineage[0]].record;
        let record = self[*serial].record.agent().expect("a lineage starts with an agent");
        AgentRef { serial: *serial, id, record }
    }

    /// The ways out for the agent of a scope that exists.
    pub fn boundary(&self, serial: u32) -> &Boundary {
        let agent = self.agent_of(serial);
        let find = || Boundary::of(&self[agent.serial].stack.layers[0], &agent.record.context);
        self.agents[&agent.serial].boundary.get_or_init(find)
    }

    pub fn user_of(&self, serial: u32) -> Option<u32> {
        self.get(serial).map(|_| self.agent_of(serial).record.user.uid)
    }

    /// The user of a scope that is about to be inserted.
    pub fn user_for(&self, record: &ScopeRecord) -> anyhow::Result<u32> {
        let own = record.agent().map(|agent| agent.user.uid);
        own.or_else(|| self.user_of(record.parent()?)).context("its parent is unknown")
    }

    /// The user and the agent whose queue a scope's reports go into.
    pub fn queue_of(&self, serial: u32) -> Option<(u32, u32)> {
        Some((self.user_of(serial)?, self[serial].lineage[0]))
    }

    /// What was seen at the launch of a scope's agent.
    pub fn discovery_of(&self, serial: u32) -> Option<Arc<Discovery>> {
        self[self[serial].lineage[0]].record.layer.as_ref()?.discovery().cloned()
    }

    /// A copy of what an agent's stack is made from.
    pub fn policy_of(&self, agent: u32) -> anyhow::Result<(AgentRecord, Layer)> {
        let record = &self.get(agent).context("the agent has ended")?.record;
        record.agent().cloned().zip(record.layer.clone()).context("the agent has no policy")
    }

    /// How many of a scope's layers are its parent's.
    pub fn inherited_layers(&self, serial: u32) -> usize {
        self[serial].record.parent().map_or(0, |parent| self[parent].stack.layers.len())
    }

    /// Oldest first.
    pub fn agents(&self) -> impl Iterator<Item = AgentRef<'_>> + Clone {
        self.agents.keys().map(|&serial| self.agent_of(serial))
    }

    pub fn agent_serials(&self) -> Vec<u32> {
        self.agents.keys().copied().collect()
    }

    /// The agents that `uid` may see and manage.
    pub fn visible_to(&self, uid: u32) -> impl Iterator<Item = AgentRef<'_>> {
        self.agents().filter(move |agent| uid == 0 || agent.record.user.uid == uid)
    }

    /// The running agents of `uid` that have this id. Another user's are as good as absent.
    pub fn named(&self, uid: u32, id: &str) -> anyhow::Result<Vec<u32>> {
        let named = self.visible_to(uid).filter(|it| it.id == id).map(|it| it.serial);
        let found = Vec::from_iter(named.filter(|&it| !self[it].record.has_ended()));
        ensure!(!found.is_empty(), "no agent of yours has the id {id:?}");
        Ok(found)
    }

    /// The id of each frozen agent, and the cause.
    pub fn frozen(&self) -> Vec<(String, String)> {
        self.agents().filter_map(|it| Some((it.id.to_owned(), it.record.frozen.clone()?))).collect()
    }

    pub fn of(&self, caller: &Caller) -> anyhow::Result<Option<u32>> {
        Ok(self.at(&caller.process.cgroup(&self.root).context("identifying the caller")?))
    }

    pub fn require(&self, caller: &Caller) -> anyhow::Result<u32> {
        self.of(caller)?.context("this works only inside a guarded agent")
    }

    /// The nearest scope at or above a cgroup.
    pub fn at(&self, cgroup: &Path) -> Option<u32> {
        let mut serials = cgroup.ancestors().filter_map(|dir| self.by_cgroup.get(dir).copied());
        serials.find(|&serial| !self[serial].record.cgroup.is_gone())
    }

    /// The serials of a scope and of those below it, parents first.
    pub fn family(&self, serial: u32) -> Vec<u32> {
        let Some(agent) = self.state(serial) else { return Vec::new() };
        let below = agent
            .subagents
            .iter()
            .filter(|&&it| it != serial && self[it].lineage.contains(&serial));
        let mut family: Vec<u32> = below.copied().chain([serial]).collect();
        family.sort_unstable();
        family
    }

    /// `agent` is given for a scope that is one. Any other's parent must exist.
    pub fn insert(
        &mut self,
        record: ScopeRecord,
        Built { stack, table }: Built,
        agent: Option<Agent>,
        _quotas: [Quota; 2],
    ) -> &mut Scope {
        let (serial, parent) = (record.serial, record.parent().map(|parent| &self[parent]));
        let lineage = parent.iter().flat_map(|it| &it.lineage).copied().chain([serial]).collect();
        let path =
            parent.map(|it| Vec::from_iter(it.path.iter().chain([&record.id]).cloned()).join("/"));
        self.by_cgroup.insert(record.cgroup.path.clone(), serial);
        self.scopes.insert(
            serial,
            Scope {
                record,
                lineage,
                path,
                stack,
                table,
                ports: Ports::default(),
                has_containers: false,
                _quotas,
            },
        );
        match agent {
            Some(agent) => drop(self.agents.insert(serial, agent)),
            None => self.mark_used(serial),
        }
        self.scopes.get_mut(&serial).expect("it was just inserted")
    }

    /// Makes a subagent the most recently used of its agent.
    pub fn mark_used(&mut self, serial: u32) {
        if let Some(agent) = self.state_mut(serial) {
            agent.subagents.retain(|&other| other != serial);
            agent.subagents.push(serial);
        }
    }

    /// Those below it must have been removed.
    pub fn remove(&mut self, serial: u32) -> Option<Scope> {
        self.state_mut(serial)?.subagents.retain(|&other| other != serial);
        self.agents.remove(&serial);
        for (watch, _) in self.watches.extract_if(|_, watched| *watched == serial) {
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
        let scope = self.scopes.remove(&serial)?;
        // A later cgroup of the same name may have taken the entry.
        if self.by_cgroup.get(&scope.record.cgroup.path) == Some(&serial) {
            self.by_cgroup.remove(&scope.record.cgroup.path);
        }
        Some(scope)
    }

    /// Starts to look out for the end of an agent, unless it is attached.
    pub fn watch(&mut self, agent: u32) -> anyhow::Result<()> {
        let record = &self[agent].record;
        if !record.is_attached() {
            let watch =
                inotify::add_watch(&self.inotify, record.cgroup.events_file(), WatchFlags::MODIFY)
                    .context("watching the cgroup; see the sysctl fs.inotify.max_user_watches")?;
            self.watches.insert(watch, agent);
        }
        Ok(())
    }

    /// Tells when [`Self::changed`] has something.
    pub fn changes(&self) -> io::Result<Readiness> {
        Readiness::of(&self.inotify, Interest::READABLE)
    }

    /// The agents that may have ended.
    pub fn changed(&self) -> Vec<u32> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let watches = std::iter::from_fn(|| Some(reader.next().ok()?.wd()));
        watches.filter_map(|watch| self.watches.get(&watch).copied()).collect()
    }

    /// An agent's counts, and how many of those denials events should have told of.
    pub fn denials(&self, agent: u32) -> (Series, u64) {
        let series = self[agent].series();
        let told = self.agents[&agent].told(&series.1);
        (series, told)
    }

    /// Counts a denial that the kernel didn't see.
    pub fn count(&self, serial: u32, op: Op, verdict: Verdict) {
        let Some(scope) = self.get(serial) else { return };
        let index = Tally::index(scope.path.is_some(), op as u8, verdict as u8);
        self[scope.lineage[0]].record.change(ScopeChange::Count(index as u8));
    }

    /// Whether an `override` of a scope's agent lasts.
    pub fn is_overridden(&self, serial: u32) -> bool {
        let agent = self.get(serial).map(|scope| &self[scope.lineage[0]].record);
        agent.is_some_and(|it| it.change(ScopeChange::None).override_left.is_some())
    }

    pub fn set_ports(&mut self, serial: u32, ports: Ports) {
        if let Some(scope) = self.get_mut(serial).filter(|it| it.ports != ports) {
            scope.record.change(ScopeChange::Ports(ports, scope.has_containers));
            scope.ports = ports;
        }
    }

    /// Called when a scope is new or restored, or has a new stack. An attached cgroup may lie in a user
    /// namespace whose way out is no part of the agent, so it gets none.
    pub fn sync_containers(&mut self, serial: u32) {
        let wanted =
            !self.agent_of(serial).record.attached && self[serial].stack.allows_containers();
        if let Some(scope) = self.get_mut(serial).filter(|it| it.has_containers != wanted) {
            scope.record.change(ScopeChange::Ports(scope.ports, wanted));
            scope.has_containers = wanted;
        }
    }
}
