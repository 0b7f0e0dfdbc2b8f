//! One agent of an OpenClaw configuration.

use std::path::Path;

use serde_json::Value;

use super::draft::Draft;
use super::pattern::{self, Syntax, Translation};
use crate::openclaw::{
    AllowlistEntry, Approvals, Ask, Config, ExecHost, SandboxMode, Scope, Security, Session,
    Toolset, WRITE_TOOLS, WorkspaceAccess,
};
use guard_policy::{Key, Tier};

/// What the gateway itself reads in a workspace to start a session.
const BOOTSTRAP: [&str; 2] =
    ["{AGENTS,BOOTSTRAP,HEARTBEAT,IDENTITY,MEMORY,SOUL,TOOLS,USER}.md", "skills/**"];

/// Those whose hosts the preset has.
const PROVIDERS: [&str; 5] = ["anthropic", "openai", "openai-codex", "google", "openrouter"];
/// The keys that are read, and those that have no bearing on what may be done.
const KNOWN: [&str; 11] = [
    "agents", "channels", "env", "models", "tools", "$schema", "logging", "messages", "meta", "ui",
    "wizard",
];

pub fn openclaw(config: &Config, approvals: &Approvals, scope: Scope) -> Draft {
    let workspace = scope.workspace();
    let source = config.files.first().map(|file| file.display().to_string()).unwrap_or_default();
    let mut draft = Draft::new(vec![
        format!("Imported from {source}, for the agent {}.", scope.id()),
        format!("agent-guard run --policy THIS_FILE --workspace {workspace} -- openclaw gateway"),
    ]);

    let sandboxed = scope.sandbox_mode() == SandboxMode::All;
    let session = Session { sandboxed, subagent: false, any_provider: true };
    let tools = Toolset::of(scope, session);
    let security = match tools.has("exec") {
        true => [scope.security(), approvals.security(scope.id())].into_iter().flatten().min(),
        false => Some(Security::Deny),
    };
    let security = security.unwrap_or(Security::Full);
    let ask = scope.ask().max(approvals.ask(scope.id())).unwrap_or(Ask::Off);
    let any_program = security == Security::Full && ask != Ask::Always;
    let writable = may_write(scope, session);
    // With the shell allowed, merely not listing `read` doesn't mean that files are secret.
    let hidden = tools.denies("read")
        || !tools.has("read") && security == Security::Deny && !writable
        || sandboxed && scope.workspace_access() == WorkspaceAccess::None;

    draft.start_from("openclaw-base", any_program, writable);
    files(&mut draft, &workspace, writable, hidden);
    if !any_program {
        programs(&mut draft, approvals, scope, security, ask);
    }
    for file in &config.files {
        let literal = pattern::absolute(&file.to_string_lossy(), Syntax::Literal);
        // /dev/stdin and the like name nothing to protect.
        if let (Ok(literal), true) = (literal, file.is_file()) {
            draft.rule(Tier::Deny, Key::Write, literal);
        }
    }
    for (name, provider) in &config.models.providers {
        if let Some(url) = &provider.base_url {
            let setting = format!("models.providers.{name}.baseUrl");
            draft.translated(Tier::Allow, Key::Connect, &setting, pattern::url(url));
        }
    }
    if !writable {
        draft.subagents.insert(scope.id().to_lowercase(), "openclaw-shell");
        let reason = "commands can write to the gateway's own state in ~/.openclaw \
            until `agent-guard hook openclaw --install` tells them apart from it";
        draft.note("read-only", reason);
    }
    subagents(&mut draft, scope, writable);
    left_to_openclaw(&mut draft, config, scope, &tools);
    unread(&mut draft, config);
    draft
}

fn may_write(scope: Scope, session: Session) -> bool {
    Toolset::of(scope, session).can_write()
        && (!session.sandboxed || scope.workspace_access() == WorkspaceAccess::Rw)
}

fn files(draft: &mut Draft, workspace: &str, writable: bool, hidden: bool) {
    let directory = pattern::absolute(workspace, Syntax::Literal).unwrap_or_else(|why| {
        let reason = format!("{why}, so the policy takes the directory given to --workspace");
        draft.note(format!("workspace {workspace}"), reason);
        "${workspace}".into()
    });
    let tree = pattern::tree(directory.clone());
    if !writable {
        draft.rule(Tier::Deny, Key::Write, &tree);
    }
    draft.rule(Tier::Allow, if writable { Key::Write } else { Key::Read }, tree);
    if hidden {
        let directory = directory.trim_end_matches('/');
        draft.rule(Tier::Deny, Key::Read, format!("{directory}/*"));
        for name in BOOTSTRAP {
            draft.rule(Tier::Deny, Key::Read, format!("!{directory}/{name}"));
        }
        let reason = "AGENTS.md, its companions and skills/ stay open: the gateway needs them";
        draft.note("no reading in the workspace", reason);
    }
}

fn programs(draft: &mut Draft, approvals: &Approvals, scope: Scope, security: Security, ask: Ask) {
    if security == Security::Deny {
        return draft.note("exec is off", "node and env still run: the gateway needs them");
    }
    draft.rule(Tier::Allow, Key::Exec, "/bin/sh");
    draft.rule(Tier::Allow, Key::Exec, "/usr/bin/{bash,zsh}");
    let reason = "node, env and the shell always run, since the gateway needs them; \
        a program that a listed one starts must be listed too";
    draft.note("exec allowlist", reason);
    if ask != Ask::Off {
        draft.defaults.insert(Key::Exec, Tier::Ask);
    }
    if ask == Ask::Always {
        return draft.note("ask always", "a remembered approval isn't asked for again");
    }
    for entry in approvals.allowlist(scope.id()) {
        let setting = format!("allowlist {}", entry.pattern());
        draft.translated(Tier::Allow, Key::Exec, &setting, program(entry));
    }
    if scope.safe_bins().is_none_or(|programs| !programs.is_empty()) {
        draft.note("exec.safeBins", "left out; a grant couldn't keep them to standard input");
    }
    if approvals.auto_allows_skills(scope.id()) {
        draft.note("autoAllowSkills", "left out; add each skill's programs to allow.exec");
    }
}

