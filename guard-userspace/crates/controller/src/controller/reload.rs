//! `reload`: root's policies are read again and applied to running agents, all or none.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, bail};

use super::library::Library;
use super::records::{Record, Role};
use super::{Controller, binding};
use guard_protocol::config::Config;

impl Controller {
    /// Returns the number of agents.
    pub fn reload(&mut self) -> anyhow::Result<usize> {
        let result = self.kernel.pins.repair().and_then(|()| self.reload_policies());
        self.health.count_reload(result.is_ok());
        match &result {
            Ok(()) => tracing::info!("reloaded the policies"),
            Err(error) => tracing::error!("reload failed: {error:#}"),
        }
        result.context("reload failed; the last good policies stay in force")?;
        Ok(self.agents.len())
    }

    fn reload_policies(&mut self) -> anyhow::Result<()> {
        // The listeners and the log stay as they were at the start, and so does their protection.
        let Config { policy_dir, ceiling, .. } = Config::load(self.options.config_file.as_deref())?;
        let config = Config { policy_dir, ceiling, ..self.config.clone() };
        let (mut library, errors) = Library::load(&config)?;
        if !errors.is_empty() {
            bail!(errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"));
        }
        self.reap_all();
        self.refresh_all_mounts();
        let floor = binding::floor(&config, self.options.config_file.as_deref());
        let old_floor = std::mem::replace(&mut self.floor, floor);
        let applied = self.renewed(&mut library).and_then(|records| self.replace(records));
        match applied {
            Ok(()) => (self.config, self.library) = (config, library),
            Err(_) => self.floor = old_floor,
        }
        applied
    }

    /// Every scope's record, with root's policies as `library` has them.
    pub(super) fn renewed(&self, library: &mut Library) -> anyhow::Result<Vec<Record>> {
        let mut parsed = HashMap::new();
        let mut renew = |mut record: Record| -> anyhow::Result<Record> {
            let agent = self.agent_of(record.serial).record;
            if let Some(layer) = &mut record.layer
                && let Some(source) = &layer.source
            {
                let policy = match parsed.entry(source.clone()) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => entry.insert(library.get(source, &mut Vec::new())?),
                };
                layer.policy = library.resolve(policy, &agent.user, &agent.context)?;
            }
            if let Role::Agent(own) = &mut record.role {
                own.ceiling = library.ceiling(&agent.user, &agent.context)?;
            }
            Ok(record)
        };
        let renew_named = |scope: &super::Scope| {
            let id = self.agent_of(scope.record.serial).id;
            renew(scope.record.clone()).with_context(|| format!("for agent {id}"))
        };
        self.scopes.values().map(renew_named).collect()
    }

    /// Gives scopes new records. Every table is built before the first one is switched.
    pub(super) fn replace(&mut self, records: Vec<Record>) -> anyhow::Result<()> {
        // Queued reports must be explained by the rules that caused them.
        self.catch_up();
        let prepared = self.prepare(records)?;
        let saved = prepared.iter().try_for_each(|it| it.record.save());
        self.commit(prepared).and(saved)
    }
}
