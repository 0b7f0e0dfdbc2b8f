//! `agent-guard allow`.

mod agent;
mod everywhere;

use std::collections::HashSet;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use guard_policy::text::printable;
use guard_policy::{Key, Tier};
use guard_protocol::approvals::{Listing, Outcome, Owner};
use guard_protocol::calls;
use guard_protocol::events::Event;

pub use self::agent::{Agent, owner_of};
use self::agent::{find_owner, recent_events, with_repository};
use super::options::{key_parser, print};

/// Denials that are offered at once.
const CHOICES: usize = 9;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The agent's id [default: your agent in this directory]
    #[arg(long, value_name = "ID")]
    agent: Option<String>,
    /// Its workspace, if that isn't this directory or above
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Only this long, such as 30m or 8h [default: until it is revoked]
    #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// For a tool's settings: let your agents in all projects read them, less any secrets
    #[arg(long, requires = "op", conflicts_with_all = ["agent", "workspace", "time"])]
    everywhere: bool,
    /// Even if it gives the boundary away
    #[arg(long)]
    force: bool,
    /// Without it, you pick from recent denials
    #[arg(value_parser = key_parser(), requires = "target")]
    op: Option<Key>,
    /// Files or patterns, HOST:PORT, unix:PATH, a port, or one command's words, in which * is anything.
    /// Put -- before words that start with -
    target: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Some(key) = args.op else { return pick(&args) };
    if args.everywhere {
        ensure!(
            key == Key::Read,
            "--everywhere is only for `read`; put other rules into your own policy"
        );
        args.target.iter().try_for_each(|target| everywhere::allow(target, args.force))?;
        return Ok(ExitCode::SUCCESS);
    }
    let owner = find_owner(args.agent.as_deref(), args.workspace.as_deref())?;
    let targets =
        if key == Key::Command { vec![args.target.join(" ")] } else { args.target.clone() };
    let agent = Agent::of(&owner)?;
    let vetted = |text: &String| {
        anyhow::Ok(agent.vet((key, text, Tier::Deny), args.force)?.pattern().to_owned())
    };
    print(allow(owner, key, targets.iter().map(vetted).collect::<Result<_, _>>()?, args.time)?)?;
    Ok(ExitCode::SUCCESS)
}

/// Returns what it did, as lines for the person.
pub fn allow(
    owner: Owner,
    key: Key,
    patterns: Vec<String>,
    time: Option<Duration>,
) -> anyhow::Result<String> {
    let outcomes: Vec<Outcome> =
        guard_protocol::ask(calls::Allow { owner: with_repository(owner), key, patterns, time })?;
    let life =
        time.map(|time| format!(" for {}", humantime::format_duration(time))).unwrap_or_default();
    let mut lines = Vec::new();
    for Outcome { summary, applied, .. } in outcomes {
        let id = &summary.id;
        ensure!(
            applied,
            "{id} is stored, but the kernel doesn't have it yet; see the daemon's log"
        );
        let place = summary.workspace.map(|it| format!(" in {it}")).unwrap_or_default();
        lines.push(format!(
            "{}{place} may now {} {}{life}",
            summary.agent,
            verb(key),
            summary.target
        ));
        lines.push(format!("  to take it back: agent-guard approvals revoke {id}"));
    }
    Ok(lines.join("\n"))
}

fn verb(key: Key) -> &'static str {
    match key {
        Key::Exec | Key::Command => "run",
        Key::Connect => "connect to",
        Key::Listen => "be reached from other machines on port",
        Key::Request => "send",
        Key::Push => "push to",
        other => other.name(),
    }
}

/// The latest denials that `allow` would help with and hasn't yet, newest first.
fn offers(args: &Args) -> anyhow::Result<Vec<(Key, String, Event)>> {
    let named = args.agent.is_some() || args.workspace.is_some();
    let owner = find_owner(args.agent.as_deref(), args.workspace.as_deref());
    // Elsewhere than in a workspace, every agent's are offered.
    let owner = if named { Some(owner?) } else { owner.ok() };
    let listing: Listing =
        guard_protocol::ask(calls::ListApprovals { reveal: false, after: None })?;
    let mut seen =
        HashSet::<_>::from_iter(listing.approved.into_iter().map(|it| it.summary).map(|it| {
            (Owner::new(it.uid, it.agent, it.workspace.map(Into::into)), it.op, it.target)
        }));
    let offer = |event: Event| Some((Key::from_name(&event.op)?, event.allow.clone()?, event));
    let offers =
        recent_events()?.into_iter().rev().filter_map(offer).filter(|(_, pattern, event)| {
            owner.as_ref().is_none_or(|owner| *owner == owner_of(event))
                && seen.insert((owner_of(event), event.op.clone(), pattern.clone()))
        });
    Ok(offers.take(CHOICES).collect())
}

fn pick(args: &Args) -> anyhow::Result<ExitCode> {
    let offers = offers(args)?;
    ensure!(!offers.is_empty(), "nothing that `allow` could lift was denied in the last day");
    for (number, (key, pattern, event)) in (1..).zip(&offers) {
        print(printable(&format!(
            "{number}  {} {pattern} [{}] ({})",
            key.name(),
            event.actor(),
            event.cause()
        )))?;
    }
    eprint!("Allow which? Numbers, or nothing for none: ");
    let mut answer = String::new();
    if std::io::stdin().read_line(&mut answer)? == 0 && !std::io::stdin().is_terminal() {
        bail!("nobody answered; name what to allow, as in `agent-guard allow read FILE`");
    }
    let choose = |word: &str| {
        let offer =
            word.parse::<usize>().ok().and_then(|number| offers.get(number.checked_sub(1)?));
        offer.with_context(|| {
            format!("`{word}` is not a number from 1 to {}; nothing was allowed", offers.len())
        })
    };
    let words = answer.split([' ', ',']).map(str::trim).filter(|word| !word.is_empty());
    for (key, pattern, event) in words.map(choose).collect::<Result<Vec<_>, _>>()? {
        print(allow(owner_of(event), *key, vec![pattern.clone()], args.time)?)?;
    }
    Ok(ExitCode::SUCCESS)
}
