//! What a policy's variables stand for.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Below a home directory: the images and volumes of the agents' container engines.
pub const CONTAINERS: &str = ".cache/agent-guard/containers";

/// The user and the workspace that a policy is resolved for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    pub home: PathBuf,
    pub workspace: Option<PathBuf>,
    /// The git directory of the repository that the workspace is, or lies in. Without a repository, rules that use it match nothing.
    pub git_dir: Option<PathBuf>,
    /// The git directory that all worktrees of the repository share.
    pub git_common_dir: Option<PathBuf>,
    /// The repository's `.git`, if that is a file or link that points elsewhere.
    pub git_pointer: Option<PathBuf>,
    /// In a linked worktree: the workspace's place in the main one. Vetter and approvals are kept
    /// under it. For a repository whose git directory isn't called `.git`, it lies in that directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub main_workspace: Option<PathBuf>,
}

impl Context {
    /// The root of the repository's working tree. It is never the home directory or above.
    pub fn repository(&self) -> Option<&Path> {
        let git_dir = self.git_dir.as_ref()?;
        self.git_pointer
            .as_ref()
            .unwrap_or(git_dir)
            .parent()
            .filter(|it| !self.home.starts_with(it))
    }

    /// Holds the stores of this project's container engines.
    pub fn containers(&self) -> Option<PathBuf> {
        let project = self.main_workspace.as_ref().or(self.workspace.as_ref())?;
        let name = hex::encode(&Sha256::digest(project.as_os_str().as_encoded_bytes())[..8]);
        Some(self.home.join(CONTAINERS).join(name))
    }

    /// What to tell the user if the workspace's `.git` file was not believed.
    pub fn warning(&self) -> Option<String> {
        let pointer = self.git_pointer.as_ref().filter(|_| self.git_dir.is_none())?.display();
        Some(format!(
            "{pointer} names no repository that points back at it, so nothing is granted there \
             (`git worktree repair` mends a moved worktree; if you moved the git directory, run \
             `git config core.worktree \"$PWD\"` at the top of its working tree)"
        ))
    }
}
