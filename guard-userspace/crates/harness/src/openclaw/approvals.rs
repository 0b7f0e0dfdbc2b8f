//! OpenClaw's exec approvals: a second document, which can only tighten the configuration.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::config::{Ask, Security};
use crate::{Error, document};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Approvals {
    pub(super) defaults: Settings,
    pub(super) agents: BTreeMap<String, Settings>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Settings {
    security: Option<Security>,
    ask: Option<Ask>,
    pub auto_allow_skills: Option<bool>,
    pub allowlist: Vec<AllowlistEntry>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
#[serde(expecting = "expected a pattern, or an object with a `pattern`")]
pub enum AllowlistEntry {
    Bare(String),
    Full { pattern: String, arg_pattern: Option<String> },
}

impl AllowlistEntry {
    pub fn pattern(&self) -> &str {
        let (Self::Bare(pattern) | Self::Full { pattern, .. }) = self;
        pattern.trim()
    }

    pub fn restricts_arguments(&self) -> bool {
        matches!(self, Self::Full { arg_pattern: Some(_), .. })
    }
}

impl Approvals {
    /// Reads `exec-approvals.json`, or the output of `openclaw approvals get --json`.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::from_document(path, &document::read_json5(path)?)
    }

    pub fn from_document(path: &Path, document: &Value) -> Result<Self, Error> {
        let document = document.get("file").unwrap_or(document);
        if document.get("version") != Some(&Value::from(1)) {
            return Err(Error::invalid(path, "expected exec approvals with \"version\": 1"));
        }
        let mut approvals: Self = document::convert(path, document)?;
        // Older releases called the main agent `default`.
        if let Some(old) = approvals.agents.remove("default") {
            let main = approvals.agents.entry("main".into()).or_default();
            main.security = main.security.or(old.security);
            main.ask = main.ask.or(old.ask);
            main.auto_allow_skills = main.auto_allow_skills.or(old.auto_allow_skills);
            main.allowlist.extend(old.allowlist);
        }
        Ok(approvals)
    }

    /// The settings that apply to `agent`, most specific first.
    fn layers(&self, agent: &str) -> impl Iterator<Item = &Settings> {
        [self.agents.get(&agent.to_lowercase()), self.agents.get("*")].into_iter().flatten()
    }

    fn setting<T>(&self, agent: &str, get: impl Fn(&Settings) -> Option<T>) -> Option<T> {
        self.layers(agent).chain([&self.defaults]).find_map(get)
    }

    pub fn security(&self, agent: &str) -> Option<Security> {
        self.setting(agent, |settings| settings.security)
    }

    pub fn ask(&self, agent: &str) -> Option<Ask> {
        self.setting(agent, |settings| settings.ask)
    }

    pub fn auto_allows_skills(&self, agent: &str) -> bool {
        self.setting(agent, |settings| settings.auto_allow_skills).unwrap_or(false)
    }

    pub fn allowlist(&self, agent: &str) -> impl Iterator<Item = &AllowlistEntry> {
        self.layers(agent).flat_map(|settings| &settings.allowlist)
    }
}
