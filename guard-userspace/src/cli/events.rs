//! `agent-guard events`.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Context;

use super::options::print;
use guard_controller::events::Snapshot;
use guard_policy::text::warn;
use guard_protocol::config::Config;
use guard_protocol::events::{Event, Summary, timestamp};
use guard_protocol::requests::{Filter, Reply, Request};
use guard_protocol::{Client, own_denials};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Keep printing events as they happen
    #[arg(long, short, conflicts_with = "summary")]
    follow: bool,
    /// Group equal events, most frequent first
    #[arg(long)]
    summary: bool,
    /// Only those of this agent
    #[arg(long, value_name = "ID")]
    agent: Option<String>,
    /// Only those since a time (2026-01-05T10:00:00Z or 2026-01-05, in UTC) or that long ago (2h)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<String>,
    /// Print JSON lines
    #[arg(long)]
    json: bool,
}

fn parse_time(text: &str) -> Result<String, &'static str> {
    let ago = |ago| SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH);
    let time = (humantime::parse_duration(text).map(ago).ok())
        .or_else(|| humantime::parse_rfc3339_weak(text).ok())
        .or_else(|| humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")).ok());
    time.map(timestamp).ok_or("expected a time such as 2026-01-05T10:00:00Z, 2026-01-05 or 2h")
}

type Sink<'a> = &'a mut dyn FnMut(Event) -> anyhow::Result<()>;

fn from_controller(mut client: Client, request: &Request, sink: Sink) -> anyhow::Result<()> {
    client.set_patience(None)?;
    client.send(request)?;
    loop {
        match client.receive()? {
            Reply::Event(event) => sink(Arc::unwrap_or_clone(event))?,
            Reply::Notice(notice) => warn(&notice),
            _ => return Ok(()),
        }
    }
}

fn from_log(sink: Sink) -> anyhow::Result<()> {
    let log = Config::load(None)?.log;
    let snapshot = Snapshot::take(&log);
    let why = || format!("no daemon is running, and {} can't be read", log.path.display());
    for entry in snapshot.with_context(why)?.events() {
        match entry {
            Some(event) => sink(event)?,
            None => warn(Snapshot::DAMAGED),
        }
    }
    Ok(())
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let filter = Filter { agent: args.agent, since: args.since };
    let show = |event: Event| match args.json {
        true => print(serde_json::to_string(&event)?),
        false => print(format_args!(
            "{} {}",
            guard_policy::text::printable(&event.time),
            event.describe()
        )),
    };
    let mut summary = Summary::default();
    let mut sink = |event: Event| match filter.matches(&event) {
        true if args.summary => {
            summary.add(event);
            Ok(())
        }
        true => show(event),
        false => Ok(()),
    };
    let request = Request::Events { filter: filter.clone(), follow: args.follow };
    // Only a guarded process gets an answer on agent.sock, and only there.
    if let Some(events) = (!args.follow).then(own_denials).and_then(Result::ok) {
        events.into_iter().try_for_each(sink)?;
    } else if args.follow {
        from_controller(Client::connect()?, &request, &mut sink)?;
    } else if let Some(client) = Client::try_connect()? {
        from_controller(client, &request, &mut sink)?;
    } else {
        from_log(&mut sink)?;
    }
    summary.groups().into_iter().try_for_each(show)?;
    Ok(ExitCode::SUCCESS)
}
