//! `agent-guard preset`.

use std::process::ExitCode;

use anyhow::Context;
use guard_policy::text::warn;
use guard_policy::{preset_names, preset_text, tools};

use super::machine::settings;
use super::options::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Name each preset, and say what it is for
    List,
    /// Print a preset, whose lines are those that denials cite
    Show {
        /// With or without .toml; `tools`, for what the presets know about each tool; or `run-later`
        name: String,
    },
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.command {
        Command::List => {
            for (name, text) in preset_names().filter_map(|name| Some((name, preset_text(name)?))) {
                let purpose = text.lines().next().unwrap_or_default().trim_start_matches("# ");
                print(format_args!("{name:<16}{purpose}"))?;
            }
        }
        Command::Show { name } => {
            let name = name.trim_end_matches(".toml");
            let missing =
                || format!("no preset is called `{name}`; `agent-guard preset list` names them");
            let text = preset_text(name).or(match name {
                "tools" => Some(tools::TEXT),
                "run-later" => Some(guard_checkpoint::RUN_LATER),
                _ => None,
            });
            print(text.with_context(missing)?.trim_end())?;
            let file = settings().policy_dir.join(format!("{name}.toml"));
            if file.exists() {
                warn(&format!(
                    "on this machine, the name `{name}` means {} instead",
                    file.display()
                ));
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
