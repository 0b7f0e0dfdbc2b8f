//! Filesystems and their mounts: how the kernel's view of a file maps to the names in rules.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Writing to these would leave the cgroup, drop the guard's pins or reprogram the kernel.
const SEALED_KINDS: [&str; 6] = ["cgroup", "cgroup2", "bpf", "securityfs", "tracefs", "debugfs"];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Filesystem {
    /// Its key in the table.
    pub key: u32,
    /// Its type, as in mountinfo.
    pub kind: String,
    pub mounts: Vec<Mount>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mount {
    /// The directory or file that is mounted, from the filesystem's own root.
    #[serde(with = "crate::raw_paths::one")]
    pub root: PathBuf,
    /// Where it appears.
    #[serde(with = "crate::raw_paths::one")]
    pub point: PathBuf,
}

impl Filesystem {
    /// Whether the floor forbids all changes to it.
    pub fn is_sealed(&self) -> bool {
        SEALED_KINDS.contains(&self.kind.as_str())
    }

    /// Every name of the file at `path`, an absolute path from the filesystem's own root.
    pub fn names(&self, path: &Path) -> Vec<PathBuf> {
        let mut names = Vec::new();
        for mount in &self.mounts {
            if let Some(name) = rebase(path, &mount.root, &mount.point)
                && !names.contains(&name)
            {
                names.push(name);
            }
        }
        names
    }
}

/// The filesystem on which the name `path` lies, and the path from that filesystem's own root.
pub fn locate<'a>(filesystems: &'a [Filesystem], path: &Path) -> Option<(&'a Filesystem, PathBuf)> {
    let mounts = filesystems.iter().flat_map(|fs| fs.mounts.iter().map(move |mount| (fs, mount)));
    let (filesystem, mount) = mounts
        .filter(|(_, mount)| path.starts_with(&mount.point))
        .max_by_key(|(_, mount)| mount.point.components().count())?;
    Some((filesystem, rebase(path, &mount.point, &mount.root)?))
}

fn rebase(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    let rest = path.strip_prefix(from).ok()?;
    let mut name = PathBuf::with_capacity(to.as_os_str().len() + 1 + rest.as_os_str().len());
    name.extend(to.components().chain(rest.components()));
    Some(name)
}
