//! `agent-guard approvals`.

pub mod show;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

use super::allow::Agent;
use guard_policy::{Key, Tier};
use guard_protocol::approvals::{Answer, Listing, Outcome, Owner, Summary};
use guard_protocol::calls;
use guard_protocol::review;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List pending requests and remembered approvals
    List {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
        /// Show the secrets in pending commands too
        #[arg(long)]
        reveal: bool,
    },
    /// The same as `agent-guard watch`
    Watch,
    /// Allow a request, and remember that until it is revoked; or accept a held change
    Allow {
        /// The request's id
        id: String,
        /// Allow it once, and remember nothing
        #[arg(long)]
        once: bool,
        /// Remember it only this long, such as 30m or 8h
        #[arg(long = "for", value_name = "TIME", conflicts_with = "once")]
        #[arg(value_parser = humantime::parse_duration)]
        duration: Option<Duration>,
        /// Allow all that this matches, such as 'git commit *' or '~/notes/**'
        #[arg(long, value_name = "PATTERN", conflicts_with = "once")]
        pattern: Option<String>,
        /// Even if the pattern gives the boundary away
        #[arg(long, requires = "pattern")]
        force: bool,
    },
    /// Deny a request, or reject a held change
    Deny {
        /// The request's id
        id: String,
    },
    /// Take an approval back
    Revoke {
        /// The approval's id
        id: String,
    },
    /// Print a link that opens the approval page, once
    Web,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let text = match args.command {
        Command::List { json, reveal } => list(json, reveal)?,
        Command::Watch => return super::watch::run(),
        Command::Allow { id, once: true, .. } => answer(id, Answer::Once)?,
        Command::Allow { id, duration, pattern: Some(pattern), force, .. } => {
            let pattern = vet(&id, pattern, force)?;
            allow_pattern(id, pattern, duration)?
        }
        Command::Allow { id, duration, .. } => {
            answer(id, duration.map_or(Answer::Allow, |time| Answer::For(time.as_secs())))?
        }
        Command::Deny { id } => answer(id, Answer::Deny)?,
        Command::Revoke { id } => answer(id, Answer::Revoke)?,
        Command::Web => guard_protocol::ask(calls::WebLink {})?,
    };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn list(json: bool, reveal: bool) -> anyhow::Result<String> {
    let listing: Listing = guard_protocol::ask(calls::ListApprovals { reveal, after: None })?;
    if json {
        return Ok(serde_json::to_string_pretty(&listing)?);
    }
    for problem in &listing.problems {
        eprintln!("agent-guard: {problem}");
    }
    Ok(show::listing(&listing))
}

/// Sends an answer, and says what it did.
pub fn answer(id: String, answer: Answer) -> anyhow::Result<String> {
    report(guard_protocol::ask(calls::AnswerRequest { id, answer })?, answer)
}

fn report(Outcome { summary, applied, .. }: Outcome, answer: Answer) -> anyhow::Result<String> {
    let Summary { id, op, target, .. } = summary;
    let done = if op == review::OP {
        review::outcome(answer != Answer::Deny).into()
    } else {
        answer.describe()
    };
    anyhow::ensure!(
        applied,
        "{id} is {done}, but the kernel doesn't have that yet; see the daemon's log"
    );
    Ok(format!("{id} {done}: {op} {target}"))
}

/// A pattern for a request, as the controller takes it.
fn vet(id: &str, pattern: String, force: bool) -> anyhow::Result<String> {
    let Listing { pending, .. } =
        guard_protocol::ask(calls::ListApprovals { reveal: false, after: None })?;
    // If there is no such request, or it takes no pattern, the controller says so.
    let mut requests = pending.into_iter().map(|it| it.summary);
    let Some(request) = requests.find(|it| it.id == id && it.op != review::OP) else {
        return Ok(pattern);
    };
    let key = Key::from_name(&request.op).context("no policy rules on that")?;
    let owner = Owner::new(request.uid, request.agent, request.workspace.map(Into::into));
    Ok(Agent::of(&owner)?.vet((key, &pattern, Tier::Ask), force)?.pattern().to_owned())
}

pub fn allow_pattern(
    id: String,
    pattern: String,
    time: Option<Duration>,
) -> anyhow::Result<String> {
    let outcome = guard_protocol::ask(calls::AllowPattern { id, pattern, time })?;
    report(outcome, time.map_or(Answer::Allow, |time| Answer::For(time.as_secs())))
}
