//! Joins the approval queue to the kernel: held processes, requests and grants.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use anyhow::Context;
use guard_common::maps::{self, GrantKey};
use guard_common::verdict::{Op, Verdict};
use rustix::process::Signal;
use tokio::io::Interest;

use super::describe::names_of;
use super::{Controller, Handle};
use crate::approvals::{Held, Standing, Subject};
use crate::kernel::{Decoded, Plain, boot_time};
use crate::readiness::Readiness;
use guard_policy::{Grant, GrantTarget, Target};
use guard_protocol::events::{Event, timestamp};
use guard_sys::process::Process;

/// An agent's file and connect approvals as the kernel has them.
#[derive(Default)]
pub struct Grants {
    /// The targets that its tables mark.
    marks: Vec<Grant>,
    last_number: u32,
    /// By the approval's id.
    installed: HashMap<String, GrantKey>,
}

impl Grants {
    pub fn marks(&self) -> Vec<Grant> {
        self.marks.clone()
    }

    /// The number that marks `target`. A new one is never one that an older table has.
    fn mark(&mut self, target: GrantTarget) -> u32 {
        if let Some(mark) = self.marks.iter().find(|mark| mark.target == target) {
            return mark.number;
        }
        self.last_number += 1;
        self.marks.push(Grant { number: self.last_number, target });
        self.last_number
    }
}

/// What the table must mark for an approval. Host names are the resolver's business.
fn grant_for(subject: &Subject) -> Option<(Op, GrantTarget)> {
    match subject {
        Subject::File { op, path } => Some((*op, GrantTarget::Path(path.components().collect()))),
        Subject::Connect { target } => {
            let target = match target.strip_prefix("unix:") {
                Some(name) => match name.strip_prefix('@') {
                    Some(name) => GrantTarget::Abstract(name.into()),
                    None => GrantTarget::Path(name.into()),
                },
                None => GrantTarget::Address(target.parse().ok()?),
            };
            Some((Op::Connect, target))
        }
        Subject::Command(_) => None,
    }
}

/// A time of day on the boot clock, in nanoseconds.
pub fn deadline(expires: Option<SystemTime>) -> u64 {
    let left = expires.map(|time| time.duration_since(SystemTime::now()).unwrap_or_default());
    left.and_then(|left| (boot_time() + left).as_nanos().try_into().ok()).unwrap_or(u64::MAX)
}

impl Controller {
    /// Counts a denial that the kernel didn't see.
    pub(super) fn count(&self, serial: u32, op: Op, verdict: Verdict) {
        let Some(scope) = self.scopes.get(&serial) else { return };
        let slot = self.scopes[&scope.lineage[0]].record.slot;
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
        let (owner, subagent) = (self.agent_of(serial).owner(), event.subagent.clone());
        event.request =
            subject.and_then(|subject| self.approvals.request(owner, subagent, subject));
        if event.request.is_none() {
            event.reason = Some("no request could be queued for it".to_owned());
        }
    }

    /// Has a stopped process wait for its answer.
    pub(super) fn hold(&mut self, report: &Decoded, event: Event) {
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
        let view = &self.agents[&self.scopes[&serial].lineage[0]].view;
        let program = names_of(report, view).into_iter().next().unwrap_or_default();
        let agent = self.agent_of(serial);
        let (owner, held) = (agent.owner(), Held { pid, program, gid: agent.record.user.gid });
        let (approvals, handle) = (self.approvals.clone(), self.handle());
        tokio::spawn(async move {
            let mut told = false;
            let tell = |id: &str| {
                told = true;
                let mut controller = handle.lock();
                controller.publish(serial, Event { request: Some(id.to_owned()), ..event.clone() });
                controller.feed.flush();
            };
            let answer = tokio::select! {
                allowed = approvals.decide(owner, event.subagent.clone(), held, tell) => Some(allowed),
                _ = exit.changed() => None,
            };
            let mut controller = handle.lock();
            let agent = controller.scopes.get(&serial).map(|scope| scope.lineage[0]);
            if let Some(agent) = agent.and_then(|agent| controller.agents.get_mut(&agent)) {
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
        self.feed.flush();
        let _ = process.signal(Signal::KILL);
    }

    pub(super) fn note_grant_used(&self, agent: u32, report: &Decoded) {
        let used = GrantKey { agent, number: report.head.detail as u32, op: report.op as u32 };
        let installed = self.agents[&agent].grants.installed.iter();
        installed.filter(|(_, key)| **key == used).for_each(|(id, _)| self.approvals.consume(id));
    }

    /// Takes from the kernel an agent's grants that `keep` doesn't list.
    fn withdraw_grants(&mut self, agent: u32, keep: &[Standing]) {
        let Some(agent) = self.agents.get_mut(&agent) else { return };
        agent.grants.installed.retain(|id, key| {
            // A missing entry is a once-only approval that was used, even if its report was lost.
            if self.kernel.grants.get(&Plain(*key), 0).is_err() {
                self.approvals.consume(id);
            }
            let kept = keep.iter().any(|standing| standing.id == *id);
            if !kept {
                let _ = self.kernel.grants.remove(&Plain(*key));
            }
            kept
        });
    }

    pub(super) fn drop_grants(&mut self, agent: u32) {
        self.withdraw_grants(agent, &[]);
    }

    /// Makes the kernel's grants for an agent those of its owner's approvals.
    pub(super) fn sync_grants(&mut self, agent: u32) -> anyhow::Result<()> {
        let standing = self.approvals.standing(&self.agent_of(agent).owner());
        self.withdraw_grants(agent, &standing);
        let wanted: Vec<_> =
            standing.iter().filter_map(|it| Some((it, grant_for(&it.subject)?))).collect();
        let grants = &mut self.agents.get_mut(&agent).context("the agent has ended")?.grants;
        let before = grants.marks();
        grants.marks.retain(|mark| wanted.iter().any(|(_, (_, target))| *target == mark.target));
        for (standing, (op, target)) in wanted {
            let key = GrantKey { agent, number: grants.mark(target), op: op as u32 };
            if !grants.installed.contains_key(&standing.id) {
                let grant =
                    maps::Grant { expires: deadline(standing.expires), once: standing.once.into() };
                self.kernel
                    .grants
                    .insert(Plain(key), Plain(grant), 0)
                    .context("installing an approval")?;
                grants.installed.insert(standing.id.clone(), key);
            }
        }
        if grants.marks == before { Ok(()) } else { self.rebind(agent) }
    }

    fn sync_approvals(&mut self) {
        let serials: Vec<u32> = self.scopes.keys().copied().collect();
        for serial in serials {
            let grants =
                if self.agents.contains_key(&serial) { self.sync_grants(serial) } else { Ok(()) };
            if let Err(error) = grants.and(self.sync_names(serial)) {
                tracing::error!(
                    "an approval for {} has no effect: {error:#}",
                    self.agent_of(serial).id
                );
            }
        }
    }
}

impl Handle {
    pub(super) fn watch_approvals(&self) {
        let (approvals, handle) = (self.lock().approvals.clone(), self.clone());
        let mut changes = approvals.changes();
        tokio::spawn(async move {
            loop {
                let version = *changes.borrow_and_update();
                handle.lock().sync_approvals();
                approvals.applied(version);
                if changes.changed().await.is_err() {
                    return;
                }
            }
        });
    }
}
