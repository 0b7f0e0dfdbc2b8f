//! Carries out a person's answer, whichever front end it came through.

use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use guard_policy::text::printable;
use guard_policy::{Key, Lift};
use guard_protocol::approvals::{Answer, Outcome, Summary, describe_person};

use super::limits::{APPROVALS_PER_USER, MAX_DURATION, ONCE_LIFE};
use super::listing::{summarise, summarise_grant};
use super::queue::Hints;
use super::review::only_once;
use super::subject::may_manage;
use super::{Approvals, Disk, Grant, Granted, Owner, State, Subject, lock, timestamp};

/// Who answers.
#[derive(Clone)]
pub(crate) struct Person {
    /// Whose requests they may answer; root may answer all.
    pub uid: u32,
    /// For the log: `terminal:UID`, `web:UID` or `telegram:USER`.
    pub name: String,
}

impl Person {
    pub fn at_terminal(uid: u32) -> Self {
        Self { uid, name: format!("terminal:{uid}") }
    }

    pub fn on_page(uid: u32) -> Self {
        Self { uid, name: format!("web:{uid}") }
    }
}

/// What an answer changed.
pub(super) struct Change {
    pub summary: Summary,
    pub expires: Option<SystemTime>,
    /// The version of the active approvals that the kernel needs.
    pub version: u64,
    /// Whose tables must be rebuilt for it.
    pub rebuilt: Option<Owner>,
}

impl State {
    /// Another user's request looks like none at all.
    pub(super) fn pending(&self, uid: u32, id: &str) -> anyhow::Result<(Owner, Subject, Hints)> {
        if let Some(request) = self.queue.get(id).filter(|r| may_manage(uid, &r.owner)) {
            return Ok((request.owner.clone(), request.subject.clone(), request.hints.clone()));
        }
        ensure!(self.review(uid, id).is_none(), only_once(id));
        if let Some(approval) =
            self.grants.iter().find(|it| it.id == id && may_manage(uid, &it.owner))
        {
            let by = describe_person(&approval.by);
            bail!(
                "{id} is already allowed, by {by}; `agent-guard approvals revoke {id}` takes that back"
            );
        }
        let ended = self.ended.visible_to(uid).rfind(|ended| ended.summary.id == id);
        let outcome =
            ended.map_or("it may have been answered or timed out".into(), |it| it.describe());
        bail!("no request {} is pending: {outcome}", printable(id))
    }
}

impl Approvals {
    /// Returns once the answer is on disk and in the kernel, so that a retry meets it.
    pub async fn answer(
        &self,
        person: Person,
        id: &str,
        answer: Answer,
    ) -> anyhow::Result<Outcome> {
        if !matches!(answer, Answer::Deny | Answer::Revoke) {
            self.check_unchanged(person.uid, id).await?;
        }
        let id = id.to_owned();
        self.change(person.uid, move |this, disk| match answer {
            _ if this.state().review(person.uid, &id).is_some() => {
                this.settle(disk, &person, &id, answer)
            }
            Answer::Revoke => this.revoke(disk, &person, &id),
            Answer::Deny => this.deny(disk, &person, &id),
            _ => this.allow(disk, &person, &id, answer),
        })
        .await
    }

    /// Makes one change at a time, and waits for the kernel to have it.
    async fn change(
        &self,
        uid: u32,
        work: impl FnOnce(&Self, &Disk) -> anyhow::Result<Change> + Send + 'static,
    ) -> anyhow::Result<Outcome> {
        let this = self.clone();
        // On its own thread, the change is completed even if the caller goes away.
        let change = self.0.answers.on_thread(uid, move || work(&this, &lock(&this.0.disk)));
        let Change { summary, expires, version, rebuilt } = change.await??;
        let applied = self.0.rollout.wait_for(version, rebuilt).await;
        Ok(Outcome { summary, expires: expires.map(timestamp), applied })
    }

    fn deny(&self, disk: &Disk, person: &Person, id: &str) -> anyhow::Result<Change> {
        let (owner, subject, _) = self.state().pending(person.uid, id)?;
        let summary = summarise(id, &owner, &subject);
        record_refusal(disk, Answer::Deny, person, &summary);
        let mut state = self.state();
        if let Some(request) = state.queue.take(&owner, &subject) {
            let why = state.ended.note(&request, false, "denied", Some(&person.name)).describe();
            request.release(Err(why));
        }
        self.revise();
        Ok(Change { summary, expires: None, version: 0, rebuilt: None })
    }

    fn allow(
        &self,
        disk: &Disk,
        person: &Person,
        id: &str,
        answer: Answer,
    ) -> anyhow::Result<Change> {
        let (owner, subject, _) = self.state().pending(person.uid, id)?;
        let summary = summarise(id, &owner, &subject);
        if answer == Answer::Once && subject.is_command() {
            disk.log.record(answer, &person.name, (None, None), &summary)?;
            self.release_one(person, &owner, &subject)?;
            return Ok(Change { summary, expires: None, version: 0, rebuilt: None });
        }
        ensure!(
            !subject.command().is_some_and(|command| command.once_only),
            "the script of {id} is not a readable file, so it can't be remembered; use --once"
        );

        self.grant(disk, person, (id.into(), owner, Granted::Exact(subject)), answer)
    }

    /// The owner and the operation of a request, and the pattern that it offers.
    pub fn asked_by(&self, uid: u32, id: &str) -> anyhow::Result<(Owner, Key, Option<String>)> {
        let (owner, subject, hints) = self.state().pending(uid, id)?;
        Ok((owner, Key::of(subject.op()).context("no policy rules on that")?, hints.pattern))
    }

