//! A resolver between a real client socket and a scripted name server, all on loopback.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use guard_protocol::dns_limits::{GRACE, MAX_TTL};
use guard_protocol::rpc;
use guard_protocol::services::{Admit, Request};
use guard_services::dns::Flow;
use guard_services::dns::server::{Budget, Server, Service};
use guard_services::dns::wire::{Answer, Question};
use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use tempfile::TempDir;
use tokio::net::{UnixDatagram, UnixStream};
use tokio::runtime::Runtime;

use super::*;
use crate::names::sockets::Sockets;
use crate::names::{Host, Names, Objection, ScopeId, after, now};

fn name(text: &str) -> Name {
    Name::from_ascii(format!("{text}.")).unwrap()
}

fn query(text: &str, kind: RecordType) -> Message {
    let mut query = Message::query();
    query.add_query(Query::query(name(text), kind));
    query
}

fn record(owner: &str, address: &str) -> Record {
    Record::from_rdata(name(owner), 86_400, RData::from(ip(address)))
}

const ID: ScopeId = ScopeId { serial: 1, agent: 1 };
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(120));

/// Gives `many.test` more addresses than a datagram holds, and others 192.0.2.1.
#[derive(Clone, Default)]
struct Zone(Arc<Mutex<Vec<String>>>);

impl Service for Zone {
    async fn caller(&self, _: Flow) -> Option<u32> {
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
    names: Names,
    port: u16,
    map: Map,
    zone: Zone,
    notes: Arc<Notes>,
    directory: TempDir,
    upstream_port: u16,
    _upstream: Server,
    _runtime: Runtime,
}

impl Rig {
    fn new(tables: &str, approvals: Vec<Approval>) -> Self {
        let (runtime, directory) = (Runtime::new().unwrap(), TempDir::new().unwrap());
        let (zone, map, notes) = (Zone::default(), Map::with_room(999), Arc::new(Notes::default()));
        let _entered = runtime.enter();
        let Sockets { port: upstream_port, all } = Sockets::bind(0, true).unwrap();
        let upstream = Server::start(all, zone.clone(), &Budget::default()).unwrap();
        let [resolv_conf, hosts, journal] =
            ["resolv.conf", "hosts", "names"].map(|it| directory.path().join(it));
        std::fs::write(&resolv_conf, "nameserver 127.0.0.1\noptions timeout:30").unwrap();
        let names =
            Names::new(runtime.handle().clone(), Box::new(map.clone()), hosts, journal, |_| false)
                .unwrap();

        // The resolver is a task here, where the daemon has a process.
        let ((ours, theirs), (assigner, assigned)) =
            (UnixStream::pair().unwrap(), UnixDatagram::pair().unwrap());
        let (served, (channel, receive)) = (names.clone(), rpc::Channel::open(theirs));
        tokio::spawn(rpc::serve(ours, move |request| {
            std::future::ready(match request {
                Request::Resolver(request) => served.answer(request),
                _ => <guard_protocol::services::Started as guard_protocol::Call>::reply(()),
            })
        }));
        tokio::spawn(receive);
        tokio::spawn(names.clone().assign_to(assigner));
        tokio::spawn(guard_services::dns::run(
            channel,
            assigned.into_std().unwrap().into(),
            resolv_conf,
            upstream_port,
        ));

        let stack = Arc::new(stack(&[tables]));
        let port = names.open(ID, stack.clone(), notes.clone(), 0).unwrap();
        names.bind(ID, Rules { stack, approvals, routing: Arc::default() }).unwrap();
        notes.pid.store(7, SeqCst);
        Self {
            names,
            port,
            map,
            zone,
            notes,
            directory,
            upstream_port,
            _upstream: upstream,
            _runtime: runtime,
        }
    }

    fn udp(&self, name: &str, kind: RecordType) -> Message {
        let (socket, mut reply) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 4096]);
        socket.set_read_timeout(TIMEOUT).unwrap();
        socket.send_to(&query(name, kind).to_vec().unwrap(), ("127.0.0.1", self.port)).unwrap();
        let length = socket.recv(&mut reply).unwrap();
        Message::from_vec(&reply[..length]).unwrap()
    }

    fn tcp(&self, name: &str, kind: RecordType) -> io::Result<Message> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port))?;
        stream.set_read_timeout(TIMEOUT)?;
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
    let asking = rules(stack(&["ask.connect = ['a.test:443']"]), &[]);
    rig.names.bind(ID, Rules { approvals: vec![once], ..asking }).unwrap();
    rig.notes.pid.store(8, SeqCst);
    assert_eq!(rig.code("a.test"), ResponseCode::NXDomain);
    assert_eq!(*lock(&rig.notes.heard), ["used abc", "ask a.test:443"]);
}

#[test]
fn a_changed_resolv_conf_counts_at_once_and_a_failing_server_is_passed_over() {
    let rig = Rig::new(WEB, vec![]);
    let failing = UdpSocket::bind(("127.0.0.2", rig.upstream_port)).unwrap();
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
    let port = rig.names.open(other, Arc::new(stack(&[WEB])), rig.notes.clone(), rig.port).unwrap();
    assert_ne!(port, rig.port);
}

#[test]
fn a_resolver_that_lies_opens_nothing_that_the_rules_do_not() {
    let rig = Rig::new(WEB, vec![]);
    let admit = |name: &str, alias: &str, address: &str| {
        let (aliases, addresses) = (vec![alias.into()], vec![(ip(address), u32::MAX)]);
        rig.names.answer(Admit { scope: 1, name: name.into(), aliases, addresses }.into())
    };
    admit("evil.com", "a.test", "192.0.2.9").unwrap();
    admit("a.test", "b.test", "169.254.0.9").unwrap();
    admit("evil.com\0.test", "b.test", "192.0.2.9").unwrap_err();
    assert_eq!(rig.map.len(), 0);

    admit("a.test", "b.test", "192.0.2.9").unwrap();
    assert!(rig.map.admits(1, "192.0.2.9:443") && !rig.map.admits(1, "192.0.2.9:22"));
    let longest = after(now(), Duration::from_secs(MAX_TTL.into()) + GRACE);
    assert!(rig.map.find(1, "192.0.2.9:443").unwrap().expires <= longest);
}
