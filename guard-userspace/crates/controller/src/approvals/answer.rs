//! Carries out a person's answer, whichever front end it came through.

use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use guard_protocol::approvals::{Answer, Outcome, Summary};

use super::limits::{APPLY_WAIT, APPROVALS_PER_USER, MAX_DURATION, ONCE_LIFE};
use super::listing::summarise;
use super::store::Approval;
use super::subject::may_manage;
use super::{Approvals, Disk, Owner, State, Subject, lock, timestamp};
use guard_policy::text::printable;

/// Who answers.
pub(super) struct Person {
    /// Whose requests they may answer; root may answer all.
    pub uid: u32,
    /// For the log: `terminal:UID`, `web:UID` or `telegram:USER`.
    pub name: String,
}

/// What an answer changed.
struct Change {
    summary: Summary,
    expires: Option<SystemTime>,
    /// The version of the active approvals that the kernel needs.
    version: u64,
    /// Whose tables must mark a new approval.
    allowed: Option<Owner>,
}

impl Approvals {
    /// Returns once the answer is on disk and in the kernel, so that a retry meets it.
    pub(super) async fn answer(
        &self,
        person: Person,
        id: &str,
        answer: Answer,
    ) -> anyhow::Result<Outcome> {
        let (this, id) = (self.clone(), id.to_owned());
        // On its own thread, the change is completed even if the caller goes away.
        let change = self.0.answers.on_thread(person.uid, move || {
            let disk = lock(&this.0.disk);
            match answer {
                Answer::Revoke => this.revoke(&disk, &person, &id),
                Answer::Deny => this.deny(&disk, &person, &id),
                _ => this.allow(&disk, &person, &id, answer),
            }
        });
        let Change { summary, expires, version, allowed } = change.await??;
        let (mut applied, mut installing) =
            (self.0.applied.subscribe(), self.0.installing.subscribe());
        let caught_up = async {
            drop(applied.wait_for(|applied| *applied >= version).await);
            drop(
                installing
                    .wait_for(|owners| allowed.as_ref().is_none_or(|it| !owners.contains(it)))
                    .await,
            );
        };
        let applied = tokio::time::timeout(APPLY_WAIT, caught_up).await.is_ok();
        Ok(Outcome { summary, expires: expires.map(timestamp), applied })
    }

    fn pending(&self, person: &Person, id: &str) -> anyhow::Result<(Owner, Subject)> {
        let state = self.state();
        // Another user's request looks like none at all.
        if let Some(request) = state.queue.get(id).filter(|r| may_manage(person.uid, &r.owner)) {
            return Ok((request.owner.clone(), request.subject.clone()));
        }
        if state.approvals.iter().any(|a| a.id == id && may_manage(person.uid, &a.owner)) {
            bail!("{id} is already allowed; `agent-guard approvals revoke {id}` takes that back");
        }
        bail!("no request {} is pending: it may have been answered or timed out", printable(id))
    }

    fn deny(&self, disk: &Disk, person: &Person, id: &str) -> anyhow::Result<Change> {
        let (owner, subject) = self.pending(person, id)?;
        let summary = summarise(id, &owner, &subject);
        record_refusal(disk, Answer::Deny, person, &summary);
        self.state().queue.take(&owner, &subject);
        self.revise();
        Ok(Change { summary, expires: None, version: 0, allowed: None })
    }

