//! The public event format. Fields may be added, never changed.

use std::time::{Duration, UNIX_EPOCH};

use guard_common::verdict::{Op, Verdict};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use guard_policy::RuleRef;
use guard_policy::text::printable;

/// One denial or recorded action, or a run of equal ones. See docs/events.md.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    pub version: u32,
    /// RFC 3339, in UTC, with milliseconds.
    pub time: String,
    pub host: String,
    pub agent: String,
    /// `None` for the agent itself; a `/` path when nested.
    pub subagent: Option<String>,
    /// `deny`, `would_deny` or `ask`; for a record, `allow`; in the trail, a [`Milestone`](super::Milestone).
    pub verdict: String,
    /// A policy key, or `floor`.
    pub op: String,
    /// A path (a directory's ends in `/`), `ADDRESS:PORT`, `HOST:PORT`, `unix:…`, a command, a request or a push.
    pub target: String,
    pub pid: u32,
    pub uid: u32,
    pub exe: String,
    pub policy: String,
    pub policy_hash: String,
    /// `None` for a default or the floor.
    pub rule: Option<RuleRef>,
    pub count: u64,
    /// Why, where no rule or default is the cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace: Option<String>,
    /// The home directory of the agent's user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<String>,
    /// For `ask`, the id to give to `approvals allow`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// The subagent's type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subagent_type: Option<String>,
    /// The pattern to give to `agent-guard allow`, if that would help and is safe to offer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow: Option<String>,
    /// Only root can allow it, since root chose the agent's policy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_root: bool,
    /// What a person can do about it, or why nothing is offered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
    /// `agent` or `child`, for an event that a process caused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<String>,
    /// For a record, the id of the run, if that has a checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// For an agent's start or end: `enforce` or `audit`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
    /// Who started an agent, or answered: `terminal:UID`, `web:UID` or `telegram:USER`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// When an approval ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<String>,
}

impl Event {
    pub const VERSION: u32 = 1;

    /// An event of this host at this moment, with nothing else filled in.
    pub fn now(op: Op, verdict: Verdict) -> Self {
        Self {
            version: Self::VERSION,
            time: super::timestamp(std::time::SystemTime::now()),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            verdict: verdict.name().to_owned(),
            op: op.name().to_owned(),
            count: 1,
            ..Self::default()
        }
    }

    /// `agent`, or `agent/subagent`.
    pub fn actor(&self) -> String {
        match &self.subagent {
            Some(subagent) => format!("{}/{subagent}", self.agent),
            None => self.agent.clone(),
        }
    }

    /// The fields that have a value, by their names in the log. Those of `rule` are `rule.tier` and so on.
    pub fn fields(&self) -> Vec<(String, Value)> {
        let Ok(Value::Object(all)) = serde_json::to_value(self) else { return Vec::new() };
        let flat = all.into_iter().flat_map(|(name, value)| match value {
            Value::Object(parts) => {
                parts.into_iter().map(|(part, it)| (format!("{name}.{part}"), it)).collect()
            }
            value => vec![(name, value)],
        });
        flat.filter(|(_, value)| !value.is_null() && value != "").collect()
    }

    /// Its time since the epoch, or zero if that is malformed.
    pub fn unix_time(&self) -> Duration {
        let time = humantime::parse_rfc3339(&self.time).ok();
        time.and_then(|it| it.duration_since(UNIX_EPOCH).ok()).unwrap_or_default()
    }

    /// Whether it tells of a command that waits for an answer. If that is no, a denial follows.
    pub fn is_held(&self) -> bool {
        self.verdict == Verdict::Ask.name()
            && [Op::Exec, Op::Command].iter().any(|op| op.name() == self.op)
            && self.request.is_some()
    }

    /// The rule, default or floor item that caused the verdict, in words.
    pub fn cause(&self) -> String {
        match (&self.rule, &self.reason) {
            (Some(rule), None) if rule.tier == "private" => {
                format!("{rule}: only the agent's own process may")
            }
            (Some(rule), reason) => {
                let also = reason.as_ref().map(|reason| format!("; {reason}")).unwrap_or_default();
                format!("{rule}{also}")
            }
            (None, Some(reason)) => reason.clone(),
            (None, None) => format!("no rule of {} allows it", self.policy),
        }
    }

    /// Offers `allow` for a pattern. `sudo` is for an agent whose policy root chose.
    pub fn offer(&mut self, pattern: String, sudo: bool) {
        let (Ok(agent), Ok(quoted)) = (shlex::try_quote(&self.agent), shlex::try_quote(&pattern))
        else {
            return;
        };
        self.needs_root = sudo;
        let (sudo, gap) =
            (if sudo { "sudo " } else { "" }, if agent.starts_with('-') { '=' } else { ' ' });
        self.advice = Some(format!(
            "to allow it: {sudo}agent-guard allow --agent{gap}{agent} {} {quoted}",
            self.op
        ));
        self.allow = Some(pattern);
    }

    /// What to do about it, in words.
    pub fn remedy(&self) -> Option<String> {
        let answer = |request| format!("to allow it: agent-guard approvals allow {request}");
        self.advice.clone().or(self.request.as_ref().filter(|_| self.count > 0).map(answer))
    }

    /// How to read the rule, if no file on the disk has it.
    pub fn reference(&self) -> Option<String> {
        Some(format!("to read the rule: agent-guard preset show {}", self.rule.as_ref()?.preset()?))
    }

    /// What happened and why, safe to show on a terminal.
    pub fn headline(&self) -> String {
        let Self { verdict, op, target, count, .. } = self;
        let times = if *count > 1 { format!(" x{count}") } else { String::new() };
        let is_record = verdict == Verdict::Allow.name();
        let cause = if is_record { String::new() } else { format!(" ({})", self.cause()) };
        printable(&format!("{verdict} {op} {target} [{}]{cause}{times}", self.actor()))
    }

    /// The headline and what to do, as one line that is safe to show on a terminal.
    pub fn describe(&self) -> String {
        let parts = [Some(self.headline()), self.reference(), self.remedy()];
        printable(&Vec::from_iter(parts.into_iter().flatten()).join("; "))
    }
}
