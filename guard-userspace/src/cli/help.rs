//! `--help`: the commands by who uses them, each with an example.

use std::fmt::Write;

use clap::{Command, CommandFactory};

use super::Cli;

/// Each example starts with the name of its command.
const GROUPS: [(&str, &[&str]); 4] = [
    (
        "For developers",
        &[
            "run -- claude",
            "status",
            "watch",
            "events --since 1h",
            "allow read .env",
            "approvals list",
            "activity --summary",
            "changes --diff",
            "undo src/main.rs",
            "review --accept .husky",
            "checkpoint before-refactoring",
            "hook claude --install",
            "clean",
        ],
    ),
    (
        "For those who write policies",
        &[
            "init",
            "trust",
            "reload",
            "preset show workspace",
            "explain write ~/.bashrc",
            "check team.toml",
            "learn audit.jsonl",
            "import claude .claude/settings.json",
            "audit openclaw openclaw.json",
        ],
    ),
    (
        "For administrators",
        &[
            "doctor --fix",
            "daemon",
            "shims install --audit claude codex",
            "attach --unit gateway --agent gateway --policy openclaw",
            "detach gateway",
        ],
    ),
    (
        "In an emergency",
        &["kill claude", "override claude --for 30m --reason release", "unload --force"],
    ),
];

fn name_of(example: &str) -> &str {
    example.split(' ').next().unwrap_or(example)
}

/// The command line with its help. Only those who ask for that pay for building it.
pub fn command() -> Command {
    let (mut command, mut listing) = (Cli::command(), String::new());
    for (heading, examples) in GROUPS {
        let _ = writeln!(listing, "{heading}:");
        for example in examples {
            command = command.mut_subcommand(name_of(example), |it| {
                let (name, about) = (it.get_name(), it.get_about().cloned().unwrap_or_default());
                let _ = writeln!(listing, "  {name:<10} {about}\n{:15}agent-guard {example}", "");
                it.after_help(format!("Example: agent-guard {example}"))
            });
        }
        listing.push('\n');
    }
    command.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{listing}Options:\n{{options}}\n\n\
         `agent-guard COMMAND --help` lists a command's flags.\n\
         To begin, read tutorial.md in /usr/share/doc/agent-guard."
    ))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::Parser;

    use super::*;

    #[test]
    fn every_command_is_listed_with_an_example_that_parses() {
        let (examples, help) = (GROUPS.iter().flat_map(|it| it.1), command().render_help());
        for example in examples.clone() {
            let line = format!("agent-guard {example}");
            Cli::try_parse_from(line.split(' ')).unwrap_or_else(|error| panic!("{line}: {error}"));
            assert!(help.to_string().contains(&line), "{help}");
        }
        let all = Cli::command();
        let shown = all.get_subcommands().filter(|it| !it.is_hide_set()).map(Command::get_name);
        assert_eq!(BTreeSet::from_iter(examples.map(|it| name_of(it))), shown.collect());
    }
}
