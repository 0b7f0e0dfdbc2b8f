//! The variables with which the command starts.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use guard_harness::machine::real_path;
use guard_harness::{keys, stores};
use guard_policy::text::{printable, warn};
use guard_policy::{EnvRules, looks_secret, personal};
use guard_protocol::requests::LaunchInfo;
use guard_sys::users::User;
use serde::{Deserialize, Serialize};

use super::{FAILED, isolate};
use crate::cli::choice::{as_agent, settings};
use crate::cli::gateway::Variables;
use crate::cli::launch::{as_agent_apart, in_background};
use crate::containers::Engine;

/// In the user's directory: the variables that they have been told of, one on each line.
const NAMED: &str = "dropped-variables";
/// How long a launch waits for the stores to be filled.
const SEED_TIME: Duration = Duration::from_secs(2);

/// What the command's process does last, once its policy is known.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub no_new_privs: bool,
    own_temporary: bool,
    own_keyring: bool,
    /// The caller's variables that the command doesn't get as they are, and what it gets instead.
    changed: Vec<(OsString, Option<String>)>,
    variables: Vec<(String, String)>,
    /// What the gateway needs. It comes last.
    gateway: Variables,
    /// The keys that a harness may have and its commands may not.
    withheld: BTreeSet<String>,
}

impl Start {
    pub fn of(info: &LaunchInfo, gateway: Variables) -> Self {
        let &LaunchInfo { enforcing, ref env, ref variables, own_temporary, own_keyring, .. } =
            info;
        let change = |(name, value): (OsString, OsString)| {
            let (text, value) = (name.to_string_lossy(), value.to_string_lossy());
            let passed = env.iter().try_fold(value.to_string(), |it, rules| rules.pass(&text, &it));
            (passed.as_deref() != Some(&value)).then(|| (name.clone(), passed))
        };
        let changed = std::env::vars_os().filter_map(change).collect();
        let key = |(name, value): (OsString, OsString)| {
            let name = name.into_string().ok()?;
            let is_kept = env.iter().any(|it| it.keeps_for_harness(&name));
            (is_kept && looks_secret(&name, &value.to_string_lossy())).then_some(name)
        };
        let is_withheld = |name: &String| {
            env.iter().any(EnvRules::drops_any) && !env.iter().any(|it| it.keeps_for_commands(name))
        };
        let keys = std::env::vars_os().filter_map(key).chain(keys::OF_CLAUDE.map(String::from));
        let withheld = keys.filter(is_withheld).collect();
        Self {
            no_new_privs: enforcing,
            own_temporary,
            own_keyring,
            changed,
            variables: variables.clone(),
            gateway,
            withheld,
        }
    }

    /// What `run` has set in `command` itself stays. If the harness's keys can't be kept from its
    /// commands, this ends the process.
    pub fn apply(self, command: &mut Command, engine: Option<&Engine>) {
        for (name, value) in self.changed {
            if !command.get_envs().any(|(own, _)| own == name) {
                match value {
                    Some(value) => command.env(name, value),
                    None => command.env_remove(name),
                };
            }
        }
        command.envs(self.variables);
        for (name, value) in self.gateway {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if self.own_keyring {
            isolate::fresh_keyring();
        }
        match self.own_temporary.then(isolate::temporary_directory) {
            Some(Ok(directory)) => drop(command.env("TMPDIR", directory)),
            Some(Err(error)) => {
                warn(&printable(&format!("the agent gets no TMPDIR of its own: {error}")))
            }
            None => {}
        }
        if let Some(Err(error)) = engine.map(|it| it.start(command)) {
            warn(&printable(&format!(
                "the agent wasn't started, for want of its container engine: {error:#}"
            )));
            std::process::exit(FAILED.into());
        }
        if let Err(error) = keys::withhold(command, &self.withheld) {
            warn(&printable(&format!(
                "the agent wasn't started, since its key can't be kept from what it runs: {error}"
            )));
            std::process::exit(FAILED.into());
        }
    }
}

/// Makes ready what the variables lead to, and says which secrets the command goes without.
pub fn prepare(start: &Start, home: &Path, user: Option<&User>) {
    name_dropped(start, home, user);
    if start.variables.is_empty() {
        return;
    }
    let (home, variables) = (real_path(home), start.variables.clone());
    let prepare = move |deadline| {
        Ok(stores::prepare(&home, std::env::vars_os().collect(), &variables, deadline)?)
    };
    let (first, deadline) = (prepare.clone(), Instant::now() + SEED_TIME);
    let notices = as_agent_apart(user, move || first(Some(deadline))).and_then(|(mut notices, is_done)| {
        if !is_done {
            in_background(user, move || prepare(None).map(drop))?;
            notices.push("your package caches are large, so the agent gets the rest of them while it runs".into());
        }
        Ok(notices)
    });
    let notices = notices
        .unwrap_or_else(|error| vec![format!("the agent's tools may find no cache: {error:#}")]);
    notices.iter().for_each(|notice| warn(&printable(notice)));
}

/// Each is named only once.
fn name_dropped(start: &Start, home: &Path, user: Option<&User>) {
    let secret = |(name, _): &(OsString, _)| {
        let (value, name) = (std::env::var_os(name)?, name.to_str()?);
        let is_lost =
            looks_secret(name, &value.to_string_lossy()) && !start.gateway.contains_key(name);
        is_lost.then(|| printable(name))
    };
    let mut names = Vec::from_iter(start.changed.iter().filter_map(secret));
    if names.is_empty() {
        return;
    }
    let directory = home.join(personal::DIRECTORY);
    let _ = as_agent(user, &settings(), move || {
        let named = fs::read_to_string(directory.join(NAMED)).unwrap_or_default();
        names.retain(|name| !named.lines().any(|line| line == name));
        names.sort();
        if let Some(first) = names.first() {
            warn(&format!(
                "the agent goes without the secrets in {}. To keep one, add `env.keep = [\"{first}\"]` \
                 to your policy, such as ~/{}/policy.toml",
                names.join(", "),
                personal::DIRECTORY
            ));
            fs::create_dir_all(&directory)?;
            let mut file =
                fs::File::options().create(true).append(true).open(directory.join(NAMED))?;
            file.write_all((names.join("\n") + "\n").as_bytes())?;
        }
        Ok(())
    });
}
