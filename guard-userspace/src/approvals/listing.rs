//! Requests and approvals as people and `--json` see them. Fields may be added, never changed.
//!
//! Every string here has been through [`printable`], so each front end can show it as it is.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::answer::may_manage;
use super::queue::Request;
use super::store::Approval;
use super::subject::path_text;
use super::{Approvals, Owner, Subject, timestamp};
use crate::text::printable;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// Oldest first.
    pub pending: Vec<Pending>,
    pub approved: Vec<Approved>,
    /// Faults of the store or of a front end.
    pub problems: Vec<String>,
    /// Differs after every change.
    pub revision: u64,
}

/// What a request and its approval have in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub id: String,
    pub uid: u32,
    pub agent: String,
    pub workspace: Option<String>,
    /// `command`, `read`, `write`, `delete` or `connect`.
    pub op: String,
    pub target: String,
    /// A command's working directory.
    pub directory: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pending {
    #[serde(flatten)]
    pub summary: Summary,
    pub subagent: Option<String>,
    pub created: String,
    pub expires: String,
    /// Attempts so far.
    pub count: u64,
    /// The processes that are held.
    pub pids: Vec<u32>,
    pub once_only: bool,
    /// `target` is only the start of the command.
    pub cut: bool,
    /// `target` with its secrets, if it has any and they were asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unredacted: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approved {
    #[serde(flatten)]
    pub summary: Summary,
    pub granted: String,
    pub by: String,
    pub expires: Option<String>,
    pub once: bool,
}

impl Summary {
    pub(super) fn new(id: &str, owner: &Owner, subject: &Subject) -> Self {
        let command = subject.command();
        Self {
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
}

impl Pending {
    fn new(request: &Request, reveal: bool) -> Self {
        let command = request.subject.command();
        Self {
            summary: Summary::new(&request.id, &request.owner, &request.subject),
            subagent: request.subagent.as_deref().map(printable),
            created: timestamp(request.created),
            expires: timestamp(request.expires),
            count: request.count,
            pids: request.waiters.iter().map(|waiter| waiter.pid).collect(),
            once_only: command.is_some_and(|command| command.once_only),
            cut: command.is_some_and(|command| command.cut),
            unredacted: command
                .filter(|_| reveal)
                .and_then(|c| c.unredacted.as_deref())
                .map(printable),
        }
    }

    /// `agent`, or `agent/subagent`.
    pub fn actor(&self) -> String {
        match &self.subagent {
            Some(subagent) => format!("{}/{subagent}", self.summary.agent),
            None => self.summary.agent.clone(),
        }
    }
}

impl Approved {
    fn new(approval: &Approval) -> Self {
        Self {
            summary: Summary::new(&approval.id, &approval.owner, &approval.subject),
            granted: timestamp(approval.granted),
            by: printable(&approval.by),
            expires: approval.expires.map(timestamp),
            once: approval.once,
        }
    }
}

impl Approvals {
    /// What `uid` may see.
    pub(super) fn list(&self, uid: u32, reveal: bool) -> Listing {
        let now = SystemTime::now();
        let state = self.state();
        let pending = state.queue.iter().filter(|request| may_manage(uid, &request.owner));
        let approved = state.approvals.iter().filter(|approval| may_manage(uid, &approval.owner));
        Listing {
            pending: pending.map(|request| Pending::new(request, reveal)).collect(),
            approved: approved.filter(|a| a.in_force(now)).map(Approved::new).collect(),
            problems: state.problems.values().cloned().collect(),
            revision: *self.0.revision.borrow(),
        }
    }
}
