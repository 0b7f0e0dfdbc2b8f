//! The command's process. It exists before it is guarded, and runs nothing until it is.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;
use rustix::process::{Gid, Pid, Signal, WaitOptions, getpgrp, getpid, kill_process, waitpid};
use rustix::termios::tcgetpgrp;
use rustix::thread::set_no_new_privs;

use super::FAILED;
use guard_policy::text::warn;
use guard_sys::users::{User, become_user};

pub struct Child {
    pid: Pid,
    /// A byte lets it go on. If this closes first, it exits.
    gate: PipeWriter,
}

/// Becomes `command`. If that fails, says why and returns the status that a shell would give.
pub fn exec(command: &mut Command) -> u8 {
    let error = command.exec();
    warn(&format!("{}: {error}", command.get_program().display()));
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}

/// Gives up root and the means to gain privileges. The process has only this thread.
fn confine(identity: Option<(&User, Vec<Gid>)>) -> io::Result<()> {
    if let Some((user, groups)) = identity {
        become_user(user.uid, user.gid, &groups)?;
    }
    Ok(set_no_new_privs(true)?)
}

fn wait_and_exec(
    mut gate: PipeReader,
    mut command: Command,
    identity: Option<(&User, Vec<Gid>)>,
) -> u8 {
    if let Err(error) = confine(identity) {
        warn(&format!("dropping privileges: {error}"));
        return FAILED;
    }
    if gate.read_exact(&mut [0]).is_ok() { exec(&mut command) } else { FAILED }
}

impl Child {
    pub fn fork(command: Command, user: Option<&User>) -> anyhow::Result<Self> {
        // Looked up here, since the child may be guarded at any moment.
        let identity = user.map(|user| user.groups().map(|groups| (user, groups))).transpose()?;
        let (waiting, gate) = io::pipe()?;
        // SAFETY: `run` has no other thread by now, so the child may do anything.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()).context("starting a process"),
            0 => {
                drop(gate);
                let status = wait_and_exec(waiting, command, identity);
                // SAFETY: this ends the process, without the parent's clean-up.
                unsafe { libc::_exit(status.into()) }
            }
            pid => Ok(Self { pid: Pid::from_raw(pid).context("fork gave no pid")?, gate }),
        }
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    pub fn release(&mut self) -> anyhow::Result<()> {
        self.gate.write_all(&[0]).context("the command's process has gone")
    }

    pub fn signal(&self, number: i32) {
        if let Some(signal) = Signal::from_named_raw(number) {
            let _ = kill_process(self.pid, signal);
        }
    }

    /// Whether the child stopped itself, as a full-screen program does on Ctrl-Z, rather than
    /// being held for an answer at the end of its exec.
    fn is_suspended(&self, signal: i32) -> bool {
        let call = std::fs::read_to_string(format!("/proc/{}/syscall", self.pid()));
        let number = call.ok().and_then(|call| call.split(' ').next()?.parse().ok());
        signal == libc::SIGTSTP || matches!(number, Some(libc::SYS_kill | libc::SYS_tgkill))
    }

    /// Its status as a shell reports it, if it has ended.
    pub fn status(&self) -> io::Result<Option<u8>> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
        let Some((_, status)) = waitpid(Some(self.pid), options)? else { return Ok(None) };
        // The floor keeps its signal from this process, which is the one that the shell watches.
        if status.stopping_signal().is_some_and(|signal| self.is_suspended(signal))
            && tcgetpgrp(io::stdin()) == Ok(getpgrp())
        {
            kill_process(getpid(), Signal::TSTP)?;
            self.signal(libc::SIGCONT);
        }
        let killed = status.terminating_signal().map(|signal| 128 + signal);
        Ok(status.exit_status().or(killed).map(|status| status as u8))
    }
}
