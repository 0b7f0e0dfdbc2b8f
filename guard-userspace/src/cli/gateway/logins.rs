//! The logins for package registries that the agent's settings and variables go without.

use std::env;

use guard_policy::{Origin, Site};
use guard_protocol::gateway::{Hidden, Login};

use super::Outfitter;
use crate::cli::launch::as_agent_apart;

/// The login for all below `url`, with its `HOST:PORT`.
fn below(url: &str, authorization: Hidden) -> Option<(String, Login)> {
    let ((Origin { host, port, .. }, _), (site, path)) =
        (Origin::of_url(url).ok()?, Site::of_url(url).ok()?);
    let directory = format!("{}/", path.trim_end_matches('/'));
    Some((format!("{host}:{port}"), Login { site, directory, authorization }))
}

/// Tools send a URL's login to all of its host, where an index's files lie too.
fn in_urls(text: &str) -> impl Iterator<Item = (String, Login)> {
    let words = text.split(|c: char| c.is_whitespace() || "\"',|".contains(c));
    words.filter_map(|word| {
        let (url, login) =
            Hidden::split_url(&word[word.find("https://").or(word.find("http://"))?..]);
        below(&Origin::of_url(&url).ok()?.0.to_string(), login?)
    })
}

/// `//HOST/PATH/:_authToken=TOKEN`, as npm and pnpm have it. The token may be `${VARIABLE}`.
fn in_npmrc(line: &str) -> Option<(String, Login)> {
    let (key, value) = line.trim().strip_prefix("//")?.split_once('=')?;
    let (place, kind) = key.trim().rsplit_once(':')?;
    let value = value.trim().trim_matches(['"', '\'']);
    let variable = value.strip_prefix("${").and_then(|it| it.strip_suffix('}'));
    let value = variable.map_or(Ok(value.into()), env::var).ok()?;
    let scheme =
        [("_authToken", "Bearer"), ("_auth", "Basic")].into_iter().find(|it| it.0 == kind)?.1;
    below(&format!("https://{place}"), Hidden(format!("{scheme} {value}")))
}

/// Only the person's own files count: a project's could send a token anywhere.
pub fn find(Outfitter { user, discovery, .. }: &Outfitter) -> anyhow::Result<Vec<(String, Login)>> {
    let is_index = |name: &str| {
        ["INDEX", "REGISTRY", "GOPROXY"].iter().any(|it| name.to_uppercase().contains(it))
    };
    let values = env::vars_os()
        .filter(|it| is_index(&it.0.to_string_lossy()))
        .flat_map(|it| it.1.into_string());
    let (mut texts, files) = (Vec::from_iter(values), discovery.registry_settings.clone());
    if !files.is_empty() {
        texts.extend(as_agent_apart(*user, move || {
            Ok(Vec::from_iter(files.iter().flat_map(std::fs::read_to_string)))
        })?);
    }
    let lines = texts.iter().flat_map(|it| it.trim_start_matches('\u{feff}').lines());
    let lines = lines.filter(|it| {
        !it.trim_start().starts_with(['#', ';'])
            && !it.split('=').next().unwrap_or_default().contains("proxy")
    });
    Ok(lines.flat_map(|line| in_urls(line).chain(in_npmrc(line))).collect())
}
