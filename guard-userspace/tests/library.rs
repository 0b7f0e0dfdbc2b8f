//! The library's first paths still lead to working code.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, mpsc};

use guard_common::maps::{Admission, AdmissionKey};
use guard_userspace::approvals::{Approvals, Config, Owner, Standing, Views};
use guard_userspace::dns::{Admissions, Host, Objection, Resolver, ScopeId, Settings};
use guard_userspace::policy::{Context, Stack, load_text};
use tokio::runtime::Runtime;

#[test]
fn approvals_serve_their_page() {
    let (runtime, dir) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let config: Config = serde_json::from_value(serde_json::json!({ "web": address })).unwrap();
    let approvals = Approvals::open(dir.path(), config).unwrap();
    let views =
        Views { status: Arc::new(|_| serde_json::Value::Null), denials: Arc::new(|_| Vec::new()) };
    runtime.block_on(async { approvals.serve(views) });

    let (mut stream, mut page) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET / HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    assert!(page.starts_with("HTTP/1.1 200"), "{page}");
    let standing: Vec<Standing> =
        approvals.standing(&Owner { uid: 1000, agent: "a".into(), workspace: None });
    assert_eq!(standing, []);
}

struct NoMap;

impl Admissions for NoMap {
    fn keys(&self) -> io::Result<Vec<AdmissionKey>> {
        Ok(Vec::new())
    }

    fn insert(&mut self, _: AdmissionKey, _: Admission) -> io::Result<()> {
        Ok(())
    }

    fn remove(&mut self, _: &AdmissionKey) -> io::Result<()> {
        Ok(())
    }
}

struct Reports(mpsc::Sender<Objection>);

impl Host for Reports {
    fn caller(&self, _: u64, _: u16) -> Option<u32> {
        Some(std::process::id())
    }

    fn is_overridden(&self) -> bool {
        false
    }

    fn report(&self, _: u32, objection: Objection) {
        self.0.send(objection).unwrap();
    }

    fn consume(&self, _: &str) {}
}

#[test]
fn a_resolver_refuses_a_name_that_no_rule_allows() {
    let (runtime, dir) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let [resolv_conf, hosts, directory] =
        ["resolv.conf", "hosts", "names"].map(|name| dir.path().join(name));
    std::fs::write(&resolv_conf, "nameserver 127.0.0.1").unwrap();
    let upstream = UdpSocket::bind("127.0.0.1:0").unwrap();
    let settings = Settings {
        resolv_conf,
        hosts,
        directory,
        server_port: upstream.local_addr().unwrap().port(),
    };
    let resolver =
        Resolver::new(runtime.handle().clone(), Box::new(NoMap), settings, |_| false).unwrap();
    let parsed =
        load_text("p", "version = 1\nallow.connect = ['app.test:443']", dir.path()).unwrap();
    let stack = Arc::new(Stack::of(
        parsed.resolve(&Context { home: "/home/dev".into(), ..Context::default() }).unwrap(),
    ));
    let ((sender, reports), id) = (mpsc::channel(), ScopeId { serial: 1, agent: 1 });
    let port = resolver.open(id, stack.clone(), Arc::new(Reports(sender)), 0).unwrap();
    resolver.bind(id, stack, Vec::new()).unwrap();

    let (client, mut reply) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 512]);
    client
        .send_to(
            b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x04evil\x04test\0\0\x01\0\x01",
            ("127.0.0.1", port),
        )
        .unwrap();
    client.recv(&mut reply).unwrap();
    assert_eq!(reply[3] & 0xf, 3, "no such name");
    assert_eq!(reports.recv().unwrap().blame.target, "evil.test:*");
}
