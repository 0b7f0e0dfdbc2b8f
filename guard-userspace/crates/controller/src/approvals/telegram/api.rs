//! Calls to Telegram's Bot API. The token stays in this file.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::approvals::on_thread;
use guard_protocol::approvals::Telegram;

/// How long the server may hold a `getUpdates` call.
pub(super) const POLL: Duration = Duration::from_secs(25);

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("Telegram asks us to slow down")]
    Limited(Duration),
    #[error("error {code}: {description}")]
    Refused { code: u16, description: String },
    #[error("{0}")]
    Transport(String),
}

#[derive(Deserialize)]
struct Reply<T> {
    result: Option<T>,
    #[serde(default)]
    error_code: u16,
    #[serde(default)]
    description: String,
    #[serde(default)]
    parameters: Parameters,
}

#[derive(Default, Deserialize)]
struct Parameters {
    retry_after: Option<u32>,
    migrate_to_chat_id: Option<i64>,
}

/// Not `Debug`, because of the token.
pub(super) struct Api {
    client: ureq::Agent,
    url: String,
    token: String,
}

impl Api {
    pub fn new(config: &Telegram) -> anyhow::Result<Self> {
        let path = &config.token_file;
        let token = read_token(path).with_context(|| path.display().to_string())?;
        let mut client = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(POLL * 2));
        if config.api_url.starts_with("http:") {
            // A proxy from the environment would see the token in the clear.
            client = client.proxy(None);
        }
        Ok(Self { client: client.build().into(), url: config.api_url.clone(), token })
    }

    pub async fn call<T>(&self, method: &str, arguments: Value) -> Result<T, Error>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let request = self.client.post(format!("{}/bot{}/{method}", self.url, self.token));
        let send = move || request.send_json(arguments)?.into_body().read_json::<Reply<T>>();
        let reply = on_thread("telegram", send).await.unwrap_or_else(|error| Err(error.into()));
        let reply = reply.map_err(|error| Error::Transport(self.scrub(&error.to_string())))?;
        if let Some(seconds) = reply.parameters.retry_after {
            return Err(Error::Limited(Duration::from_secs(seconds.into())));
        }
        reply.result.ok_or_else(|| {
            let mut description = self.scrub(&reply.description);
            if let Some(chat) = reply.parameters.migrate_to_chat_id {
                description += &format!("; set chat = {chat}");
            }
            Error::Refused { code: reply.error_code, description }
        })
    }

    /// Errors may quote the URL.
    fn scrub(&self, text: &str) -> String {
        let secret = self.token.rsplit(':').next().unwrap_or_default();
        text.replace(secret, "[redacted]")
    }
}

fn read_token(path: &Path) -> anyhow::Result<String> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    ensure!(
        metadata.is_file()
            && metadata.uid() == rustix::process::geteuid().as_raw()
            && metadata.mode() & 0o077 == 0,
        "the token must be in a file that root owns, with mode 0600"
    );
    let mut text = String::new();
    file.take(1024).read_to_string(&mut text)?;
    let token = text.trim_start_matches('\u{feff}').trim();
    let well_formed = token.split_once(':').is_some_and(|(bot, secret)| {
        bot.parse::<u64>().is_ok()
            && !secret.is_empty()
            && secret.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    });
    ensure!(well_formed, "expected only a bot's token: digits, a colon, then letters and digits");
    Ok(token.into())
}
