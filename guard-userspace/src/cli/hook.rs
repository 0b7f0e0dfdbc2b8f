//! `agent-guard hook`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use guard_harness::hook::{self, Harness};

#[derive(Debug, clap::Args)]
pub struct Args {
    harness: Harness,
    /// Add the hooks to the harness's settings, keeping everything else
    #[arg(long, group = "action")]
    install: bool,
    /// Take the hooks out again
    #[arg(long, group = "action")]
    uninstall: bool,
    /// The harness's own directory [default: ~/.claude, ~/.codex or ~/.openclaw]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Used by the installed shims: the command to run as its subagent
    #[arg(last = true, hide = true, group = "action")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { harness, install, uninstall, dir, command } = args;
    let directory = dir.or_else(|| std::env::home_dir().map(|home| harness.directory(&home)));
    let directory = std::path::absolute(directory.context("no home directory; give --dir")?)?;
    if install {
        hook::install(harness, &directory, &std::env::current_exe()?)?;
        println!("Installed in {}. {}", directory.display(), next_step(harness));
    } else if uninstall {
        hook::uninstall(harness, &directory)?;
        println!("Removed from {}.", directory.display());
    } else if let Some(program) = command.first().cloned() {
        let error = hook::exec(harness, &directory, command);
        return Err(error).with_context(|| format!("can't run {}", program.display()));
    } else {
        let input = io::read_to_string(io::stdin())?;
        let answer = hook::respond(harness, &directory, &input)
            .context("expected a hook event on standard input; to set hooks up, use --install")?;
        if let Some(answer) = answer {
            println!("{answer}");
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn next_step(harness: Harness) -> &'static str {
    match harness {
        Harness::Claude => "Start it with `agent-guard run -- claude`.",
        Harness::Codex => {
            "Start codex once without the guard and trust the new hooks in /hooks; \
             from then on, use `agent-guard run -- codex`."
        }
        Harness::Openclaw => "Restart the gateway under the guard.",
    }
}
