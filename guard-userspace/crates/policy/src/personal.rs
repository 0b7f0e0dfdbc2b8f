//! Where a person's own files lie.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The name of a project's policy. In the workspace, a file of this name is always under review.
pub const PROJECT_FILE: &str = ".agent-guard.toml";
/// Below a home directory. No agent of that user can write there.
pub const DIRECTORY: &str = ".config/agent-guard";
/// Below a home directory, for checkpoints. No agent of that user can read or write there.
pub const STATE: &str = ".local/state/agent-guard";
/// Below a home directory: the agents' own caches, one directory for each tool.
pub const STORES: &str = ".cache/agent-guard/stores";
/// Below the home directory: itself, and what holds the files of many programs.
pub const SHARED: [&str; 6] = ["", ".cache", ".config", ".local", ".local/share", ".local/state"];

/// Whether `path` is, or lies in, a hidden directory of the home.
pub fn is_hidden(home: &Path, path: &Path) -> bool {
    let top = path.strip_prefix(home).ok().and_then(|rest| rest.iter().next());
    top.is_some_and(|name| name.as_bytes().starts_with(b"."))
}

/// The settings of the tool that `file` seems to belong to: `~/.config/TOOL`, or `~/.TOOL`.
pub fn settings_around(home: &Path, file: &Path) -> Option<PathBuf> {
    let mut names = file.strip_prefix(home).ok()?.iter();
    match names.next()?.to_str()? {
        ".config" => {
            Some(home.join(".config").join(names.next().filter(|it| *it != "agent-guard")?))
        }
        ".cache" | ".local" => None,
        name => (name.starts_with('.') && !name.ends_with("history")).then(|| home.join(name)),
    }
}
