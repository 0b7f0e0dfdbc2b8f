//! The values in the [`calls`](crate::calls) of clients, and in their replies.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Refused;
use crate::events::Event;
use guard_policy::{Addition, Context, Discovery, EnvRules, Resolved};

/// The longest request. It fits the largest policy.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PolicyChoice {
    /// A preset, or a file in the controller's own policy directory.
    Named(String),
    /// A file that the client has read. The controller opens no path that a client names.
    Given(Arc<Resolved>),
}

/// How a policy was chosen, so that `reload` can read the same files again. Scope records hold it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PolicySource {
    /// A name, or a file's absolute path.
    pub policy: String,
    /// The same, for each of `--with`.
    pub with: Vec<String>,
    /// Whether the user's and the project's files come on top.
    pub personal: bool,
}

/// What lets files be held for an agent. Without it, a `[review]` rule asks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reviewing {
    /// The run's name in its user's store.
    pub token: String,
    /// What is under review besides its policies' rules.
    pub patterns: Vec<String>,
}

/// What `run` must know of a policy before it starts a process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub holds_commands: bool,
    pub has_containers: bool,
}

/// What must be done to a guarded process before it runs its command.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LaunchInfo {
    /// Whether any layer enforces. If none does, no program may notice the guard.
    pub enforcing: bool,
    /// Those of each layer that enforces.
    pub env: Vec<EnvRules>,
    /// Whether the person's files in /tmp are closed to it, so that it needs a `TMPDIR` of its own.
    pub own_temporary: bool,
    /// The same for their keys, and a session keyring.
    pub own_keyring: bool,
    pub variables: Vec<(String, String)>,
    /// Whether files will be held for it, so that it needs a monitor.
    pub is_reviewed: bool,
    pub has_gateway: bool,
}

/// Whether a run's changes are recorded, so that it needs its checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Journaling {
    Off,
    /// The agent's policy only audits, so nothing may stop it.
    Audited,
    Enforced,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Started {
    pub serial: u32,
    pub info: LaunchInfo,
    pub journaling: Journaling,
}

/// A subagent's path, and its layers' rules for variables.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entered(pub String, pub Vec<EnvRules>);

/// What a status line says of one agent, or of all of a user's.
#[derive(Debug, Serialize, Deserialize)]
pub struct Standing {
    pub mode: String,
    pub denials: u64,
    /// Requests and held changes.
    pub waiting: usize,
}

/// What `run` and `attach` have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewAgent {
    pub id: String,
    pub policy: PolicyChoice,
    /// What extends the policy. A given one has them in it already.
    pub additions: Vec<Addition>,
    pub policy_source: PolicySource,
    /// Where the user's own policy and records of trust really lie. The agent may not write there.
    pub protected: Vec<PathBuf>,
    /// Where the user's checkpoints really lie. The agent may not even read there.
    pub sealed: Vec<PathBuf>,
    /// The id of a run with a checkpoint, whose changes are recorded.
    pub run: Option<String>,
    /// Whether it has one even if its policy only audits, or lets it change nothing in the workspace.
    #[serde(default)]
    pub insists_on_run: bool,
    pub review: Option<Reviewing>,
    /// The policy's file, which `reload` reads again if root gave it and owns it.
    pub file: Option<PathBuf>,
    pub context: Context,
    /// Only root may name another.
    pub user: Option<u32>,
    pub audit: bool,
    /// The client's own program, which the agent may run.
    pub program: Option<PathBuf>,
    /// The client's events file, which the agent may not write.
    pub events: Option<PathBuf>,
}

