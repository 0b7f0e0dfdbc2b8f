//! The ask tier, from the kernel's hold to a person's answer.

mod answering;
mod ceiling;
mod holding;
mod patterns;
mod remembering;
mod retrying;
mod unseen;
mod watch;

use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::support::*;

/// The status of a process that the guard killed.
pub const KILLED: i32 = 128 + libc::SIGKILL;
const ASK_TOUCH: &str = "[ask]\ncommand = ['touch *']";

/// A guarded command that goes on while the case answers for it.
pub struct Job {
    agent: Agent,
    what: String,
    child: Child,
}

impl Job {
    pub fn start(agent: &Agent, argv: &[&str]) -> Self {
        Self::spawn(agent, agent.command(argv))
    }

    pub fn sh(agent: &Agent, script: &str) -> Self {
        Self::start(agent, &["bash", "-ec", script])
    }

    fn spawn(agent: &Agent, mut command: Command) -> Self {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { agent: agent.clone(), what: format!("{command:?}"), child }
    }

    /// Waits until a command is held.
    #[track_caller]
    pub fn request(&mut self) -> Request {
        let request = self.asks_or_ends();
        request.unwrap_or_else(|| {
            panic!("{} ended without asking: {:?}", self.what, self.child.wait())
        })
    }

    /// Waits for the end, which must come without a question.
    #[track_caller]
    pub fn finish_unasked(mut self) -> Ran {
        if let Some(request) = self.asks_or_ends() {
            panic!("{} asked: {}", self.what, request.0);
        }
        self.finish()
    }

    pub fn finish(self) -> Ran {
        Ran::new(self.what, &self.child.wait_with_output().unwrap())
    }

    /// Waits for the request, answers it, and waits for the end.
    #[track_caller]
    pub fn answered(mut self, answer: &str) -> Ran {
        self.request().answer(answer);
        self.finish()
    }

    #[track_caller]
    fn asks_or_ends(&mut self) -> Option<Request> {
        wait_for("a request or the command's end", || match self.child.try_wait().unwrap() {
            Some(_) => Some(None),
            None => pending(&self.agent).into_iter().find(|r| !r.pids().is_empty()).map(Some),
        })
    }
}

/// An entry of `approvals list --json`.
#[derive(Debug)]
pub struct Request(pub Value);

impl Request {
    pub fn text(&self, field: &str) -> &str {
        self.0[field].as_str().unwrap()
    }

    fn pids(&self) -> Vec<u32> {
        serde_json::from_value(self.0["pids"].clone()).unwrap()
    }

    /// `answer` is the words after `approvals`, without the id: `allow --once`.
    #[track_caller]
    pub fn answer(&self, answer: &str) {
        self.answer_as(DEV, answer).ok();
    }

    fn answer_as(&self, user: User, answer: &str) -> Ran {
        let mut approvals = command(user, &["agent-guard", "approvals"]);
        approvals.args(answer.split(' ')).arg(self.text("id")).ran()
    }
}

fn listed(user: User, list: &str, agent: &Agent) -> Vec<Request> {
    let listing = guard(user, &["approvals", "list", "--json"]).ok().json();
    let entries = listing[list].as_array().unwrap().iter();
    entries.filter(|entry| entry["agent"] == *agent.id).cloned().map(Request).collect()
}

pub fn pending(agent: &Agent) -> Vec<Request> {
    listed(DEV, "pending", agent)
}

/// Those that other cases have left with the shared daemon.
pub fn deny_earlier_requests() {
    let listing = guard(DEV, &["approvals", "list", "--json"]).json();
    for earlier in listing["pending"].as_array().unwrap() {
        Request(earlier.clone()).answer_as(DEV, "deny");
    }
}

/// Waits until a command of the agent is held.
#[track_caller]
pub fn held(agent: &Agent) -> Request {
    wait_for("a held command", || pending(agent).into_iter().find(|r| !r.pids().is_empty()))
}

/// Waits for the request that a refused operation left.
#[track_caller]
fn left_request(agent: &Agent, op: &str, target: &str) -> Request {
    wait_for(&format!("the request `{op} {target}`"), || {
        pending(agent).into_iter().find(|r| r.text("op") == op && r.text("target") == target)
    })
}

/// An agent with these rules, under the shared daemon.
pub fn setup(rules: &str) -> (Scratch, Agent) {
    Daemon::shared();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).rules(rules);
    (scratch, agent)
}
