//! The command's process. It exists before it is guarded, and runs nothing until it is.

use std::io::{self, BufRead, BufReader, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::{Context, anyhow};
use guard_policy::text::warn;
use guard_protocol::requests::Listening;
use guard_sys::process::Process;
use guard_sys::process::fork;
use guard_sys::users::{User, become_user};
use rustix::process::{Gid, Pid, Signal, WaitOptions, getpgrp, getpid, kill_process, waitpid};
use rustix::termios::tcgetpgrp;
use rustix::thread::set_no_new_privs;

use super::FAILED;
use super::environment::Start;
use super::listener::Listener;

pub struct Child {
    process: Process,
    /// A line with its [`Start`] lets it go on. If this closes first, it exits.
    gate: PipeWriter,
    /// Its wait statuses, if a listener is its parent.
    statuses: Option<PipeReader>,
}

type Identity<'a> = Option<(&'a User, Vec<Gid>)>;

/// Becomes `command`. If that fails, says why and returns the status that a shell would give.
pub fn exec(command: &mut Command) -> u8 {
    let error = command.exec();
    warn(&format!("{}: {error}", command.get_program().display()));
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}

/// Looked up before the fork, since the child may be guarded at any moment.
fn identity(user: Option<&User>) -> io::Result<Identity<'_>> {
    user.map(|user| user.groups().map(|groups| (user, groups))).transpose()
}

/// Gives up root. The process has only this thread.
fn confine(identity: Identity) -> io::Result<()> {
    identity.map_or(Ok(()), |(user, groups)| become_user(user.uid, user.gid, &groups))
}

fn wait_and_exec(gate: PipeReader, mut command: Command) -> u8 {
    let line = BufReader::new(gate).lines().next().and_then(Result::ok).unwrap_or_default();
    let Ok(start) = serde_json::from_str::<Start>(&line) else { return FAILED };
    if start.no_new_privs
        && let Err(error) = set_no_new_privs(true)
    {
        warn(&format!("dropping privileges: {error}"));
        return FAILED;
    }
    start.apply(&mut command);
    exec(&mut command)
}

fn read_number(pipe: &mut PipeReader) -> io::Result<i32> {
    let mut bytes = [0; 4];
    pipe.read_exact(&mut bytes).map(|()| i32::from_ne_bytes(bytes))
}

impl Child {
    pub fn fork(command: Command, user: Option<&User>) -> anyhow::Result<Self> {
        let (identity, (waiting, gate)) = (identity(user)?, io::pipe()?);
        let start = || match confine(identity) {
            Ok(()) => wait_and_exec(waiting, command),
            Err(error) => (warn(&format!("dropping privileges: {error}")), FAILED).1,
        };
        let (pid, gate) = fork(gate, start).context("starting a process")?;
        Ok(Self { process: Process::open(pid as u32)?, gate, statuses: None })
    }

    pub fn fork_below_listener(
        command: Command,
        user: Option<&User>,
        calls: Listening,
        workspace: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let (identity, (waiting, gate), (statuses, told)) =
            (identity(user)?, io::pipe()?, io::pipe()?);
        let listen = || {
            confine(identity)?;
            set_no_new_privs(true)?;
            // The command must not be able to answer for its own execs.
            let (pid, listener) =
                fork(Listener::new(told, calls, workspace)?, || wait_and_exec(waiting, command))?;
            listener.serve(pid)
        };
        let exit_with_errno =
            || listen().map_or_else(|error| error.raw_os_error().unwrap_or(0) as u8, |_| 0);
        let (listener, (gate, mut statuses)) = fork((gate, statuses), exit_with_errno)?;
        let Ok(pid) = read_number(&mut statuses) else {
            let ended = waitpid(Pid::from_raw(listener), WaitOptions::empty())?;
            let errno = ended.and_then(|(_, status)| status.exit_status()).unwrap_or(libc::EIO);
            return Err(anyhow!(io::Error::from_raw_os_error(errno))
                .context("no seccomp listener can be had"));
        };
        rustix::io::ioctl_fionbio(&statuses, true)?;
        Ok(Self { process: Process::open(pid as u32)?, gate, statuses: Some(statuses) })
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn release(&mut self, start: &Start) -> anyhow::Result<()> {
        self.gate
            .write_all((serde_json::to_string(start)? + "\n").as_bytes())
            .context("the command's process has gone")
    }

    /// Ends a child that was never released.
    pub fn abandon(self) {
        self.signal(libc::SIGKILL);
        let _ = waitpid(Pid::from_raw(self.pid() as i32), WaitOptions::empty());
    }

    pub fn signal(&self, number: i32) {
        if let Some(signal) = Signal::from_named_raw(number) {
            let _ = self.process.signal(signal);
        }
    }

    /// What becomes readable when there is a new status.
    pub fn statuses(&self) -> Option<BorrowedFd<'_>> {
        self.statuses.as_ref().map(AsFd::as_fd)
    }

    /// Whether the child stopped itself, as a full-screen program does on Ctrl-Z, rather than
    /// being held for an answer at the end of its exec.
    fn is_suspended(&self, signal: i32) -> bool {
        let call = std::fs::read_to_string(format!("/proc/{}/syscall", self.pid()));
        let number = call.ok().and_then(|call| call.split(' ').next()?.parse().ok());
        signal == libc::SIGTSTP || matches!(number, Some(libc::SYS_kill | libc::SYS_tgkill))
    }

    fn next_status(&mut self) -> anyhow::Result<Option<ExitStatus>> {
        let raw = match self.statuses.as_mut().map(read_number) {
            Some(Ok(raw)) => Some(raw),
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => None,
            Some(Err(_)) => {
                self.signal(libc::SIGKILL);
                anyhow::bail!(
                    "the run's listener was killed. The calls that it held can only fail now, so the command was killed too"
                );
            }
            None => {
                let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
                waitpid(Pid::from_raw(self.pid() as i32), options)?
                    .map(|(_, status)| status.as_raw())
            }
        };
        Ok(raw.map(ExitStatus::from_raw))
    }

    /// Its status as a shell reports it, if it has ended.
    pub fn status(&mut self) -> anyhow::Result<Option<u8>> {
        let Some(status) = self.next_status()? else { return Ok(None) };
        // The floor keeps its signal from this process, which is the one that the shell watches.
        // A listener's word comes late, when the shell's `fg` may have woken both already.
        if status.stopped_signal().is_some_and(|signal| self.is_suspended(signal))
            && self.process.status().is_ok_and(|it| it.is_stopped)
            && tcgetpgrp(io::stdin()) == Ok(getpgrp())
        {
            kill_process(getpid(), Signal::TSTP)?;
            self.signal(libc::SIGCONT);
        }
        let killed = status.signal().map(|signal| 128 + signal);
        Ok(status.code().or(killed).map(|status| status as u8))
    }
}
