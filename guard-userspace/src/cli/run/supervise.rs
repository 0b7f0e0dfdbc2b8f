//! Waits for the command, passing signals and keys to it and its events to the reporter.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use guard_common::verdict::{Op, Verdict};
use guard_protocol::calls;
use libc::SIGCHLD;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use super::checkpoint::Checkpoint;
use super::child::Child;
use super::reporter::Reporter;
use super::review::{RESTART, Review};
use super::signals;
use crate::cli::transient::{Transient, connect_or_start};
use crate::containers::Engine;
use guard_protocol::Client;
use guard_protocol::requests::Reply;
use guard_sys::process::Process;

/// How often a controller that has gone is looked for.
const RETRY: Duration = Duration::from_millis(500);

fn pass_signals(signals: &OwnedFd, child: &Child) {
    while let Some((number, code)) = signals::next(signals) {
        if number != SIGCHLD {
            child.pass_on(number, code);
        }
    }
}

struct Link {
    client: Option<Client>,
    /// The controller has yet to confirm that it knows the run.
    resuming: bool,
    serial: u32,
    reporter: Reporter,
    /// Processes that were held for an answer.
    held: Vec<Process>,
    is_full_screen: bool,
    /// The latest thing that waits for the person, and that the command's screen would hide.
    unseen: Option<String>,
}

impl Link {
    /// Handles one reply. Returns the count of denials and whether this was the last run, at the end.
    fn receive(&mut self) -> Option<(u64, bool)> {
        match self.client.as_mut()?.receive::<calls::Resume>() {
            Ok(Reply::Event(event)) => {
                let holds = [Op::Exec, Op::Command].iter().any(|op| op.name() == event.op);
                if holds && event.verdict == Verdict::Ask.name() {
                    self.held.retain(Process::is_alive);
                    self.held.extend(Process::open(event.pid));
                }
                if event.verdict == Verdict::Ask.name() && self.is_full_screen {
                    let remedy = event.remedy().unwrap_or_default();
                    self.unseen = Some(format!(
                        "{} asks: {} {}; {remedy}",
                        event.actor(),
                        event.op,
                        event.target
                    ));
                }
                self.reporter.report(&event, self.is_full_screen);
            }
            Ok(Reply::Notice(notice)) => guard_policy::text::warn(&notice),
            Ok(Reply::End { denials, last }) => return Some((denials, last)),
            Ok(_) => self.resuming = false,
            Err(_) => {
                self.client = None;
                // An absent controller denies, and it is no longer there to do so.
                self.held.retain(|it| it.status().is_ok_and(|it| it.is_stopped));
                self.kill_held();
            }
        }
        None
    }

    fn kill_held(&mut self) {
        self.held.drain(..).for_each(|process| _ = process.signal(Signal::KILL));
    }

    /// Without the listener, no held command can be waited for.
    fn abandon(&mut self) {
        self.finish();
        self.kill_held();
    }

    /// Doesn't wait for the answer: systemd accepts the connection long before a daemon does.
    fn resume(&mut self, client: Option<Client>) {
        let request = calls::Resume { serial: self.serial };
        self.client = client.and_then(|mut client| client.begin(request).map(|()| client).ok());
        self.resuming = true;
    }

    /// Fetches the remaining events.
    fn finish(&mut self) -> Option<(u64, bool)> {
        let client = self.client.as_mut()?;
        if self.resuming {
            client.set_timeout(Some(Duration::from_secs(30))).ok()?;
        }
        // If this fails, so will the reading, after what was sent before.
        let _ = client.send(&"finish");
        while self.client.is_some() {
            if let Some(end) = self.receive() {
                return Some(end);
            }
        }
        None
    }
}

/// Returns the command's status.
pub fn supervise(
    mut child: Child,
    signals: &OwnedFd,
    (client, serial): (Client, u32),
    mut controller: Option<Transient>,
    reporter: Reporter,
    (checkpoint, mut review, engine): (Option<Checkpoint>, Option<Review>, Option<Engine>),
) -> anyhow::Result<u8> {
    let mut link = Link {
        client: Some(client),
        resuming: false,
        serial,
        reporter,
        held: Vec::new(),
        is_full_screen: false,
        unseen: None,
    };
    let status = loop {
        let buffered = link.client.as_ref().is_some_and(Client::has_buffered);
        let waits = [
            child.relay(),
            buffered.then_some(Duration::ZERO),
            link.client.is_none().then_some(RETRY),
            review.as_ref().filter(|it| it.source().is_none()).map(|_| RESTART),
        ];
        let wait = waits.into_iter().flatten().min().map(Timespec::try_from).transpose()?;
        let events = link.client.as_ref().map_or(signals.as_fd(), Client::as_fd);
        let monitor = review.as_ref().and_then(Review::source).unwrap_or(signals.as_fd());
        let sources = [monitor, events, signals.as_fd()].map(|it| (it, PollFlags::IN));
        let sources = sources.into_iter().chain(child.sources());
        let mut fds =
            Vec::from_iter(sources.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)));
        rustix::io::retry_on_intr(|| poll(&mut fds, wait.as_ref()))?;
        let is_ready = |index: usize| fds.get(index).is_some_and(|fd| !fd.revents().is_empty());
        let (has_news, spoken, signalled) =
            (is_ready(0), is_ready(1) && link.client.is_some(), is_ready(2) || is_ready(3));
        for line in review.iter_mut().flat_map(|it| it.tend(has_news)) {
            match child.is_full_screen() {
                true => child.notify(&line),
                false => guard_policy::text::warn(&line),
            }
        }
        if signalled {
            pass_signals(signals, &child);
            if let Some(status) = child.status().inspect_err(|_| link.abandon())? {
                break status;
            }
        }
        if buffered || spoken {
            link.is_full_screen = child.is_full_screen();
            link.receive();
            link.unseen.take().iter().for_each(|text| child.notify(text));
        } else if link.client.is_none() {
            link.resume(Client::try_connect().ok().flatten());
        }
    };

    engine.as_ref().and_then(Engine::wait);
    // A controller that `run` started stays until the run is finished.
    let (mut changes, reviewed) = review.map(Review::close).unwrap_or_default();
    changes.extend(checkpoint.map(|it| it.close(&reviewed)).unwrap_or_default());
    let mut end = link.finish();
    if end.is_none() {
        // The controller was restarted; or it was our own, and another must collect what is queued.
        let (client, started) = match controller.take() {
            Some(_) => connect_or_start().ok().unzip(),
            None => (Client::try_connect().ok().flatten(), None),
        };
        controller = started.flatten();
        link.resume(client);
        end = link.finish();
    }
    link.reporter.finish(end.map(|(denials, _)| denials));
    changes.iter().for_each(|message| guard_policy::text::warn(message));
    if let Some(controller) = controller {
        controller.release(end.is_some_and(|(_, last)| last));
    }
    Ok(status)
}
