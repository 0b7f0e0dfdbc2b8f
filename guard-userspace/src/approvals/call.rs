//! What `agent-guard approvals` asks of the daemon.

use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::answer::Person;
use super::limits::LONG_POLL;
use super::{Answer, Approvals};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Call {
    /// Gives a [`Listing`](super::Listing).
    List {
        /// Include the secrets of pending commands.
        reveal: bool,
        /// Wait, for at most [`LONG_POLL`], until the listing's revision is no longer this one.
        after: Option<u64>,
    },
    /// Gives an [`Outcome`](super::Outcome).
    Answer { id: String, answer: Answer },
    /// Gives a link that opens the web page as the caller.
    Web,
}

impl Approvals {
    /// Serves a caller, who must be outside every guard.
    pub async fn handle(&self, caller_uid: u32, call: Call) -> anyhow::Result<Value> {
        match call {
            Call::List { reveal, after } => {
                let mut revision = self.0.revision.subscribe();
                let changed = revision.wait_for(|revision| Some(*revision) != after);
                drop(tokio::time::timeout(LONG_POLL, changed).await);
                Ok(to_value(self.list(caller_uid, reveal))?)
            }
            Call::Answer { id, answer } => {
                let person = Person { uid: caller_uid, name: format!("terminal:{caller_uid}") };
                Ok(to_value(self.answer(person, &id, answer).await?)?)
            }
            Call::Web => Ok(self.0.keys.link(caller_uid)?.into()),
        }
    }
}
