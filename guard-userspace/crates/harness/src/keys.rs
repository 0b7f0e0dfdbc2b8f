//! Keeps the keys that a harness gets in variables from the commands that it runs.
//!
//! Claude Code's switch for this, `CLAUDE_CODE_SUBPROCESS_ENV_SCRUB`, is no default: with it, Claude
//! Code doesn't start without bubblewrap. Gemini CLI's is a setting, which it takes only from the
//! person's files and from root's. OpenCode, OpenClaw and pi have none.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::hook::Harness;

/// The keys that Claude Code may also take from its settings, and put into its environment.
pub const OF_CLAUDE: [&str; 4] =
    [KEY, "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "AWS_BEARER_TOKEN_BEDROCK"];
const KEY: &str = "ANTHROPIC_API_KEY";
const DESCRIPTOR: &str = "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR";
/// Names a script that Claude Code runs before each command.
const SCRIPT: &str = "CLAUDE_ENV_FILE";
/// What a pipe takes with no reader.
const PIPE_BYTES: usize = 4096;

/// Keeps the variables `names` to `command` itself, if that is a harness that can. It is for the
/// process that is about to become the command.
pub fn withhold(command: &mut Command, names: &BTreeSet<String>) -> io::Result<()> {
    // The names go into a script, a TOML key or a list, and a shell has no others.
    let is_plain = |name: &&str| name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
    let names = Vec::from_iter(names.iter().map(String::as_str).filter(is_plain));
    let passed = Vec::from_iter(names.iter().copied().filter(|it| passed(command, it).is_some()));
    match Path::new(command.get_program()).file_name().and_then(OsStr::to_str) {
        _ if names.is_empty() => {}
        Some("claude") => return for_claude(command, &names),
        Some("codex") => {
            // Codex merges this with the person's settings. An `exclude` would replace theirs.
            let empty = |name| format!("--config=shell_environment_policy.set.{name}=\"\"");
            // Its snapshot of the shell has the keys too, so its commands are denied that file.
            let no_snapshot = "--config=features.shell_snapshot=false".into();
            prepend(command, passed.into_iter().map(empty).chain([no_snapshot]));
        }
        Some("copilot") if !passed.is_empty() => {
            prepend(command, [format!("--secret-env-vars={}", passed.join(","))]);
        }
        _ => {}
    }
    Ok(())
}

/// The value with which the command gets a variable.
fn passed(command: &Command, name: &str) -> Option<OsString> {
    match command.get_envs().find(|(it, _)| *it == name) {
        Some((_, value)) => value.map(Into::into),
        None => std::env::var_os(name),
    }
}

/// Puts options before the arguments of a command that has only arguments and variables.
fn prepend(command: &mut Command, options: impl IntoIterator<Item = String>) {
    let mut longer = Command::new(command.get_program());
    longer.args(options).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => longer.env(name, value),
            None => longer.env_remove(name),
        };
    }
    *command = longer;
}

fn inherited(fd: OwnedFd) -> io::Result<RawFd> {
    fcntl_setfd(&fd, FdFlags::empty())?;
    Ok(fd.into_raw_fd())
}

/// With a login too, it asks the person which to use, but only of a key in the variable.
fn has_login() -> bool {
    let file =
        std::env::home_dir().map(|it| Harness::Claude.directory(&it).join(".credentials.json"));
    file.and_then(|it| fs::read_to_string(it).ok()).is_some_and(|it| it.contains("claudeAiOauth"))
}

fn for_claude(command: &mut Command, names: &[&str]) -> io::Result<()> {
    let key = passed(command, KEY).filter(|it| (1..=PIPE_BYTES).contains(&it.len()));
    if let Some(key) = key.filter(|_| names.contains(&KEY) && !has_login()) {
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(key.as_bytes())?;
        let fd = inherited(reader.into())?;
        command.env_remove(KEY).env(DESCRIPTOR, fd.to_string());
    }
    // The others have no such way in.
    let mut script = File::from(memfd_create("unset", MemfdFlags::CLOEXEC)?);
    if let Some(persons) = std::env::var_os(SCRIPT).filter(|it| !it.is_empty()) {
        let path = std::path::absolute(persons)?;
        let path =
            shlex::bytes::try_quote(path.as_os_str().as_bytes()).map_err(io::Error::other)?;
        script.write_all(&[b"[ ! -e ", &*path, b" ] || . ", &path, b"\n"].concat())?;
    }
    writeln!(script, "unset {SCRIPT} {DESCRIPTOR} {}", names.join(" "))?;
    command.env(SCRIPT, format!("/proc/self/fd/{}", inherited(script.into())?));
    Ok(())
}
