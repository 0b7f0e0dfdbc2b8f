//! Shows a run's denials, and writes them to its events file.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::Path;

use anyhow::Context;
use guard_common::verdict::Verdict;
use rustix::termios::{LocalModes, tcgetattr};

use super::summary::closing;
use guard_policy::text::warn;
use guard_protocol::events::{Event, Summary};

pub struct Reporter {
    file: Option<File>,
    /// Denials are held back while the command has the terminal.
    summary: Option<Summary>,
    seen: u64,
}

/// Whether a line on the terminal would disturb no full-screen program.
fn is_line_mode() -> bool {
    tcgetattr(std::io::stderr()).is_ok_and(|it| it.local_modes.contains(LocalModes::ICANON))
}

impl Reporter {
    pub fn new(path: Option<&Path>) -> anyhow::Result<Self> {
        let open = |path: &Path| {
            let file = File::options().append(true).create(true).open(path);
            file.with_context(|| format!("opening {}", path.display()))
        };
        let summary = std::io::stderr().is_terminal().then(Summary::default);
        Ok(Self { file: path.map(open).transpose()?, summary, seen: 0 })
    }

    pub fn report(&mut self, event: &Event) {
        self.seen += event.count;
        if let Some(file) = &mut self.file {
            let line = serde_json::to_string(event).map_err(std::io::Error::from);
            if let Err(error) = line.and_then(|line| file.write_all((line + "\n").as_bytes())) {
                warn(&format!("the events file is incomplete: {error}"));
                self.file = None;
            }
        }
        match &mut self.summary {
            // The person must hear of a question while it can still be answered.
            Some(summary) if event.verdict != Verdict::Ask.name() || !is_line_mode() => {
                summary.add(event.clone());
            }
            _ => warn(&event.describe()),
        }
    }

    /// `counted` is the kernel's count of the run's denials, if the controller could be asked.
    pub fn finish(self, counted: Option<u64>) {
        if let Some(summary) = self.summary.filter(|summary| summary.total > 0) {
            let total = summary.total;
            warn(&closing(summary.groups(), total));
        }
        match counted.map(|counted| counted.saturating_sub(self.seen)) {
            Some(0) => {}
            Some(missed) => {
                warn(&format!("{missed} more denials were counted, but not reported here"))
            }
            None => {
                warn("the controller is down; the run's last denials are logged when it is back")
            }
        }
    }
}
