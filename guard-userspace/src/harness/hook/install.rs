//! Puts the hooks into a harness's settings, and takes them out, leaving the rest as it was.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Map, Value, json};

use super::{Harness, SHIMS};
use crate::harness::{Error, document};

const PREFIX: &str = "CLAUDE_CODE_SHELL_PREFIX";
/// Holds the user's own prefix while ours has its place.
const EARLIER_PREFIX: &str = "AGENT_GUARD_SHELL_PREFIX";

/// The files of each harness, as (name, content).
fn files(harness: Harness) -> &'static [(&'static str, &'static str)] {
    const HOOK: (&str, &str) = ("hook", include_str!("shims/hook.sh"));
    const SHELL: &str = include_str!("shims/openclaw-shell.sh");
    match harness {
        Harness::Claude => &[HOOK, ("shell", include_str!("shims/claude-shell.sh"))],
        Harness::Codex => &[
            HOOK,
            ("bwrap", include_str!("shims/codex-bwrap.sh")),
            ("bash-env", include_str!("shims/codex-bash-env.sh")),
        ],
        // OpenClaw chooses a shell's arguments by its name.
        Harness::Openclaw => &[
            HOOK,
            ("bash", SHELL),
            ("zsh", SHELL),
            ("sh", SHELL),
            ("index.js", include_str!("../openclaw/plugin/index.js")),
            ("openclaw.plugin.json", include_str!("../openclaw/plugin/openclaw.plugin.json")),
            (
                "package.json",
                r#"{"name":"agent-guard","type":"module","openclaw":{"extensions":["./index.js"]}}"#,
            ),
        ],
    }
}

fn shims(harness: Harness, directory: &Path) -> PathBuf {
    match harness {
        Harness::Openclaw => directory.join("extensions").join(SHIMS),
        _ => directory.join(SHIMS),
    }
}

fn quote(path: &Path) -> Result<String, Error> {
    let quoted = path.to_str().and_then(|text| shlex::try_quote(text).ok());
    quoted.map(String::from).ok_or_else(|| Error::invalid(path, "the path isn't UTF-8"))
}

/// Installs hooks that run `program`, this binary. Doing it again changes nothing.
pub fn install(harness: Harness, directory: &Path, program: &Path) -> Result<(), Error> {
    let shims = shims(harness, directory);
    // Read first: settings that can't be parsed stop the installation before it changes anything.
    let settings = Settings::read(harness, directory)?.map(|s| s.with_hooks(&shims)).transpose()?;
    let variables = format!(
        "guard={} harness={} directory={}",
        quote(program)?,
        harness.name(),
        quote(directory)?
    );
    let constant = format!("const SHIMS = {}", Value::from(shims.to_string_lossy()));
    fs::create_dir_all(&shims).map_err(Error::io(&shims))?;
    for (name, template) in files(harness) {
        let content = template.replace("guard='' harness='' directory=''", &variables);
        let content = content.replace(r#"const SHIMS = """#, &constant);
        let path = shims.join(name);
        let mode = if content.starts_with("#!") { 0o755 } else { 0o644 };
        replace(&path, &content, Permissions::from_mode(mode)).map_err(Error::io(&path))?;
    }
    match settings {
        Some(settings) => settings.write(),
        None => openclaw(directory, &["plugins", "enable", SHIMS]),
    }
}

pub fn uninstall(harness: Harness, directory: &Path) -> Result<(), Error> {
    let shims = shims(harness, directory);
    match Settings::read(harness, directory)? {
        Some(settings) => settings.without_hooks(&shims)?.write()?,
        None if shims.exists() => {
            openclaw(directory, &["config", "unset", &format!("plugins.entries.{SHIMS}")])?;
        }
        None => {}
    }
    match fs::remove_dir_all(&shims) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::io(&shims)(error)),
        _ => Ok(()),
    }
}

/// OpenClaw's configuration has includes and migrations, so only OpenClaw should write it.
fn openclaw(directory: &Path, arguments: &[&str]) -> Result<(), Error> {
    let status =
        Command::new("openclaw").args(arguments).env("OPENCLAW_STATE_DIR", directory).status();
    let problem = match status {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    Err(Error::invalid(directory, format!("`openclaw {}` failed: {problem}", arguments.join(" "))))
}

/// Never leaves half a file, and writes through a symlink, as dotfile managers need.
fn replace(path: &Path, content: &str, permissions: Permissions) -> io::Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    file.write_all(content.as_bytes())?;
    file.as_file().set_permissions(permissions)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}

