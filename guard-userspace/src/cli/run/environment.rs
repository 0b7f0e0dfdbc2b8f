//! The variables with which the command starts.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use guard_policy::text::{printable, warn};
use guard_policy::{EnvRules, looks_secret, personal};
use guard_protocol::requests::Briefing;
use guard_sys::users::User;
use serde::{Deserialize, Serialize};

use crate::cli::choice::{as_agent, settings};

/// In the user's directory: the variables that they have been told of, one on each line.
const NAMED: &str = "named-variables";

/// What the command's process does last, once its policy is known.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub no_new_privs: bool,
    dropped: Vec<OsString>,
    variables: Vec<(String, String)>,
}

impl Start {
    pub fn of(Briefing { enforcing, env, variables }: &Briefing) -> Self {
        let names =
            env.iter().any(EnvRules::drops_any).then(std::env::vars_os).into_iter().flatten();
        let dropped = names
            .map(|(name, _)| name)
            .filter(|name| env.iter().any(|it| it.drops(name.as_bytes())));
        Self { no_new_privs: *enforcing, dropped: dropped.collect(), variables: variables.clone() }
    }

    /// What `run` has set in `command` itself stays.
    pub fn apply(self, command: &mut Command) {
        for name in self.dropped {
            if !command.get_envs().any(|(own, _)| own == name) {
                command.env_remove(name);
            }
        }
        command.envs(self.variables);
    }
}

/// Names the variables that look like secrets and that no policy mentions. Each is named only once.
pub fn name_secrets(briefing: &Briefing, home: &Path, user: Option<&User>) {
    let is_mentioned = |name: &str| {
        briefing.env.iter().any(|it| it.drops(name.as_bytes()) || it.keeps(name.as_bytes()))
    };
    let passed = std::env::vars_os()
        .filter(|(_, value)| !value.is_empty() && !value.as_bytes().starts_with(b"/"));
    let mut names = Vec::from_iter(
        passed
            .filter_map(|(name, _)| name.into_string().ok())
            .filter(|it| looks_secret(it) && !is_mentioned(it)),
    );
    if names.is_empty() {
        return;
    }
    let directory = home.join(personal::DIRECTORY);
    let _ = as_agent(user, &settings(), move || {
        let named = fs::read_to_string(directory.join(NAMED)).unwrap_or_default();
        names.retain(|name| !named.lines().any(|line| line == name));
        if !names.is_empty() {
            names.sort();
            warn(&printable(&format!(
                "the agent and all that it runs get {}. To drop such variables, pass `--with no-tokens`",
                names.join(", ")
            )));
            fs::create_dir_all(&directory)?;
            let mut file =
                fs::File::options().create(true).append(true).open(directory.join(NAMED))?;
            file.write_all((names.join("\n") + "\n").as_bytes())?;
        }
        Ok(())
    });
}
