//! Gives each scope with host name rules its resolver.

use super::Controller;
use crate::events::Event;
use crate::kernel::Decoded;
use crate::policy::Target;

#[derive(Default)]
pub struct Names {}

impl Controller {
    /// Called when a scope is new or restored, has a new stack, or its approvals have changed.
    pub(super) fn sync_names(&mut self, serial: u32) -> anyhow::Result<()> {
        let _ = &self.names;
        let by_name = self.scopes[&serial].stack.policies().any(|(_, it)| it.has_host_rules());
        anyhow::ensure!(!by_name, "this build can't enforce host name rules");
        Ok(())
    }

    /// Called just before a scope is removed.
    pub(super) fn forget_names(&mut self, _serial: u32) {}

    /// Called for each new event, before an asked one becomes a request for `event.target`.
    pub(super) fn name_host(
        &self,
        _report: &Decoded,
        _target: Option<&Target>,
        _event: &mut Event,
    ) {
    }
}
