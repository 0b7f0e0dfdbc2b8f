//! Slows down a user who floods the controller, but only while another user wants it too.
//!
//! Taking users in turn isn't enough on a busy machine: a controller that never sleeps waits for the
//! CPU like any other hog, and then so does everybody who calls it.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::sync::{Turns, lock};

/// In each window, a user has this much of the controller's time at full speed.
const WINDOW: Duration = Duration::from_secs(1);
const BURST: Duration = Duration::from_millis(50);
/// After that, each piece of work is followed by a pause of this many times its length.
const PAUSE_FACTOR: u32 = 9;
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// About what serving a request or a look-up costs, in all threads and processes.
const CALL_COST: Duration = Duration::from_micros(300);

struct Usage {
    window: Instant,
    spent: Duration,
    last_call: Option<Instant>,
}

pub struct Pacer {
    users: Mutex<HashMap<u32, Usage>>,
    calls: Turns,
}

impl Default for Pacer {
    fn default() -> Self {
        Self { users: Mutex::default(), calls: Turns::new(1) }
    }
}

impl Pacer {
    fn with<T>(&self, uid: u32, change: impl FnOnce(&mut Usage) -> T) -> T {
        let mut users = lock(&self.users);
        let usage = users.entry(uid).or_insert(Usage {
            window: Instant::now(),
            spent: Duration::ZERO,
            last_call: None,
        });
        change(usage)
    }

    /// Waits until a request or a look-up of this user's may be served. The event loop starts on one
    /// for each user in each of its rounds.
    pub async fn admit(&self, uid: u32) {
        let _turn = self.calls.take(uid).await;
        self.note_call(uid);
        match self.charge(uid, CALL_COST) {
            Some(pause) => tokio::time::sleep(pause).await,
            None => tokio::task::yield_now().await,
        }
    }

    fn note_call(&self, uid: u32) {
        self.with(uid, |usage| usage.last_call = Some(Instant::now()));
    }

    /// Counts work that was done for a user. Returns how long to pause before doing more.
    pub fn charge(&self, uid: u32, cost: Duration) -> Option<Duration> {
        let spent = self.with(uid, |usage| {
            if usage.window.elapsed() > WINDOW {
                // A flood that goes on gets no new burst.
                (usage.window, usage.spent) = (Instant::now(), (usage.spent / 2).min(BURST));
            }
            usage.spent += cost;
            usage.spent
        });
        let waits = |(&other, usage): (&u32, &Usage)| {
            other != uid && usage.last_call.is_some_and(|it| it.elapsed() < WINDOW)
        };
        (spent > BURST && lock(&self.users).iter().any(waits))
            .then(|| LONGEST_PAUSE.min(PAUSE_FACTOR * cost))
    }

    /// Forgets users who have been quiet.
    pub fn expire(&self) {
        lock(&self.users).retain(|_, usage| {
            usage.last_call.unwrap_or(usage.window).max(usage.window).elapsed() < 2 * WINDOW
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_pauses_only_while_another_user_calls() {
        let pacer = Pacer::default();
        pacer.note_call(1000);
        assert_eq!(pacer.charge(1000, 2 * BURST), None);
        pacer.note_call(1001);
        assert_eq!(pacer.charge(1000, 2 * BURST), Some(LONGEST_PAUSE));
        assert_eq!(pacer.charge(1001, BURST / 2), None);
    }
}
