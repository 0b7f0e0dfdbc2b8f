//! Lists requests and approvals, with every string made printable.

use std::time::SystemTime;

use guard_protocol::approvals::{Approved, Listing, Pending, Summary};

use super::queue::Request;
use super::store::Approval;
use super::subject::{may_manage, path_text};
use super::{Approvals, Owner, Subject, timestamp};
use guard_policy::text::printable;

pub(super) fn summarise(id: &str, owner: &Owner, subject: &Subject) -> Summary {
    let command = subject.command();
    Summary {
        id: printable(id),
        uid: owner.uid,
        agent: printable(&owner.agent),
        workspace: owner.workspace.as_deref().map(|path| printable(&path_text(path))),
        op: subject.op().name().into(),
        target: printable(&subject.target()),
        directory: command.map(|command| printable(&command.directory)),
        notes: command.iter().flat_map(|c| &c.notes).map(|note| printable(note)).collect(),
    }
}

fn pending(request: &Request, reveal: bool) -> Pending {
    let command = request.subject.command();
    Pending {
        summary: summarise(&request.id, &request.owner, &request.subject),
        subagent: request.subagent.as_deref().map(printable),
        created: timestamp(request.created),
        expires: timestamp(request.expires),
        count: request.count,
        pids: request.waiters.iter().map(|waiter| waiter.pid).collect(),
        once_only: command.is_some_and(|command| command.once_only),
        cut: command.is_some_and(|command| command.cut),
        unredacted: command.filter(|_| reveal).and_then(|c| c.unredacted.as_deref()).map(printable),
    }
}

fn approved(approval: &Approval) -> Approved {
    Approved {
        summary: summarise(&approval.id, &approval.owner, &approval.subject),
        granted: timestamp(approval.granted),
        by: printable(&approval.by),
        expires: approval.expires.map(timestamp),
        once: approval.once,
    }
}

impl Approvals {
    /// What `uid` may see.
    pub(super) fn list(&self, uid: u32, reveal: bool) -> Listing {
        let now = SystemTime::now();
        let state = self.state();
        let queued = state.queue.iter().filter(|request| may_manage(uid, &request.owner));
        let granted = state.approvals.iter().filter(|approval| may_manage(uid, &approval.owner));
        Listing {
            pending: queued.map(|request| pending(request, reveal)).collect(),
            approved: granted.filter(|a| a.in_force(now)).map(approved).collect(),
            problems: state.problems.values().cloned().collect(),
            revision: *self.0.revision.borrow(),
        }
    }
}
