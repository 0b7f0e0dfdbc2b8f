//! answers.jsonl: who answered what, one JSON object a line. The trail gets each answer too.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;
use serde::Serialize;

use super::limits::ANSWER_LOG_BYTES;
use super::timestamp;
use crate::events::Trail;
use crate::files;
use guard_protocol::approvals::{Answer, Kind, Summary, describe_person};
use guard_protocol::events::{Event, Milestone};

/// Fields may be added, never changed.
#[derive(Serialize)]
struct Line<'a> {
    version: u32,
    time: String,
    answer: &'a str,
    by: &'a str,
    expires: Option<String>,
    /// Only for an approval of a pattern.
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<Kind>,
    #[serde(flatten)]
    summary: &'a Summary,
}

pub(super) struct AnswerLog(PathBuf, Trail);

impl AnswerLog {
    pub fn new(dir: &Path, trail: Trail) -> Self {
        Self(dir.join("answers.jsonl"), trail)
    }

    /// A no counts even if this fails, so the trail has that all the same.
    pub fn record(
        &self,
        answer: Answer,
        by: &str,
        (kind, expires): (Option<Kind>, Option<SystemTime>),
        summary: &Summary,
    ) -> anyhow::Result<()> {
        let (time, expires) = (timestamp(SystemTime::now()), expires.map(timestamp));
        let line = Line { version: 1, time, answer: answer.name(), by, expires, kind, summary };
        let logged = self.append(serde_json::to_string(&line)?);
        if logged.is_ok() || matches!(answer, Answer::Deny | Answer::Revoke) {
            let Summary { id, uid, agent, workspace, op, target, .. } = summary.clone();
            let reach = if kind.is_some() { ", for all that matches" } else { "" };
            self.1.add([Event {
                agent,
                target,
                uid,
                workspace,
                reason: Some(format!("by {}{reach}", describe_person(by))),
                request: Some(id),
                by: Some(by.to_owned()),
                expires: line.expires,
                ..Milestone::from(answer).event(&op)
            }]);
        }
        logged.with_context(|| format!("cannot log the answer in {}", self.0.display()))
    }

    fn append(&self, line: String) -> io::Result<()> {
        if files::look(&self.0).is_ok_and(|log| log.bytes >= ANSWER_LOG_BYTES) {
            files::rename(&self.0, &self.0.with_extension("jsonl.1"))?;
        }
        let mut file = files::open_lines(&self.0)?;
        file.write_all((line + "\n").as_bytes())?;
        file.sync_data()
    }
}