    /// Grants a pattern. `request`, if there is one, must be among those that it answers.
    pub async fn approve(
        &self,
        person: Person,
        (owner, lift): (Owner, Lift),
        request: Option<String>,
        time: Option<Duration>,
    ) -> anyhow::Result<Outcome> {
        ensure!(may_manage(person.uid, &owner), "only root may allow something for another user");
        let answer = time.map_or(Answer::Allow, |time| Answer::For(time.as_secs()));
        self.change(person.uid, move |this, disk| {
            let (state, pattern) = (this.state(), lift.pattern().to_owned());
            let find = |id| {
                state
                    .pending(person.uid, id)
                    .and(state.queue.get(id).context("the request has ended"))
            };
            let request = request.as_deref().map(find).transpose()?;
            let program = request.and_then(|it| Some(it.waiters.first()?.held.program.clone()));
            let id = state.fresh_id().context("no id could be drawn")?;
            let new = (id, owner, Granted::Pattern { lift, program, giver: person.uid });
            if let Some(request) = request {
                let is_covered = new_grant(&person, new.clone(), answer)?.covers(request);
                ensure!(
                    is_covered,
                    "`{pattern}` doesn't match request {}, so nothing was allowed",
                    request.id
                );
            }
            drop(state);
            this.grant(disk, &person, new, answer)
        })
        .await
    }

    /// Stores a grant, and answers the requests that it covers.
    fn grant(
        &self,
        disk: &Disk,
        person: &Person,
        new: (String, Owner, Granted),
        answer: Answer,
    ) -> anyhow::Result<Change> {
        let grant = new_grant(person, new, answer)?;
        let (summary, expires) = (summarise_grant(&grant), grant.expires);
        let stays = |old: &Grant| (&old.owner, &old.what) != (&grant.owner, &grant.what);
        let mut next = self.state().grants.clone();
        ensure!(
            next.iter().filter(|it| it.owner.uid == grant.owner.uid).count() < APPROVALS_PER_USER,
            "a user can have {APPROVALS_PER_USER} approvals; revoke some first"
        );
        next.retain(|old| stays(old) && old.in_force(grant.granted));
        next.push(grant.clone());

        // Nothing is allowed that isn't logged, and nothing is logged that can't be stored.
        let prepared = (!grant.once).then(|| disk.store.prepare(&next)).transpose()?;
        let kind = grant.lift().map(|_| grant.kind());
        disk.log.record(answer, &person.name, (kind, expires), &summary)?;
        prepared.map(|prepared| prepared.commit()).transpose()?;

        let mut state = self.state();
        state.grants.retain(stays);
        let outcome = answer.describe()
            + &kind.map_or(String::new(), |_| format!(", as `{}`,", summary.target));
        for request in state.queue.take_if(|request| grant.covers(request)) {
            state.ended.note(&request, true, &outcome, Some(&person.name));
            request.release(Ok(()));
        }
        let rebuilt = grant.is_in_kernel().then(|| grant.owner.clone());
        state.grants.push(grant);
        self.revise();
        let version = if rebuilt.is_some() { self.0.rollout.raise() } else { 0 };
        Ok(Change { summary, expires, rebuilt, version })
    }

    /// Releases the process that has waited longest. The others ask again, under a new id, so
    /// that an answer sent twice doesn't count twice.
    fn release_one(&self, person: &Person, owner: &Owner, subject: &Subject) -> anyhow::Result<()> {
        let mut state = self.state();
        let fresh_id = state.fresh_id();
        let mut request = state.queue.take(owner, subject).context("the command has ended")?;
        state.ended.note(&request, true, &Answer::Once.describe(), Some(&person.name));
        while !request.waiters.is_empty() && request.waiters.remove(0).release.send(Ok(())).is_err()
        {
        }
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
        let grant = state.grants.iter().find(|it| it.id == id && may_manage(person.uid, &it.owner));
        let grant = grant.with_context(|| format!("there is no approval {}", printable(id)))?;
        let (summary, once) = (summarise_grant(grant), grant.once);
        let rebuilt = grant.lift().map(|_| grant.owner.clone());
        // Out of force first: a full disk must not keep a grant alive.
        let version = self.withdraw_grants(&mut state, |it| it.id == id);
        let rest = state.grants.clone();
        drop(state);
        record_refusal(disk, Answer::Revoke, person, &summary);
        if !once {
            disk.store.prepare(&rest).and_then(|prepared| prepared.commit()).with_context(
                || format!("{id} is revoked, but will be back if the daemon restarts now"),
            )?;
        }
        Ok(Change { summary, expires: None, version, rebuilt })
    }
}

fn new_grant(
    person: &Person,
    (id, owner, what): (String, Owner, Granted),
    answer: Answer,
) -> anyhow::Result<Grant> {
    let (granted, by) = (SystemTime::now(), person.name.clone());
    let expires = lifetime(answer)?.map(|lifetime| granted + lifetime);
    Ok(Grant { id, owner, what, granted, by, expires, once: answer == Answer::Once })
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
pub(super) fn record_refusal(disk: &Disk, answer: Answer, person: &Person, summary: &Summary) {
    if let Err(error) = disk.log.record(answer, &person.name, (None, None), summary) {
        tracing::error!("{} answered {} to {}: {error:#}", person.name, answer.name(), summary.id);
    }
}
