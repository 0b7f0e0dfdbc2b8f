//! The part of `openclaw.json` that decides what an agent may do.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::include;
use crate::{Error, document};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub(super) tools: Tools,
    pub(super) agents: Agents,
    pub channels: Map<String, Value>,
    pub models: Models,
    /// The file itself, then each one that it includes.
    #[serde(skip)]
    pub files: Vec<PathBuf>,
    /// The file as a whole, for the importer to list what it doesn't read.
    #[serde(skip)]
    pub(crate) document: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Models {
    pub providers: BTreeMap<String, Provider>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Provider {
    pub base_url: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Agents {
    pub defaults: Agent,
    entries: Option<BTreeMap<String, Agent>>,
    /// The older form. After loading, it holds the agents of either form.
    pub list: Vec<Agent>,
    pub ownership: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Agent {
    pub id: String,
    pub default: bool,
    pub workspace: Option<String>,
    pub sandbox: Sandbox,
    pub tools: Tools,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Sandbox {
    pub mode: Option<SandboxMode>,
    pub workspace_access: Option<WorkspaceAccess>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Tools {
    pub profile: Option<Profile>,
    pub allow: Option<Vec<String>>,
    pub also_allow: Option<Vec<String>>,
    pub deny: Option<Vec<String>>,
    pub by_provider: BTreeMap<String, Tools>,
    pub sandbox: Nested,
    pub subagents: Nested,
    pub exec: Exec,
    /// Keys that no verdict here depends on, for the importer to list.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Nested {
    pub tools: ToolLists,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Exec {
    pub host: Option<ExecHost>,
    mode: Option<ExecMode>,
    security: Option<Security>,
    ask: Option<Ask>,
    pub strict_inline_eval: Option<bool>,
    pub safe_bins: Option<Vec<String>>,
    pub safe_bin_profiles: Map<String, Value>,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Profile {
    Minimal,
    Coding,
    Messaging,
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SandboxMode {
    Off,
    NonMain,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkspaceAccess {
    None,
    Ro,
    Rw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExecHost {
    Auto,
    Sandbox,
    Gateway,
    Node,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ExecMode {
    Deny,
    Allowlist,
    Ask,
    Auto,
    Full,
}

/// Strictest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Security {
    Deny,
    Allowlist,
    Full,
}

/// Strictest last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ask {
    Off,
    OnMiss,
    Always,
}

impl Exec {
    /// `mode` replaces the older pair of keys.
    pub(super) fn policy(&self) -> (Option<Security>, Option<Ask>) {
        let (security, ask) = match self.mode {
            None => return (self.security, self.ask),
            Some(ExecMode::Deny) => (Security::Deny, Ask::Off),
            Some(ExecMode::Allowlist) => (Security::Allowlist, Ask::Off),
            Some(ExecMode::Ask | ExecMode::Auto) => (Security::Allowlist, Ask::OnMiss),
            Some(ExecMode::Full) => (Security::Full, Ask::Off),
        };
        (Some(security), Some(ask))
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ToolLists {
    pub allow: Option<Vec<String>>,
    pub also_allow: Option<Vec<String>>,
    pub deny: Option<Vec<String>>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let (document, files) = include::load(path)?;
        Ok(Self { files, ..Self::from_document(path, &document)? })
    }

    pub fn from_document(path: &Path, document: &Value) -> Result<Self, Error> {
        let mut config: Self = document::convert(path, document)?;
        config.document = document.clone();
        if let Some(entries) = config.agents.entries.take() {
            config.agents.list = entries.into_iter().map(|(id, a)| Agent { id, ..a }).collect();
        }
        if config.agents.list.iter().any(|agent| agent.id.trim().is_empty()) {
            return Err(Error::invalid(path, "an agent has no id"));
        }
        Ok(config)
    }
}
