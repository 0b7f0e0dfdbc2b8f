//! A resolver between a real client socket and a scripted name server, all on loopback.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::RecordType;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::wire::{query, record};
use super::*;
use crate::dns::limits::{GRACE, MAX_TTL};
use crate::dns::peer::Flow;
use crate::dns::server::{Budget, Server, Service};
use crate::dns::system::ResolvConf;
use crate::dns::upstream::Upstream;
use crate::dns::wire::{Answer, Question};
use crate::dns::{Host, Objection, Resolver, ScopeId, Settings, after, now};

const ID: ScopeId = ScopeId { serial: 1, agent: 1 };
const PATIENCE: Option<Duration> = Some(Duration::from_secs(120));

/// Gives `many.test` more addresses than a datagram holds, and others 192.0.2.1.
#[derive(Clone, Default)]
struct Zone(Arc<Mutex<Vec<String>>>);

impl Service for Zone {
    fn caller(&self, _: Flow) -> Option<u32> {
        Some(0)
    }

    async fn answer(&self, _: u32, question: Question) -> Answer {
        let name = question.name.to_ascii().trim_end_matches('.').to_owned();
        lock(&self.0).push(format!("{name} {}", question.kind));
        let records = match &*name {
            "many.test" => (0..60).map(|n| record(&name, &format!("2001:db8::{n}"))).collect(),
            _ => vec![record(&name, "192.0.2.1")],
        };
        Answer { code: ResponseCode::NoError, records }
    }
}

#[derive(Default)]
struct Notes {
    /// 0 makes the client a stranger.
    pid: AtomicU32,
    heard: Mutex<Vec<String>>,
}

impl Host for Notes {
    fn caller(&self, _: u64, _: u16) -> Option<u32> {
        Some(self.pid.load(SeqCst)).filter(|&pid| pid != 0)
    }

    fn is_overridden(&self) -> bool {
        false
    }

    fn report(&self, _: u32, objection: Objection) {
        lock(&self.heard).push(format!("{} {}", objection.verdict.name(), objection.blame.target));
    }

    fn consume(&self, approval: &str) {
        lock(&self.heard).push(format!("used {approval}"));
    }
}

struct Rig {
    resolver: Resolver,
    port: u16,
    map: Map,
    zone: Zone,
    notes: Arc<Notes>,
    directory: TempDir,
    upstream: Server,
    _runtime: Runtime,
}

impl Rig {
    fn new(tables: &str, approvals: Vec<Approval>) -> Self {
        let (runtime, directory) = (Runtime::new().unwrap(), TempDir::new().unwrap());
        let (zone, map, notes) = (Zone::default(), Map::with_room(999), Arc::new(Notes::default()));
        let upstream =
            Server::start(runtime.handle(), 0, zone.clone(), &Budget::default()).unwrap();
        let settings = Settings {
            resolv_conf: directory.path().join("resolv.conf"),
            hosts: directory.path().join("hosts"),
            directory: directory.path().join("names"),
            server_port: upstream.port,
        };
        std::fs::write(&settings.resolv_conf, "nameserver 127.0.0.1\noptions timeout:30").unwrap();
        let resolver =
            Resolver::new(runtime.handle().clone(), Box::new(map.clone()), settings, |_| false)
                .unwrap();
        let stack = Arc::new(stack(&[tables]));
        let port = resolver.open(ID, stack.clone(), notes.clone(), 0).unwrap();
        resolver.bind(ID, stack, approvals).unwrap();
        notes.pid.store(7, SeqCst);
        Self { resolver, port, map, zone, notes, directory, upstream, _runtime: runtime }
    }

