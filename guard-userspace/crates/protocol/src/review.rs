//! What a run's monitor and the controller say about held changes, after
//! [`Request::Monitor`](crate::requests::Request::Monitor).

use std::path::PathBuf;

use guard_policy::Reviewed;
use serde::{Deserialize, Serialize};

/// The `op` of a held change in a listing of requests.
pub const OP: &str = "review";

/// A change that an agent made to a file under review, and that waits for a person.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldChange {
    pub path: String,
    /// `added`, `modified` or `deleted`.
    pub change: String,
    /// Of the content that the diff shows.
    pub digest: String,
    pub diff: String,
}

impl HeldChange {
    /// The controller cuts a longer diff, and says so.
    pub const MAX_DIFF_BYTES: usize = 16 << 10;
    /// The controller lists no more than this of one monitor's changes.
    pub const MAX_LISTED: usize = 64;
}

/// A person's answer. It is only for the content with this digest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub path: String,
    pub digest: String,
    pub accept: bool,
}

/// What became of a held change, for people.
pub fn outcome(accept: bool) -> &'static str {
    if accept { "accepted" } else { "rejected" }
}

/// From the controller.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    /// What is under review. It comes first, and again whenever it may have changed.
    Rules(Reviewed),
    /// The agent is changing or deleting the file that has these names.
    Changed {
        #[serde(with = "guard_policy::raw_paths::list")]
        names: Vec<PathBuf>,
        /// It is held only for the reviewed name that it had.
        has_left: bool,
        /// It is new, and the kernel couldn't hold it.
        is_unheld: bool,
    },
    /// All that the agent did before a [`Message::Sync`] has been told.
    Synced,
    Decision(Decision),
    /// The agent's last process has ended.
    Ended,
}

/// From the monitor.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// All the changes that wait for a person.
    List(Vec<HeldChange>),
    Sync,
}

/// The paths of one [`NoteReview`](crate::calls::NoteReview).
pub const MAX_NOTED_PATHS: usize = 64;

/// The patterns that one run may add to its rules, for the places that reviewed files lead to.
pub const MAX_ADDED_PATTERNS: usize = 512;
