//! Empties the ring buffer, folding repeats.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use guard_common::limits::{RING_BYTES, SMALL_PAYLOAD};
use guard_common::report::{Reason, flag};
use guard_common::verdict::Verdict;
use tokio::io::Interest;

use super::{Controller, Handle};
use crate::kernel::Decoded;
use crate::readiness::Readiness;
use guard_protocol::events::Event;

/// Reports handled before other work gets its turn.
const BATCH: usize = 64;
/// Repeats within this time become one event. The first goes out at once.
const FOLD_TIME: Duration = Duration::from_secs(1);
/// Memory for reports that may yet repeat.
const FOLD_BYTES: usize = 256 << 10;

struct Fold {
    scope: u32,
    /// Its `count` is that of the repeats so far.
    event: Event,
    last: u64,
}

#[derive(Default)]
pub struct Folds {
    open: HashMap<Vec<u8>, Fold>,
    bytes: usize,
    timer_set: bool,
}

impl Controller {
    /// Handles up to `limit` reports. Returns whether the ring is empty.
    fn drain(&mut self, limit: usize) -> bool {
        let mut record = Vec::new();
        let emptied = (0..limit).any(|_| {
            let Some(item) = self.kernel.ring.next() else { return true };
            record.clear();
            record.extend_from_slice(&item);
            drop(item);
            match Decoded::new(&record) {
                Some(report) => self.handle_report(&report),
                None => tracing::error!("the kernel sent a report that this build can't read"),
            }
            false
        });
        self.feed.flush();
        emptied
    }

    /// Turns everything that was reported before this call into events.
    pub(super) fn catch_up(&mut self) {
        self.drain(RING_BYTES as usize / SMALL_PAYLOAD);
        self.close_folds();
    }

    fn handle_report(&mut self, report: &Decoded) {
        let serial = report.head.scope;
        if report.has(flag::LAUNCHED) {
            return self.finish_launch(serial, report.head.pid);
        }
        // The probe's reports have no scope, nor have those that race with a `detach`.
        let Some(agent) = self.scopes.get(&serial).map(|scope| scope.lineage[0]) else { return };
        if report.has(flag::GRANT_USED) {
            return self.note_grant_used(agent, report);
        }
        if let Some(fold) = self.folds.open.get_mut(report.identity) {
            fold.event.count += 1;
            fold.last = report.head.time;
            return;
        }
        let (mut event, target) = self.describe(report);
        if report.has(flag::HELD) {
            return self.hold(report, event);
        }
        self.name_host(report, target.as_ref(), &mut event);
        if report.verdict == Verdict::Ask {
            self.leave_request(serial, report.op, target, &mut event);
            return self.publish(serial, event);
        }
        if report.reason == Reason::UnknownFilesystem {
            self.refresh_changed_mounts();
            let _ = self.adopt_namespace(agent, report.head.pid);
        }
        self.open_fold(report, &event);
        self.publish(serial, event);
    }

    fn open_fold(&mut self, report: &Decoded, event: &Event) {
        if self.folds.bytes > FOLD_BYTES {
            self.close_folds();
        }
        let fold =
            Fold { scope: report.head.scope, event: Event { count: 0, ..event.clone() }, last: 0 };
        self.folds.bytes += report.identity.len();
        self.folds.open.insert(report.identity.to_vec(), fold);
        if !std::mem::replace(&mut self.folds.timer_set, true) {
            let handle = self.handle();
            tokio::spawn(async move {
                tokio::time::sleep(FOLD_TIME).await;
                let mut controller = handle.lock();
                controller.folds.timer_set = false;
                controller.close_folds();
            });
        }
    }

    fn close_folds(&mut self) {
        self.folds.bytes = 0;
        let folds = std::mem::take(&mut self.folds.open).into_values();
        let mut repeated: Vec<Fold> = folds.filter(|fold| fold.event.count > 0).collect();
        repeated.sort_by_key(|fold| fold.last);
        for Fold { scope, event, last } in repeated {
            self.publish(scope, Event { time: super::describe::time_of(last), ..event });
        }
        self.feed.flush();
    }
}

impl Handle {
    pub(super) fn watch_reports(&self) -> anyhow::Result<()> {
        let controller = self.lock();
        // SAFETY: the ring's descriptor stays open while the controller is locked.
        let ring = unsafe { BorrowedFd::borrow_raw(controller.kernel.ring.as_raw_fd()) };
        let ring = Readiness::of(ring, Interest::READABLE)?;
        let handle = self.clone();
        tokio::spawn(async move {
            while ring.changed().await {
                while !handle.lock().drain(BATCH) {
                    tokio::task::yield_now().await;
                }
            }
        });
        Ok(())
    }
}
