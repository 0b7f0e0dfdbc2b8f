//! What the daemon would add to a policy on this machine, worked out without the daemon.

use std::path::Path;

use crate::cli::survey::Survey;
use anyhow::{Context as _, Result};
use guard_broker::mounts::{self, Namespace, View};
use guard_common::table::fs_key::{FIRST_DYNAMIC, FOLDS_CASE};
use guard_harness::machine::{OsSystem, within};
use guard_policy::text::printable;
use guard_policy::{Context, Filesystem, Floor, Parsed, Resolved, Stack, compile, load, personal};
use guard_protocol::config::Config;
use guard_sys::process::Process;

/// The daemon's settings. A fault in them doesn't keep anybody from looking at a policy.
pub fn settings() -> Config {
    Config::load(None, &OsSystem).unwrap_or_else(|error| {
        eprintln!("warning: using the default settings: {}", printable(&format!("{error:#}")));
        Config::default()
    })
}

/// The mounts that an agent started here would have.
fn own_filesystems() -> Result<Vec<Filesystem>> {
    const MAY_FOLD_CASE: [&str; 5] = ["bcachefs", "ext4", "f2fs", "overlay", "tmpfs"];
    let own = Process::open(std::process::id()).and_then(|it| mounts::of(&it));
    let (mut namespace, _) = Namespace::new(own.context("opening mountinfo")?);
    let key_of = |device: u32| (device.saturating_add(FIRST_DYNAMIC), false);
    namespace.refresh(|devices| Ok(devices.into_iter().map(key_of).collect()))?;
    let mut filesystems = View::of([&namespace]).filesystems;
    // Only the loaded guard knows which of these have directories that can ignore case.
    for filesystem in filesystems.iter_mut().filter(|it| MAY_FOLD_CASE.contains(&&*it.kind)) {
        if Survey::of(&filesystem.mounts[0].point).is_some_and(|survey| survey.folds_case) {
            filesystem.key |= FOLDS_CASE;
        }
    }
    Ok(filesystems)
}

/// The floor, the ceiling and the mounts. Each adds to a table, so a policy that is near the limit
/// may compile without them and not with them.
pub struct Machine {
    pub config: Config,
    floor: Floor,
    ceiling: Option<Parsed>,
    pub filesystems: Vec<Filesystem>,
}

impl Machine {
    pub fn new(config: Config, file: Option<&Path>, ceiling: Option<Parsed>) -> Result<Self> {
        Ok(Self {
            floor: guard_broker::floor(&config, file),
            config,
            ceiling,
            filesystems: own_filesystems()?,
        })
    }

    /// This machine. A ceiling that doesn't load is only a warning, since root may keep it unreadable.
    pub fn as_configured() -> Result<Self> {
        let config = settings();
        let ceiling = config.ceiling(&OsSystem).and_then(|spec| {
            let warn = |error: &_| {
                eprintln!("warning: the ceiling is left out, so a run may get less: {error}");
            };
            load(spec, &config.policy_dir, &OsSystem).inspect_err(warn).ok()
        });
        Self::new(config, None, ceiling)
    }

    /// Fails as `run` would, if the ceiling lets no agent work there.
    pub fn admit(&self, context: &Context) -> Result<()> {
        let enforced = self.ceiling.iter().find(|it| !it.audits());
        let admitted = enforced.map_or(Ok(()), |it| it.admits(context, &OsSystem));
        admitted.context("under the administrator's ceiling")
    }

    pub fn resolve(&self, parsed: &Parsed, context: &Context) -> Result<Resolved> {
        let (parsed, context) = (parsed.clone(), context.clone());
        Ok(within(self.config.shares.resolve_time, move || parsed.resolve(&context, &OsSystem))??)
    }

    /// The stack that `run` would give an agent.
    pub fn stack(&self, policy: Resolved, context: &Context) -> Result<Stack> {
        let resolve = |it: &Parsed| self.resolve(&it.clone().into_ceiling(), context);
        let ceiling = self.ceiling.as_ref().map(resolve).transpose();
        let ceiling = ceiling.context("under the administrator's ceiling")?.map(Into::into);
        let mut floor = self.floor.clone();
        floor.unwritable.push(context.home.join(personal::DIRECTORY));
        guard_broker::first_stack(floor, ceiling, policy.into())
    }

    /// Compiles the tables that `run` would, for the agent and each type of subagent. Returns the
    /// size of the agent's.
    pub fn compile(&self, policy: &Resolved, context: &Context) -> Result<usize> {
        let stack = self.stack(policy.clone(), context)?;
        let bytes = size_of_val(&compile(&stack, &self.filesystems)?[..]);
        for (_, subagent) in policy.subagents() {
            let mut nested = stack.clone();
            nested.layers.push(subagent.clone().into());
            compile(&nested, &self.filesystems)?;
        }
        Ok(bytes)
    }
}
