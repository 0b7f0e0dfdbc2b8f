//! What clients can ask of the broker, each with its reply. They are one JSON value a line, and
//! private: programs use the command line's `--json`. But a run outlives an upgrade, so what it and its hooks say keeps its form.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use guard_policy::{Context, Filesystem, Found, Key, Resolved, Reviewed, Stack};

use crate::approvals::{Answer, Listing, Outcome, Owner};
use crate::call::calls;
use crate::events::Event;
use crate::gateway::{Delivery, Needs};
use crate::journal::{Head, RunSummary};
use crate::requests::{
    Entered, Filter, Launched, NewAgent, NewSubagent, Proposal, Reloaded, Standing, Started, Status,
};
use crate::review::News;

calls! {
    /// On control.sock.
    Request:
    /// Checks a new agent. A [`Guard`] must follow.
    Run { agent: NewAgent } -> Proposal;
    /// Guards a child of the caller, or of its listener. It goes on as [`Resume`] does.
    Guard { child: u32, has_listener: bool } -> Started;
    /// Gives the serial again, and then the run's events. Any line ends them with a `Reply::End`.
    Resume { serial: u32 } -> u32;
    /// Checks an agent that is to be attached. A [`Cover`] must follow. `peers` are as for [`GetNeeds`].
    Attach { agent: NewAgent, cgroup: PathBuf, peers: Vec<String> } -> Needs;
    /// Guards that cgroup, and so perhaps the caller, which has done all else by now. Gives any warnings.
    Cover { delivery: Option<Delivery> } -> Vec<String>;
    /// For an agent that the caller started. Each of `peers` is `HOST:PORT`.
    GetNeeds { serial: u32, peers: Vec<String> } -> Needs;
    Equip { serial: u32, delivery: Delivery } -> ();
    /// Like the next two, it gives the number of agents that had the id.
    Detach { id: String } -> usize;
    Kill { id: String } -> usize;
    Override { id: String, time: Duration, reason: String } -> usize;
    /// Gives the ids of the agents that it set free.
    Unload { force: bool } -> Vec<String>;
    GetStatus {} -> Status;
    /// The events come before the reply. With `records`, they are of allowed actions.
    Events { records: bool, filter: Filter, follow: bool } -> ();
    /// For a run of the caller's. The journal's bytes follow.
    Journal { run: String } -> Head;
    /// Adds a layer to a run that the caller started: the one that asks before a change to what
    /// its checkpoint lacks.
    GuardUnsaved { run: String, policy: Arc<Resolved> } -> ();
    /// Gives the label of each step that the run's agent asks for, and takes a `StepTaken` for it.
    /// Gives none once the agent's last process has ended.
    Steps { run: String } -> Option<String>;
    /// What a run of the caller's has changed, for the web page.
    #[serde(transparent)]
    Summarize { summary: RunSummary } -> ();
    /// What the table of a running agent, or of its subagent, was compiled from.
    GetStack { id: String, subagent: Option<String> } -> (Stack, Vec<Filesystem>);
    /// Whether a review is all that keeps this process from replacing `config` by `config.lock`.
    MayReplaceConfig { pid: u32, config: PathBuf } -> bool;
    /// Root's policies.
    Reload {} -> Reloaded;
    /// The running agents whose policies the caller chose.
    Launches {} -> Vec<Launched>;
    /// Gives such an agent its policy as the caller has read it again. The reply is any warnings.
    Reapply { serial: u32, agent: NewAgent } -> Vec<String>;
    /// The owner's newest running agent, if there is one.
    Owned { owner: Owner } -> Option<(Arc<Stack>, Context)>;
    Allow { owner: Owner, key: Key, patterns: Vec<String>, time: Option<Duration> } -> Vec<Outcome>;
    /// For each of these denials, whether an `allow` covers it by now.
    AreAllowed { events: Vec<Event> } -> Vec<bool>;
    /// Answers a request, and all others that the pattern matches.
    AllowPattern { id: String, pattern: String, time: Option<Duration> } -> Outcome;
    ListApprovals {
        /// Include the secrets of pending commands.
        reveal: bool,
        /// Wait a while until the listing's revision is no longer this one.
        after: Option<u64>,
    } -> Listing;
    AnswerRequest { id: String, answer: Answer } -> Outcome;
    /// A link that opens the web page as the caller.
    WebLink {} -> String;
    /// Provokes a real denial. The reply says which optimisations are in use.
    Prove {} -> String;
    /// Asks a controller that `run` started to make way for the daemon. Gives whether it will.
    Yield {} -> bool;
    /// Gives a run's monitor its news, and takes its `review::Message`s.
    Monitor { token: String } -> News;
    /// Puts more patterns under review for a run. Gives all its rules, unless its agent has ended.
    Review { token: String, patterns: Vec<String> } -> Option<Reviewed>;
    /// Tells the trail of changes that the caller has settled. Without `accept`, nobody answered.
    NoteReview { workspace: Option<String>, paths: Vec<String>, accept: Option<bool> } -> ();
}

calls! {
    /// On agent.sock.
    AgentRequest [
        /// What the caller's policies were resolved for.
        GetContext as Context -> Context;
        /// What was found at the agent's launch.
        GetFound as Found -> Vec<Found>;
        /// The recent denials of the caller's scope and those below it, oldest first.
        Denials as Denials -> Vec<Event>;
        /// How the caller's agent stands.
        GetStanding as Standing -> Standing;
    ]:
    /// Moves the caller into a subagent.
    #[serde(transparent)]
    Subagent { subagent: NewSubagent } -> Entered;
    /// Adds a step to the caller's run, and gives its number.
    Step { label: String } -> usize;
    /// For the caller's subagent, which takes only a CA.
    GetOwnNeeds {} -> Needs;
    EquipOwn { delivery: Delivery } -> ();
}

#[cfg(test)]
#[test]
fn what_a_running_agent_says_is_understood_after_an_upgrade() {
    let subagent = r#"{"subagent":{"id":"a","kind":null,"policy":null,"audit":false}}"#;
    for line in [r#""context""#, r#""found""#, r#""denials""#, subagent] {
        serde_json::from_str::<AgentRequest>(line).expect(line);
    }
    let config = r#"{"may_replace_config":{"pid":1,"config":"/a"}}"#;
    for line in [r#"{"resume":{"serial":1}}"#, r#"{"journal":{"run":"a"}}"#, config] {
        serde_json::from_str::<Request>(line).expect(line);
    }
    let refusal: crate::requests::Reply = crate::Refused::from(&anyhow::anyhow!("no")).into();
    assert_eq!(serde_json::to_string(&refusal).unwrap(), r#"{"failed":"no"}"#);
}
