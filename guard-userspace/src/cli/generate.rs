//! `agent-guard generate`: man pages and shell completions, for packagers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to put `man/` and `completions/`
    dir: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    write(&args.dir).with_context(|| format!("can't write to {}", args.dir.display()))?;
    Ok(ExitCode::SUCCESS)
}

fn write(dir: &Path) -> std::io::Result<()> {
    let (man, completions) = (dir.join("man"), dir.join("completions"));
    fs::create_dir_all(&man)?;
    fs::create_dir_all(&completions)?;
    clap_mangen::generate_to(super::help::command(), man)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "agent-guard", &completions)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_a_page_and_is_completed() {
        let dir = tempfile::tempdir().unwrap();
        write(dir.path()).unwrap();
        let read = |path: String| fs::read_to_string(dir.path().join(path)).unwrap();
        for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            let name = command.get_name();
            assert!(read(format!("man/agent-guard-{name}.1")).contains(".SH SYNOPSIS"));
            for file in ["agent-guard.bash", "_agent-guard", "agent-guard.fish"] {
                assert!(read(format!("completions/{file}")).contains(name), "{name} in {file}");
            }
        }
    }
}
