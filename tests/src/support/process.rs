//! Running programs as the guest's users, and checking how they ended.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User {
    pub name: &'static str,
    pub uid: u32,
    pub home: &'static str,
}

pub const ROOT: User = User { name: "root", uid: 0, home: "/root" };
pub const DEV: User = User { name: "dev", uid: 1000, home: "/home/dev" };
pub const OTHER: User = User { name: "other", uid: 1001, home: "/home/other" };

/// A command with a login's environment, and no input.
pub fn command(user: User, argv: &[&str]) -> Command {
    let mut command = Command::new(argv[0]);
    command.args(&argv[1..]).uid(user.uid).gid(user.uid).current_dir("/").stdin(Stdio::null());
    command.env_clear().envs([
        ("PATH", "/usr/local/bin:/usr/bin:/usr/sbin"),
        ("LANG", "C.UTF-8"),
        ("HOME", user.home),
        ("USER", user.name),
    ]);
    command
}

/// A bash script that stops at its first failure.
pub fn shell(user: User, script: &str) -> Command {
    command(user, &["bash", "-ec", script])
}

/// Runs a script as root that must succeed, and returns its trimmed output.
#[track_caller]
pub fn sh(script: &str) -> String {
    shell(ROOT, script).ran().ok().stdout.trim().to_owned()
}

/// Runs `agent-guard ARGS`.
#[track_caller]
pub fn guard(user: User, args: &[&str]) -> Ran {
    command(user, &["agent-guard"]).args(args).ran()
}

#[track_caller]
pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub trait Run {
    /// Runs to the end of the process and of its output.
    fn ran(&mut self) -> Ran;
}

impl Run for Command {
    #[track_caller]
    fn ran(&mut self) -> Ran {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        let what = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        match self.output() {
            Ok(output) => Ran::new(what, &output),
            Err(error) => panic!("can't start `{what}`: {error}"),
        }
    }
}

pub struct Ran {
    what: String,
    /// The exit status, or 128 plus the signal, as a shell gives it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn new(what: String, output: &Output) -> Self {
        Self {
            what,
            status: output.status.code().or(output.status.signal().map(|n| 128 + n)).unwrap(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    #[track_caller]
    fn require(self, holds: bool, expectation: &str) -> Self {
        let Self { what, status, stdout, stderr } = &self;
        assert!(holds, "{stdout}{stderr}\n`{what}` should {expectation}; its status is {status}");
        self
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        let holds = self.status == status;
        self.require(holds, &format!("exit with {status}"))
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn fails(self) -> Self {
        let holds = self.status != 0;
        self.require(holds, "fail")
    }

    fn contains(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }

    /// Requires `text` on either stream.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let holds = self.contains(text);
        self.require(holds, &format!("say {text:?}"))
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        let holds = !self.contains(text);
        self.require(holds, &format!("not say {text:?}"))
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        let Self { what, stdout, stderr, .. } = self;
        serde_json::from_str(stdout)
            .unwrap_or_else(|error| panic!("{stdout}{stderr}\n`{what}` gave no JSON: {error}"))
    }
}
