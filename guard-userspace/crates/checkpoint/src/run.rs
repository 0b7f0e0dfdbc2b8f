//! The runs in the store: beginning one, and finding it again.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Context;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::disk::bytes;
use crate::roots::Roots;
use crate::snapshot::{Snapshot, Why};
use crate::store::{Name, Saved, Store, make_directory};

pub fn new_id() -> io::Result<String> {
    let mut bytes = [0; 4];
    getrandom(&mut bytes[..], GetRandomFlags::empty())?;
    Ok(hex::encode(bytes))
}

/// An agent's run, or an undo.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub id: String,
    pub agent: String,
    /// For an undo, the run that it is of.
    pub undoes: Option<String>,
    pub started: SystemTime,
    pub roots: Roots,
    pub(crate) before: Saved,
    pub(crate) after: Option<Saved>,
    pub(crate) authors: Option<Name>,
}

impl Run {
    /// Whether it has its closing snapshot.
    pub fn is_closed(&self) -> bool {
        self.after.is_some()
    }

    /// The name under which an undo makes each file ready, beside its place.
    pub(crate) fn draft_name(&self) -> String {
        format!(".undo-{}", self.undoes.as_ref().unwrap_or(&self.id))
    }
}

/// What a directory has, by name from last to first. Runs' names start with their times.
pub fn newest_first(directory: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path()));
    paths.sort_by(|a, b| b.file_name().cmp(&a.file_name()));
    paths
}

pub fn read(path: &Path) -> anyhow::Result<Run> {
    let run = fs::read(path).and_then(|text| Ok(serde_json::from_slice(&text)?));
    run.with_context(|| format!("reading {}", path.display()))
}

impl Store {
    pub(crate) fn directory_of(&self, workspace: &Path) -> PathBuf {
        self.root.join("runs").join(&blake3::hash(bytes(workspace)).to_hex()[..32])
    }

    pub(crate) fn write(&self, run: &Run) -> anyhow::Result<()> {
        let (directory, time) =
            (self.directory_of(&run.roots.workspace), run.started.duration_since(UNIX_EPOCH)?);
        let path = directory.join(format!("{:020}-{}.json", time.as_micros(), run.id));
        let written = make_directory(&directory)
            .and_then(|()| self.replace(&path, &serde_json::to_vec(run)?));
        written.with_context(|| format!("writing {}", path.display()))
    }

    /// The files of all runs, newest first.
    pub(crate) fn all_runs(&self) -> Vec<PathBuf> {
        let mut files = Vec::from_iter(
            newest_first(&self.root.join("runs")).iter().flat_map(|it| newest_first(it)),
        );
        files.sort_by(|a, b| b.file_name().cmp(&a.file_name()));
        files
    }

    pub fn find(&self, id: &str) -> anyhow::Result<Option<Run>> {
        let end = format!("-{id}.json");
        self.all_runs()
            .iter()
            .find(|path| bytes(path).ends_with(end.as_bytes()))
            .map(|it| read(it))
            .transpose()
    }

    /// The runs of the nearest workspace at or above `directory`, newest first.
    pub fn runs_at(&self, directory: &Path) -> impl Iterator<Item = anyhow::Result<Run>> + use<> {
        let mut lists = directory.ancestors().map(|it| newest_first(&self.directory_of(it)));
        lists.find(|it| !it.is_empty()).into_iter().flatten().map(|path| read(&path))
    }

    /// The workspace's last snapshot, or an empty one if that can't be had.
    pub(crate) fn latest(&self, workspace: &Path) -> Snapshot {
        let run = newest_first(&self.directory_of(workspace)).first().and_then(|it| read(it).ok());
        run.and_then(|it| self.load(it.after.as_ref().unwrap_or(&it.before)).ok())
            .unwrap_or_default()
    }

    /// Takes a run's checkpoint. Returns each path that it had to leave out, and why.
    pub fn begin(
        &self,
        id: &str,
        agent: &str,
        roots: Roots,
    ) -> anyhow::Result<Vec<(String, &'static str)>> {
        let snapshot = self.snapshot(&roots, &[], &self.latest(&roots.workspace))?;
        let unsaved = snapshot.entries.iter().filter_map(|(path, entry)| {
            let why = entry.unsaved().filter(|&why| why != Why::Ignored)?;
            Some((roots.shown(path), why.text()))
        });
        let (unsaved, mut batch) = (unsaved.collect(), self.batch());
        let before = batch.add_snapshot(&snapshot)?;
        batch.commit()?;
        let (id, agent, started) = (id.to_owned(), agent.to_owned(), snapshot.taken);
        self.write(&Run {
            id,
            agent,
            undoes: None,
            started,
            roots,
            before,
            after: None,
            authors: None,
        })?;
        Ok(unsaved)
    }
}
