//! Joins the approval queue to the kernel: held processes, requests and grants.

use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use guard_common::maps::GrantKey;
use guard_common::verdict::{Op, Verdict};
use guard_policy::Target;
use guard_protocol::events::{Event, timestamp};
use guard_sys::mounts::View;
use guard_sys::process::Process;
use rustix::process::Signal;
use tokio::io::Interest;

use super::{Controller, Handle};
use crate::approvals::{Held, Subject};
use crate::kernel::Decoded;
use crate::readiness::Readiness;
use crate::reports::describe::names_of;

impl Controller {
    /// Counts a denial that the kernel didn't see.
    pub(super) fn count(&self, serial: u32, op: Op, verdict: Verdict) {
        let Some(scope) = self.scopes.get(serial) else { return };
        let slot = self.scopes[scope.lineage[0]].record.slot;
        self.kernel.scopes.tally(slot, scope.path.is_some(), op, verdict).fetch_add(1, Relaxed);
    }

    /// Queues the request for an asked file or connect operation, and notes it in its event.
    pub(super) fn leave_request(
        &self,
        serial: u32,
        op: Op,
        target: Option<Target>,
        event: &mut Event,
    ) {
        let subject = match target {
            Some(Target::Path { names, directory }) => names.into_iter().next().map(|path| {
                Subject::File { op, path: if directory { path.join("") } else { path } }
            }),
            Some(_) => Some(Subject::Connect { target: event.target.clone() }),
            None => None,
        };
        let (owner, subagent) = (self.scopes.agent_of(serial).owner(), event.subagent.clone());
        event.request =
            subject.and_then(|subject| self.shared.approvals.request(owner, subagent, subject));
        if event.request.is_none() {
            event.reason = Some("no request could be queued for it".to_owned());
        }
    }

    /// Has a stopped process wait for its answer.
    pub(super) fn hold(&mut self, report: &Decoded, view: &View, event: Event) {
        let (serial, pid, op) = (report.head.scope, report.head.pid, report.op);
        // The entry in `HELD` shows that the pid still means the process that was reported.
        let is_held = |_: &Process| {
            self.kernel.held.get(&pid, 0).is_ok_and(|it| it.0.scope == u64::from(serial))
        };
        let process = Process::open(pid).ok().filter(is_held);
        let Some((exit, process)) =
            process.and_then(|it| Some((Readiness::of(&it, Interest::READABLE).ok()?, it)))
        else {
            return self.publish(serial, event);
        };
        let program = names_of(report, view).into_iter().next().unwrap_or_default();
        let agent = self.scopes.agent_of(serial);
        let (owner, held) = (agent.owner(), Held { pid, program, gid: agent.record.user.gid });
        let (approvals, handle) = (self.shared.approvals.clone(), self.handle());
        tokio::spawn(async move {
            let mut told = false;
            let tell = |id: &str| {
                told = true;
                let mut controller = handle.lock();
                controller.publish(serial, Event { request: Some(id.to_owned()), ..event.clone() });
                controller.events.flush();
            };
            let answer = tokio::select! {
                allowed = approvals.decide(owner, event.subagent.clone(), held, tell) => Some(allowed),
                _ = exit.changed() => None,
            };
            let mut controller = handle.lock();
            if let Some(agent) = controller.scopes.state_mut(serial) {
                agent.settled += u64::from(!told);
            }
            if let Some(allowed) = answer {
                controller.release(&process, allowed, (serial, op, event));
            }
        });
    }

    fn release(&mut self, process: &Process, allowed: bool, (serial, op, asked): (u32, Op, Event)) {
        if allowed && process.is_alive() && self.kernel.held.remove(&process.pid()).is_ok() {
            let _ = process.signal(Signal::CONT);
            return;
        }
        self.count(serial, op, Verdict::Deny);
        let (time, verdict) = (timestamp(SystemTime::now()), Verdict::Deny.name().to_owned());
        let reason = Some("nobody approved it".to_owned());
        self.publish(serial, Event { time, verdict, reason, ..asked });
        self.events.flush();
        let _ = process.signal(Signal::KILL);
    }

    pub(super) fn note_grant_used(&self, agent: u32, report: &Decoded) {
        let used = GrantKey { agent, number: report.head.detail as u32, op: report.op as u32 };
        let behind =
            self.scopes.state(agent).into_iter().flat_map(|it| it.grants.approvals_behind(used));
        behind.for_each(|id| self.shared.approvals.consume(id));
    }

    pub(super) fn drop_grants(&mut self, agent: u32) {
        if let Some(state) = self.scopes.state_mut(agent) {
            // Only installing can fail.
            let _ = state.grants.sync(agent, &[], &mut self.kernel.grants, &self.shared.approvals);
        }
    }

    /// Makes the kernel's grants for an agent those of its owner's approvals. What was taken back
    /// ends at once, and what is new counts when the agent's tables mark it.
    pub(super) fn sync_grants(&mut self, agent: u32) -> anyhow::Result<()> {
        let (owner, approvals) = (self.scopes.agent_of(agent).owner(), &self.shared.approvals);
        let Some(state) = self.scopes.state_mut(agent) else { return Ok(()) };
        let active = approvals.active(&owner);
        let synced = state.grants.sync(agent, &active, &mut self.kernel.grants, approvals);
        state.installing = (!matches!(synced, Ok(true))).then(|| approvals.installing(owner));
        if state.grants.marks.updated(&active).list != state.grants.marks.list {
            self.schedule_rebuild(agent);
        }
        synced.map(drop)
    }

    fn sync_approvals(&mut self, agent: u32) {
        let family = self.scopes.family(agent);
        if family.is_empty() {
            return;
        }
        let grants = self.sync_grants(agent);
        if let Err(error) =
            family.into_iter().fold(grants, |result, it| result.and(self.sync_names(it)))
        {
            tracing::error!(
                "an approval for {} has no effect yet: {error:#}",
                self.scopes.agent_of(agent).id
            );
            self.schedule_rebuild(agent);
        }
    }
}

impl Handle {
    pub(super) fn watch_approvals(&self) {
        let (approvals, handle) = (self.shared.approvals.clone(), self.clone());
        let mut changes = approvals.changes();
        tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                let (version, agents) =
                    (*changes.borrow_and_update(), handle.lock().scopes.agent_serials());
                for agent in agents {
                    handle.lock().sync_approvals(agent);
                    tokio::task::yield_now().await;
                }
                approvals.applied(version);
            }
        });
    }
}
