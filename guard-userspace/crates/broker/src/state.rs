//! The broker's owners of state, side by side. None of them calls back: what takes several is a
//! function in `operations`.
//!
//! A function that takes the [`State`] runs under its one lock, and waits for nothing but the
//! enforcer's quick replies. One that takes the [`Broker`] may wait for workers and threads without
//! that lock, so it checks afterwards that what it saw still holds.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock};

use anyhow::Context as _;
use guard_enforcer::requests::{Options, Slot};
use guard_protocol::config::Config;
use guard_protocol::paths::STATE_DIR;
use tokio::sync::Notify;

use crate::activity::Activity;
use crate::approvals::{Approvals, Sessions};
use crate::counters::Counters;
use crate::events::{EventBus, Histories, Log, Trail};
use crate::gateways::Gateways;
use crate::mounts::Mounts;
use crate::names::HostNames;
use crate::pacing::Pacer;
use crate::policies::Policies;
use crate::reports::Reports;
use crate::reviews::Reviews;
use crate::scopes::Scopes;
use crate::shares::Shares;
use crate::supervisor::Supervisor;
use crate::sync::UserSemaphore;
use crate::tables::{Lease, Tables};
use crate::terminals::Terminals;

/// The owners that need no lock, or have their own. It lasts as long as the process: dropping it
/// would give up the tables of agents that outlive that.
pub struct Broker {
    /// As it was at the start. `reload` takes only the policies' keys from the file.
    pub config: Config,
    pub options: Options,
    /// Where cgroup v2 is mounted.
    pub cgroups: PathBuf,
    pub policies: Policies,
    pub tables: Tables,
    pub approvals: Approvals,
    pub trail: Trail,
    pub sessions: Sessions,
    pub histories: Histories,
    pub supervisor: Supervisor,
    pub shares: Shares,
    pub pacer: Pacer,
    /// For threads that read cgroups or /proc, or write a long answer.
    pub readers: UserSemaphore,
    /// For the thread that may hang on any process's /proc.
    pub scans: UserSemaphore,
    /// Signalled when the broker should stop.
    pub stop: Notify,
    /// Signalled when its last agent has ended.
    pub emptied: Notify,
    state: OnceLock<Mutex<State>>,
}

pub struct State {
    pub broker: &'static Broker,
    pub scopes: Scopes,
    pub mounts: Mounts,
    pub reports: Reports,
    pub events: EventBus,
    pub activity: Activity,
    pub names: HostNames,
    pub gateways: Gateways,
    pub reviews: Reviews,
    pub terminals: Terminals,
    pub counters: Counters,
}

impl Broker {
    /// Also gives a lease on the table of each slot that an earlier broker left.
    pub fn new(
        config: Config,
        options: Options,
        slots: &[Slot],
    ) -> anyhow::Result<(&'static Self, Vec<Lease>)> {
        let cgroups = guard_sys::cgroup::root().context("cgroup v2 isn't mounted")?;
        let shares = Shares::new(config.shares.clone());
        let (tables, leases) = Tables::open(shares.clone(), slots.iter().map(|it| it.binding));
        let trail = Trail::new(Log::sparing(config.trail.clone(), config.shares.log_bytes));
        let broker: &Self = Box::leak(Box::new(Self {
            policies: Policies::load(
                &config,
                options.config_file.as_ref().map(AsRef::as_ref),
                &shares,
            )?,
            tables,
            approvals: Approvals::open(STATE_DIR.as_ref(), config.approvals.clone(), trail.clone()),
            trail,
            sessions: Sessions::default(),
            histories: Histories::default(),
            supervisor: Supervisor::default(),
            shares,
            pacer: Pacer::default(),
            readers: UserSemaphore::new(2),
            scans: UserSemaphore::new(1),
            stop: Notify::new(),
            emptied: Notify::new(),
            state: OnceLock::new(),
            config,
            options,
            cgroups,
        }));
        let config = &broker.config;
        let state = State {
            broker,
            scopes: Scopes::new(broker.cgroups.clone())?,
            mounts: Mounts::open()?,
            reports: Reports::default(),
            events: EventBus::new(Log::sparing(config.log.clone(), config.shares.log_bytes)),
            activity: Activity::default(),
            names: HostNames::default(),
            gateways: Gateways::new(config, broker.shares.clone())?,
            reviews: Reviews::default(),
            terminals: Terminals::default(),
            counters: Counters::default(),
        };
        broker.state.get_or_init(|| state.into());
        Ok((broker, leases))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        // After a panic the state may be wrong. The pins keep enforcing, and a restart rebuilds it.
        self.state.wait().lock().unwrap_or_else(|_| std::process::abort())
    }
}