struct Settings {
    harness: Harness,
    path: PathBuf,
    before: Map<String, Value>,
    after: Map<String, Value>,
}

impl Settings {
    /// `None` for OpenClaw.
    fn read(harness: Harness, directory: &Path) -> Result<Option<Self>, Error> {
        let path = match harness {
            Harness::Claude => directory.join("settings.json"),
            Harness::Codex => directory.join("hooks.json"),
            Harness::Openclaw => return Ok(None),
        };
        let text = if path.symlink_metadata().is_ok() { document::read(&path)? } else { "".into() };
        let before: Map<_, _> = match text.trim() {
            "" => Map::new(),
            _ => serde_json::from_str(&text).map_err(|error| Error::invalid(&path, error))?,
        };
        Ok(Some(Self { harness, path, after: before.clone(), before }))
    }

    fn with_hooks(mut self, shims: &Path) -> Result<Self, Error> {
        let (events, matcher): (&[&str], _) = match self.harness {
            Harness::Claude => (
                &["PreToolUse", "PostToolUse", "PostToolUseFailure"],
                "Bash|Read|Edit|Write|NotebookEdit|WebFetch",
            ),
            _ => (&["PreToolUse", "PostToolUse"], "Bash|apply_patch"),
        };
        let wrong = |key| Error::invalid(&self.path, format!("`{key}` has an unexpected type"));
        let command = quote(&shims.join("hook"))?;
        let hooks = document::object_at(&mut self.after, "hooks").ok_or_else(|| wrong("hooks"))?;
        for &event in events {
            let groups = hooks.entry(event).or_insert(json!([]));
            let groups = groups.as_array_mut().ok_or_else(|| wrong(event))?;
            let mut present = groups.iter().filter_map(|group| group["hooks"].as_array()).flatten();
            if !present.any(|hook| hook["command"] == command) {
                let hook = json!({"type": "command", "command": command});
                groups.push(json!({"matcher": matcher, "hooks": [hook]}));
            }
        }
        if self.harness == Harness::Claude {
            let ours = Value::from(shims.join("shell").to_string_lossy());
            let env = document::object_at(&mut self.after, "env").ok_or_else(|| wrong("env"))?;
            if let Some(earlier) = env.insert(PREFIX.into(), ours.clone()).filter(|e| *e != ours) {
                env.insert(EARLIER_PREFIX.into(), earlier);
            }
        }
        Ok(self)
    }

    fn without_hooks(mut self, shims: &Path) -> Result<Self, Error> {
        let command = quote(&shims.join("hook"))?;
        prune(self.after.get_mut("hooks"), &|hook| hook["command"] == command);
        if let Some(Value::Object(env)) = self.after.get_mut("env")
            && env.get(PREFIX).and_then(Value::as_str) == shims.join("shell").to_str()
        {
            match env.shift_remove(EARLIER_PREFIX) {
                Some(earlier) => env.insert(PREFIX.into(), earlier),
                None => env.shift_remove(PREFIX),
            };
        }
        self.after.retain(|key, value| *value != json!({}) || self.before[key] == *value);
        Ok(self)
    }

    fn write(self) -> Result<(), Error> {
        if self.after == self.before {
            return Ok(());
        }
        let existing = fs::metadata(&self.path).map(|metadata| metadata.permissions());
        let permissions = existing.unwrap_or(Permissions::from_mode(0o600));
        let text = format!("{:#}\n", Value::Object(self.after));
        replace(&self.path, &text, permissions).map_err(Error::io(&self.path))
    }
}

/// Removes our hooks, and the groups and events that held nothing else.
fn prune(events: Option<&mut Value>, is_ours: &dyn Fn(&Value) -> bool) {
    /// Whether `list` is an array that lost its last item to `goes`.
    fn emptied(list: Option<&mut Value>, mut goes: impl FnMut(&mut Value) -> bool) -> bool {
        list.and_then(Value::as_array_mut).filter(|list| !list.is_empty()).is_some_and(|list| {
            list.retain_mut(|item| !goes(item));
            list.is_empty()
        })
    }
    if let Some(Value::Object(events)) = events {
        events.retain(|_, groups| {
            !emptied(Some(groups), |group| emptied(group.get_mut("hooks"), |hook| is_ours(hook)))
        });
    }
}
