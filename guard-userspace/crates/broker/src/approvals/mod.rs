//! The ask tier: one queue of requests, and the grants that people gave.
//!
//! The broker brings requests ([`Approvals::judge`], [`Approvals::request`]) and reads back what to
//! put into the kernel ([`Approvals::active`]). Nothing here calls it.

mod active;
mod answer;
mod answer_log;
mod ended;
mod format;
mod grant;
mod hold;
mod inspect;
mod interpreter;
mod listing;
mod queue;
mod redact;
mod review;
mod rollout;
mod sessions;
mod store;
mod subject;
mod suggest;
pub(crate) mod telegram;
#[cfg(test)]
mod tests;
mod waiting;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use tokio::sync::watch;

pub(crate) use self::answer::Person;
pub(crate) use self::grant::{Grant, Granted};
pub(crate) use self::queue::Hints;
pub use self::redact::{command_line, redact};
pub(crate) use self::review::MAX_PATH_BYTES;
pub(crate) use self::rollout::Installing;
pub(crate) use self::sessions::Sessions;
pub(crate) use self::subject::{Held, Subject};
pub(crate) use self::suggest::suggest;
pub(crate) use guard_protocol::approvals::Owner;
use guard_protocol::approvals::{Config, limits};

use self::answer_log::AnswerLog;
use self::ended::Endings;
use self::queue::Queue;
use self::review::Review;
use self::rollout::Rollout;
use self::store::Store;
use crate::events::Trail;
use crate::sync::{UserSemaphore, lock};
use guard_policy::text::printable;
use guard_protocol::events::timestamp;

/// A handle to the queue and the grants.
#[derive(Clone)]
pub(crate) struct Approvals(Arc<Shared>);

struct Shared {
    config: Config,
    /// Held for the whole of an answer, so the first one wins. Taken before `state`, which is
    /// never held across a write: a slow disk must not stall the broker.
    disk: Mutex<Disk>,
    state: Mutex<State>,
    /// Bound the threads of each user, whose filesystem may hang an inspection.
    inspectors: UserSemaphore,
    /// A user has one thread that waits for the disk.
    answers: UserSemaphore,
    /// Rises whenever a listing would change.
    revision: watch::Sender<u64>,
    rollout: Rollout,
}

struct Disk {
    store: Store,
    log: AnswerLog,
}

#[derive(Default)]
struct State {
    queue: Queue,
    reviews: Vec<Review>,
    grants: Vec<Grant>,
    ended: Endings,
    /// Faults that whoever lists requests should hear of, by the part that has them.
    problems: BTreeMap<&'static str, String>,
}

impl State {
    /// The id of a lasting grant of exactly this.
    fn remembered(&self, owner: &Owner, subject: &Subject) -> Option<String> {
        let mut lasting =
            self.grants.iter().filter(|it| !it.once).filter_map(|it| it.for_owner(owner));
        Some(lasting.find(|it| it.subject() == Some(subject))?.id)
    }

    fn fresh_id(&self) -> Option<String> {
        let unused = |id: &String| {
            self.queue.get(id).is_none()
                && self.reviews.iter().all(|it| it.id != *id)
                && self.grants.iter().all(|it| it.id != *id)
        };
        std::iter::repeat_with(|| random_hex::<4>().ok())
            .find(|id| id.as_ref().is_none_or(unused))
            .flatten()
    }
}

impl Approvals {
    /// Loads the approvals kept in `state_dir`.
    ///
    /// A damaged store approves nothing and is left as it is, but doesn't keep agents from
    /// being guarded.
    pub fn open(state_dir: &Path, config: Config, trail: Trail) -> Self {
        let mut store = Store::new(state_dir);
        let loaded = store.load();
        let approvals = Self(Arc::new(Shared {
            config,
            disk: Mutex::new(Disk { store, log: AnswerLog::new(state_dir, trail) }),
            state: Mutex::default(),
            inspectors: UserSemaphore::new(limits::INSPECTORS_PER_USER),
            answers: UserSemaphore::new(1),
            revision: watch::Sender::new(0),
            rollout: Rollout::default(),
        }));
        match loaded {
            Ok(grants) => approvals.state().grants = grants,
            Err(error) => approvals.report("no approval is remembered", error),
        }
        approvals
    }

    pub fn rollout(&self) -> &Rollout {
        &self.0.rollout
    }

    /// Leaves a request for a file or connect operation. `None` if the queue is full.
    pub fn request(
        &self,
        owner: Owner,
        subagent: Option<String>,
        subject: Subject,
        hints: Hints,
    ) -> Option<String> {
        let mut state = self.state();
        // Reports lag behind the kernel, so one may predate the answer.
        if let Some(id) = state.remembered(&owner, &subject) {
            return Some(id);
        }
        let expires = SystemTime::now() + limits::REQUEST_LIFE;
        let request = self.enqueue(&mut state, owner, subject, hints, expires)?;
        if !request.refused.contains(&subagent)
            && request.refused.len() < limits::WAITERS_PER_REQUEST
        {
            request.refused.push(subagent);
        }
        Some(request.id.clone())
    }

    pub fn pending_count(&self) -> usize {
        let state = self.state();
        state.queue.iter().count() + state.reviews.len()
    }

    /// Notes that `owner` has no agent left. Its file and connect requests stay for a while,
    /// since people often answer after the run has ended.
    pub fn forget(&self, owner: &Owner) {
        let deadline = SystemTime::now() + limits::ORPHAN_LIFE;
        if self.state().queue.orphan(owner, deadline) {
            self.revise();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    /// Counts a request with its twin, or adds it.
    fn enqueue<'a>(
        &self,
        state: &'a mut State,
        owner: Owner,
        subject: Subject,
        hints: Hints,
        expires: SystemTime,
    ) -> Option<&'a mut queue::Request> {
        if let Some(index) = state.queue.position(&owner, &subject) {
            return Some(state.queue.coalesce(index, expires));
        }
        if !state.queue.has_room(&owner, &subject) {
            return None;
        }
        let request = queue::Request::new(state.fresh_id()?, owner, subject, hints, expires);
        self.revise();
        Some(state.queue.push(request))
    }

    fn revise(&self) {
        self.0.revision.send_modify(|revision| *revision += 1);
    }

    /// Logs a fault, once, and shows it in listings.
    fn report(&self, effect: &'static str, cause: impl std::fmt::Display) {
        let problem = printable(&format!("{effect}: {cause}"));
        if self.state().problems.insert(effect, problem.clone()).as_ref() != Some(&problem) {
            tracing::error!("{problem}");
        }
    }

    fn recovered(&self, effect: &'static str) {
        self.state().problems.remove(effect);
    }
}

/// `N` unpredictable bytes, in hexadecimal.
fn random_hex<const N: usize>() -> std::io::Result<String> {
    // getrandom(2) never returns short for up to 256 bytes.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(hex::encode(bytes))
}
