//! Files that hold a tool's settings and its tokens together.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use guard_policy::tools::Tool;
use guard_policy::{Context, Found, ListVariable, Replacement, looks_secret, personal};
use sha2::{Digest, Sha256};

use super::formats::format_of;
use super::redact::redact;
use super::settings::Reader;
use super::{Findings, node, read};
use crate::document::decode;
use crate::machine::Exposed;

/// Entries of one directory of settings that are searched for tokens.
const MAX_SEARCHED: usize = 512;

/// Settings without their tokens, and where the tool will look for them. No agent can write there.
pub struct Redacted {
    pub path: PathBuf,
    pub text: String,
}

impl Redacted {
    pub fn save(&self) -> io::Result<()> {
        if fs::read(&self.path).is_ok_and(|old| old == self.text.as_bytes()) {
            return Ok(());
        }
        let directory = self.path.parent().unwrap_or(&self.path);
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        draft.write_all(self.text.as_bytes())?;
        Ok(draft.persist(&self.path).map(drop)?)
    }
}

/// A short name for these paths.
pub fn hash_of(paths: &[&Path]) -> String {
    let names = Vec::from_iter(paths.iter().map(|it| it.as_os_str().as_bytes()));
    hex::encode(&Sha256::digest(names.join(&0))[..8])
}

/// Where the copy of `file` lies. It keeps its name, and `others` that went into it tell it apart.
pub fn copy_path(home: &Path, tool: &str, file: &Path, others: &[&Path]) -> PathBuf {
    let hash = hash_of(&[&[file], others].concat());
    let directory = home.join(personal::DIRECTORY).join(format!("settings/{tool}-{hash}"));
    directory.join(file.file_name().unwrap_or_default())
}

/// The `NAME=VALUE` lines of tools.toml, with their placeholders filled in.
pub fn variables(
    findings: &Findings,
    lines: &[&str],
    places: &[(&str, &Path)],
) -> Vec<(String, String)> {
    let fill = |(name, value): (&str, &str)| {
        let value = places.iter().fold(value.to_owned(), |value, (placeholder, path)| {
            value.replace(placeholder, &path.to_string_lossy())
        });
        let old = findings.discovery.variable(name).unwrap_or_default();
        (name.to_owned(), value.replace("{old}", old).trim().to_owned())
    };
    lines.iter().filter_map(|it| it.split_once('=')).map(fill).collect()
}

/// The text files at or below `top` that hold something like a secret, and whether it saw them all.
pub fn files_with_secrets(top: &Path) -> (Vec<PathBuf>, bool) {
    let (mut pending, mut found) = (vec![top.to_owned()], Vec::new());
    for _ in 0..MAX_SEARCHED {
        let Some(path) = pending.pop() else { break };
        if let Some(bytes) = read(&path).filter(|it| !it.contains(&0)) {
            let text = &*decode(&bytes);
            let format = if path.ends_with("git/config") { "git" } else { format_of(&path, "") };
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_bare_secret = text.split_whitespace().count() == 1 && looks_secret(&name, text);
            let redacted = redact(format, text).or_else(|_| redact("", text));
            found.extend((is_bare_secret || redacted.is_ok_and(|it| it.1)).then_some(path));
        } else if path == top || !path.is_symlink() && !path.ends_with(".git") {
            pending.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|it| it.path()));
        }
    }
    found.sort();
    (found, pending.is_empty())
}

pub fn find(findings: &mut Findings, context: &Context, tool: &'static Tool) {
    // The person's file that counts most, the files that are hidden, and the project's among those.
    let (mut base, mut hidden, mut projects) = (None, Vec::new(), Vec::new());
    let is_project = |pattern: &&str| pattern.contains("${workspace");
    for pattern in tool.shared {
        for file in findings.paths(&[pattern], context) {
            let Some(text) = findings.text_of(&file) else { continue };
            // The copy would show the agent whatever its link leads to.
            if Exposed::of(context).planted_link(&file).is_some() {
                continue;
            }
            let (text, has_tokens) = match redact(format_of(&file, tool.format), &text) {
                Ok(redacted) => redacted,
                Err(problem) => {
                    findings.cannot_parse(&file, &problem);
                    continue;
                }
            };
            let is_hidden = (has_tokens || tool.login) && findings.hide(&file, tool.name, context);
            hidden.extend(is_hidden.then(|| file.clone()));
            if is_hidden && tool.node {
                let path = copy_path(&context.home, tool.name, &file, &[]);
                node::redirect(findings, context, &file, Redacted { path, text: text.clone() });
            }
            if is_project(pattern) {
                projects.extend((is_hidden && tool.format == "ini").then_some((file, text)));
                continue;
            }
            Reader::new(findings, context, tool).shared(&file);
            let is_persons = || !file.parent().is_some_and(|it| Exposed::of(context).is_open(it));
            if is_hidden && !tool.store.is_empty() && is_persons() {
                findings.discovery.registry_settings.push(file.display().to_string());
            }
            if !is_hidden {
                let origin = format!("{}'s settings, in which there is no token", tool.name);
                findings.discovery.found.push(Found::new(ListVariable::Settings, &file, origin));
            }
            base = Some((file, text));
        }
    }
    // A project's lines come last, so that they still win.
    let mut parts = base.iter().chain(&projects);
    let Some((first, text)) = parts.next().filter(|_| !hidden.is_empty()) else { return };
    let others = Vec::from_iter(parts.clone().map(|(file, _)| &**file));
    let path = copy_path(&context.home, tool.name, first, &others);
    let text = parts.fold(text.clone(), |text, (_, more)| text + more);
    let places =
        [("{file}", &*path), ("{home}", &context.home), ("{dir}", path.parent().unwrap_or(&path))];
    let mut variables = variables(findings, tool.variable, &places);
    if tool.variable.is_empty() {
        // Its store has a link to the copy, where the tool looks for its settings.
        variables = super::caches::variables_for_settings(findings, context, tool);
    }
    if variables.is_empty() {
        return;
    }
    let stand_in = |file: &PathBuf| Replacement {
        original: file.display().to_string(),
        copy: path.display().to_string(),
        variables: variables.clone(),
        is_cache: false,
    };
    findings.discovery.replacements.extend(hidden.iter().map(stand_in));
    findings.copies.push(Redacted { path, text });
}
