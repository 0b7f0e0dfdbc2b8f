//! The daemon's configuration file. Every key is optional.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use guard_policy::System;
use serde::{Deserialize, Deserializer};

use crate::gateway::Proxy;
use crate::require::Require;
use crate::{approvals, otlp, paths};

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
    /// The log of allowed actions.
    pub activity: Log,
    /// The log of agents' starts and ends, and of people's answers.
    pub trail: Log,
    pub checkpoints: Checkpoints,
    pub approvals: approvals::Config,
    pub otlp: Option<otlp::Config>,
    pub require: Require,
    pub shares: Shares,
    /// For agents that are started without proxy variables.
    pub proxy: Option<ProxyConfig>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProxyConfig {
    #[serde(deserialize_with = "proxy_url")]
    pub url: Proxy,
    #[serde(default)]
    pub no_proxy: Vec<String>,
    /// It holds `USER:PASSWORD`.
    pub login_file: Option<PathBuf>,
}

fn proxy_url<'de, D: Deserializer<'de>>(input: D) -> Result<Proxy, D::Error> {
    match Proxy::parse(&String::deserialize(input)?).map_err(serde::de::Error::custom)? {
        Proxy { authorization: Some(_), .. } => Err(serde::de::Error::custom(
            "agents can read this file: put the login in a login_file",
        )),
        proxy => Ok(proxy),
    }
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

/// The bounds of each user's store of checkpoints.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Checkpoints {
    pub max_bytes: u64,
    /// A larger file isn't saved, unless it holds a repository's history.
    pub max_file_bytes: u64,
    pub keep_days: u32,
}

impl Default for Checkpoints {
    fn default() -> Self {
        Self { max_bytes: 5 << 30, max_file_bytes: 100 << 20, keep_days: 30 }
    }
}

/// What each user but root may have of the machine's guard.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shares {
    /// Agents and subagents at one time.
    pub scopes: usize,
    /// Kernel memory for compiled policies.
    pub table_bytes: usize,
    /// The policies in force, as the controller stores them.
    pub record_bytes: usize,
    /// Open connections to each of the controller's two sockets.
    pub connections: usize,
    /// The user's newest events, which rotation spares.
    pub log_bytes: u64,
    /// The lists of the paths that the user's runs have changed. It binds root too.
    pub journal_bytes: u64,
    /// For compiling one table. A user's tables are compiled one at a time. It binds root too.
    #[serde(deserialize_with = "duration")]
    pub compile_time: Duration,
    /// For following one policy's symlinks. It binds root too.
    #[serde(deserialize_with = "duration")]
    pub resolve_time: Duration,
}

impl Default for Shares {
    fn default() -> Self {
        Self {
            scopes: 1280,
            table_bytes: 64 << 20,
            record_bytes: 128 << 20,
            connections: 1536,
            log_bytes: 4 << 20,
            journal_bytes: 128 << 20,
            compile_time: Duration::from_secs(120),
            resolve_time: Duration::from_secs(20),
        }
    }
}

fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(3600);
    let time = humantime::parse_duration(&String::deserialize(input)?).ok();
    time.filter(|time| allowed.contains(time))
        .ok_or_else(|| serde::de::Error::custom("expected a time from \"1s\" to \"1h\""))
}

impl Default for Config {
    fn default() -> Self {
        Self {
            metrics: Some(SocketAddr::from(([127, 0, 0, 1], 9477))),
            policy_dir: paths::POLICY_DIR.into(),
            ceiling: None,
            log: Log::default(),
            activity: Log { path: paths::ACTIVITY_LOG.into(), ..Log::default() },
            trail: Log { path: paths::TRAIL_LOG.into(), ..Log::default() },
            checkpoints: Checkpoints::default(),
            approvals: approvals::Config::default(),
            otlp: None,
            require: Require::default(),
            shares: Shares::default(),
            proxy: None,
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
    pub fn load(file: Option<&Path>, system: &dyn System) -> anyhow::Result<Self> {
        let path = file.unwrap_or(Path::new(paths::CONFIG));
        match system.read(path, usize::MAX) {
            Err(error) if file.is_none() && error.kind() == ErrorKind::NotFound => {
                Ok(Self::default())
            }
            text => {
                Self::parse(&text.with_context(|| format!("reading {}", path.display()))?, path)
            }
        }
    }

    /// `path` is where the file lies.
    pub fn parse(bytes: &[u8], path: &Path) -> anyhow::Result<Self> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!malformed, "{} is not UTF-8 text", path.display());
        let mut config: Self = toml::from_str(&text).map_err(|error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or("");
            anyhow!("{}:{}: {}", path.display(), before.matches('\n').count() + 1, error.message())
        })?;
        let base = std::path::absolute(path)?.with_file_name("");
        config.policy_dir = base.join(&config.policy_dir);
        config.log.path = base.join(&config.log.path);
        for (log, usual) in
            [(&mut config.activity, paths::ACTIVITY_LOG), (&mut config.trail, paths::TRAIL_LOG)]
        {
            // A table without a `path` has got the event log's.
            log.path = if log.path == *paths::LOG { usual.into() } else { base.join(&log.path) };
        }
        let [log, activity, trail] = config.logs().map(|it| &it.path);
        ensure!(
            log != activity && log != trail && activity != trail,
            "{}: log.path, activity.path and trail.path must differ",
            path.display()
        );
        let headers = config.otlp.as_mut().and_then(|it| it.headers_file.as_mut());
        let login = config.proxy.as_mut().and_then(|it| it.login_file.as_mut());
        for file in headers.into_iter().chain(login) {
            *file = base.join(&*file);
        }
        if let Some(ceiling) = config.ceiling.as_mut().filter(|c| !guard_policy::is_name(c)) {
            *ceiling = base.join(&*ceiling).to_string_lossy().into_owned();
        }
        Ok(config)
    }

    pub fn logs(&self) -> [&Log; 3] {
        [&self.log, &self.activity, &self.trail]
    }

    /// The files that no guarded process may read.
    pub fn secret_files(&self) -> Vec<PathBuf> {
        let headers = self.otlp.as_ref().and_then(|it| it.headers_file.clone());
        let login = self.proxy.as_ref().and_then(|it| it.login_file.clone());
        self.approvals.secret_files().into_iter().chain(headers).chain(login).collect()
    }

    /// The ceiling's name or file, if there is one.
    pub fn ceiling(&self, system: &dyn System) -> Option<&str> {
        // A dangling link or an unreadable directory must be an error at load, not "no ceiling".
        let absent = system
            .lstat(paths::CEILING.as_ref())
            .is_err_and(|error| error.kind() == ErrorKind::NotFound);
        self.ceiling.as_deref().or((!absent).then_some(paths::CEILING))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> anyhow::Result<Config> {
        Config::parse(text.as_bytes(), Path::new("/etc/guard/config.toml"))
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
