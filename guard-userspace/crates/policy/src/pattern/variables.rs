//! The variables that a pattern may have.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::error::Error;

/// The variables that stand for any number of paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ListVariable {
    Programs,
    Settings,
    Stores,
    Caches,
    Secrets,
    Tokens,
    Protected,
    ProjectSettings,
    ProjectOpen,
    Committed,
    GitDirs,
    Repositories,
    CommandModules,
    WorkspaceParents,
    NestedWorkspace,
}

impl ListVariable {
    pub(crate) const NAMES: [(&'static str, Self); 15] = [
        ("programs", Self::Programs),
        ("settings", Self::Settings),
        ("stores", Self::Stores),
        ("caches", Self::Caches),
        ("secrets", Self::Secrets),
        ("tokens", Self::Tokens),
        ("protected", Self::Protected),
        ("project_settings", Self::ProjectSettings),
        ("project_open", Self::ProjectOpen),
        ("committed", Self::Committed),
        ("git_dirs", Self::GitDirs),
        ("repositories", Self::Repositories),
        ("command_modules", Self::CommandModules),
        ("workspace_parents", Self::WorkspaceParents),
        ("nested_workspace", Self::NestedWorkspace),
    ];
}

/// Where `~` and `${…}` get their values.
#[derive(Clone, Copy)]
pub enum Variables<'a> {
    Of(&'a Context),
    /// Some value for each, to check a pattern's syntax.
    Placeholders,
    /// None: the pattern was resolved before.
    Forbidden,
}

impl<'a> Variables<'a> {
    const NAMES: [&'static str; 6] =
        ["workspace", "repository", "git_dir", "git_common_dir", "git_pointer", "containers"];

    pub(super) fn home(self) -> Result<&'a Path, Error> {
        match self {
            Self::Of(context) => Ok(&context.home),
            Self::Placeholders => Ok(Path::new("/-")),
            Self::Forbidden => Err(Error::new("a resolved pattern has a variable")),
        }
    }

    /// Reads `NAME}` from the start of `text`, and returns its value and the rest.
    /// No value means that the pattern matches nothing.
    pub(super) fn take(self, text: &str) -> Result<(Option<PathBuf>, &str), Error> {
        let (name, rest) =
            text.split_once('}').ok_or_else(|| Error::new("`${` is never closed"))?;
        let Some(index) = Self::NAMES.iter().position(|known| *known == name) else {
            let error = Error::new(format!("unknown variable `${{{name}}}`"));
            let is_list =
                ListVariable::NAMES.iter().any(|(list, _)| name.split(':').next() == Some(list));
            return Err(if name.eq_ignore_ascii_case("home") {
                error.help("write `~` for the home directory")
            } else if is_list {
                error.help(
                    "it stands for many paths, so it can only start a policy's rule for files",
                )
            } else if name.bytes().any(|c| c.is_ascii_uppercase())
                && !Self::NAMES.contains(&&*name.to_lowercase())
            {
                error.help(format!("for the environment's, write `${{env:{name}}}`"))
            } else {
                error.choose_from(name, &Self::NAMES)
            });
        };
        let Self::Of(context) = self else { return Ok((Some(self.home()?.into()), rest)) };
        if context.workspace.is_none() {
            return Err(Error::no_workspace(name));
        }
        let Context { workspace, git_dir, git_common_dir, git_pointer, .. } = context;
        let [workspace, git_dir, common, pointer] =
            [workspace, git_dir, git_common_dir, git_pointer].map(Option::as_deref);
        let paths = [workspace, context.repository(), git_dir, common, pointer];
        Ok((paths.get(index).map_or_else(|| context.containers(), |it| it.map(Into::into)), rest))
    }
}