fn program(entry: &AllowlistEntry) -> Translation {
    let source = entry.pattern();
    if entry.restricts_arguments() || source.starts_with('=') {
        return Err("it holds for some arguments only, and an exec grant would hold for all");
    }
    // OpenClaw matches no program with these, while a policy would grant all that they contain.
    let expanded = std::env::home_dir().zip(source.strip_prefix("~/")).map(|(h, r)| h.join(r));
    let is_directory = |path: &Path| path.is_absolute() && path.is_dir();
    if matches!(source.rsplit('/').next(), Some("" | "." | ".." | "~"))
        || is_directory(expanded.as_deref().unwrap_or(Path::new(source)))
    {
        return Err("it names a directory, not a program");
    }
    match source.split_once('/') {
        None => pattern::below("/usr/bin", source, Syntax::Stars),
        Some(("**", rest)) => pattern::below("**", rest, Syntax::Stars),
        Some(_) => pattern::absolute(source, Syntax::Stars),
    }
}

/// The plugin runs a subagent session's commands with the type `subagent`.
fn subagents(draft: &mut Draft, scope: Scope, parent_writes: bool) {
    // A subagent's session is never the main one.
    let sandboxed = scope.sandbox_mode() != SandboxMode::Off;
    let session = Session { sandboxed, subagent: true, any_provider: true };
    if !Toolset::of(scope, session).has("exec") {
        draft.subagents.insert("subagent".into(), "system");
    } else if parent_writes && !may_write(scope, session) {
        draft.subagents.insert("subagent".into(), "openclaw-shell");
    }
    if scope.restricts_subagents() {
        let reason =
            "needs the plugin, and covers commands only: built-in tools count as the agent";
        draft.note("tools.subagents.tools", reason);
    }
}

fn left_to_openclaw(draft: &mut Draft, config: &Config, scope: Scope, tools: &Toolset) {
    for tool in WRITE_TOOLS.into_iter().filter(|tool| tools.can_write() && !tools.has(tool)) {
        draft
            .note(format!("{tool} is off"), "files stay writable, as another tool may change them");
    }
    if !tools.has("read") && !tools.denies("read") && tools.has("exec") {
        draft
            .note("read isn't listed", "commands still read the workspace; deny `read` to hide it");
    }
    for (key, entry) in scope.entries_about_other_tools() {
        draft.note(format!("{key} {entry}"), "only OpenClaw can tell its other tools apart");
    }
    for key in scope.other_tool_keys() {
        draft.note(key, "only OpenClaw can apply this");
    }
    if scope.varies_by_provider() {
        draft.note("byProvider", "the limits of every provider apply, whichever model runs");
    }
    if tools.has("web_fetch") || tools.has("web_search") {
        draft.note("web_fetch, web_search", "left out; add the hosts to allow.connect");
    }
    for name in config.channels.keys() {
        draft.note(format!("channels.{name}"), "left out; add its hosts to allow.connect");
    }
    if scope.sandbox_mode() != SandboxMode::Off {
        let reason = "containers are outside the guard, so Docker's socket isn't granted; \
            turn the sandbox off to let the policy confine commands";
        draft.note("sandbox", reason);
    }
    if scope.exec_host() == ExecHost::Node {
        draft.note("exec.host node", "commands run on another machine; guard them there");
    }
    if config.agents().count() > 1 {
        let reason = "all agents of a gateway share its policy; to bind only this one, \
            name this file under [subagents] in that policy";
        draft.note("agents", reason);
    }
}

fn unread(draft: &mut Draft, config: &Config) {
    let keys = |value: &Value| {
        Vec::from_iter(value.as_object().into_iter().flat_map(|it| it.keys().cloned()))
    };
    let document = &config.document;
    draft.unknown("", &keys(document), &KNOWN);
    draft.env("env.", &[keys(&document["env"]), keys(&document["env"]["vars"])].concat());
    let mut models = Vec::new();
    find_models(&document["agents"], false, &mut models);
    for model in models {
        let has_hosts = |name| {
            PROVIDERS.contains(&name)
                || config.models.providers.get(name).is_some_and(|it| it.base_url.is_some())
        };
        if model.split_once('/').is_some_and(|(provider, _)| !has_hosts(provider)) {
            draft.note(
                format!("model {model}"),
                "the preset lacks its provider; add the host to allow.connect",
            );
        }
    }
}

/// Each `PROVIDER/MODEL` below a key such as `model`, `imageModel` or `models`.
fn find_models<'a>(value: &'a Value, is_model: bool, models: &mut Vec<&'a str>) {
    match value {
        Value::String(model) if is_model => models.push(model),
        Value::Array(items) => items.iter().for_each(|item| find_models(item, is_model, models)),
        Value::Object(map) => {
            for (key, value) in map {
                models.extend(is_model.then_some(&**key));
                find_models(
                    value,
                    is_model || key.to_lowercase().trim_end_matches('s').ends_with("model"),
                    models,
                );
            }
        }
        _ => {}
    }
}
