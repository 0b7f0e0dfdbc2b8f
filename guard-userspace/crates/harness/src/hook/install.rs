//! Installs and removes a harness's shims.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::files::{quote, replace};
use super::settings::Settings;
use super::{Harness, SHIMS};
use crate::Error;

/// The files of each harness, as (name, content).
fn files(harness: Harness) -> &'static [(&'static str, &'static str)] {
    const HOOK: (&str, &str) = ("hook", include_str!("shims/hook.sh"));
    const SHELL: &str = include_str!("shims/openclaw-shell.sh");
    match harness {
        Harness::Claude => &[
            HOOK,
            ("shell", include_str!("shims/claude-shell.sh")),
            ("status", include_str!("shims/claude-status.sh")),
        ],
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
