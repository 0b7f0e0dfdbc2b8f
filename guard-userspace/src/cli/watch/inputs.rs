//! The keyboard and the daemon, each on a thread. They outlast a restart of the daemon.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use guard_protocol::approvals::Listing;
use guard_protocol::events::{Event, timestamp};
use guard_protocol::requests::{Filter, Reply};
use guard_protocol::{Client, calls};
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};

/// Inputs that may wait, so that a flood of denials holds up no key for long.
pub const BACKLOG: usize = 256;
/// How old the first denials may be.
const HISTORY: Duration = Duration::from_secs(3600);
const RECONNECT: Duration = Duration::from_secs(1);
/// No person types two keys this fast.
const BURST: Duration = Duration::from_millis(10);

pub enum Input {
    /// With when it was pressed.
    Key(KeyCode, Instant),
    Listing(anyhow::Result<Listing>),
    Denial(Arc<Event>),
    Quit,
}

pub fn start() -> Receiver<Input> {
    let (sender, inputs) = mpsc::sync_channel(BACKLOG);
    let [keys, requests, denials] = [(); 3].map(|()| sender.clone());
    thread::spawn(move || (drop(follow_keys(&keys)), keys.send(Input::Quit).is_ok()));
    thread::spawn(move || follow_requests(&requests));
    thread::spawn(move || {
        let mut since = timestamp(SystemTime::now() - HISTORY);
        loop {
            // The listing tells of a daemon that has gone.
            let _ = follow_denials(&denials, &mut since);
            thread::sleep(RECONNECT);
        }
    });
    inputs
}

/// A paste is no answer, whatever letters it holds. Not every terminal marks one.
fn follow_keys(inputs: &SyncSender<Input>) -> anyhow::Result<()> {
    let mut is_burst = false;
    loop {
        let (input, time) = (event::read()?, Instant::now());
        let is_alone = !std::mem::replace(&mut is_burst, event::poll(BURST)?) && !is_burst;
        let Some(key) = input.as_key_press_event() else { continue };
        match (key.code, key.modifiers) {
            (KeyCode::Char('c' | 'd'), KeyModifiers::CONTROL) => return Ok(()),
            (KeyCode::Char(_), _) if !is_alone => {}
            (KeyCode::Char('q'), _) => return Ok(()),
            (code, KeyModifiers::NONE) => inputs.send(Input::Key(code, time))?,
            _ => {}
        }
    }
}

fn follow_requests(inputs: &SyncSender<Input>) -> anyhow::Result<()> {
    let mut after = None;
    loop {
        let listing = guard_protocol::ask(calls::ListApprovals { reveal: true, after });
        after = listing.as_ref().ok().map(|listing| listing.revision);
        inputs.send(Input::Listing(listing))?;
        if after.is_none() {
            thread::sleep(RECONNECT);
        }
    }
}

fn follow_denials(inputs: &SyncSender<Input>, since: &mut String) -> anyhow::Result<()> {
    let (mut client, seen) = (Client::connect()?, since.clone());
    client.set_timeout(None)?;
    let filter = Filter { since: Some(seen.clone()), ..Filter::default() };
    client.begin(calls::Events { records: false, filter, follow: true })?;
    loop {
        if let Reply::Event(event) = client.receive::<calls::Events>()?
            && event.time > seen
        {
            *since = event.time.clone().max(std::mem::take(since));
            inputs.send(Input::Denial(event))?;
        }
    }
}
