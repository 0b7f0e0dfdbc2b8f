//! Claude Code's `settings.json`.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::draft::{Draft, TOO_WIDE};
use super::pattern::{self, Syntax, Translation};
use crate::{Error, document};
use guard_policy::{Key, Tier};

const ONLY_CLAUDE: &str = "only Claude Code can apply this";

/// Settings that have no bearing on what may be done.
const HARMLESS: [&str; 14] = [
    "$schema",
    "alwaysThinkingEnabled",
    "attribution",
    "cleanupPeriodDays",
    "companyAnnouncements",
    "effortLevel",
    "feedbackSurveyState",
    "includeCoAuthoredBy",
    "language",
    "model",
    "outputStyle",
    "respectGitignore",
    "spinner*",
    "theme",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    permissions: Permissions,
    sandbox: Sandbox,
    env: Map<String, Value>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Permissions {
    allow: Vec<String>,
    ask: Vec<String>,
    deny: Vec<String>,
    additional_directories: Vec<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Sandbox {
    enabled: bool,
    filesystem: Filesystem,
    network: Network,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Filesystem {
    allow_write: Vec<String>,
    deny_write: Vec<String>,
    deny_read: Vec<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Network {
    allowed_domains: Vec<String>,
    denied_domains: Vec<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// `home` tells the user's own settings from a project's, which root their paths differently.
pub fn claude(path: &Path, home: Option<&Path>) -> Result<Draft, Error> {
    let document: Value = serde_json::from_str(&document::read(path)?)
        .map_err(|error| Error::invalid(path, error))?;
    let Settings { permissions, sandbox, env, other } = document::convert(path, &document)?;
    let mut import = Import::new(path, home)?;
    import.permissions(&permissions);
    import.sandbox(&sandbox);
    if let Some(url) = env.get("ANTHROPIC_BASE_URL").and_then(Value::as_str) {
        let server = pattern::url(url);
        import.draft.translated(Tier::Allow, Key::Connect, "env.ANTHROPIC_BASE_URL", server);
    }
    import.draft.env("env.", env.keys().filter(|name| *name != "ANTHROPIC_BASE_URL"));
    import.draft.unknown("", other.keys(), &HARMLESS);
    Ok(import.draft)
}

/// `Tool(specifier)`. A specifier that matches everything counts as none.
fn split(rule: &str) -> (&str, Option<&str>) {
    let rule = rule.trim();
    match rule
        .strip_suffix(')')
        .and_then(|rule| rule.split_once('('))
        .map(|(tool, it)| (tool.trim(), it.trim_ascii()))
    {
        Some((tool, "" | "*")) if !matches!(tool, "Read" | "Edit" | "Write") => (tool, None),
        Some((tool, specifier)) => (tool, Some(specifier)),
        None => (rule, None),
    }
}

struct Import {
    draft: Draft,
    /// The pattern for what `/path` is relative to.
    source: String,
    /// The project's real place, for paths that lead out of `${workspace}`.
    project: Option<String>,
}

impl Import {
    fn new(path: &Path, home: Option<&Path>) -> Result<Self, Error> {
        let file = std::path::absolute(path).map_err(Error::io(path))?;
        let directory = file.parent().unwrap_or(&file);
        let literal = |path: &Path| pattern::absolute(&path.to_string_lossy(), Syntax::Literal);
        let owner = directory.parent().filter(|_| directory.ends_with(".claude"));
        let (source, project) = match owner {
            Some(owner) if Some(owner) == home => ("~/.claude".to_owned(), None),
            Some(project) => ("${workspace}".to_owned(), literal(project).ok()),
            None => (literal(directory).map_err(|why| Error::invalid(path, why))?, None),
        };

        let draft = Draft::new(vec![
            format!("Imported from {}. Claude Code's own prompts still apply.", path.display()),
            "In the project's root: agent-guard run --policy THIS_FILE -- claude".into(),
        ]);
        Ok(Self { draft, source, project })
    }

    fn permissions(&mut self, permissions: &Permissions) {
        let denied =
            |tool| permissions.deny.iter().map(|rule| split(rule)).any(|r| r == (tool, None));
        let on = |tool| !denied(tool) && !denied("*");
        let writable = on("Edit");
        self.draft.start_from("claude-base", on("Bash"), writable);
        let tiers = [
            (Tier::Allow, &permissions.allow),
            (Tier::Ask, &permissions.ask),
            (Tier::Deny, &permissions.deny),
        ];
        for (tier, rules) in tiers {
            for rule in rules {
                self.rule(tier, rule, writable);
            }
        }
        for directory in &permissions.additional_directories {
            let tree = self.path("${workspace}", directory, Syntax::Literal).map(pattern::tree);
            let key = if writable { Key::Write } else { Key::Read };
            let setting = format!("additionalDirectories {directory}");
            self.draft.translated(Tier::Allow, key, &setting, tree);
        }
        self.others("permissions", &permissions.other);
    }

    fn rule(&mut self, tier: Tier, rule: &str, writable: bool) {
        let setting = format!("{} {rule}", tier.name());
        let (key, translation) = match (split(rule), tier) {
            (("Bash", None), Tier::Deny) => {
                let reason =
                    "hooks need a shell and Claude Code may need node; no other program runs";
                return self.draft.note(setting, reason);
            }
            // The presets decided these.
            (("Bash" | "Read" | "Edit" | "Write", None), Tier::Allow)
            | (("Edit", None), Tier::Deny) => return,
            (("Write" | "NotebookEdit", None), Tier::Deny) if !writable => return,
            (("WebFetch", None), Tier::Deny) => return,
            (("WebFetch", None), Tier::Allow) => (Key::Connect, Err("name the hosts to allow")),
            (("Edit" | "Write", _), Tier::Allow) if !writable => {
                (Key::Write, Err("Edit is denied"))
            }
            (("Read", None), _) => (Key::Read, Ok("${workspace}/**".into())),
            (("Edit", None), _) => (Key::Write, Ok("${workspace}/**".into())),
            (("Read", Some("~/**" | "//**")), Tier::Deny) => (Key::Read, Err(TOO_WIDE)),
            (("Read", Some(path)), _) => (Key::Read, self.rule_path(tier, path)),
            (("Edit" | "Write", Some(path)), _) => (Key::Write, self.rule_path(tier, path)),
            (("Bash", Some(text)), _) => {
                let text = text
                    .strip_suffix(":*")
                    .map_or(text.into(), |head| format!("{} *", head.trim_end()));
                if text.contains(":*") && !text.contains("://") {
                    return self
                        .draft
                        .note(setting, "left out; `:*` means any arguments only at the end");
                }
                (Key::Command, pattern::command(tier, &text))
            }
            (("WebFetch", Some(text)), _) => {
                let domain = text.strip_prefix("domain:").ok_or("it names no domain");
                (Key::Connect, domain.and_then(|domain| pattern::host(tier, domain)))
            }
            _ => return self.draft.note(setting, ONLY_CLAUDE),
        };
        let reach = match (key, &translation) {
            (_, Err(_)) => None,
            (Key::Command, Ok(words))
                if ["sh *", "bash *", "zsh *", "node *", "env *"].contains(&&**words) =>
            {
                Some("Claude Code starts its own commands and hooks that way, so they now fail too")
            }
            (Key::Command, _) => Some(
                "it now binds every process, such as `make clean`, and not only the model's own commands",
            ),
            (Key::Read | Key::Write, Ok(path)) if path.contains("/**/") => Some(
                "it now binds every process, and so builds and the files of installed packages",
            ),
            (Key::Read | Key::Write, _) => {
                Some("it now binds every process, such as git and the compiler")
            }
            _ => None,
        };
        reach
            .filter(|_| tier != Tier::Allow)
            .into_iter()
            .for_each(|reach| self.draft.note(&setting, reach));
        self.draft.translated(tier, key, &setting, translation);
    }

    /// A rule's path is a gitignore pattern, with its own four ways to start.
    fn rule_path(&self, tier: Tier, path: &str) -> Translation {
        let syntax = Syntax::Gitignore;
        if path.starts_with('!') {
            return Err("an exception isn't translated, so the rule before it holds in full");
        }
        if path.starts_with("//") || path.starts_with("~/") {
            return pattern::absolute(path, syntax);
        }
        if path.starts_with('/') {
            return self.below(&self.source, path, syntax);
        }
        // A lone name matches at any depth. In doubt a restriction does, and a grant doesn't.
        let name = match tier {
            Tier::Allow => path,
            _ => path.trim_start_matches("./").trim_end_matches("/**").trim_end_matches('/'),
        };
        let floats = !name.contains('/') && !matches!(name, "." | ".." | "**" | "");
        self.below(if floats { "${workspace}/**" } else { "${workspace}" }, path, syntax)
    }

    /// An ordinary path: absolute, or relative to `base`.
    fn path(&self, base: &str, path: &str, syntax: Syntax) -> Translation {
        if path.starts_with(['/', '~']) {
            return pattern::absolute(path, syntax);
        }
        self.below(base, path, syntax)
    }

    fn below(&self, base: &str, path: &str, syntax: Syntax) -> Translation {
        pattern::below(base, path, syntax).or_else(|reason| match &self.project {
            Some(project) if base == "${workspace}" => pattern::below(project, path, syntax),
            _ => Err(reason),
        })
    }

    /// A sandbox that is off grants nothing, but what it would deny is still meant to be private.
    fn sandbox(&mut self, sandbox: &Sandbox) {
        let Sandbox { enabled, filesystem, network, other } = sandbox;
        let lists = [
            (Tier::Allow, Key::Write, "filesystem.allowWrite", &filesystem.allow_write),
            (Tier::Deny, Key::Write, "filesystem.denyWrite", &filesystem.deny_write),
            (Tier::Deny, Key::Read, "filesystem.denyRead", &filesystem.deny_read),
            (Tier::Allow, Key::Connect, "network.allowedDomains", &network.allowed_domains),
            (Tier::Deny, Key::Connect, "network.deniedDomains", &network.denied_domains),
        ];
        for (tier, key, setting, entries) in lists {
            for entry in entries {
                let translation = match key {
                    _ if tier == Tier::Allow && !enabled => Err("sandbox.enabled isn't true"),
                    Key::Connect if tier == Tier::Deny && entry == "*" => {
                        Err("what isn't allowed is denied already")
                    }
                    Key::Connect => pattern::host(tier, entry),
                    Key::Read if matches!(entry.trim_end_matches(['/', '*']), "" | "~") => {
                        Err(TOO_WIDE)
                    }
                    _ => self.path(&self.source, entry, Syntax::Gitignore),
                };
                self.draft.translated(
                    tier,
                    key,
                    &format!("sandbox.{setting} {entry}"),
                    translation,
                );
            }
        }
        if *enabled {
            let reason = "the preset also lets commands write to package caches and Claude's state";
            self.draft.note("sandbox.enabled", reason);
        }
        self.others("sandbox", other);
        self.others("sandbox.filesystem", &filesystem.other);
        self.others("sandbox.network", &network.other);
    }

    fn others(&mut self, section: &str, settings: &Map<String, Value>) {
        for key in settings.keys() {
            self.draft.note(format!("{section}.{key}"), ONLY_CLAUDE);
        }
    }
}
