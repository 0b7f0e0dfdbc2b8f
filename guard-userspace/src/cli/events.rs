//! `agent-guard events` and `activity`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Context;

use super::options::print;
use guard_broker::events::Snapshot;
use guard_harness::machine::OsSystem;
use guard_policy::text::{printable, warn};
use guard_protocol::calls;
use guard_protocol::config::{self, Config};
use guard_protocol::events::{Event, Summary, ocsf, timestamp};
use guard_protocol::requests::{Filter, Reply};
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
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// How to print them
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Debug, clap::Args)]
pub struct EventArgs {
    #[command(flatten)]
    args: Args,
    /// Show the trail too: starts and ends of agents, answers and reviews. `--format ocsf` implies it
    #[arg(long, conflicts_with = "summary")]
    all: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    /// JSON lines in the Open Cybersecurity Schema Framework
    Ocsf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Log {
    Denials,
    /// The denials and the trail.
    All,
    Activity,
}

fn parse_time(text: &str) -> Result<String, &'static str> {
    let ago = |ago| SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH);
    let time = (humantime::parse_duration(text).map(ago).ok())
        .or_else(|| humantime::parse_rfc3339_weak(text).ok())
        .or_else(|| humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")).ok());
    time.map(timestamp).ok_or("expected a time such as 2026-01-05T10:00:00Z, 2026-01-05 or 2h")
}

type Sink<'a> = &'a mut dyn FnMut(Event) -> anyhow::Result<()>;

fn from_controller(mut client: Client, request: calls::Events, sink: Sink) -> anyhow::Result<()> {
    client.set_timeout(None)?;
    client.begin(request)?;
    loop {
        match client.receive::<calls::Events>()? {
            Reply::Event(event) => sink(Arc::unwrap_or_clone(event))?,
            Reply::Notice(notice) => warn(&notice),
            _ => return Ok(()),
        }
    }
}

fn from_log(which: Log, sink: Sink) -> anyhow::Result<()> {
    let config = Config::load(None, &OsSystem)?;
    let take = |log: &config::Log| {
        let why = || format!("no daemon is running, and {} can't be read", log.path.display());
        Snapshot::take(log).with_context(why)
    };
    let log = take(if which == Log::Activity { &config.activity } else { &config.log })?;
    for entry in log.merged((which == Log::All).then(|| take(&config.trail)).transpose()?) {
        match entry {
            Some(event) => sink(event)?,
            None => warn(Snapshot::DAMAGED),
        }
    }
    Ok(())
}

/// The directory of a tool's own state that a changed file lies in: a repository's `.git`, or a hidden
/// one of the home. A workspace's files aren't that, wherever it lies.
fn state_directory(event: &Event) -> Option<PathBuf> {
    let path =
        Some(Path::new(&event.target)).filter(|_| ["write", "delete"].contains(&&*event.op))?;
    if let Some(git) = path.ancestors().skip(1).find(|it| it.ends_with(".git")) {
        return Some(git.to_owned());
    }
    let home = Path::new(event.home.as_ref()?);
    let top = path.parent()?.strip_prefix(home).ok()?.iter().next()?;
    let is_work = event.workspace.as_ref().is_some_and(|it| path.starts_with(it));
    (top.as_encoded_bytes().starts_with(b".") && !is_work).then(|| home.join(top))
}

/// For each agent and subagent, what it changed, ran and reached.
fn print_by_actor(summary: Summary) -> anyhow::Result<()> {
    const SHOWN: usize = 10;
    let (total, mut actors) = (summary.total, BTreeMap::<_, BTreeMap<_, Vec<Event>>>::new());
    let groups = summary.groups();
    let left_out = total - groups.iter().map(|it| it.count).sum::<u64>();
    let (mut states, own) = (BTreeMap::<_, BTreeMap<_, u64>>::new(), std::env::current_exe()?);
    // The harness's hooks run the guard itself.
    for event in groups.into_iter().filter(|it| it.op != "command" || Path::new(&it.exe) != own) {
        let by_op = actors.entry(event.actor()).or_default();
        if let Some(directory) = state_directory(&event) {
            *states.entry(event.actor()).or_default().entry(directory).or_default() += event.count;
            continue;
        }
        let heading = match &*event.op {
            "write" => (0, "wrote"),
            "delete" => (1, "deleted"),
            "command" => (2, "ran"),
            _ => (3, "reached"),
        };
        by_op.entry(heading).or_default().push(event);
    }
    for (actor, by_op) in actors {
        print(printable(&actor))?;
        for ((_, heading), events) in by_op {
            print(format_args!("  {heading} {}", events.len()))?;
            for Event { target, count, .. } in events.iter().take(SHOWN) {
                let times = if *count > 1 { format!(" x{count}") } else { String::new() };
                print(format_args!("    {}{times}", printable(target)))?;
            }
            if events.len() > SHOWN {
                print(format_args!("    … and {} more", events.len() - SHOWN))?;
            }
        }
        for (directory, count) in states.remove(&actor).unwrap_or_default() {
            print(printable(&format!("  changed {}/ x{count}", directory.display())))?;
        }
    }
    if left_out > 0 {
        warn(&format!(
            "{left_out} later records aren't in this summary: narrow it with --agent or --since"
        ));
    }
    Ok(())
}

pub fn events(EventArgs { args, all }: EventArgs) -> anyhow::Result<ExitCode> {
    let all = all || args.format == Format::Ocsf && !args.summary;
    run(args, if all { Log::All } else { Log::Denials })
}

pub fn activity(args: Args) -> anyhow::Result<ExitCode> {
    run(args, Log::Activity)
}

fn run(args: Args, which: Log) -> anyhow::Result<ExitCode> {
    let filter = Filter { agent: args.agent, since: args.since, trail: which == Log::All };
    let format = if args.json { Format::Json } else { args.format };
    let show = |event: Event| match format {
        Format::Json => print(serde_json::to_string(&event)?),
        Format::Ocsf => print(ocsf(&event)),
        Format::Text => print(format_args!("{} {}", printable(&event.time), event.describe())),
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
    let (asked, follow) = (filter.clone(), args.follow);
    let request = calls::Events { records: which == Log::Activity, filter: asked, follow };
    // Only a guarded process gets an answer on agent.sock, and only there.
    if let Some(events) = (which != Log::Activity && !follow).then(own_denials).and_then(Result::ok)
    {
        events.into_iter().try_for_each(sink)?;
    } else if args.follow {
        from_controller(Client::connect()?, request, &mut sink)?;
    } else if let Some(client) = Client::try_connect()? {
        from_controller(client, request, &mut sink)?;
    } else {
        from_log(which, &mut sink)?;
    }
    match which {
        Log::Activity if format == Format::Text => print_by_actor(summary)?,
        _ => summary.groups().into_iter().try_for_each(show)?,
    }
    Ok(ExitCode::SUCCESS)
}
