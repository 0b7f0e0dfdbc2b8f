//! The journal of a run with a checkpoint: each path that the kernel saw it change, and who did.

use std::collections::BTreeSet;
use std::io::{BufRead, Read};
use std::time::SystemTime;

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};

use crate::Client;
use crate::requests::Request;

pub const VERSION: u32 = 1;
const ID_DIGITS: usize = 8;

pub fn is_run_id(text: &str) -> bool {
    text.len() == ID_DIGITS && text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
}

/// A path is text unless it isn't UTF-8.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum RawPath {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Vec<u8>> for RawPath {
    fn from(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
    }
}

/// One line of JSON.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Version(u32),
    /// A path, and the subagent that changed it: empty for the agent itself.
    Changed(RawPath, String),
    /// The same for a directory that was renamed, with all that it holds.
    Moved(RawPath, String),
    /// The agent's last process has ended. `lost` records are missing.
    Ended {
        time: SystemTime,
        lost: u64,
    },
}

/// What the controller knows beyond the lines.
#[derive(Debug, Serialize, Deserialize)]
pub struct Head {
    pub is_running: bool,
    /// The records lost so far, if the journal has no end yet and the controller knows the agent.
    pub lost: Option<u64>,
    pub bytes: u64,
}

/// A journal as it was read.
#[derive(Debug, Default)]
pub struct Journal {
    /// Each path with its subagent.
    pub changed: BTreeSet<(Vec<u8>, String)>,
    pub moved: BTreeSet<(Vec<u8>, String)>,
    pub is_running: bool,
    pub ended: Option<SystemTime>,
    /// Whether it has every change.
    pub is_whole: bool,
}

impl Journal {
    pub fn fetch(run: &str) -> anyhow::Result<Self> {
        let mut client = Client::connect()?;
        let head = client.call(&Request::Journal { run: run.to_owned() })?;
        Self::read(&head, client.into_rest())
    }

    pub fn read(head: &Head, input: impl BufRead) -> anyhow::Result<Self> {
        let mut journal = Self { is_running: head.is_running, ..Self::default() };
        let (mut input, mut lost, mut is_damaged) = (input.take(head.bytes), head.lost, false);
        let bytes = |path| match path {
            RawPath::Text(text) => text.into_bytes(),
            RawPath::Bytes(bytes) => bytes,
        };
        for line in input.by_ref().split(b'\n') {
            match serde_json::from_slice(&line?) {
                Ok(Line::Version(VERSION)) => {}
                Ok(Line::Version(other)) => {
                    bail!("the run's journal has version {other}, not {VERSION}")
                }
                Ok(Line::Changed(path, who)) => drop(journal.changed.insert((bytes(path), who))),
                Ok(Line::Moved(path, who)) => drop(journal.moved.insert((bytes(path), who))),
                Ok(Line::Ended { time, lost: count }) => {
                    (journal.ended, lost) = (Some(time), Some(count))
                }
                Err(_) => is_damaged = true,
            }
        }
        ensure!(input.limit() == 0, "the controller has gone");
        Ok(Self { is_whole: lost == Some(0) && !is_damaged, ..journal })
    }
}

/// What `changes` says of a run, in short.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunSummary {
    pub run: String,
    pub agent: String,
    pub workspace: String,
    /// A time as events have it.
    pub started: String,
    pub total: usize,
    /// At most [`Self::MAX_ROWS`], those that run later first.
    pub rows: Vec<ChangeRow>,
}

impl RunSummary {
    pub const MAX_ROWS: usize = 200;
}

/// One change. It is also the format of `changes --json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeRow {
    /// `added`, `modified`, `deleted` or `renamed`.
    pub change: String,
    /// Relative to the workspace, if it lies inside. A directory's ends in `/`.
    pub path: String,
    /// The name that a renamed file had.
    pub from: Option<String>,
    /// `agent` or `agent/subagent`. None if it wasn't recorded.
    pub by: Vec<String>,
    pub runs_later: bool,
    /// Why the checkpoint doesn't have what was there, if it doesn't.
    pub unsaved: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, lost: Option<u64>) -> anyhow::Result<Journal> {
        Journal::read(&Head { is_running: false, lost, bytes: text.len() as u64 }, text.as_bytes())
    }

    #[test]
    fn only_a_journal_that_accounts_for_every_record_is_whole() {
        let lines = "{\"version\":1}\n{\"changed\":[[47,233],\"a/b\"]}\n";
        let end =
            |lost| serde_json::to_string(&Line::Ended { time: SystemTime::now(), lost }).unwrap();
        let journal = read(&(lines.to_owned() + &end(0)), None).unwrap();
        assert!(journal.is_whole && journal.changed.contains(&(b"/\xe9".into(), "a/b".into())));
        assert!(read(lines, Some(0)).unwrap().is_whole);
        for text in [lines.into(), lines.to_owned() + &end(1), format!("{{\"cha\n{}", end(0))] {
            assert!(!read(&text, None).unwrap().is_whole, "{text}");
        }
        assert!(read("{\"version\":2}", None).unwrap_err().to_string().contains("version 2"));
    }
}
