//! Codex's `config.toml`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use toml::{Table, Value};

use super::draft::Draft;
use super::pattern::{self, Syntax, Translation};
use crate::{Error, document};
use guard_policy::{Key, Tier};

/// Settings about permissions that have no counterpart in a policy.
const ONLY_CODEX: [&str; 6] = [
    "approval_policy",
    "apps",
    "mcp_servers",
    "projects",
    "shell_environment_policy",
    "web_search",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    profile: Option<String>,
    profiles: BTreeMap<String, Config>,
    sandbox_mode: Option<Mode>,
    sandbox_workspace_write: Option<WorkspaceWrite>,
    default_permissions: Option<String>,
    permissions: BTreeMap<String, Table>,
    model_provider: Option<String>,
    model_providers: BTreeMap<String, Provider>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Mode {
    ReadOnly,
    WorkspaceWrite,
    DangerFullAccess,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WorkspaceWrite {
    writable_roots: Vec<String>,
    network_access: bool,
    exclude_slash_tmp: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Provider {
    base_url: Option<String>,
}

pub fn codex(path: &Path) -> Result<Draft, Error> {
    let text = document::read(path)?;
    let invalid = |error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        Error::invalid(path, format!("line {}: {}", before.split('\n').count(), error.message()))
    };
    let keys: Table = toml::from_str(&text).map_err(invalid)?;
    let mut config: Config = toml::from_str(&text).map_err(invalid)?;
    if let Some(name) = &config.profile {
        let profile = (config.profiles.remove(name))
            .ok_or_else(|| Error::invalid(path, format!("there is no [profiles.{name}]")))?;
        config.sandbox_mode = profile.sandbox_mode.or(config.sandbox_mode);
        config.model_provider = profile.model_provider.or(config.model_provider);
        config.default_permissions = profile.default_permissions.or(config.default_permissions);
        config.sandbox_workspace_write =
            profile.sandbox_workspace_write.or(config.sandbox_workspace_write);
    }

    let mut draft = Draft::new(vec![
        format!("Imported from {}.", path.display()),
        "The sandbox's limits hold for all of Codex, even for a command approved to leave it."
            .into(),
        "In the project's root: agent-guard run --policy THIS_FILE -- codex".into(),
    ]);
    let write = config.sandbox_workspace_write.take().unwrap_or_default();
    match (config.default_permissions.as_deref(), config.sandbox_mode) {
        (Some(":read-only"), _) | (_, Some(Mode::ReadOnly)) => read_only(&mut draft),
        (Some(":workspace"), _) => workspace_write(&mut draft, &WorkspaceWrite::default()),
        (Some(":danger-full-access"), None) | (None, Some(Mode::DangerFullAccess)) => {
            draft.start_from("codex-base", true, true);
            draft.note("danger-full-access", "narrowed to the workspace and the model's hosts");
        }
        (Some(":danger-full-access") | None, Some(_)) => workspace_write(&mut draft, &write),
        (Some(name), _) => {
            let profile = (config.permissions.get(name))
                .ok_or_else(|| Error::invalid(path, format!("there is no [permissions.{name}]")))?;
            permission_profile(&mut draft, name, profile);
        }
        (None, None) => {
            read_only(&mut draft);
            draft.note("sandbox_mode", "not set, so read-only, as in an untrusted project");
        }
    }
    if let Some(name) = &config.model_provider
        && let Some(url) = config.model_providers.get(name).and_then(|p| p.base_url.as_ref())
    {
        let setting = format!("model_providers.{name}.base_url");
        draft.translated(Tier::Allow, Key::Connect, &setting, pattern::url(url));
    }
    for key in ONLY_CODEX.into_iter().filter(|key| keys.contains_key(*key)) {
        draft.note(key, "only Codex can apply this");
    }
    for name in config.profiles.keys() {
        draft.note(format!("profiles.{name}"), "left out; `profile` doesn't select it");
    }
    if path.with_file_name("rules").is_dir() {
        draft.note("rules/", "only Codex can apply these");
    }
    Ok(draft)
}

fn read_only(draft: &mut Draft) {
    draft.start_from("codex-base", true, false);
}

/// Starts from `read-only`, since `workspace` grants package caches and Codex's sandbox doesn't.
fn workspace_write(draft: &mut Draft, settings: &WorkspaceWrite) {
    draft.extends = vec!["read-only", "codex-base"];
    writable_root(draft, "${workspace}".into());
    for root in &settings.writable_roots {
        match pattern::absolute(root, Syntax::Literal) {
            Ok(root) => writable_root(draft, root),
            Err(why) => draft.note(format!("writable_roots {root}"), format!("left out; {why}")),
        }
    }
    if !settings.exclude_slash_tmp {
        draft.rule(Tier::Allow, Key::Write, "/tmp/**");
    }
    if settings.network_access {
        draft.rule(Tier::Allow, Key::Connect, "*:*");
    }
}

/// Codex keeps these read-only. Its sandbox makes the absent ones, empty, to mount on.
fn writable_root(draft: &mut Draft, root: String) {
    let protected = format!("{}/{{.git,.agents,.codex}}/*", root.trim_end_matches('/'));
    draft.rule(Tier::Deny, Key::Write, protected);
    draft.rule(Tier::Allow, Key::Write, pattern::tree(root));
}

/// `[permissions.NAME]`: paths with their access, and domains with their verdict.
fn permission_profile(draft: &mut Draft, name: &str, profile: &Table) {
    let section = |table: &Table, key| table.get(key).and_then(Value::as_table).cloned();
    draft.extends = vec!["read-only", "codex-base"];
    if profile.get("extends").and_then(Value::as_str) == Some(":workspace") {
        workspace_write(draft, &WorkspaceWrite::default());
    }
    let mut entries = Vec::new();
    for (root, access) in section(profile, "filesystem").unwrap_or_default() {
        match access {
            Value::Table(below) => entries.extend(below.into_iter().map(|e| (root.clone(), e))),
            access => entries.push((root, (".".into(), access))),
        }
    }
    let setting = |key: &str| format!("permissions.{name}.{key}");
    let mut writable = vec![];
    let mut readable = vec![];
    for (root, (relative, access)) in entries {
        let setting = setting(&format!("filesystem {root} {relative}"));
        match (profile_path(&root, &relative), access.as_str()) {
            (Ok(path), Some("write")) => writable.push(path),
            (Ok(path), Some("read")) => readable.push(path),
            (path, Some("deny" | "none")) => {
                draft.translated(Tier::Deny, Key::Read, &setting, path)
            }
            _ => draft.note(setting, "only Codex can apply this"),
        }
    }
    for path in readable {
        // In Codex the longer path wins, so `read` inside a writable root takes `write` away.
        let inside = |outer: &str, inner: &str| Path::new(inner).starts_with(outer);
        if path != "/" && !writable.iter().any(|root| inside(&path, root)) {
            draft.rule(Tier::Deny, Key::Write, path.clone());
        }
        draft.rule(Tier::Allow, Key::Read, path);
    }
    writable.into_iter().for_each(|root| writable_root(draft, root));

    let network = section(profile, "network").unwrap_or_default();
    let enabled = network.get("enabled").and_then(Value::as_bool) == Some(true);
    for (domain, verdict) in section(&network, "domains").unwrap_or_default() {
        let tier =
            if enabled && verdict.as_str() == Some("allow") { Tier::Allow } else { Tier::Deny };
        let setting = setting(&format!("network.domains {domain}"));
        draft.translated(tier, Key::Connect, &setting, pattern::host(tier, &domain));
    }
    let unread = profile.keys().filter(|key| !matches!(&***key, "filesystem" | "network"));
    for key in unread.chain(network.keys().filter(|key| *key != "domains")) {
        draft.note(setting(key), "the policy has only this profile's own paths and domains");
    }
}

fn profile_path(root: &str, relative: &str) -> Translation {
    let base = match root {
        ":workspace_roots" | ":project_roots" => "${workspace}".into(),
        ":root" => String::new(),
        ":slash_tmp" => "/tmp".into(),
        _ => pattern::absolute(root, Syntax::Gitignore)?.trim_end_matches('/').into(),
    };
    pattern::below(&base, relative, Syntax::Gitignore)
}
