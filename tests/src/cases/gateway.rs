//! The gateway. /etc/hosts gives every name here to a server of the test's own, on 127.0.0.1.

mod clients;
mod credentials;
mod github;
mod hostile;
mod names;
mod proxy;
mod requests;

use std::fs;
use std::process::{Child, Stdio};

use crate::cases::ask::{Job, Request, pending};
use crate::support::web::{Reply, Seen, WebServer, header, host, reply};
use crate::support::*;

const NAMES: [&str; 3] = ["a.test", "b.test", "evil.test"];
/// What the person trusts, as they would their company's CA.
pub const AUTHORITY: &str = "/etc/ssl/tests.pem";
const CURL: &str = "curl -sS --fail-with-body";

/// Dropping it takes the names back, and ends the other servers.
pub struct Web {
    server: WebServer,
    hosts: String,
    others: Vec<Child>,
}

/// Says who was asked for what, and with which headers.
pub fn echo(request: &Seen) -> Reply {
    let text = format!(
        "served {} {} {}\n{:?}\n",
        request.method(),
        host(request),
        request.uri().path(),
        request.headers()
    );
    reply(200, text)
}

impl Web {
    fn start(names: &[&str], handler: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Self {
        Self::at("127.0.0.1", names, handler)
    }

    /// `address` is one of the loopback interface.
    pub fn at(
        address: &str,
        names: &[&str],
        handler: impl Fn(&Seen) -> Reply + Send + Sync + 'static,
    ) -> Self {
        Daemon::shared();
        let server = WebServer::start(address, names, &[80, 443, 7443], handler);
        let hosts = fs::read_to_string("/etc/hosts").unwrap();
        fs::write("/etc/hosts", format!("{hosts}\n{address} {}\n", names.join(" "))).unwrap();
        fs::write(AUTHORITY, &server.authority).unwrap();
        Self { server, hosts, others: Vec::new() }
    }

    /// Starts another server, and waits for its port.
    pub fn serve(&mut self, script: &str, port: u16) {
        self.others.push(shell(ROOT, script).stdout(Stdio::null()).spawn().unwrap());
        wait_until("a server to listen", || !sh(&format!("ss -Hltn sport = {port}")).is_empty());
    }

    /// The requests since the last call.
    fn take(&self) -> Vec<Seen> {
        std::mem::take(&mut self.server.seen.lock().unwrap())
    }

    /// The same, as `METHOD HOST PATH`.
    pub fn served(&self) -> Vec<String> {
        self.take()
            .iter()
            .map(|it| format!("{} {} {}", it.method(), host(it), it.uri().path()))
            .collect()
    }
}

impl Drop for Web {
    fn drop(&mut self) {
        fs::write("/etc/hosts", &self.hosts).unwrap();
        for server in &mut self.others {
            let _ = (server.kill(), server.wait());
        }
    }
}

pub fn trusting(agent: Agent) -> Agent {
    agent.env("SSL_CERT_FILE", AUTHORITY)
}

/// A server that echoes, and an agent with these tables.
fn setup(tables: &str) -> (Web, Scratch, Agent) {
    let (web, scratch) = (Web::start(&NAMES, echo), Scratch::new());
    let agent = trusting(Agent::new(&scratch).rules(tables));
    (web, scratch, agent)
}

#[track_caller]
fn unguarded(scratch: &Scratch, script: &str) -> Ran {
    let trust = ["SSL_CERT_FILE", "GIT_SSL_CAINFO"].map(|it| (it, AUTHORITY));
    shell(DEV, script).envs(trust).current_dir(&scratch.workspace).ran().ok()
}

/// The events of the agent's ended runs, as `VERDICT OP TARGET`.
fn told(agent: &Agent) -> Vec<String> {
    agent.events().iter().map(|it| format!("{} {} {}", it.verdict, it.op, it.target)).collect()
}

#[track_caller]
fn asked(agent: &Agent, target: &str) -> Request {
    wait_for(target, || pending(agent).into_iter().find(|it| it.text("target") == target))
}

/// The pids of the gateways that run.
fn gateways() -> Vec<u32> {
    let pids = sh("pgrep -x guard-gateway || true");
    pids.lines().flat_map(str::parse).filter(|&pid| daemon::is_alive(pid)).collect()
}

/// Lets a script go on that waits with `until [ -e NAME ]`, and waits until it has made `next`.
pub fn step(scratch: &Scratch, name: &str, next: &str) {
    scratch.write(name, "");
    wait_until(next, || scratch.exists(next));
}

pub const WAIT: &str = "at() { touch $1.reached; until [ -e $1 ]; do sleep 0.2; done; }";