    fn allow(
        &self,
        disk: &Disk,
        person: &Person,
        id: &str,
        answer: Answer,
    ) -> anyhow::Result<Change> {
        let (owner, subject) = self.pending(person, id)?;
        let summary = summarise(id, &owner, &subject);
        let once = answer == Answer::Once;
        if once && subject.is_command() {
            disk.log.record(answer.name(), &person.name, None, &summary)?;
            self.release_one(&owner, &subject)?;
            return Ok(Change { summary, expires: None, version: 0, allowed: None });
        }
        ensure!(
            !subject.command().is_some_and(|command| command.once_only),
            "the script of {id} is not a readable file, so it can't be remembered; use --once"
        );

        let granted = SystemTime::now();
        let expires = lifetime(answer)?.map(|lifetime| granted + lifetime);
        let by = person.name.clone();
        let approval = Approval { id: id.into(), owner, subject, granted, by, expires, once };
        let replaced = |old: &Approval| old.covers(&approval.owner, &approval.subject);
        let mut next = self.state().approvals.clone();
        next.retain(|old| !replaced(old) && old.in_force(granted));
        ensure!(
            next.iter().filter(|a| a.owner.uid == approval.owner.uid).count() < APPROVALS_PER_USER,
            "a user can have {APPROVALS_PER_USER} approvals; revoke some first"
        );
        next.push(approval.clone());

        // Nothing is allowed that isn't logged, and nothing is logged that can't be stored.
        let prepared = (!once).then(|| disk.store.prepare(&next)).transpose()?;
        disk.log.record(answer.name(), &person.name, expires, &summary)?;
        prepared.map(|prepared| prepared.commit()).transpose()?;

        let mut state = self.state();
        state.approvals.retain(|old| !replaced(old));
        let allowed = (!approval.subject.is_command()).then(|| approval.owner.clone());
        Ok(Change { summary, expires, allowed, version: self.enact(&mut state, approval) })
    }

    fn enact(&self, state: &mut State, approval: Approval) -> u64 {
        let request = state.queue.take(&approval.owner, &approval.subject);
        for waiter in request.into_iter().flat_map(|request| request.waiters) {
            let _ = waiter.release.send(());
        }
        let for_kernel = !approval.subject.is_command();
        state.approvals.push(approval);
        self.revise();
        if for_kernel { self.raise_version() } else { 0 }
    }

    /// Releases the process that has waited longest. The others ask again, under a new id, so
    /// that an answer sent twice doesn't count twice.
    fn release_one(&self, owner: &Owner, subject: &Subject) -> anyhow::Result<()> {
        let mut state = self.state();
        let fresh_id = state.fresh_id();
        let mut request = state.queue.take(owner, subject).context("the command has ended")?;
        while !request.waiters.is_empty() && request.waiters.remove(0).release.send(()).is_err() {}
        if let Some(id) = fresh_id.filter(|_| !request.waiters.is_empty()) {
            request.id = id;
            request.count = request.waiters.len() as u64;
            state.queue.push(request);
        }
        self.revise();
        Ok(())
    }

    fn revoke(&self, disk: &Disk, person: &Person, id: &str) -> anyhow::Result<Change> {
        let mut state = self.state();
        let found = state.approvals.iter().find(|a| a.id == id && may_manage(person.uid, &a.owner));
        let approval = found.with_context(|| format!("there is no approval {}", printable(id)))?;
        let (summary, once) = (summarise(id, &approval.owner, &approval.subject), approval.once);
        // Out of force first: a full disk must not keep an approval alive.
        let version = self.drop_approvals(&mut state, |approval| approval.id == id);
        let rest = state.approvals.clone();
        drop(state);
        record_refusal(disk, Answer::Revoke, person, &summary);
        if !once {
            disk.store.prepare(&rest).and_then(|prepared| prepared.commit()).with_context(
                || format!("{id} is revoked, but will be back if the daemon restarts now"),
            )?;
        }
        Ok(Change { summary, expires: None, version, allowed: None })
    }
}

fn lifetime(answer: Answer) -> anyhow::Result<Option<Duration>> {
    match answer {
        Answer::Once => Ok(Some(ONCE_LIFE)),
        Answer::For(seconds) => {
            let valid = (1..=MAX_DURATION.as_secs()).contains(&seconds);
            ensure!(valid, "an approval can last from one second to 366 days, or until revoked");
            Ok(Some(Duration::from_secs(seconds)))
        }
        _ => Ok(None),
    }
}

/// Saying no works even when it can't be logged.
fn record_refusal(disk: &Disk, answer: Answer, person: &Person, summary: &Summary) {
    if let Err(error) = disk.log.record(answer.name(), &person.name, None, summary) {
        tracing::error!("{} answered {} to {}: {error:#}", person.name, answer.name(), summary.id);
    }
}
