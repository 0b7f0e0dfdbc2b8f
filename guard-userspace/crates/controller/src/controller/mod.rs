//! The only owner of state. Each file adds the methods for one of its jobs.

mod agents;
mod asking;
mod binding;
mod describe;
mod feed;
mod health;
mod library;
mod names;
mod namespaces;
pub mod offline;
mod operate;
mod records;
mod reload;
mod reports;
mod restore;
mod scopes;
mod status;
mod subagents;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyhow::Context as _;
use guard_common::maps::Binding;
use rustix::fs::inotify;
use tokio::sync::Notify;

use self::feed::Feed;
pub use self::feed::Subscription;
use self::library::Library;
use self::namespaces::Namespaces;
use self::records::{AgentRecord, Record};
use crate::approvals::{Approvals, Owner};
use crate::kernel::{Kernel, support};
use guard_policy::{Floor, Stack};
use guard_protocol::config::Config;
use guard_protocol::events::Event;
use guard_sys::mounts::View;
use guard_sys::process::Process;

/// Who is asking, by the kernel's word.
pub struct Caller {
    pub uid: u32,
    pub process: Process,
}

pub struct Options {
    pub config_file: Option<PathBuf>,
    pub debug: bool,
    /// Started by `run`, rather than as the daemon.
    pub transient: bool,
}

/// An agent or a subagent.
struct Scope {
    record: Record,
    /// The serials of the agent and of each subagent down to this one.
    lineage: Vec<u32>,
    /// A subagent's ids from the agent down, joined by `/`.
    path: Option<String>,
    stack: Arc<Stack>,
    binding: Binding,
}

/// What an agent has beyond its scope.
struct Agent {
    view: Arc<View>,
    grants: asking::Grants,
    /// Each with the lineage of the scope that it came from.
    recent: VecDeque<(Vec<u32>, Arc<Event>)>,
    /// The serials of its subagents, least recently entered first.
    subagents: Vec<u32>,
    /// Asks that the kernel counted and an approval settled, so that no event told of them.
    settled: u64,
}

/// An agent's id and record.
pub struct AgentRef<'a> {
    pub id: &'a str,
    pub record: &'a AgentRecord,
}

impl AgentRef<'_> {
    fn owner(&self) -> Owner {
        let workspace = self.record.context.workspace.clone();
        Owner { uid: self.record.user.uid, agent: self.id.to_owned(), workspace }
    }
}

pub struct Controller {
    pub approvals: Approvals,
    /// Signalled when the controller should stop.
    pub stop: Arc<Notify>,
    /// Signalled when its last agent has ended.
    pub emptied: Arc<Notify>,
    config: Config,
    options: Options,
    this: Weak<Mutex<Controller>>,
    kernel: Kernel,
    cgroup_root: PathBuf,
    library: Library,
    floor: Floor,
    /// By serial, so parents come before their subagents.
    scopes: BTreeMap<u32, Scope>,
    agents: HashMap<u32, Agent>,
    by_cgroup: HashMap<PathBuf, u32>,
    last_slot: u32,
    namespaces: Namespaces,
    /// Tells when the cgroup of a run empties. `watches` leads to the agent.
    inotify: OwnedFd,
    watches: HashMap<i32, u32>,
    feed: Feed,
    folds: reports::Folds,
    names: names::Names,
    health: health::Health,
}

#[derive(Clone)]
pub struct Handle(Arc<Mutex<Controller>>);

impl Handle {
    /// Loads the guard or takes it over, finds its agents and proves that it enforces.
    /// It needs a tokio runtime, and the controller's lock.
    pub fn start(config: Config, options: Options) -> anyhow::Result<Self> {
        let cgroup_root = guard_sys::cgroup::root().context("cgroup v2 isn't mounted")?;
        let (library, bad_policies) = Library::load(&config)?;
        bad_policies.iter().for_each(|error| tracing::error!("{error}"));
        records::prepare()?;
        let approvals =
            Approvals::open(guard_protocol::paths::STATE_DIR.as_ref(), config.approvals.clone())?;
        let kernel = Kernel::open(&cgroup_root, options.debug).map_err(|error| {
            // What is wrong with the machine matters, and not the hook that met it first.
            error.downcast_ref::<support::Unfit>().cloned().map_or(error, Into::into)
        })?;
        let inotify =
            inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
        let handle = Self(Arc::new_cyclic(|this| {
            Mutex::new(Controller {
                floor: binding::floor(&config, options.config_file.as_deref()),
                feed: Feed::new(config.log.clone()),
                config,
                approvals,
                stop: Arc::default(),
                emptied: Arc::default(),
                options,
                this: this.clone(),
                kernel,
                cgroup_root,
                library,
                scopes: BTreeMap::new(),
                agents: HashMap::new(),
                by_cgroup: HashMap::new(),
                last_slot: 0,
                namespaces: Namespaces::default(),
                inotify,
                watches: HashMap::new(),
                folds: reports::Folds::default(),
                names: names::Names::default(),
                health: health::Health::default(),
            })
        }));
        handle.lock().restore()?;
        handle.watch_reports()?;
        handle.watch_cgroups()?;
        handle.watch_approvals();
        handle.watch_health();
        Ok(handle)
    }

    pub fn lock(&self) -> MutexGuard<'_, Controller> {
        // After a panic the state may be wrong. The pins keep enforcing, and a restart rebuilds it.
        self.0.lock().unwrap_or_else(|_| std::process::abort())
    }
}

impl Controller {
    /// For tasks that must come back to the controller.
    fn handle(&self) -> Handle {
        Handle(self.this.upgrade().expect("a controller is only used through its handle"))
    }

    /// The agent of a scope that exists.
    pub fn agent_of(&self, serial: u32) -> AgentRef<'_> {
        let record = &self.scopes[&self.scopes[&serial].lineage[0]].record;
        AgentRef { id: &record.id, record: record.agent().expect("a lineage starts with an agent") }
    }

    fn agent_serials(&self) -> Vec<u32> {
        self.agents.keys().copied().collect()
    }

    /// The nearest scope at or above a cgroup.
    fn scope_at(&self, cgroup: &Path) -> Option<u32> {
        let mut serials = cgroup.ancestors().filter_map(|dir| self.by_cgroup.get(dir).copied());
        serials.find(|serial| !self.scopes[serial].record.cgroup.is_gone())
    }

    pub fn scope_of(&self, caller: &Caller) -> anyhow::Result<Option<u32>> {
        let cgroup = caller.process.cgroup(&self.cgroup_root).context("identifying the caller")?;
        Ok(self.scope_at(&cgroup))
    }

    pub fn require_scope(&self, caller: &Caller) -> anyhow::Result<u32> {
        self.scope_of(caller)?.context("this works only inside a guarded agent")
    }

    pub fn is_idle(&self) -> bool {
        self.scopes.is_empty()
    }
}
