//! Answers the OTLP exporter. The logs are its queue, so an outage costs no memory and slows nobody.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use guard_protocol::events::Event;
use guard_protocol::otlp::{self, GetBatch, GetReceiver, OtlpRequest, Position, Receiver};
use guard_protocol::paths::STATE_DIR;
use guard_protocol::requests::Filter;
use guard_protocol::{Call, Encoded};

use super::trail;
use crate::files;
use crate::state::Broker;
use crate::sync::on_thread;

/// How long a call waits for an event.
const WAIT: Duration = Duration::from_secs(30);

fn headers(path: &Path) -> anyhow::Result<Vec<(String, String)>> {
    let text = files::read_secret(path).with_context(|| path.display().to_string())?;
    let parse = |(number, line): (u32, &str)| {
        let header = line.split_once(':').map(|(name, value)| (name.into(), value.trim().into()));
        header.with_context(|| format!("{}:{number}: expected `Name: value`", path.display()))
    };
    (1..).zip(text.lines()).filter(|it| !it.1.trim().is_empty()).map(parse).collect()
}

fn receiver(otlp::Config { endpoint, headers_file }: &otlp::Config) -> anyhow::Result<Receiver> {
    let headers = headers_file.as_deref().map(headers).transpose()?.unwrap_or_default();
    Ok(Receiver { url: endpoint.clone(), headers })
}

/// If the stored position is lost or behind, events are only sent twice.
fn resume(delivered: Option<Position>) -> Position {
    let path = Path::new(STATE_DIR).join("otlp.json");
    let stored = files::read(&path).ok().and_then(|it| serde_json::from_slice(&it).ok());
    if delivered.is_some()
        && delivered != stored
        && let Err(error) =
            files::replace(&path, &serde_json::to_vec(&delivered).unwrap_or_default())
    {
        tracing::error!("writing {}: {error}", path.display());
    }
    delivered.or(stored).unwrap_or_default()
}

async fn batch(
    broker: &Broker,
    delivered: Option<Position>,
) -> anyhow::Result<(Vec<Event>, Position)> {
    let (logs, mut news) = trail::follow(&mut broker.lock(), 0, Filter::default())?;
    let read = move || {
        let (mut events, mut position) = (Vec::new(), resume(delivered));
        for (log, cursor) in logs.into_iter().zip(&mut position) {
            events.extend(log.read_on(cursor).context("reading the log")?);
        }
        anyhow::Ok((events, position))
    };
    let (events, position) = on_thread("export", read).await??;
    if events.is_empty() {
        let _ = tokio::time::timeout(WAIT, news.next()).await;
    }
    Ok((events, position))
}

pub async fn answer(broker: &Broker, request: OtlpRequest) -> anyhow::Result<Encoded> {
    let config = broker.config.otlp.as_ref().context("OTLP isn't configured")?;
    match request {
        OtlpRequest::GetReceiver(_) => GetReceiver::reply(receiver(config)?),
        OtlpRequest::GetBatch(GetBatch { delivered }) => {
            GetBatch::reply(batch(broker, delivered).await?)
        }
    }
}
