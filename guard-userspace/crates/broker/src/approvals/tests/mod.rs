//! Tests of the ask tier that need no kernel support. Enforcement is tested in guests.

mod commands;
mod queue;
mod redact;
mod review;
mod store;
mod telegram;
mod telegram_server;
mod web;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use guard_common::verdict::Op;
use guard_protocol::requests::Status;
use guard_protocol::services::{Request, Started};
use guard_protocol::{Call, rpc};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use guard_protocol::approvals::{Answer, Config, Listing, Outcome};

use super::{Approvals, Held, Hints, Owner, Person, Sessions, Subject};
use crate::events::{Log, Trail};

const ALICE: u32 = 1000;
const BOB: u32 = 1001;

/// The queue with its state directory, and a mock of the broker's `applied` calls.
struct Fixture {
    runtime: Runtime,
    approvals: Approvals,
    sessions: Arc<Sessions>,
    dir: TempDir,
}

fn open(dir: &std::path::Path, config: Config) -> Approvals {
    let log = guard_protocol::config::Log { path: dir.join("trail.jsonl"), ..Default::default() };
    Approvals::open(dir, config, Trail::new(Log::new(log)))
}

impl Fixture {
    fn new() -> Self {
        Self::with(quiet_config(), tempfile::tempdir().unwrap())
    }

    fn with(config: Config, dir: TempDir) -> Self {
        let runtime = Runtime::new().unwrap();
        let approvals = open(dir.path(), config);
        let (kernel, mut changes) = (approvals.clone(), approvals.rollout().changes());
        runtime.spawn(async move {
            while changes.changed().await.is_ok() {
                let version = *changes.borrow_and_update();
                kernel.rollout().applied(version);
            }
        });
        Self { runtime, approvals, sessions: Arc::default(), dir }
    }

    fn restart(self) -> Self {
        Self::with(quiet_config(), self.dir)
    }

    /// Runs the page and Telegram, as tasks where the daemon has processes.
    fn serve(&self) {
        let _entered = self.runtime.enter();
        let connect = || {
            let (ours, theirs) = tokio::net::UnixStream::pair().unwrap();
            let both = (self.approvals.clone(), self.sessions.clone());
            tokio::spawn(rpc::serve(ours, move |request| {
                let (approvals, sessions) = both.clone();
                let status = |uid| Status { enforcing: uid == BOB, agents: Vec::new() };
                async move {
                    match request {
                        Request::Page(request) => {
                            sessions.answer(&approvals, request, status).await
                        }
                        Request::Telegram(request) => {
                            super::telegram::answer(&approvals, request).await
                        }
                        _ => Started::reply(()),
                    }
                }
            }));
            let (channel, receive) = rpc::Channel::open(theirs);
            tokio::spawn(receive);
            channel
        };
        if let Some(listener) = self.sessions.bind(&self.approvals) {
            tokio::spawn(guard_services::page::run(connect(), listener));
        }
        if super::telegram::is_usable(&self.approvals) {
            tokio::spawn(guard_services::telegram::run(connect()));
        }
        tokio::spawn(self.approvals.clone().expire_forever());
    }

    fn list(&self, uid: u32) -> Listing {
        self.approvals.list(uid, false)
    }

    fn answer(&self, uid: u32, id: &str, answer: Answer) -> anyhow::Result<Outcome> {
        self.runtime.block_on(self.approvals.answer(Person::at_terminal(uid), id, answer))
    }

    fn ask_to_read(&self, uid: u32, path: &str) -> String {
        self.approvals.request(owner(uid), None, read(path), Hints::default()).unwrap()
    }

    /// Brings `process` to the queue as the controller would.
    fn hold(&self, owner: Owner, process: &Process) -> Decision {
        let (approvals, held) = (self.approvals.clone(), process.held());
        let (sender, asked) = std::sync::mpsc::channel();
        let allowed = self.runtime.spawn(async move {
            let asked = move |id: &str| sender.send(id.to_owned()).unwrap();
            approvals.judge(owner, None, held, Hints::default(), asked).await.is_ok()
        });
        Decision { request: asked.recv().ok(), allowed }
    }

    fn allowed(&self, decision: Decision) -> bool {
        self.runtime.block_on(decision.allowed).unwrap()
    }

    fn answer_log(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.dir.path().join("answers.jsonl")).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}

struct Decision {
    /// `None` if nobody was asked.
    request: Option<String>,
    allowed: JoinHandle<bool>,
}

impl Decision {
    fn id(&self) -> &str {
        self.request.as_deref().expect("the command should have asked")
    }
}

/// A real process that waits for its standard input.
struct Process {
    child: Child,
    program: PathBuf,
}

impl Process {
    fn spawn(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        Self { child, program: fs::canonicalize(command.get_program()).unwrap() }
    }

    fn shell(dir: &Path, args: &[&str]) -> Self {
        Self::spawn(Command::new("/bin/sh").args(args).current_dir(dir).env_clear())
    }

    /// A command with these further arguments.
    fn with(args: &[&str]) -> Self {
        Self::shell(Path::new("/"), &[&["-c", "read line"], args].concat())
    }

    fn held(&self) -> Held {
        let process = guard_sys::process::Process::open(self.child.id()).unwrap().into();
        Held { process, program: self.program.clone() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn quiet_config() -> Config {
    Config { web: None, timeout: Duration::from_secs(600), telegram: None }
}

fn owner(uid: u32) -> Owner {
    Owner::new(uid, "main".into(), Some("/home/dev/app".into()))
}

/// The owner of the processes that tests start.
fn me() -> Owner {
    owner(rustix::process::geteuid().as_raw())
}

fn read(path: &str) -> Subject {
    Subject::File { op: Op::Read, path: path.into() }
}

#[track_caller]
fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: anyhow::Result<T>, message: &str) {
    let error = format!("{:#}", result.unwrap_err());
    assert!(error.contains(message), "{error}");
}
