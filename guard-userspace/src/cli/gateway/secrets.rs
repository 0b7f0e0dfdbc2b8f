//! Gets the values of a policy's credentials, as the user, and makes their placeholders.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context as _, ensure};
use guard_harness::machine::Exposed;
use guard_policy::{Context, Credential, SecretSource, digest, find_tokens};
use guard_protocol::gateway::{Hidden, Secret};

use super::{Outfitter, Variables, tell};
use crate::cli::launch::as_agent_apart;

const MAX_SECRET_BYTES: usize = 8 << 10;
const MIN_PLACEHOLDER_BYTES: usize = 24;

/// Runs a script for the person. Neither its directory nor its `PATH` holds anything of an agent's.
pub fn output(script: &str, context: &Context) -> anyhow::Result<String> {
    let exposed = Exposed::of(context);
    let is_safe = |it: &std::path::PathBuf| {
        it.is_absolute()
            && it.canonicalize().is_ok_and(|real| !exposed.is_open(&real))
            && exposed.planted_link(it).is_none()
    };
    let path = env::join_paths(
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).filter(is_safe),
    )?;
    // An empty PATH means the current directory.
    let path = if path.is_empty() { "/usr/bin:/bin".into() } else { path };
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", script]).env("PATH", path).env("HOME", &context.home).current_dir("/");
    let ran = shell.stdin(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&ran.stderr);
    let said =
        said.lines().next().filter(|it| find_tokens(it).next().is_none()).unwrap_or_default();
    ensure!(ran.status.success(), "`{script}` failed: {said}");
    Ok(String::from_utf8(ran.stdout)?)
}

/// `None` if its variable isn't set.
fn value(
    Outfitter { user, context, .. }: &Outfitter,
    credential: &Credential,
) -> anyhow::Result<Option<String>> {
    let context = Context::clone(context);
    let text = match credential.from.clone() {
        SecretSource::Variable => match env::var(&credential.variable) {
            Ok(text) if !text.trim().is_empty() => text,
            _ => return Ok(None),
        },
        SecretSource::Command(script) => as_agent_apart(*user, move || output(&script, &context))?,
        SecretSource::File(file) => as_agent_apart(*user, move || {
            let link = Exposed::of(&context).planted_link(&file);
            ensure!(
                link.is_none(),
                "{} leads through a link that an agent may have made",
                file.display()
            );
            std::fs::read_to_string(&file).with_context(|| file.display().to_string())
        })?,
    };
    let text = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        (1..=MAX_SECRET_BYTES).contains(&text.len()) && !text.contains(char::is_control),
        "a secret is one line of 1 to {MAX_SECRET_BYTES} bytes"
    );
    Ok(Some(text.into()))
}

/// It is no secret, and the same in every run. It has the secret's length, so that a reply keeps its
/// own, and a vendor's prefix, by which clients tell kinds of token apart.
fn placeholder(variable: &str, secret: &str) -> String {
    let is_word = |it: &&str| {
        it.len() <= 7
            && it.ends_with(['-', '_'])
            && it.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
    };
    let is_vendors = find_tokens(secret).any(|it| it.start == 0);
    let prefix = String::from_iter(
        secret.split_inclusive(['-', '_']).take(3).take_while(|it| is_vendors && is_word(it)),
    );
    let filler = digest(&variable).map(|byte| char::from(b'a' + byte % 26));
    let length = secret.len().max(prefix.len() + MIN_PLACEHOLDER_BYTES);
    prefix
        .chars()
        .chain("agentguard".chars())
        .chain(filler.into_iter().cycle())
        .take(length)
        .collect()
}

/// One that can't be had is left out, and the person is told. No variable keeps a secret.
pub fn fetch(
    launch: &Outfitter,
    credentials: &[Credential],
    variables: &mut Variables,
) -> Vec<Secret> {
    let mut secrets = Vec::new();
    for credential in credentials.iter().filter(|it| !it.sites.is_empty()) {
        let variable = credential.variable.clone();
        variables.insert(variable.clone(), None);
        let value = value(launch, credential).unwrap_or_else(|error| {
            tell(&format!("the agent goes without {variable}: {error:#}"));
            None
        });
        let Some(value) = value else { continue };
        let placeholder = placeholder(&variable, &value);
        let twins = env::vars_os()
            .filter(|it| it.1 == *value && value.len() >= 8)
            .flat_map(|it| it.0.into_string());
        for twin in twins {
            variables.insert(twin, Some(placeholder.clone()).filter(|_| !credential.is_private));
        }
        variables.insert(variable.clone(), Some(placeholder.clone()));
        secrets.push(Secret { variable, placeholder, value: Hidden(value) });
    }
    secrets
}
