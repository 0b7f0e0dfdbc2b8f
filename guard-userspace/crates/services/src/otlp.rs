//! Sends the event log and the trail as OpenTelemetry logs, by OTLP/HTTP.
//!
//! The SDK's exporter drops a batch that fails, so this takes only the protocol's messages from it.

use std::time::Duration;

use anyhow::{Context, bail};
use guard_protocol::events::Event;
use guard_protocol::otlp::{GetBatch, GetReceiver, Receiver};
use guard_protocol::rpc::Channel;
use guard_protocol::services::Started;
use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsServiceRequest, ExportLogsServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use ureq::tls::{RootCerts, TlsConfig};

const TIMEOUT: Duration = Duration::from_secs(30);
/// The wait before another try doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(60)];
/// Events gather this long once the export has caught up.
const GATHER: Duration = Duration::from_secs(1);

fn attribute(key: String, value: serde_json::Value) -> KeyValue {
    let value = match value {
        serde_json::Value::String(text) => Some(Value::StringValue(text)),
        serde_json::Value::Bool(flag) => Some(Value::BoolValue(flag)),
        number => number.as_i64().map(Value::IntValue),
    };
    KeyValue { key, value: Some(AnyValue { value }), ..KeyValue::default() }
}

fn record(event: &Event) -> LogRecord {
    let named = |(name, value)| attribute(format!("agent_guard.{name}"), value);
    let severity = if event.count > 0 { SeverityNumber::Warn } else { SeverityNumber::Info };
    LogRecord {
        time_unix_nano: event.unix_time().as_nanos() as u64,
        observed_time_unix_nano: event.unix_time().as_nanos() as u64,
        severity_number: severity.into(),
        event_name: format!("agent_guard.{}", event.verdict),
        body: Some(AnyValue { value: Some(Value::StringValue(event.headline())) }),
        attributes: event.fields().into_iter().map(named).collect(),
        ..LogRecord::default()
    }
}

fn encode(events: &[Event]) -> Vec<u8> {
    let of_host = |events: &[Event]| {
        let attributes = [
            ("service.name", "agent-guard"),
            ("service.version", env!("CARGO_PKG_VERSION")),
            ("host.name", &events[0].host),
        ];
        let attributes = attributes.map(|(key, value)| attribute(key.into(), value.into())).into();
        let log_records = events.iter().map(record).collect();
        ResourceLogs {
            resource: Some(Resource { attributes, ..Resource::default() }),
            scope_logs: vec![ScopeLogs { log_records, ..ScopeLogs::default() }],
            ..ResourceLogs::default()
        }
    };
    let resource_logs = events.chunk_by(|a, b| a.host == b.host).map(of_host).collect();
    ExportLogsServiceRequest { resource_logs }.encode_to_vec()
}

/// An error means that the same events should be sent again.
fn send(client: &ureq::Agent, receiver: &Receiver, events: &[Event]) -> anyhow::Result<()> {
    let request = client.post(&receiver.url).content_type("application/x-protobuf");
    let request = receiver.headers.iter().fold(request, |it, (name, value)| it.header(name, value));
    let mut response = request.send(encode(events))?;
    let (count, why) = match response.status().as_u16() {
        200..300 => {
            let reply = ExportLogsServiceResponse::decode(&response.body_mut().read_to_vec()?[..]);
            let rest = reply.context("its reply isn't OTLP")?.partial_success.unwrap_or_default();
            (rest.rejected_log_records, rest.error_message)
        }
        // These would never be taken, and must not hold up the rest. A wrong key or path can be mended.
        400 | 413 => (events.len() as i64, response.status().to_string()),
        _ => bail!("it answers {}", response.status()),
    };
    if count > 0 {
        tracing::error!("{} has rejected {count} events: {why:?}", receiver.url);
    }
    Ok(())
}

pub async fn run(controller: Channel) -> anyhow::Result<()> {
    let receiver = controller.call(GetReceiver {}).await?;
    let client = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .max_redirects(0)
        .timeout_global(Some(TIMEOUT));
    // A proxy would see the events and the headers in the clear.
    let client = if receiver.url.starts_with("http:") { client.proxy(None) } else { client };
    let (client, mut delivered) = (client.build().into(), None);
    crate::announce(&controller).await?;
    loop {
        let (events, position) = controller.call(GetBatch { delivered }).await?;
        let mut pause = PAUSES[0];
        // This process has nothing else to do meanwhile, so the request may block it.
        while !events.is_empty()
            && let Err(error) = send(&client, &receiver, &events)
        {
            let fault = Some(format!("{}: {error:#}", receiver.url));
            controller.call(Started { fault }).await?;
            tokio::time::sleep(pause).await;
            pause = PAUSES[1].min(2 * pause);
        }
        if pause > PAUSES[0] {
            crate::announce(&controller).await?;
        }
        if events.is_empty() {
            tokio::time::sleep(GATHER).await;
        }
        delivered = Some(position);
    }
}
