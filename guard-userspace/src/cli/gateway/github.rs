//! Which repository the preset `github` is about. An agent can change `origin`, so the person confirms it, once.

use std::env;
use std::fs;
use std::io::{IsTerminal, Write, stderr, stdin};
use std::path::PathBuf;

use anyhow::{Context as _, bail, ensure};
use guard_harness::machine::{load_with, record_name};
use guard_policy::text::printable;
use guard_policy::{Addition, Context, Discovery, personal, preset_text};
use guard_protocol::requests::PolicySource;
use guard_sys::users::User;

use super::secrets::output;
use crate::cli::choice::settings;
use crate::cli::launch::as_agent_apart;

const PRESET: &str = "github";
/// `OWNER/NAME`, its default branch and its number. The person may set the first.
const VARIABLES: [&str; 3] =
    ["AGENT_GUARD_GITHUB_REPOSITORY", "AGENT_GUARD_GITHUB_BRANCH", "AGENT_GUARD_GITHUB_ID"];

fn is_repository(text: &str) -> bool {
    let is_name = |it: &str| {
        !it.trim_matches('.').is_empty()
            && it.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

/// No agent can write there. It holds a line with the values of [`VARIABLES`].
fn record(context: &Context) -> Option<PathBuf> {
    let name = record_name(context.git_common_dir.as_ref()?);
    Some(context.home.join(personal::DIRECTORY).join(PRESET).join(name))
}

fn origin(context: &Context) -> anyhow::Result<String> {
    let config =
        context.git_common_dir.as_ref().context("the workspace is no repository")?.join("config");
    let config = shlex::try_quote(config.to_str().context("the repository's path isn't UTF-8")?)?;
    let url = output(&format!("git config --file {config} remote.origin.url"), context)
        .context("it has no origin")?;
    let path = ["github.com/", "github.com:"]
        .iter()
        .find_map(|it| url.trim().split_once(it))
        .map_or("", |it| it.1);
    let repository = path.trim_end_matches('/').trim_end_matches(".git");
    Some(repository.to_owned())
        .filter(|it| is_repository(it))
        .context("its origin isn't on github.com")
}

/// As GitHub has them, since the agent can change what git thinks.
fn facts(repository: &str, context: &Context) -> anyhow::Result<String> {
    let json = output(&format!("gh api --hostname github.com repos/{repository}"), context)?;
    let json: serde_json::Value = serde_json::from_str(&json)?;
    let branch = json["default_branch"]
        .as_str()
        .filter(|it| it.chars().all(|c| c.is_alphanumeric() || "._-/@+".contains(c)));
    Ok(format!(
        "{repository} {} {}",
        branch.context("no rule can name its default branch")?,
        json["id"]
    ))
}

fn confirm(repository: &str) -> anyhow::Result<()> {
    let name = VARIABLES[0];
    ensure!(
        stdin().is_terminal(),
        "confirm the repository: start this on a terminal once, or set {name}={repository}"
    );
    write!(stderr(), "Let agents here use your GitHub token for {repository}? [y/N] ")?;
    match stdin().lines().next().transpose()?.unwrap_or_default().trim() {
        "y" | "Y" | "yes" => Ok(()),
        _ => bail!("nothing was started; for another repository, set {name}=OWNER/NAME"),
    }
}

fn find(user: Option<&User>, context: &Context, may_ask: bool) -> anyhow::Result<Option<String>> {
    type Work = Box<dyn FnOnce(&Context) -> anyhow::Result<String> + Send>;
    let apart = |work: Work| {
        let context = context.clone();
        as_agent_apart(user, move || work(&context))
    };
    let (chosen, file) = (env::var(VARIABLES[0]).ok().filter(|it| !it.is_empty()), record(context));
    ensure!(chosen.as_deref().is_none_or(is_repository), "{} must be OWNER/NAME", VARIABLES[0]);
    let known = apart(Box::new(|it| {
        Ok(record(it).and_then(|it| fs::read_to_string(it).ok()).unwrap_or_default())
    }))?;
    if known
        .split_once(' ')
        .is_some_and(|(it, _)| chosen.as_ref().is_none_or(|chosen| chosen == it))
    {
        return Ok(Some(known));
    }
    let repository = match chosen {
        _ if !may_ask => return Ok(None),
        Some(repository) => repository,
        None => apart(Box::new(origin)).and_then(|it| confirm(&it).map(|()| it))?,
    };
    apart(Box::new(move |context| {
        let line = facts(&repository, context)?;
        if let Some(file) = file {
            fs::create_dir_all(file.with_file_name("")).and_then(|()| fs::write(file, &line))?;
        }
        Ok(line)
    }))
    .map(Some)
}

/// Gives the launch the preset's variables, if its policy has the preset. Only a launch `may_ask`.
pub fn add_to(
    discovery: &mut Discovery,
    (source, additions): (&PolicySource, &[Addition]),
    (user, context): (Option<&User>, &Context),
    may_ask: bool,
) -> anyhow::Result<()> {
    // Loading the policy takes time, which the usual launch can spare.
    let is_plain =
        additions.is_empty() && source.policy != PRESET && preset_text(&source.policy).is_some();
    let is_known = VARIABLES.iter().all(|name| discovery.variable(name).is_some());
    if is_plain
        || is_known
        || !load_with(&source.policy, additions, &settings().policy_dir)
            .is_ok_and(|it| it.extends_preset(PRESET))
    {
        return Ok(());
    }
    let found = find(user, context, may_ask)
        .map_err(|it| anyhow::anyhow!(printable(&format!("the preset {PRESET}: {it:#}"))))?;
    let mut values = found.iter().flat_map(|it| it.split_whitespace());
    VARIABLES
        .iter()
        .for_each(|name| discovery.set_variable(name, values.next().map(Into::into), None));
    Ok(())
}
