//! What one run of a hook leaves for the next: a small file for each session or subagent.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::label::label;

/// No hook says reliably that a session has ended.
const KEEP: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// The subagent's type.
    pub kind: Option<String>,
    /// Denials up to this time, in an event's format, are old news.
    pub told_until: String,
}

pub struct NoteFile {
    directory: PathBuf,
    name: String,
}

impl NoteFile {
    pub fn new(harness_directory: &Path, actor: &str) -> Self {
        let directory = harness_directory.join("agent-guard-sessions");
        Self { directory, name: format!("{}.json", label(actor)) }
    }

    pub fn read(&self) -> Option<Note> {
        serde_json::from_slice(&fs::read(self.directory.join(&self.name)).ok()?).ok()
    }

    /// In one step, since a harness runs tools side by side.
    pub fn write(&self, note: &Note) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(&serde_json::to_vec(note)?)?;
        file.persist(self.directory.join(&self.name))?;
        Ok(())
    }

    pub fn remove_stale_neighbours(&self) {
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > KEEP)) {
                // Another hook may have been first.
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
