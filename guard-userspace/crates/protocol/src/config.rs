//! The daemon's configuration file. Every key is optional.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde::{Deserialize, Deserializer};

use crate::{approvals, paths};

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where /metrics and /healthz are served.
    #[serde(deserialize_with = "address_or_off")]
    pub metrics: Option<SocketAddr>,
    pub policy_dir: PathBuf,
    /// A policy that every agent must pass as well as its own.
    pub ceiling: Option<String>,
    pub log: Log,
    pub approvals: approvals::Config,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub path: PathBuf,
    /// The size at which the log is rotated.
    pub max_bytes: u64,
    /// How many rotated files are kept.
    pub keep: u8,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            metrics: Some(SocketAddr::from(([127, 0, 0, 1], 9477))),
            policy_dir: paths::POLICY_DIR.into(),
            ceiling: None,
            log: Log::default(),
            approvals: approvals::Config::default(),
        }
    }
}

impl Default for Log {
    fn default() -> Self {
        Self { path: paths::LOG.into(), max_bytes: 64 << 20, keep: 5 }
    }
}

fn address_or_off<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SocketAddr>, D::Error> {
    match String::deserialize(input)?.as_str() {
        "off" => Ok(None),
        text => text.parse().map(Some).map_err(|_| {
            serde::de::Error::custom("expected an address such as \"127.0.0.1:9477\", or \"off\"")
        }),
    }
}

impl Config {
    /// Reads `file`, or else the default file if there is one.
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let path = file.unwrap_or(Path::new(paths::CONFIG));
        match std::fs::read_to_string(path) {
            Err(error) if file.is_none() && error.kind() == ErrorKind::NotFound => {
                Ok(Self::default())
            }
            text => {
                Self::parse(&text.with_context(|| format!("reading {}", path.display()))?, path)
            }
        }
    }

    fn parse(text: &str, path: &Path) -> anyhow::Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let mut config: Self = toml::from_str(text).map_err(|error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or("");
            anyhow!("{}:{}: {}", path.display(), before.matches('\n').count() + 1, error.message())
        })?;
        let base = std::path::absolute(path)?.with_file_name("");
        config.policy_dir = base.join(&config.policy_dir);
        config.log.path = base.join(&config.log.path);
        if let Some(ceiling) = config.ceiling.as_mut().filter(|c| !guard_policy::is_name(c)) {
            *ceiling = base.join(&*ceiling).to_string_lossy().into_owned();
        }
        Ok(config)
    }

    /// The ceiling's name or file, if there is one.
    pub fn ceiling(&self) -> Option<&str> {
        // A dangling link or an unreadable directory must be an error at load, not "no ceiling".
        let absent = std::fs::symlink_metadata(paths::CEILING)
            .is_err_and(|error| error.kind() == ErrorKind::NotFound);
        self.ceiling.as_deref().or((!absent).then_some(paths::CEILING))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> anyhow::Result<Config> {
        Config::parse(text, Path::new("/etc/guard/config.toml"))
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        let config = parse("\u{feff}metrics = \"off\"\r\npolicy_dir = \"mine\"\r\n").unwrap();
        assert_eq!(config.metrics, None);
        assert_eq!(config.policy_dir, Path::new("/etc/guard/mine"));
    }

    #[test]
    fn an_error_names_the_file_and_line() {
        let error = parse("\n[log]\nkep = 3\n").err().unwrap().to_string();
        assert!(error.starts_with("/etc/guard/config.toml:3: unknown field `kep`"), "{error}");
    }
}
