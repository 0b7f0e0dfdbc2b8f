//! Puts the hooks into a harness's settings, and takes them out, leaving the rest as it was.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::files::{quote, replace};
use super::{Harness, PROMPT_EVENT};
use crate::{Error, document};

const PREFIX: &str = "CLAUDE_CODE_SHELL_PREFIX";
/// Holds the user's own prefix while ours has its place.
const EARLIER_PREFIX: &str = "AGENT_GUARD_SHELL_PREFIX";
const STATUS_LINE: &str = "statusLine";

pub struct Settings {
    harness: Harness,
    path: PathBuf,
    before: Map<String, Value>,
    after: Map<String, Value>,
}

impl Settings {
    /// `None` for OpenClaw.
    pub fn read(harness: Harness, directory: &Path) -> Result<Option<Self>, Error> {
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

    pub fn with_hooks(mut self, shims: &Path) -> Result<Self, Error> {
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
        for &event in events.iter().chain(&[PROMPT_EVENT]) {
            let groups = hooks.entry(event).or_insert(json!([]));
            let groups = groups.as_array_mut().ok_or_else(|| wrong(event))?;
            let mut present = groups.iter().filter_map(|group| group["hooks"].as_array()).flatten();
            if !present.any(|hook| hook["command"] == command) {
                let hook = json!({"type": "command", "command": command});
                groups.push(match event {
                    PROMPT_EVENT => json!({"hooks": [hook]}),
                    _ => json!({"matcher": matcher, "hooks": [hook]}),
                });
            }
        }
        if self.harness == Harness::Claude {
            let ours = Value::from(shims.join("shell").to_string_lossy());
            let env = document::object_at(&mut self.after, "env").ok_or_else(|| wrong("env"))?;
            if let Some(earlier) = env.insert(PREFIX.into(), ours.clone()).filter(|e| *e != ours) {
                env.insert(EARLIER_PREFIX.into(), earlier);
            }
            // Without the interval, it stands still just while a command waits for an answer.
            let command = quote(&shims.join("status"))?;
            let line = json!({"type": "command", "command": command, "refreshInterval": 3});
            self.after.entry(STATUS_LINE).or_insert(line);
        }
        Ok(self)
    }

    pub fn without_hooks(mut self, shims: &Path) -> Result<Self, Error> {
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
        let status = quote(&shims.join("status"))?;
        self.after.retain(|key, value| key != STATUS_LINE || value["command"] != status);
        self.after.retain(|key, value| *value != json!({}) || self.before[key] == *value);
        Ok(self)
    }

    pub fn write(self) -> Result<(), Error> {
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
