//! The command line: one module for each command.

mod allow;
mod apart;
mod approvals;
mod attach;
mod audit;
mod bootloader;
mod changes;
mod check;
mod checkpoint;
mod choice;
mod clean;
mod daemon;
mod doctor;
mod events;
mod explain;
mod gateway;
mod generate;
mod help;
mod hook;
mod import;
mod launch;
mod learn;
mod machine;
mod operate;
mod options;
mod preset;
mod project;
mod reload;
mod review;
mod run;
mod shims;
mod status;
mod survey;
mod transient;
mod undo;
mod watch;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{FromArgMatches, Parser, Subcommand};

/// Kernel-enforced capability policies for AI agents.
#[derive(Debug, Parser)]
#[command(name = "agent-guard", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a command under a policy
    Run(run::Args),
    /// Run the daemon, as its systemd unit does
    Daemon(daemon::Args),
    /// Guard an existing cgroup or systemd unit
    Attach(attach::Args),
    /// Show the guarded agents and their subagents
    Status(status::Args),
    /// Answer requests, held changes and denials as they come, with one key each
    Watch,
    /// Show denials
    Events(events::EventArgs),
    /// Show the allowed actions that were recorded
    Activity(events::Args),
    /// Show what an agent changed in a run
    Changes(changes::Args),
    /// Put back what an agent changed
    Undo(undo::Args),
    /// Show and settle the changes that are held or set aside
    Review(review::Args),
    /// Add a step to the run, for `undo --since`
    Checkpoint(checkpoint::Args),
    /// Empty the agents' own package caches
    Clean(clean::Args),
    /// Let an agent do something that its policy denies, at once
    Allow(allow::Args),
    /// Read changed policy files again, and apply them to running agents
    Reload,
    /// List and print the built-in policies
    Preset(preset::Args),
    #[command(flatten)]
    Project(project::Command),
    #[command(flatten)]
    Operate(operate::Command),
    /// Check policies for errors and risky grants
    Check(check::Args),
    /// Say what a policy decides for one operation, and why
    Explain(explain::Args),
    /// Provoke a real denial, or say what this machine lacks
    Doctor(doctor::Args),
    /// List and answer the requests of the ask tier
    Approvals(approvals::Args),
    /// Turn audit events into a policy
    Learn(learn::Args),
    /// Turn a harness's permission settings into a policy
    Import(import::Args),
    /// Report settings of a harness that its shell tool gets round
    Audit(audit::Args),
    /// Install the hooks that name subagents and tell the model why it was denied
    Hook(hook::Args),
    /// Make a typed `claude` or `codex` start guarded
    Shims(shims::Args),
    /// Write man pages and shell completions
    #[command(hide = true)]
    Generate(generate::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => run::run(args),
            Self::Daemon(args) => daemon::run(args),
            Self::Attach(args) => attach::run(args),
            Self::Status(args) => status::run(args),
            Self::Watch => watch::run(),
            Self::Events(args) => events::events(args),
            Self::Activity(args) => events::activity(args),
            Self::Changes(args) => changes::run(args),
            Self::Undo(args) => undo::run(args),
            Self::Review(args) => review::run(args),
            Self::Checkpoint(args) => checkpoint::run(args),
            Self::Clean(args) => clean::run(args),
            Self::Allow(args) => allow::run(args),
            Self::Reload => reload::run(),
            Self::Preset(args) => preset::run(args),
            Self::Project(command) => project::run(command),
            Self::Operate(command) => operate::run(command),
            Self::Check(args) => check::run(args),
            Self::Explain(args) => explain::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Approvals(args) => approvals::run(args),
            Self::Learn(args) => learn::run(args),
            Self::Import(args) => import::run(args),
            Self::Audit(args) => audit::run(args),
            Self::Hook(args) => hook::run(args),
            Self::Shims(args) => shims::run(args),
            Self::Generate(args) => generate::run(args),
        }
    }
}

/// `run` by itself. Harnesses start it for every command, so it doesn't build the other parsers.
#[derive(Parser)]
#[command(bin_name = "agent-guard run", about = "Run a command under a policy", long_about = None)]
#[command(after_help = "Example: agent-guard run -- claude")]
struct Run {
    #[command(flatten)]
    args: run::Args,
}

/// In `explain command python3 -c x`, an option that isn't ours is the command's.
fn parse() -> Cli {
    let mut words = Vec::from_iter(std::env::args_os());
    Cli::try_parse_from(&words).unwrap_or_else(|error| {
        let is_explain = words.get(1).is_some_and(|it| it == "explain");
        let at = words.iter().position(|it| it == "command");
        if let Some(at) = at.filter(|_| is_explain && error.use_stderr()) {
            words.insert(at + 1, "--".into());
        }
        Cli::from_arg_matches(&help::command().get_matches_from(words))
            .unwrap_or_else(|it| it.exit())
    })
}

pub fn main() -> ExitCode {
    let words = || std::env::args_os().skip(1);
    let fail = |error: anyhow::Error, status| {
        guard_policy::text::warn(&format!("{error:#}"));
        status
    };
    let first = words().next().unwrap_or_default();
    if first == "internal" {
        let role =
            crate::roles::run(&Vec::from_iter(words().skip(1).flat_map(OsString::into_string)));
        return role.map_or_else(|error| fail(error, ExitCode::FAILURE), |()| ExitCode::SUCCESS);
    }
    let (command, failure) = if first == "run" {
        // Every other status of `run` is its command's.
        match Run::try_parse_from(words()) {
            Ok(Run { args }) => (Command::Run(args), run::FAILED.into()),
            Err(error) => {
                let _ = error.print();
                return if error.use_stderr() { run::FAILED.into() } else { ExitCode::SUCCESS };
            }
        }
    } else {
        (parse().command, ExitCode::FAILURE)
    };
    command.run().unwrap_or_else(|error| fail(error, failure))
}