    fn udp(&self, name: &str, kind: RecordType) -> Message {
        let (socket, mut reply) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 4096]);
        socket.set_read_timeout(PATIENCE).unwrap();
        socket.send_to(&query(name, kind).to_vec().unwrap(), ("127.0.0.1", self.port)).unwrap();
        let length = socket.recv(&mut reply).unwrap();
        Message::from_vec(&reply[..length]).unwrap()
    }

    fn tcp(&self, name: &str, kind: RecordType) -> io::Result<Message> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port))?;
        stream.set_read_timeout(PATIENCE)?;
        let (bytes, mut length) = (query(name, kind).to_vec().unwrap(), [0; 2]);
        stream.write_all(&[&(bytes.len() as u16).to_be_bytes(), &bytes[..]].concat())?;
        stream.read_exact(&mut length)?;
        let mut reply = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut reply)?;
        Ok(Message::from_vec(&reply).unwrap())
    }

    fn code(&self, name: &str) -> ResponseCode {
        self.udp(name, RecordType::A).response_code
    }
}

const WEB: &str = "allow.connect = ['*.test:443']";

#[test]
fn an_answer_is_admitted_before_it_arrives_for_its_ttl_and_the_grace() {
    let (rig, start) = (Rig::new(WEB, vec![]), now());
    let reply = rig.udp("WwW.tEsT", RecordType::A);
    let expires = rig.map.find(1, "192.0.2.1:443").unwrap().expires;
    let life = Duration::from_secs(MAX_TTL.into()) + GRACE;
    assert!((after(start, life)..=after(now(), life)).contains(&expires));
    assert_eq!(reply.answers[0].name.to_ascii(), "WwW.tEsT.");
    assert!(lock(&rig.notes.heard).is_empty());
}

#[test]
fn nothing_leaves_but_an_allowed_name_with_a_harmless_type() {
    let rig = Rig::new(WEB, vec![]);
    assert_eq!(rig.code("secret.evil.com"), ResponseCode::NXDomain);
    assert_eq!(
        rig.tcp("b.evil.com", RecordType::TXT).unwrap().response_code,
        ResponseCode::NXDomain
    );
    assert_eq!(rig.code("a\\.b.test"), ResponseCode::NXDomain);
    assert_eq!(
        rig.udp("1.2.0.192.in-addr.arpa", RecordType::PTR).response_code,
        ResponseCode::NXDomain
    );
    assert_eq!(
        rig.udp("app.localhost", RecordType::A).answers,
        [record("app.localhost", "127.0.0.1")]
    );
    for kind in [RecordType::ANY, RecordType::HTTPS, RecordType::Unknown(4242), RecordType::TXT] {
        assert_eq!(rig.udp("a.test", kind).response_code, ResponseCode::NoError);
    }
    assert_eq!(*lock(&rig.zone.0), ["a.test TXT"]);
    assert_eq!(
        *lock(&rig.notes.heard),
        ["deny secret.evil.com:*", "deny b.evil.com:*", "deny a\\.b.test:*"]
    );
    assert_eq!(rig.map.len(), 0);
}

#[test]
fn a_long_answer_goes_over_tcp_on_both_sides() {
    let rig = Rig::new(WEB, vec![]);
    let cut = rig.udp("many.test", RecordType::AAAA);
    assert!(cut.truncation && !cut.answers.is_empty());
    assert_eq!(lock(&rig.zone.0).len(), 2);
    let whole = rig.tcp("many.test", RecordType::AAAA).unwrap();
    assert_eq!((whole.truncation, whole.answers.len(), rig.map.len()), (false, 32, 32));
}

#[test]
fn a_stranger_gets_no_answer_and_causes_nothing() {
    let rig = Rig::new(WEB, vec![]);
    rig.notes.pid.store(0, SeqCst);
    assert!(
        rig.tcp("a.test", RecordType::A).is_err() && rig.tcp("evil.com", RecordType::A).is_err()
    );
    assert!(lock(&rig.zone.0).is_empty() && lock(&rig.notes.heard).is_empty());
}

