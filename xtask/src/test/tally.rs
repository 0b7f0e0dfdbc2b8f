//! Counts results.

use std::fmt;

#[derive(Debug, Default)]
pub struct Tally {
    pub passed: usize,
    /// The names of the tests that failed.
    pub failed: Vec<String>,
    /// Tests that were left out.
    pub ignored: usize,
}

impl Tally {
    /// For a guest that couldn't do its work.
    pub fn failure(place: impl fmt::Display, error: &anyhow::Error) -> Self {
        Self { failed: vec![format!("[{place}] {error:#}")], ..Self::default() }
    }

    pub fn add(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed.extend(other.failed);
        self.ignored += other.ignored;
    }

    /// Counts a line of the form `test NAME ... ok`.
    pub fn read(&mut self, place: &str, line: &str) {
        match line.strip_prefix("test ").and_then(|rest| rest.split_once(" ... ")) {
            Some((_, result)) if result.starts_with("ignored") => self.ignored += 1,
            Some((_, result)) if result.ends_with("ok") => self.passed += 1,
            Some((name, result)) if result.ends_with("FAILED") => {
                self.failed.push(format!("{place} {}", name.trim()));
            }
            _ => {}
        }
    }

    /// Adds a failure unless the guest ended well, and reported on each of its `total` tests.
    pub fn conclude(&mut self, place: &str, outcome: anyhow::Result<u8>, total: usize) {
        let reported = self.passed + self.failed.len();
        match outcome {
            Err(error) => self.failed.push(format!("{place} {error:#}")),
            Ok(status) if reported != total || (status != 0 && self.failed.is_empty()) => {
                self.failed
                    .push(format!("{place} status {status} after {reported} of {total} tests"));
            }
            Ok(_) => {}
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} ignored", self.passed, self.failed.len(), self.ignored)
    }
}
