//! `[credentials]`: secrets that the gateway adds to requests, and the agent never sees.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::pattern::Site;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Credential {
    /// The agent finds the placeholder here.
    pub variable: String,
    pub from: SecretSource,
    pub sites: Vec<Site>,
    /// Sites that these files of settings name. Vetting moves them to `sites`, or drops them.
    #[serde(skip)]
    pub(crate) unvetted: Vec<(Site, Vec<String>)>,
    /// Only the agent's own process may use it.
    pub is_private: bool,
    /// The policy files that declare it. The last one's settings hold.
    pub files: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SecretSource {
    Variable,
    Command(String),
    File(PathBuf),
}
