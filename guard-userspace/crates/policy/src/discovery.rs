//! What `run` saw at a launch: the environment, and the values of the list variables.
//!
//! It is the caller's word. So a policy vets each grant that comes from it, and a ceiling takes none.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_PATTERN_BYTES;
use crate::pattern::{ListVariable, escape_path};
use crate::secret::looks_secret;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Discovery {
    /// The variables that are set and not empty. A value that isn't kept is `None`.
    pub(crate) env: BTreeMap<String, Option<String>>,
    /// For each variable that a file of settings sets, that file. It counts as [`Found::sources`] do.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) env_sources: BTreeMap<String, String>,
    pub found: Vec<Found>,
    #[serde(rename = "stand_ins")]
    pub replacements: Vec<Replacement>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blockers: Vec<Blocker>,
    /// Each proxy that the environment names: the variable, and `HOST:PORT`.
    pub proxies: Vec<(String, String)>,
    /// The person's files of package managers that hold a token.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub registry_settings: Vec<String>,
    /// The run only audits, so it starts without a workspace too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub audits: bool,
}

/// One value of a list variable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Found {
    pub list: ListVariable,
    /// An absolute pattern.
    pub pattern: String,
    /// The tool whose settings led to it.
    pub tool: Option<String>,
    /// Why it is there, in words.
    pub origin: String,
    /// The files that led to it. It grants nothing where an agent can write one of them.
    pub sources: Vec<String>,
}

/// Something of the person's that a tool can't have, and what it can be given instead: settings
/// without their tokens, or a cache of the agents' own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replacement {
    pub original: String,
    pub copy: String,
    /// The variables that lead the tool to it.
    pub variables: Vec<(String, String)>,
    /// Whether the tool writes there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cache: bool,
}

/// A file of settings that the presets can neither hand over nor hide, so that no run starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocker {
    pub file: String,
    pub problem: String,
    pub remedy: String,
}

/// The names in each `${env:NAME…}` of a pattern.
pub(crate) fn env_names(pattern: &str) -> impl Iterator<Item = &str> {
    pattern.split("${env:").skip(1).filter_map(|rest| rest.split([':', '}']).next())
}

impl Discovery {
    /// Takes an environment. The controller stores it, so values that may be secrets are left out.
    pub fn of_env(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let kept = |(name, value): (OsString, OsString)| {
            let name = name.into_string().ok().filter(|_| !value.is_empty())?;
            let is_fit =
                |value: &String| value.len() < MAX_PATTERN_BYTES && !looks_secret(&name, value);
            let value = value.into_string().ok().filter(is_fit);
            Some((name, value))
        };
        Self { env: variables.into_iter().filter_map(kept).collect(), ..Self::default() }
    }

    /// Without a value, the variable counts as unset. `source` is the file that sets it, if one does.
    pub fn set_variable(&mut self, name: &str, value: Option<String>, source: Option<&Path>) {
        self.env_sources.extend(source.map(|it| (name.to_owned(), it.display().to_string())));
        self.env.remove(name);
        self.env.extend(value.map(|value| (name.to_owned(), Some(value))));
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(name)?.as_deref()
    }

    /// This without the variables that no pattern names, which differ from one launch to the next.
    pub(crate) fn only(&self, names: &BTreeSet<&str>) -> Self {
        let env = self.env.iter().filter(|(name, _)| names.contains(name.as_str()));
        Self {
            env: env.map(|(name, value)| (name.clone(), value.clone())).collect(),
            env_sources: self.env_sources.clone(),
            found: self.found.clone(),
            replacements: self.replacements.clone(),
            blockers: self.blockers.clone(),
            proxies: self.proxies.clone(),
            registry_settings: Vec::new(),
            audits: self.audits,
        }
    }
}

impl Found {
    /// A path and what lies in it.
    pub fn new(list: ListVariable, path: &Path, origin: String) -> Self {
        Self { list, pattern: escape_path(path), tool: None, origin, sources: Vec::new() }
    }
}
