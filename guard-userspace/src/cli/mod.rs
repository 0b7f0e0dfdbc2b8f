//! The command line: one module for each command.

mod approvals;
mod audit;
mod check;
mod explain;
mod generate;
mod hook;
mod import;
mod learn;
mod shims;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Kernel-enforced capability policies for AI agents.
#[derive(Debug, Parser)]
#[command(name = "agent-guard", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Check policies for errors and risky grants
    Check(check::Args),
    /// Say what a policy decides for one operation, and why
    Explain(explain::Args),
    /// List and answer the requests of the ask tier
    Approvals(approvals::Args),
    /// Turn audit events into a policy
    Learn(learn::Args),
    /// Turn a harness's permission settings into a policy
    Import(import::Args),
    /// Report settings of a harness that its shell tool gets round
    Audit(audit::Args),
    /// Run as a harness's hook, or install that hook
    Hook(hook::Args),
    /// Make a typed `claude` or `codex` start guarded
    Shims(shims::Args),
    /// Write man pages and shell completions
    Generate(generate::Args),
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Check(args) => check::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Approvals(args) => approvals::run(args),
        Command::Learn(args) => learn::run(args),
        Command::Import(args) => import::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Hook(args) => hook::run(args),
        Command::Shims(args) => shims::run(args),
        Command::Generate(args) => generate::run(args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("agent-guard: {error:#}");
        ExitCode::FAILURE
    })
}
