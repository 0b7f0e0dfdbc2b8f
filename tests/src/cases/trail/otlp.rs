//! The OTLP exporter, against a receiver on loopback.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use prost::Message;

use super::entries;
use crate::support::*;

cases!(the_export_loses_nothing_over_an_outage_a_rotation_and_a_restart);

#[derive(Default)]
struct Receiver {
    is_down: bool,
    records: Vec<LogRecord>,
}

fn serve(mut stream: &TcpStream, receiver: &Mutex<Receiver>) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let head = reader.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty());
    let head = Vec::from_iter(head.map(|it| it.to_lowercase()));
    let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.ok_or(io::ErrorKind::UnexpectedEof)?];
    reader.read_exact(&mut body)?;
    let wanted =
        ["post /v1/logs http/1.1", "content-type: application/x-protobuf", "x-key: hunter2"];
    let mut receiver = receiver.lock().unwrap();
    let status = if receiver.is_down {
        503
    } else if wanted.iter().all(|line| head.iter().any(|it| it == line)) {
        let logs = ExportLogsServiceRequest::decode(&body[..])?.resource_logs.into_iter();
        receiver.records.extend(logs.flat_map(|it| it.scope_logs).flat_map(|it| it.log_records));
        200
    } else {
        401
    };
    write!(stream, "HTTP/1.1 {status} -\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
}

const FIELDS: [&str; 3] = ["time", "verdict", "target"];

fn fields(record: &LogRecord) -> [String; 3] {
    FIELDS.map(|name| {
        let found = record.attributes.iter().find(|it| it.key == format!("agent_guard.{name}"));
        match found.and_then(|it| it.value.clone()?.value) {
            Some(Value::StringValue(text)) => text,
            other => panic!("{name} is {other:?}"),
        }
    })
}

fn the_export_loses_nothing_over_an_outage_a_rotation_and_a_restart() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, receiver) = (listener.local_addr().unwrap(), Arc::<Mutex<Receiver>>::default());
    let shared = receiver.clone();
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|it| drop(serve(&it, &shared)))
    });
    let headers = format!("{STATE_DIR}/otlp.headers");
    sh(&format!("umask 077; echo 'X-Key: hunter2' >{headers}"));
    let daemon = Daemon::with_config(&format!(
        "log = {{ path = '/var/log/agent-guard/own.jsonl', max_bytes = 8192, keep = 20 }}
         trail.path = '/var/log/agent-guard/own-trail.jsonl'
         otlp = {{ endpoint = 'http://{address}', headers_file = '{headers}' }}"
    ));
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).rules("deny.write = ['**/no-*']");
    let received = || Vec::from_iter(receiver.lock().unwrap().records.iter().map(fields));
    let catch_up = || {
        let logged = entries(ROOT, &["--all", "--json"]).into_iter();
        let logged = logged.map(|it| FIELDS.map(|name| it[name].as_str().unwrap().to_owned()));
        let logged = BTreeSet::from_iter(logged);
        wait_until("the export", || BTreeSet::from_iter(received()) == logged);
        logged.len()
    };
    agent.as_root().unrestricted().command(&["cat", &headers]).ran().fails();
    assert_eq!(catch_up(), 3);

    receiver.lock().unwrap().is_down = true;
    agent.sh("for n in {1..40}; do true >no-$n || true; done").ok();
    wait_until("the fault", || Metrics::health() == Some(503));
    assert!(daemon::stderr().contains("it answers 503") && !daemon::stderr().contains("hunter2"));
    daemon.kill();
    daemon.start();
    sh("test -s /var/log/agent-guard/own.jsonl.2");
    receiver.lock().unwrap().is_down = false;
    let logged = catch_up();
    assert!(logged >= 45 && received().len() == logged, "{logged}: {:?}", received());
    wait_until("the recovery", || Metrics::health() == Some(200));
}
