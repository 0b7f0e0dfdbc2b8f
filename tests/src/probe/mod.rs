//! A process that makes system calls on request, so that a case sees their exact errors, and can
//! act between two calls of one agent. An interpreter would take seconds to start.

mod call;
mod files;
mod sockets;
mod system;
mod uring;

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

pub use call::{Arg, Call};
use rustix::io::Errno;
pub use sockets::address;

use crate::support::{RUNNER, User, command};

tool!(probe);

fn probe(_args: &[String]) -> anyhow::Result<()> {
    for line in io::stdin().lines() {
        let call: Call = serde_json::from_str(&line?)?;
        let reply = call.perform().map_err(|error| error.raw_os_error().unwrap_or(libc::EIO));
        println!("{}", serde_json::to_string(&reply)?);
    }
    Ok(())
}

pub struct Probe {
    /// What was started: for a guarded probe, `agent-guard run`.
    pub child: Child,
    /// The process that makes the calls.
    pub pid: u32,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
}

impl Probe {
    pub const ARGV: &[&str] = &[RUNNER, "tool", "probe"];

    #[track_caller]
    pub fn unguarded(user: User) -> Self {
        Self::start(command(user, Self::ARGV))
    }

    /// Starts a command that ends up running [`Self::ARGV`], and waits until it answers.
    #[track_caller]
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let requests = child.stdin.take().unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        let mut probe = Self { child, pid: 0, requests, replies };
        probe.pid = probe.succeeds(&Call::Syscall(libc::SYS_getpid, vec![])).parse().unwrap();
        probe
    }

    #[track_caller]
    pub fn call(&mut self, call: &Call) -> Result<String, Errno> {
        self.send(call);
        self.receive()
    }

    /// Starts a call without waiting for its end.
    #[track_caller]
    pub fn send(&mut self, call: &Call) {
        let line = serde_json::to_string(call).unwrap() + "\n";
        self.requests.write_all(line.as_bytes()).expect("the probe has ended");
    }

    #[track_caller]
    pub fn receive(&mut self) -> Result<String, Errno> {
        let mut line = String::new();
        self.replies.read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "the probe has ended: {:?}", self.child.wait());
        let reply: Result<String, i32> = serde_json::from_str(&line).unwrap();
        reply.map_err(Errno::from_raw_os_error)
    }

    #[track_caller]
    pub fn succeeds(&mut self, call: &Call) -> String {
        match self.call(call) {
            Ok(value) => value,
            Err(error) => panic!("{call:?} should succeed: {error}"),
        }
    }

    #[track_caller]
    pub fn fails(&mut self, call: &Call, errors: &[Errno]) {
        let result = self.call(call);
        let as_expected = result.as_ref().is_err_and(|error| errors.contains(error));
        assert!(as_expected, "{call:?} should fail with one of {errors:?}, but gave {result:?}");
    }

    #[track_caller]
    pub fn is_denied(&mut self, call: &Call) {
        self.fails(call, &[Errno::ACCESS]);
    }

    /// Lets the probe exit, and waits for what was started.
    pub fn finish(mut self) -> std::process::ExitStatus {
        drop(self.requests);
        self.child.wait().unwrap()
    }
}
