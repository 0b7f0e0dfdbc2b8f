//! Shows how far long work has come. Quick work shows nothing.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use guard_policy::text::warn;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

const BAR_AFTER: Duration = Duration::from_millis(500);
/// Without a terminal, there is a line this often.
const LINE_EVERY: Duration = Duration::from_secs(15);

pub struct Progress {
    what: &'static str,
    /// `None` counts files.
    total_bytes: Option<u64>,
    done: u64,
    since: Instant,
    bar: Option<ProgressBar>,
}

impl Progress {
    pub fn of_files(what: &'static str) -> Self {
        Self { what, total_bytes: None, done: 0, since: Instant::now(), bar: None }
    }

    pub fn of_bytes(what: &'static str, total: u64) -> Self {
        Self { what, total_bytes: Some(total), done: 0, since: Instant::now(), bar: None }
    }

    pub fn add(&mut self, amount: u64) {
        self.done += amount;
        if self.total_bytes.is_none() && !self.done.is_multiple_of(256)
            || self.since.elapsed() < BAR_AFTER
        {
            return;
        }
        let how_far = match self.total_bytes {
            Some(total) => format!("{} of {}", HumanBytes(self.done), HumanBytes(total)),
            None => format!("{} files", self.done),
        };
        if self.bar.is_some() || std::io::stderr().is_terminal() {
            let style = || {
                ProgressStyle::with_template("agent-guard: {msg}")
                    .unwrap_or(ProgressStyle::default_spinner())
            };
            let bar = self.bar.get_or_insert_with(|| ProgressBar::no_length().with_style(style()));
            bar.set_message(format!("{}: {how_far}", self.what));
        } else if self.since.elapsed() > LINE_EVERY {
            warn(&format!("{}: {how_far}", self.what));
            self.since = Instant::now();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
