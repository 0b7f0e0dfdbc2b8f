//! Reads events as an outside consumer would, with none of the product's code.

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct Event {
    pub version: u32,
    pub time: String,
    pub host: String,
    pub agent: String,
    pub subagent: Option<String>,
    pub verdict: String,
    pub op: String,
    pub target: String,
    pub pid: u32,
    pub uid: u32,
    pub exe: String,
    pub policy: String,
    pub policy_hash: String,
    pub rule: Option<Rule>,
    pub count: u64,
    pub reason: Option<String>,
    pub request: Option<String>,
    pub allow: Option<String>,
    pub advice: Option<String>,
    pub process: Option<String>,
    pub run: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Rule {
    pub tier: String,
    pub pattern: String,
    pub file: String,
    pub line: u32,
}

impl Event {
    #[track_caller]
    pub fn parse(line: &str) -> Self {
        serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in the event {line}"))
    }

    pub fn pattern(&self) -> Option<&str> {
        self.rule.as_ref().map(|rule| rule.pattern.as_str())
    }
}

/// The events in a file of JSON lines, which may be absent or still being written.
pub fn read_events(path: &str) -> Vec<Event> {
    read_matching(path, "")
}

pub(super) fn read_matching(path: &str, needle: &str) -> Vec<Event> {
    let bytes = std::fs::read(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.filter(|line| line.contains(needle)).map(Event::parse).collect()
}
