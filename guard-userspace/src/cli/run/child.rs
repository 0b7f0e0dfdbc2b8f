//! The command's process. It exists before it is guarded, and runs nothing until it is.

use std::io::{self, BufRead, BufReader, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use super::seccomp::Listening;
use anyhow::{Context, anyhow};
use guard_policy::text::warn;
use guard_sys::process::Process;
use guard_sys::process::fork;
use guard_sys::users::{User, become_user};
use rustix::event::PollFlags;
use rustix::process::{
    Gid, Pid, Signal, WaitOptions, getpid, kill_current_process_group, kill_process,
    kill_process_group, waitpid,
};
use rustix::thread::set_no_new_privs;

use super::environment::Start;
use super::listener::Listener;
use super::terminal::Terminal;
use super::{FAILED, signals};
use crate::containers::Engine;

pub struct Child {
    process: Process,
    /// A line with its [`Start`] lets it go on. If this closes first, it exits.
    gate: PipeWriter,
    /// Its wait statuses, if a listener is its parent.
    statuses: Option<PipeReader>,
    /// With one, it leads a process group of its own there.
    terminal: Option<Terminal>,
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

/// What the process is to become.
pub struct Task<'a> {
    pub command: Command,
    pub engine: Option<&'a Engine>,
}

fn wait_and_exec(gate: PipeReader, Task { mut command, engine }: Task) -> u8 {
    let line = BufReader::new(gate).lines().next().and_then(Result::ok).unwrap_or_default();
    let Ok(start) = serde_json::from_str::<Start>(&line) else { return FAILED };
    if start.no_new_privs
        && let Err(error) = set_no_new_privs(true)
    {
        warn(&format!("dropping privileges: {error}"));
        return FAILED;
    }
    start.apply(&mut command, engine);
    exec(&mut command)
}

fn open_terminal(user: Option<&User>) -> anyhow::Result<Option<Terminal>> {
    Terminal::open(user).context("making a pseudo-terminal for the command")
}

fn read_number(pipe: &mut PipeReader) -> io::Result<i32> {
    let mut bytes = [0; 4];
    pipe.read_exact(&mut bytes).map(|()| i32::from_ne_bytes(bytes))
}

impl Child {
    pub fn fork(command: Task, user: Option<&User>) -> anyhow::Result<Self> {
        // Ctrl-Z stops no process whose parent is outside its session.
        if let terminal @ Some(_) = open_terminal(user)? {
            return Self::below_listener(command, user, Listening::default(), None, terminal);
        }
        let (identity, (waiting, gate)) = (identity(user)?, io::pipe()?);
        let start = || match confine(identity) {
            Ok(()) => wait_and_exec(waiting, command),
            Err(error) => (warn(&format!("dropping privileges: {error}")), FAILED).1,
        };
        let (pid, gate) = fork(gate, start).context("starting a process")?;
        Ok(Self { process: Process::open(pid as u32)?, gate, statuses: None, terminal: None })
    }

    pub fn fork_below_listener(
        command: Task,
        user: Option<&User>,
        calls: Listening,
        workspace: Option<&Path>,
    ) -> anyhow::Result<Self> {
        Self::below_listener(command, user, calls, workspace, open_terminal(user)?)
    }

    fn below_listener(
        command: Task,
        user: Option<&User>,
        calls: Listening,
        workspace: Option<&Path>,
        terminal: Option<Terminal>,
    ) -> anyhow::Result<Self> {
        let (identity, (waiting, gate), (statuses, told)) =
            (identity(user)?, io::pipe()?, io::pipe()?);
        let listen = || {
            confine(identity)?;
            terminal.iter().try_for_each(Terminal::lead_session)?;
            let start = || match terminal.iter().try_for_each(Terminal::enter) {
                Ok(()) => wait_and_exec(waiting, command),
                Err(error) => (warn(&format!("starting on a terminal: {error}")), FAILED).1,
            };
            // The command must not be able to answer for its own execs.
            let (pid, listener) = fork(Listener::new(told, calls, workspace)?, start)?;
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
        Ok(Self { process: Process::open(pid as u32)?, gate, statuses: Some(statuses), terminal })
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

    fn group(&self) -> Pid {
        Pid::from_raw(self.pid() as i32).expect("a process has a pid")
    }

    /// Passes on a signal that `run` has had, with its `si_code`.
    pub fn pass_on(&self, number: i32, code: i32) {
        match (&self.terminal, number) {
            (Some(terminal), libc::SIGWINCH) => terminal.resize(),
            (Some(terminal), libc::SIGINT | libc::SIGQUIT | libc::SIGTSTP)
                if code == libc::SI_KERNEL =>
            {
                terminal.signal(number);
            }
            // The shell's `kill %1` is for the whole job.
            (Some(_), libc::SIGHUP | libc::SIGINT | libc::SIGTERM | libc::SIGTSTP) => {
                self.signal_group(number)
            }
            _ => self.signal(number),
        }
    }

    fn signal_group(&self, number: i32) {
        if let Some(signal) = Signal::from_named_raw(number).filter(|_| self.process.is_alive()) {
            let _ = kill_process_group(self.group(), signal);
        }
    }

    /// What to wait for, besides SIGCHLD: a new status first, and then the terminal.
    pub fn sources(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let statuses = self.statuses.iter().map(|it| (it.as_fd(), PollFlags::IN));
        statuses.chain(self.terminal.iter().flat_map(Terminal::sources))
    }

    pub fn is_full_screen(&self) -> bool {
        self.terminal.as_ref().is_some_and(Terminal::is_full_screen)
    }

    pub fn notify(&mut self, text: &str) {
        self.terminal.iter_mut().for_each(|it| it.notify(text));
    }

    /// Serves its terminal. Returns how soon to call this again.
    pub fn relay(&mut self) -> Option<Duration> {
        let group = self.group();
        let pause = self.terminal.as_mut()?.relay(group);
        // The person's terminal has hung up, and so does the command's.
        pause.inspect_err(|_| self.terminal = None).ok()?
    }

    /// Stops `run`, which is what the shell watches, for as long as the person wants the child stopped.
    fn suspend(&mut self) -> io::Result<()> {
        let has_terminal = self.terminal.as_mut().map(Terminal::pause).is_some();
        signals::with_mask(libc::SIG_UNBLOCK, libc::SIGTSTP, || match has_terminal {
            true => kill_current_process_group(Signal::TSTP),
            false => kill_process(getpid(), Signal::TSTP),
        })?;
        self.terminal.iter().for_each(Terminal::resize);
        self.signal_group(libc::SIGCONT);
        self.signal(libc::SIGCONT);
        Ok(())
    }

    /// Whether the child stopped itself, as a full-screen program does on Ctrl-Z, rather than
    /// being held for an answer at the end of its exec.
    fn has_stopped_itself(&self) -> bool {
        let call = std::fs::read_to_string(format!("/proc/{}/syscall", self.pid()));
        let number = call.ok().and_then(|call| call.split(' ').next()?.parse().ok());
        matches!(number, Some(libc::SYS_kill | libc::SYS_tgkill))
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
        let is_suspended = |signal| {
            signal == libc::SIGTSTP || self.terminal.is_some() && self.has_stopped_itself()
        };
        // A listener's word comes late, when something may have woken it already.
        if status.stopped_signal().is_some_and(is_suspended)
            && self.process.status().is_ok_and(|it| it.is_stopped)
        {
            self.suspend()?;
        }
        self.terminal.take_if(|_| status.stopped_signal().is_none());
        let killed = status.signal().map(|signal| 128 + signal);
        Ok(status.code().or(killed).map(|status| status as u8))
    }
}
