//! Keeps a run's monitor alive, and asks about what is still held when the command has ended.

use std::io::{BufRead, BufReader, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use guard_policy::text::{printable, warn};
use guard_policy::{Context, Reviewed};
use guard_review::{Change, Reviewer};
use guard_sys::process::{fork, keep_only};
use guard_sys::users::User;
use rustix::process::{Pid, Signal, WaitOptions, getpgrp, kill_process, waitpid};
use rustix::termios::{QueueSelector, tcflush, tcgetpgrp};

use super::signals;
use crate::cli::apart::apart;
use crate::cli::review::{describe, messages, note, open_store};

/// A monitor that keeps dying is started no more often than this.
pub const RESTART: Duration = Duration::from_secs(1);

pub struct Review<'a> {
    token: String,
    user: Option<&'a User>,
    context: Context,
    /// With its lines for the person.
    monitor: Option<(Pid, BufReader<UnixStream>)>,
    started: Instant,
}

/// Asks on the terminal. `None` stands for no to this change and the rest.
fn ask(change: &Change, left: usize) -> Option<bool> {
    eprintln!("\n{}", describe(change));
    // Keys that were meant for the agent are no answer.
    let _ = tcflush(std::io::stdin(), QueueSelector::IFlush);
    let rest = if left > 0 { format!(" (q: no to this and {left} more)") } else { String::new() };
    eprint!("This can run outside the guard. Accept it?{rest} [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).ok().filter(|&length| length > 0)?;
    Some(answer.trim().to_lowercase()).filter(|it| it != "q").map(|it| it == "y" || it == "yes")
}

impl<'a> Review<'a> {
    /// Returns once the monitor knows what every reviewed path has.
    pub fn start(token: String, user: Option<&'a User>, context: Context) -> anyhow::Result<Self> {
        let mut review = Self { token, user, context, monitor: None, started: Instant::now() };
        let mut line = String::new();
        review.fork()?.read_line(&mut line)?;
        ensure!(
            line == "\n",
            "{}",
            if line.is_empty() { "its monitor has died" } else { line.trim_end() }
        );
        Ok(review)
    }

    fn reviewer(&self) -> anyhow::Result<Reviewer> {
        Ok(Reviewer::new(&open_store(self.user, &self.context.home)?, &self.token))
    }

    fn fork(&mut self) -> anyhow::Result<&mut BufReader<UnixStream>> {
        let (ours, theirs) = UnixStream::pair()?;
        let serve = || {
            let run = std::os::fd::OwnedFd::from(keep_only(theirs.into())?).into();
            // The terminal's signals are for the agent.
            rustix::process::setsid()?;
            std::env::set_current_dir("/")?;
            guard_review::monitor(self.reviewer()?, &self.context, run)
        };
        let (pid, ours) = fork(ours, || serve().is_err().into()).context("starting a process")?;
        self.started = Instant::now();
        Ok(&mut self
            .monitor
            .insert((Pid::from_raw(pid).context("starting a process")?, BufReader::new(ours)))
            .1)
    }

    /// What to wait for. Without it, wait no longer than [`RESTART`].
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.monitor.as_ref().map(|it| it.1.get_ref().as_fd())
    }

    fn stop(&mut self) {
        if let Some((pid, _)) = self.monitor.take() {
            let _ = kill_process(pid, Signal::KILL);
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }

    /// Gives what the monitor says, if it `has_spoken`, and starts another if it has died.
    pub fn tend(&mut self, mut has_spoken: bool) -> Vec<String> {
        let mut said = Vec::new();
        while let Some((_, lines)) = self
            .monitor
            .as_mut()
            .filter(|it| std::mem::take(&mut has_spoken) || !it.1.buffer().is_empty())
        {
            let mut line = String::new();
            match lines.read_line(&mut line) {
                Ok(1..) if line == "\n" => {}
                Ok(1..) => said.push(line.trim_end().to_owned()),
                _ => self.stop(),
            }
        }
        if self.monitor.is_none() && self.started.elapsed() >= RESTART {
            self.started = Instant::now();
            let _ = self.fork();
        }
        said
    }

    fn ask_all(&self, changes: &[Change]) -> anyhow::Result<()> {
        signals::allow_interrupt();
        let mut reviewer = self.reviewer()?;
        for (change, left) in changes.iter().zip((0..changes.len()).rev()) {
            let Some(accept) = ask(change, left) else { break };
            let (workspace, path) = (self.context.workspace.as_deref(), &change.shown.path);
            match accept.then(|| reviewer.decide(change, true)) {
                Some(Ok(())) => note(workspace, std::slice::from_ref(path), Some(true)),
                Some(Err(error)) => warn(&printable(&format!("{path}: {error:#}"))),
                None => {}
            }
        }
        Ok(())
    }

    /// For a run whose command has ended. Returns what there is to say, and which files are settled.
    pub fn close(mut self) -> (Vec<String>, Reviewed) {
        let look = || {
            let mut reviewer = self.reviewer()?;
            // Without a controller, the monitor waits for the next one.
            let (is_over, changes) = (reviewer.is_over().unwrap_or(false), reviewer.catch_up()?);
            // A job in the background would be stopped for reading.
            let can_ask =
                tcgetpgrp(std::io::stdin()) == Ok(getpgrp()) && std::io::stderr().is_terminal();
            match can_ask && !changes.is_empty() {
                true => Ok(Err((is_over, changes))),
                false => reviewer.conclude(is_over).map(Ok),
            }
        };
        let outcome = apart(|way| Ok(way.into()), look).and_then(|it| {
            it.or_else(|(is_over, changes): (bool, Vec<Change>)| {
                // Ctrl-C ends only the questions.
                let _ = apart(|way| Ok(way.into()), || self.ask_all(&changes));
                apart(keep_only, || self.reviewer()?.conclude(is_over))
            })
        });
        match outcome {
            Ok(mut outcome) => {
                outcome.is_closed.then(|| self.stop());
                note(self.context.workspace.as_deref(), &outcome.aside, None);
                let rules = std::mem::take(&mut outcome.rules);
                (messages(outcome), rules)
            }
            Err(error) => {
                let advice = "`agent-guard review` tries again";
                (
                    vec![format!("some files may still be held: {error:#}; {advice}")],
                    Reviewed::default(),
                )
            }
        }
    }
}
