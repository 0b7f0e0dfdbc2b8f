//! The requests that wait for a person.

use std::time::SystemTime;

use tokio::sync::oneshot;

use super::limits::{PENDING_IN_ALL, PENDING_PER_OWNER, PENDING_PER_USER};
use super::subject::{Owner, Subject};

/// A held process. Dropping this denies it.
pub(super) struct Waiter {
    pub pid: u32,
    pub release: oneshot::Sender<()>,
}

pub(super) struct Request {
    pub id: String,
    pub owner: Owner,
    /// The subagent that asked first.
    pub subagent: Option<String>,
    pub subject: Subject,
    pub created: SystemTime,
    pub expires: SystemTime,
    /// Attempts that were folded into this request.
    pub count: u64,
    /// Oldest first. Only commands have waiters, and a command leaves the queue with its last.
    pub waiters: Vec<Waiter>,
}

impl Request {
    pub fn new(
        id: String,
        owner: Owner,
        subagent: Option<String>,
        subject: Subject,
        expires: SystemTime,
    ) -> Self {
        let created = SystemTime::now();
        Self { id, owner, subagent, subject, created, expires, count: 1, waiters: Vec::new() }
    }
}

/// Oldest first. Short enough, by its limits, to be searched.
#[derive(Default)]
pub(super) struct Queue(Vec<Request>);

impl Queue {
    pub fn iter(&self) -> impl Iterator<Item = &Request> {
        self.0.iter()
    }

    pub fn get(&self, id: &str) -> Option<&Request> {
        self.iter().find(|request| request.id == id)
    }

    pub fn position(&self, owner: &Owner, subject: &Subject) -> Option<usize> {
        self.iter().position(|request| request.owner == *owner && request.subject == *subject)
    }

    pub fn fold(&mut self, index: usize, expires: SystemTime) -> &mut Request {
        let request = &mut self.0[index];
        request.count += 1;
        request.expires = expires;
        request
    }

    pub fn has_room(&self, owner: &Owner, subject: &Subject) -> bool {
        let alike = || self.iter().filter(|r| r.subject.is_command() == subject.is_command());
        alike().filter(|r| r.owner == *owner).count() < PENDING_PER_OWNER
            && alike().filter(|r| r.owner.uid == owner.uid).count() < PENDING_PER_USER
            && alike().count() < PENDING_IN_ALL
    }

    pub fn push(&mut self, request: Request) -> &mut Request {
        self.0.push_mut(request)
    }

    /// Removes the request for `subject`, whatever its id is by now.
    pub fn take(&mut self, owner: &Owner, subject: &Subject) -> Option<Request> {
        Some(self.0.remove(self.position(owner, subject)?))
    }

    /// Drops the waiters that gave up, and the commands that nobody waits for any more.
    /// Returns whether anything changed.
    pub fn withdraw(&mut self) -> bool {
        let mut changed = false;
        self.0.retain_mut(|request| {
            changed |= request.waiters.extract_if(.., |w| w.release.is_closed()).count() > 0;
            !request.subject.is_command() || !request.waiters.is_empty()
        });
        changed
    }

    /// Lets the file and connect requests of `owner` expire by `deadline`.
    pub fn orphan(&mut self, owner: &Owner, deadline: SystemTime) -> bool {
        let mut changed = false;
        for request in self.0.iter_mut().filter(|r| r.owner == *owner && !r.subject.is_command()) {
            request.expires = request.expires.min(deadline);
            changed = true;
        }
        changed
    }

    /// Drops old file and connect requests. Each waiter of a command keeps its own time.
    pub fn expire(&mut self, now: SystemTime) -> bool {
        self.0.extract_if(.., |r| !r.subject.is_command() && r.expires <= now).count() > 0
    }

    pub fn next_expiry(&self) -> Option<SystemTime> {
        self.iter().filter(|r| !r.subject.is_command()).map(|r| r.expires).min()
    }
}
