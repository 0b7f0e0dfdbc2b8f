//! From a scope's policies to the table that the kernel judges it by.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use guard_common::maps::Binding;
use guard_common::verdict::{AGENT_LAYER, CEILING, Layers, with_floor};

use super::records::{Record, Role};
use super::{Agent, Controller};
use crate::events::log_files;
use guard_policy::{Floor, Resolved, Stack, compile, digest};
use guard_protocol::config::Config;
use guard_protocol::paths;
use guard_sys::memory::release_memory;
use guard_sys::mounts::View;

/// `path` with the symlinks resolved in the part of it that exists.
fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => real(parent).join(name),
        _ => path.to_owned(),
    })
}

fn all_real(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<PathBuf> {
    paths.into_iter().map(|path| real(path.as_ref())).collect()
}

/// With these closed, glibc falls back to DNS, where host name rules apply.
fn resolver_sockets() -> Vec<PathBuf> {
    all_real(["/run/nscd/socket", "/run/systemd/resolve/io.systemd.Resolve"])
}

/// The guard's own files and sockets.
pub fn floor(config: &Config, config_file: Option<&Path>) -> Floor {
    use paths::{CONFIG, CONFIG_DIR, LOG_DIR, PINS, RUN_DIR, STATE_DIR};
    let own = [CONFIG_DIR, CONFIG, RUN_DIR, STATE_DIR, LOG_DIR, PINS];
    let configured = log_files(&config.log).chain([config.policy_dir.clone()]);
    // glibc asks these about users and groups, and falls back to the files.
    let user_databases = ["DynamicUser", "Multiplexer", "Home", "Machine"]
        .map(|name| format!("/run/systemd/userdb/io.systemd.{name}"));
    Floor {
        unwritable: [all_real(own), all_real(configured), all_real(config_file)].concat(),
        unreadable: [all_real(config.approvals.secret_files()), all_real([paths::RECORDS])]
            .concat(),
        closed_sockets: all_real([paths::CONTROL_SOCKET]),
        open_sockets: all_real([paths::AGENT_SOCKET]),
        quiet_sockets: [resolver_sockets(), all_real(user_databases)].concat(),
        runnable: Vec::new(),
    }
}

fn push_layer(stack: &mut Stack, policy: Arc<Resolved>, audit: bool) -> anyhow::Result<()> {
    let bit = AGENT_LAYER + stack.layers.len();
    ensure!(bit < Layers::BITS as usize, "too many policies are nested");
    if !audit && !policy.audits() {
        stack.enforcing = with_floor(stack.enforcing | 1 << bit);
    }
    stack.floor.unwritable.extend_from_slice(policy.files());
    stack.layers.push(policy);
    Ok(())
}

/// The layers of a scope, on top of `below`: its parent's stack, or for an agent the bare floor.
pub fn stack(record: &Record, mut below: Stack) -> anyhow::Result<Stack> {
    let has_names = |stack: &Stack| stack.policies().any(|(_, policy)| policy.has_host_rules());
    let had_names = has_names(&below);
    match &record.role {
        Role::Agent(agent) => {
            if let Some(ceiling) = &agent.ceiling {
                below.enforcing = with_floor(if ceiling.audits() { 0 } else { CEILING });
                below.floor.unwritable.extend_from_slice(ceiling.files());
            }
            below.ceiling = agent.ceiling.clone();
            below.floor.unwritable.extend(agent.events.clone());
            below.floor.runnable.extend(agent.program.clone());
        }
        Role::Subagent { kind, .. } => {
            // A type that no policy lists is only a label; one already applied adds nothing.
            let typed = kind.as_deref().and_then(|kind| below.subagent(kind)).cloned();
            if let Some(policy) = typed.map(Arc::new).filter(|it| !below.layers[1..].contains(it)) {
                push_layer(&mut below, policy, false)?;
            }
        }
    }
    if let Some(layer) = &record.layer {
        push_layer(&mut below, layer.policy.clone(), layer.audit)?;
    }
    if has_names(&below) && !had_names {
        below.floor.closed_sockets.extend(resolver_sockets());
    }
    Ok(below)
}

/// A scope's next table, not yet in force.
pub struct Prepared {
    pub record: Record,
    stack: Arc<Stack>,
    binding: Binding,
}

impl Controller {
    /// What lies below an agent's own layers.
    pub(super) fn base(&self, agent: &Agent) -> Stack {
        Stack { floor: self.floor.clone(), grants: agent.grants.marks(), ..Stack::default() }
    }

    /// Takes one use of the table for `stack`, compiling it only if the kernel doesn't have it.
    pub(super) fn table(&mut self, stack: &Stack, view: &View) -> anyhow::Result<Binding> {
        let inputs = digest(&(view.digest, stack));
        match self.kernel.tables.reuse(&inputs, stack.enforcing) {
            Some(binding) => Ok(binding),
            None => {
                let cells = compile(stack, &view.filesystems)?;
                let binding = self.kernel.tables.acquire(inputs, &cells, stack.enforcing);
                drop(cells);
                release_memory();
                binding
            }
        }
    }

    /// Compiles tables for `records`, which hold whole agents with parents first. Nothing changes
    /// for the scopes yet, and after an error nothing is left over.
    pub(super) fn prepare(&mut self, records: Vec<Record>) -> anyhow::Result<Vec<Prepared>> {
        let mut all: Vec<Prepared> = Vec::new();
        for record in records {
            let agent = &self.agents[&self.scopes[&record.serial].lineage[0]];
            let parent = all.iter().rfind(|it| Some(it.record.serial) == record.parent());
            let below = parent.map_or_else(|| self.base(agent), |it| (*it.stack).clone());
            let view = agent.view.clone();
            let compiled = stack(&record, below).and_then(|it| Ok((self.table(&it, &view)?, it)));
            match compiled.with_context(|| format!("for agent {}", self.agent_of(record.serial).id))
            {
                Ok((binding, stack)) => all.push(Prepared { record, stack: stack.into(), binding }),
                Err(error) => {
                    all.iter().for_each(|it| self.kernel.tables.release(it.binding));
                    return Err(error);
                }
            }
        }
        Ok(all)
    }

    /// Switches each scope to its new table, in one step for each.
    pub(super) fn commit(&mut self, all: Vec<Prepared>) -> anyhow::Result<()> {
        let mut result = Ok(());
        for Prepared { record, stack, binding } in all {
            let (serial, slot) = (record.serial, record.slot);
            let scope = self.scopes.get_mut(&serial).context("a scope went missing")?;
            let old = std::mem::replace(&mut scope.binding, binding);
            (scope.record, scope.stack) = (record, stack);
            // The resolver comes first, or new host name rules would not hold for a moment.
            result = result.and(self.sync_names(serial));
            self.kernel.scopes.bind(slot, binding);
            self.kernel.tables.release(old);
        }
        result
    }

    /// The records of an agent and its subagents, parents first.
    pub(super) fn family(&self, agent: u32) -> Vec<Record> {
        let mut serials = self.agents[&agent].subagents.clone();
        serials.push(agent);
        serials.sort_unstable();
        serials.iter().map(|serial| self.scopes[serial].record.clone()).collect()
    }

    /// Compiles an agent's tables again, after its mounts or approvals have changed.
    pub(super) fn rebind(&mut self, agent: u32) -> anyhow::Result<()> {
        let prepared = self.prepare(self.family(agent))?;
        self.commit(prepared)
    }
}
