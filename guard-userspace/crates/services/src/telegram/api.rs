//! Calls to Telegram's Bot API. The token stays in this file.

use std::time::Duration;

use anyhow::Context;
use guard_protocol::approvals::Telegram;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::oneshot;
use ureq::tls::{RootCerts, TlsConfig};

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
    pub fn new(config: &Telegram, token: String) -> anyhow::Result<Self> {
        let mut client = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .max_redirects(0)
            .timeout_global(Some(POLL * 2));
        if config.api_url.starts_with("http:") {
            // A proxy would see the token in the clear.
            client = client.proxy(None);
        } else if let Some(proxy) = &config.proxy {
            client = client.proxy(Some(ureq::Proxy::new(proxy).context("the proxy's URL")?));
        }
        Ok(Self { client: client.build().into(), url: config.api_url.clone(), token })
    }

    pub async fn call<T>(&self, method: &str, arguments: Value) -> Result<T, Error>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let request = self.client.post(format!("{}/bot{}/{method}", self.url, self.token));
        let send = move || request.send_json(arguments)?.into_body().read_json::<Reply<T>>();
        // Not the runtime's pool, which would wait for a long poll at shutdown.
        let (done, reply) = oneshot::channel();
        let thread = std::thread::Builder::new().spawn(move || drop(done.send(send())));
        thread.map_err(|error| Error::Transport(error.to_string()))?;
        let reply = reply.await.map_err(|error| Error::Transport(error.to_string()))?;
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
