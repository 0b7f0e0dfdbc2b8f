//! Where an agent may have written, in this run or an earlier one, under any preset.
//!
//! What lies there is no cause for a grant: an agent could have put it there for that.
//!
//! Each workspace is recorded in the home. A user with no home to write to has no records, so every
//! directory that they can change counts as an earlier workspace.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use guard_policy::{Context, STORES, Symlinks};
use rustix::fs::{Access, access};
use rustix::process::geteuid;
use sha2::{Digest, Sha256};

use super::system::{OsSystem, acts_for_root};

/// Below a home directory: a file for each workspace that there has been. No agent can write there.
const WORKSPACES: &str = ".config/agent-guard/workspaces";
const TEMPORARY: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// The name of the file that records something about `path`.
pub fn record_name(path: &Path) -> String {
    hex::encode(&Sha256::digest(path.as_os_str().as_bytes())[..16])
}

pub(super) fn create_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

fn record_of(home: &Path, workspace: &Path) -> PathBuf {
    home.join(WORKSPACES).join(record_name(workspace))
}

fn can_write(directory: &Path) -> bool {
    access(directory, Access::WRITE_OK).is_ok()
}

/// An owner can change the mode, and a mount may be read-only just for now.
fn can_change(directory: &Path) -> bool {
    can_write(directory) || directory.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw())
}

/// One user's view of those places.
#[derive(Clone, Copy)]
pub struct Exposed<'a> {
    pub home: &'a Path,
    /// This run's repository, or else its workspace.
    pub project: Option<&'a Path>,
}

impl<'a> Exposed<'a> {
    pub fn of(context: &'a Context) -> Self {
        Self { home: &context.home, project: context.repository().or(context.workspace.as_deref()) }
    }

    /// Whether the home lacks this directory and is closed to its user, as a service account's is.
    /// That never holds for root, who can change every directory.
    pub fn has_no_room_for(self, directory: &str) -> bool {
        !self.home.join(directory).exists() && !can_write(self.home) && !acts_for_root()
    }

    /// Notes that an agent is about to work in `workspace`, for all later runs. No agent may start
    /// there if this fails.
    pub fn record(self, workspace: &Path) -> io::Result<()> {
        let (records, record) = (self.home.join(WORKSPACES), record_of(self.home, workspace));
        if record.exists() || self.home.starts_with(workspace) {
            return Ok(());
        }
        let written = create_private(&records)
            .and_then(|()| fs::write(record, [workspace.as_os_str().as_bytes(), b"\n"].concat()));
        match written {
            Err(error) if !self.has_no_room_for(WORKSPACES) => {
                Err(io::Error::new(error.kind(), format!("{}: {error}", records.display())))
            }
            _ => Ok(()),
        }
    }

    /// Whether an agent may have made what has the real path `path`. A workspace that holds the
    /// home doesn't count, or nothing of the person's would ever be believed.
    pub(super) fn holds(self, path: &Path, symlinks: &mut Symlinks) -> bool {
        let stores = symlinks.walk(&self.home.join(STORES)).real;
        let is_unrecorded = self.has_no_room_for(WORKSPACES);
        path.ancestors().skip(1).take_while(|it| !self.home.starts_with(it)).any(|directory| {
            Some(directory) == self.project
                || directory == stores
                || TEMPORARY.iter().any(|it| directory == Path::new(it))
                || symlinks.exists(&record_of(self.home, directory))
                || is_unrecorded && can_change(directory)
        })
    }

    /// Whether an agent may have made the files in this directory.
    pub fn is_open(self, directory: &Path) -> bool {
        self.holds(&directory.join("any"), &mut Symlinks::new(&OsSystem))
    }

    /// The first symlink on the way to `path` that an agent may have made.
    pub fn planted_link(self, path: &Path) -> Option<PathBuf> {
        let mut symlinks = Symlinks::new(&OsSystem);
        let mut links = symlinks.walk(path).hops.into_iter().map(|hop| hop.link);
        links.find(|link| self.holds(link, &mut symlinks))
    }
}