impl NewAgent {
    /// What its launch found.
    pub fn discovery(&self) -> Arc<Discovery> {
        self.additions.iter().find_map(Addition::discovery).cloned().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewSubagent {
    pub id: String,
    pub kind: Option<String>,
    pub policy: Option<PolicyChoice>,
    pub audit: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub agent: Option<String>,
    /// A time as events have it.
    pub since: Option<String>,
    /// Whether the entries of the trail come too.
    #[serde(default)]
    pub trail: bool,
}

impl Filter {
    pub fn matches(&self, event: &Event) -> bool {
        self.agent.as_ref().is_none_or(|agent| *agent == event.agent)
            && self.since.as_ref().is_none_or(|since| event.time >= *since)
    }
}

/// A step's number, or why it wasn't taken.
pub type StepTaken = Result<usize, String>;

/// A longer label is cut.
pub const MAX_LABEL_CHARS: usize = 80;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T = ()> {
    Done(T),
    Failed(String),
    /// A failure that a workspace would mend.
    NeedsWorkspace(String),
    Event(Arc<Event>),
    /// Something that the person should hear, such as events having been left out.
    Notice(String),
    /// `denials` is how many the kernel counted for the run. `last` says that a controller which
    /// `run` started has no agent left, and is about to exit.
    End {
        denials: u64,
        last: bool,
    },
}

impl From<Refused> for Reply {
    fn from(Refused { message, needs_workspace }: Refused) -> Self {
        if needs_workspace { Self::NeedsWorkspace(message) } else { Self::Failed(message) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Launched {
    pub serial: u32,
    pub id: String,
    pub uid: u32,
    pub context: Context,
    pub policy_source: PolicySource,
    pub discovery: Option<Arc<Discovery>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reloaded {
    pub agents: usize,
    /// The id of each agent whose table couldn't be built, and why.
    pub frozen: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub enforcing: bool,
    pub agents: Vec<AgentStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentStatus {
    pub id: String,
    pub user: String,
    pub uid: u32,
    pub workspace: Option<PathBuf>,
    pub policy: String,
    pub policy_hash: String,
    /// `enforce`, `audit` or `override`.
    pub mode: String,
    pub override_seconds: Option<u64>,
    /// Why its processes are stopped, if its table can't be built.
    #[serde(default)]
    pub frozen: Option<String>,
    pub cgroup: PathBuf,
    /// Those of subagents included.
    pub processes: usize,
    pub denials: u64,
    pub subagents: Vec<SubagentStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SubagentStatus {
    pub id: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    /// `None` if it adds no policy to its parent's.
    pub policy: Option<String>,
    pub processes: usize,
    pub subagents: Vec<SubagentStatus>,
}

/// Ids become directory names and metric labels.
pub fn check_id(id: &str) -> anyhow::Result<()> {
    anyhow::ensure!(
        (1..=128).contains(&id.len()) && id.chars().all(is_id_char),
        "{:?} can't be an id: use 1 to 128 letters, digits or characters of . _ - @ : +",
        id.chars().take(140).collect::<String>()
    );
    Ok(())
}

pub fn is_id_char(c: char) -> bool {
    c.is_alphanumeric() || "._-@:+".contains(c)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::calls::{AgentRequest, Subagent};
    use guard_policy::{EmptySystem, Stack, compile, load_text};

    fn sample() -> Vec<u8> {
        let text = "version = 1\n[allow]\nread = [\"/a/**/[b-d]*\", \"!/a/c\"]\n\
            connect = [\"10.0.0.0/8:443\", \"*.example.com:*\"]\n[deny]\ncommand = [\"rm *\"]";
        let context = Context { home: "/home/dev".into(), ..Context::default() };
        let policy = load_text("p", text).unwrap().resolve(&context, &EmptySystem).unwrap();
        let policy = Some(PolicyChoice::Given(policy.into()));
        let subagent = NewSubagent { id: "lint".into(), kind: None, policy, audit: false };
        serde_json::to_vec(&AgentRequest::from(Subagent { subagent })).unwrap()
    }

    #[test]
    fn ids_cannot_name_other_directories_or_carry_escapes() {
        assert!(check_id("gateway@dev-1.é").is_ok());
        for bad in ["", "a/b", "a b", "a\n", "\x1b[2J", &"x".repeat(129)] {
            assert!(check_id(bad).is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::fuzz::config())]

        #[test]
        fn fuzz_a_forged_request_is_refused_or_compiles(line in crate::fuzz::damaged(sample())) {
            let Ok(request) = serde_json::from_slice::<AgentRequest>(&line) else { return Ok(()) };
            // The controller checks its own copy, and the compiling worker gets it as JSON again.
            let passed_on = serde_json::from_slice::<AgentRequest>(&serde_json::to_vec(&request)?)?;
            prop_assert_eq!(format!("{passed_on:?}"), format!("{request:?}"));
            if let AgentRequest::Subagent(Subagent { subagent }) = request
                && let Some(PolicyChoice::Given(policy)) = subagent.policy
            {
                let valid = policy.validate().is_ok();
                let table = compile(&Stack::of(Arc::unwrap_or_clone(policy)), &[]);
                prop_assert_eq!(table.is_ok(), valid);
            }
        }
    }
}
