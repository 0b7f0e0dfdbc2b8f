//! Requests and approvals as people and `--json` see them. Fields may be added, never changed.
//!
//! The controller has made every string here printable, so each front end can show it as it is.

use serde::{Deserialize, Serialize};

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

impl Pending {
    /// `agent`, or `agent/subagent`.
    pub fn actor(&self) -> String {
        match &self.subagent {
            Some(subagent) => format!("{}/{subagent}", self.summary.agent),
            None => self.summary.agent.clone(),
        }
    }
}