#[test]
fn a_once_approval_serves_one_process() {
    let once = Approval::new("abc", "a.test:443", BootTime::MAX, true).unwrap();
    let rig = Rig::new("ask.connect = ['a.test:443']", vec![once.clone()]);
    assert_eq!([rig.code("a.test"), rig.code("a.test")], [ResponseCode::NoError; 2]);
    assert!(rig.map.admits(1, "192.0.2.1:443"));
    assert!(rig.map.find(1, "192.0.2.1:443").unwrap().expires < after(now(), GRACE));

    // The controller may not have heard yet that it is spent.
    rig.resolver.bind(ID, Arc::new(stack(&["ask.connect = ['a.test:443']"])), vec![once]).unwrap();
    rig.notes.pid.store(8, SeqCst);
    assert_eq!(rig.code("a.test"), ResponseCode::NXDomain);
    assert_eq!(*lock(&rig.notes.heard), ["used abc", "ask a.test:443"]);
}

#[test]
fn a_changed_resolv_conf_counts_at_once_and_a_failing_server_is_passed_over() {
    let rig = Rig::new(WEB, vec![]);
    let failing = UdpSocket::bind(("127.0.0.2", rig.upstream.port)).unwrap();
    std::thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, client)) = failing.recv_from(&mut buffer) {
            let asked = Message::from_vec(&buffer[..length]).unwrap();
            let refusal = Message::error_msg(asked.id, asked.op_code, ResponseCode::Refused);
            failing.send_to(&refusal.to_vec().unwrap(), client).unwrap();
        }
    });
    let path = rig.directory.path().join("resolv.conf");
    assert_eq!(rig.code("a.test"), ResponseCode::NoError);
    std::fs::write(&path, "nameserver 127.0.0.2").unwrap();
    assert_eq!(rig.code("a.test"), ResponseCode::ServFail);
    std::fs::write(&path, "nameserver 127.0.0.2\nnameserver 127.0.0.1").unwrap();
    assert_eq!(rig.code("a.test"), ResponseCode::NoError);
}

#[test]
fn a_scope_whose_earlier_port_is_taken_gets_another() {
    let rig = Rig::new(WEB, vec![]);
    let other = ScopeId { serial: 2, agent: 2 };
    let port =
        rig.resolver.open(other, Arc::new(stack(&[WEB])), rig.notes.clone(), rig.port).unwrap();
    assert_ne!(port, rig.port);
}

#[test]
fn only_a_fresh_question_goes_upstream_and_only_its_own_response_counts() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    server.set_read_timeout(PATIENCE).unwrap();
    let text = b"nameserver 127.0.0.1\noptions timeout:30";
    let conf = ResolvConf::parse(text, server.local_addr().unwrap().port());
    let script = std::thread::spawn(move || {
        let mut buffer = [0; 512];
        let (length, client) = server.recv_from(&mut buffer).unwrap();
        let asked = Message::from_vec(&buffer[..length]).unwrap();
        let respond = |id: u16, name: &str, address: &str| {
            let mut response = query(name, RecordType::A).into_response();
            response.metadata.id = id;
            response.add_answer(record("a.test", address));
            server.send_to(&response.to_vec().unwrap(), client).unwrap();
        };
        server.send_to(b"garbage", client).unwrap();
        respond(!asked.id, "a.test", "192.0.2.6");
        respond(asked.id, "b.test", "192.0.2.6");
        respond(asked.id, "a.test", "192.0.2.1");
        asked
    });
    let mut padded = query("A.tEst", RecordType::A);
    padded.add_additional(record("secret.test", "192.0.2.7"));
    let request = crate::dns::wire::Request::parse(&padded.to_vec().unwrap()).unwrap();
    let (upstream, question) = (Upstream::default(), request.question().unwrap());
    let answer = Runtime::new().unwrap().block_on(upstream.ask(&conf, &question));
    assert_eq!(Vec::from_iter(answer.addresses()), [(ip("192.0.2.1"), MAX_TTL)]);
    let asked = script.join().unwrap();
    assert_eq!((&*asked.queries[0].name.to_ascii(), asked.additionals.len()), ("a.test.", 0));
}
