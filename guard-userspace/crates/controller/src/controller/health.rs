//! Whether the guard enforces, and the figures for /metrics.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use guard_common::limits::MAX_SCOPES;
use guard_common::maps::{Scope, Tally};
use rustix::fs::{Mode, OFlags};

use super::{Controller, Handle};
use crate::kernel;
use crate::metrics::Figures;
use guard_policy::{Context, Stack, load_text};
use guard_sys::cgroup::Cgroup;
use guard_sys::process;

/// How long the series of an ended agent stay, so that a scrape or two see their last values.
const SERIES_LIFE: Duration = Duration::from_secs(120);
/// How often the controller looks at what sends no notice of a change.
const ROUND: Duration = Duration::from_secs(5);

type Counts = [u64; Tally::COUNTERS];

#[derive(Default)]
pub struct Health {
    reloads: u64,
    failed_reloads: u64,
    /// By agent and policy: the counts of ended agents, and when the last one ended.
    ended: HashMap<(String, String), (Counts, Instant)>,
    lost: bool,
}

impl Health {
    pub fn count_reload(&mut self, succeeded: bool) {
        *if succeeded { &mut self.reloads } else { &mut self.failed_reloads } += 1;
    }
}

fn add(sum: &mut Counts, counts: &Counts) {
    sum.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
}

/// Has a child enter `cgroup` and list the root directory. Returns how that failed.
fn try_reading(cgroup: &Cgroup) -> anyhow::Result<Option<i32>> {
    let members = std::fs::File::options().write(true).open(cgroup.path.join("cgroup.procs"))?;
    let attempt = move || {
        rustix::io::write(&members, b"0").map_err(|_| io::Error::from_raw_os_error(libc::ESRCH))?;
        rustix::fs::open(c"/", OFlags::RDONLY, Mode::empty())?;
        Err(io::Error::from_raw_os_error(libc::ECANCELED))
    };
    let mut child = Command::new("/");
    // SAFETY: the closure makes only system calls. It always fails, so nothing is ever run.
    Ok(unsafe { child.pre_exec(attempt) }.status().err().and_then(|it| it.raw_os_error()))
}

impl Controller {
    /// Provokes a real denial, in a scope whose policy allows nothing.
    pub fn prove(&mut self) -> anyhow::Result<()> {
        let context = Context { home: "/".into(), ..Context::default() };
        let policy =
            load_text("probe", "version = 1", &self.config.policy_dir)?.resolve(&context)?;
        // One that a crash left behind is used again.
        let cgroup = Cgroup::create(self.own_cgroups().join("probe"))?;
        let stale =
            self.kernel.scopes.used_slots().find(|&it| self.kernel.scopes.guards(it, cgroup.id));
        stale.into_iter().for_each(|slot| self.kernel.scopes.remove(slot));
        let (slot, view) = (self.free_slot()?, self.view_of(&[]));
        let binding = self.table(&Stack::of(policy), &view)?;
        let scope = Scope { cgroup_id: cgroup.id, binding, agent_slot: slot, ..Scope::default() };
        let result =
            self.kernel.scopes.insert(slot, scope, true).and_then(|()| try_reading(&cgroup));
        let counted: u64 = self.kernel.scopes.tallies(slot).iter().sum();
        self.kernel.scopes.remove(slot);
        self.kernel.tables.release(binding);
        let _ = cgroup.remove();
        match result.context("testing the guard")? {
            Some(libc::EACCES) if counted > 0 => Ok(()),
            Some(libc::ESRCH) => bail!("no process can be moved into {}", cgroup.path.display()),
            _ => bail!("the guard's programs are attached, but a forbidden read was not denied"),
        }
    }

    pub fn speed(&self) -> anyhow::Result<String> {
        self.kernel.speed()
    }

    pub(super) fn require_enforcing(&self) -> anyhow::Result<()> {
        ensure!(kernel::is_active(), "the guard's programs no longer run; restart the daemon");
        ensure!(
            self.kernel.pins.are_intact(),
            "the guard's pins in {} are gone, so enforcement would end with the daemon; \
             `sudo agent-guard reload` repairs them",
            guard_protocol::paths::PINS
        );
        Ok(())
    }

    pub fn is_enforcing(&mut self) -> bool {
        let mut records = self.scopes.values().map(|scope| &scope.record);
        let loose = records.find(|it| !self.kernel.scopes.guards(it.slot, it.cgroup.id));
        let result = self.require_enforcing().and_then(|()| match loose {
            Some(record) => {
                bail!("{} is missing from the kernel's maps; restart the daemon", record.id)
            }
            None => Ok(()),
        });
        if let Err(error) = &result
            && !self.health.lost
        {
            tracing::error!("enforcement is lost: {error}");
        }
        self.health.lost = result.is_err();
        result.is_ok()
    }

    fn series(&self, agent: u32) -> ((String, String), Counts) {
        let scope = &self.scopes[&agent];
        let labels = (scope.record.id.clone(), scope.stack.layers[0].name().to_owned());
        (labels, self.kernel.scopes.tallies(scope.record.slot))
    }

    /// Keeps an ending agent's counts, so that no counter falls while its id is in use.
    pub(super) fn keep_counts(&mut self, agent: u32) {
        let (labels, counts) = self.series(agent);
        let ended = &mut self.health.ended;
        if counts.iter().all(|&count| count == 0) && !ended.contains_key(&labels) {
            return;
        }
        if ended.len() >= MAX_SCOPES as usize
            && let Some(oldest) = ended.iter().min_by_key(|(_, (_, at))| *at).map(|it| it.0.clone())
        {
            ended.remove(&oldest);
        }
        let (sum, at) = ended.entry(labels).or_insert(([0; _], Instant::now()));
        add(sum, &counts);
        *at = Instant::now();
    }

    pub fn figures(&mut self) -> Figures {
        self.reap_all();
        let mut denials: BTreeMap<(String, String), Counts> = BTreeMap::new();
        for (labels, counts) in self.agents.keys().map(|&agent| self.series(agent)) {
            add(denials.entry(labels).or_insert([0; _]), &counts);
        }
        let ended = &mut self.health.ended;
        ended.retain(|labels, (_, at)| at.elapsed() < SERIES_LIFE || denials.contains_key(labels));
        for (labels, (counts, _)) in ended {
            add(denials.entry(labels.clone()).or_insert([0; _]), counts);
        }
        let guarded = |pid| {
            process::cgroup_of(pid, &self.cgroup_root)
                .map_or(true, |it| self.scope_at(&it).is_some())
        };
        Figures {
            denials,
            unguarded: crate::coverage::unguarded_agents(guarded),
            agents: self.agents.len(),
            events_lost: self.kernel.scopes.lost_reports(),
            log_errors: self.feed.log_errors(),
            reloads: self.health.reloads,
            failed_reloads: self.health.failed_reloads,
            approvals_pending: self.approvals.pending_count(),
            policies: self.library.hashes(),
            enforcing: self.is_enforcing(),
        }
    }

    fn make_round(&mut self) {
        self.feed.expire();
        if !self.is_idle() {
            self.reap_all();
            self.refresh_all_mounts();
            self.is_enforcing();
        }
    }
}

impl Handle {
    pub(super) fn watch_health(&self) {
        let handle = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(ROUND).await;
                handle.lock().make_round();
            }
        });
    }
}
