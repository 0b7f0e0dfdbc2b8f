//! What the person's settings include, link to and run.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use guard_policy::tools::Tool;
use guard_policy::{Context, Found, ListVariable, escape_path, looks_secret};

use super::formats::{entries, expand, format_of, parse_git, scripts};
use super::redact::redact;
use super::shared::files_with_secrets;
use super::{Findings, read};
use crate::machine::{looking_at, real_path};
use crate::wildcard;

/// Files that one tool's settings may name, and entries that are searched for links.
const MAX_NAMED: usize = 256;
const MAX_ENTRIES: usize = 512;
/// How deep includes nest, and links are looked for.
const MAX_INCLUDES: usize = 5;
const MAX_DEPTH: usize = 2;
/// Everybody reads these, and only root writes them.
const SYSTEM: [&str; 6] = ["/usr", "/etc", "/bin", "/dev", "/proc", "/nix/store"];
/// An install replaces what is in these, so it can't be protected.
const BUILT: [&str; 4] = ["node_modules", ".venv", "venv", "target"];

pub(super) struct Reader<'a> {
    findings: &'a mut Findings,
    context: &'a Context,
    tool: &'static Tool,
    /// The files are a project's, which an agent may have written.
    is_project: bool,
    seen: BTreeSet<PathBuf>,
}

pub fn find(findings: &mut Findings, context: &Context, tool: &'static Tool) {
    let [settings, sources, project, homes] =
        [tool.settings, tool.sources, tool.project_sources, tool.home]
            .map(|it| findings.paths(it, context));
    let mut reader = Reader::new(findings, context, tool);
    homes.iter().for_each(|home| reader.home(home));
    for path in &settings {
        if reader.links(path).is_some() && !tool.is_on_request() && !tool.public {
            reader.search(path);
        }
    }
    sources.iter().for_each(|path| reader.parse(path, &[]));
    reader.is_project = true;
    project.iter().for_each(|path| reader.parse(path, &[]));
    let names =
        tool.project_files.iter().filter_map(|it| Some(context.workspace.as_ref()?.join(it)));
    for path in names.flat_map(matching) {
        reader.push(
            ListVariable::ProjectSettings,
            escape_path(path),
            "it is a project's file",
            &[],
        );
    }
}

fn has_key(keys: &[&str], key: &str) -> bool {
    keys.iter().any(|known| wildcard::matches(known, key))
}

/// The files that a pattern with `*` in its last name stands for, as in ssh's `Include`.
fn matching(path: PathBuf) -> Vec<PathBuf> {
    let name = path.file_name().and_then(|it| it.to_str()).unwrap_or_default();
    let Some(((head, tail), directory)) = name.split_once('*').zip(path.parent()) else {
        return vec![path];
    };
    let fits = |name: &str| name.strip_prefix(head).is_some_and(|rest| rest.ends_with(tail));
    let listing = fs::read_dir(directory).into_iter().flatten().flatten();
    let fitting = listing.filter(|it| it.file_name().to_str().is_some_and(fits));
    fitting.take(MAX_NAMED).map(|it| it.path()).collect()
}

/// `~/.bashrc` often sources a file of tokens, and ssh's `Include *` would take in a key.
fn may_be_secret(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().replace(['.', '-'], "_");
    looks_secret(&name, "x")
        || read(path).is_some_and(|bytes| {
            String::from_utf8_lossy(&bytes[..bytes.len().min(512)]).contains("PRIVATE KEY")
        })
}

impl<'a> Reader<'a> {
    pub fn new(findings: &'a mut Findings, context: &'a Context, tool: &'static Tool) -> Self {
        Self { findings, context, tool, is_project: false, seen: BTreeSet::new() }
    }

    fn push(&mut self, list: ListVariable, pattern: String, origin: &str, sources: &[PathBuf]) {
        let sources = sources.iter().map(|it| it.display().to_string()).collect();
        let (tool, origin) = (Some(self.tool.name.to_owned()), origin.to_owned());
        self.findings.discovery.found.push(Found { list, pattern, tool, origin, sources });
    }

    /// A directory that holds the workspace was chosen for work, so only its place is kept.
    fn protect(&mut self, path: &Path, origin: &str) {
        let holds_workspace =
            self.context.workspace.as_ref().is_some_and(|it| it.starts_with(real_path(path)));
        self.push(
            ListVariable::Protected,
            escape_path(path) + if holds_workspace { "/." } else { "" },
            origin,
            &[],
        );
    }

    /// A harness's home is private, wherever a variable has moved it, but for a workspace in it.
    fn home(&mut self, home: &Path) {
        let (Context { workspace, .. }, real) = (self.context, real_path(home));
        let is_usual = home
            .strip_prefix(&self.context.home)
            .is_ok_and(|it| it.to_string_lossy().starts_with('.'));
        let found = match workspace.as_ref().filter(|it| it.starts_with(&real)) {
            Some(workspace) if *workspace != real => {
                Found::new(ListVariable::NestedWorkspace, workspace, "it is the workspace".into())
            }
            None if !is_usual && !self.context.home.starts_with(&real) => {
                Found::new(ListVariable::Tokens, home, format!("it is {}'s own", self.tool.name))
            }
            _ => return,
        };
        self.findings.discovery.found.push(found);
    }

    /// Hides the files among some settings that hold a token.
    fn search(&mut self, top: &Path) {
        let (files, is_all) = files_with_secrets(top);
        for file in files {
            self.findings.hide(&file, self.tool.name, self.context);
        }
        if !is_all {
            let notice =
                format!("{} has too many files to search them all for tokens", top.display());
            self.findings.notices.push(notice);
        }
    }

    /// Adds what a file that may hold tokens too names.
    pub fn shared(&mut self, file: &Path) {
        // Its copy would show a later agent what a link in its place leads to.
        if real_path(file) != file {
            self.protect(file, "settings that lie elsewhere");
        }
        if !self.tool.files.is_empty() {
            self.parse(file, &[]);
        }
    }

    /// Finds the links in a directory of settings. It doesn't look through one for more.
    fn links(&mut self, top: &Path) -> Option<()> {
        looking_at(top);
        // A link in its place would open what it leads to, for a run in another project.
        let Context { home, workspace, .. } = self.context;
        if workspace.as_ref().is_some_and(|it| top.starts_with(it) && !home.starts_with(it)) {
            self.protect(top, "settings that a variable names");
        }
        top.symlink_metadata().ok()?;
        let has_links = self.tool.harness || !self.tool.sources.is_empty() && !self.tool.optional;
        // In a repository of dotfiles, an agent could otherwise add a link for a later run.
        if has_links
            && top.canonicalize().ok()? != top
            && !SYSTEM.iter().any(|it| real_path(top).starts_with(it))
        {
            self.protect(top, "settings that lie elsewhere");
        }
        let (mut pending, mut left) =
            (vec![(top.to_owned(), 1)], if has_links { MAX_ENTRIES } else { 0 });
        while let Some((directory, depth)) = pending.pop().filter(|_| left > 0) {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten().take(left) {
                left -= 1;
                let (path, kind) = (entry.path(), entry.file_type().ok()?);
                if kind.is_symlink() {
                    // Skills and hooks are run as well as read.
                    let list = if self.tool.harness {
                        ListVariable::Programs
                    } else {
                        ListVariable::Settings
                    };
                    self.push(list, escape_path(&path), "a link among the settings", &[]);
                    self.protect(&path, "a link among the settings");
                } else if kind.is_dir() && depth < MAX_DEPTH {
                    pending.push((path, depth + 1));
                }
            }
        }
        Some(())
    }

    /// Adds what a file names. `chain` holds the files that led to it.
    fn parse(&mut self, file: &Path, chain: &[PathBuf]) {
        let Some(text) = self.findings.text_of(file) else { return };
        let (chain, tool) = ([chain, &[file.to_owned()]].concat(), self.tool);
        let format = format_of(file, tool.format);
        let entries = match entries(format, &text) {
            Ok(entries) => entries,
            Err(problem) => return self.findings.cannot_parse(file, &problem),
        };
        // git can't do without a repository's configuration, so a token there stops the run.
        let can_be_hidden = !(self.is_project && format == "git" && chain.len() == 1);
        if can_be_hidden && redact(format, &text).is_ok_and(|(_, has_tokens)| has_tokens) {
            self.findings.hide(file, tool.name, self.context);
        }
        if format == "git" {
            self.review_named(file, &text);
        }
        for (key, value) in entries {
            // A project's settings must not choose where the person's key is sent.
            if tool.exports.contains(&&*key)
                && !self.is_project
                && chain.len() == 1
                && !value.is_empty()
            {
                self.findings.note_server(&key, &value, Some(file));
            }
            let is_include = has_key(tool.includes, &key);
            let (list, names, base) = if is_include || has_key(tool.files, &key) {
                let is_beside = tool.format != "shell" && (is_include || tool.harness);
                (ListVariable::Settings, vec![value], file.parent().filter(|_| is_beside))
            } else if has_key(tool.runs, &key)
                && tool.format != "git"
                && (tool.harness || self.is_project)
            {
                (ListVariable::Programs, scripts(&value), self.context.workspace.as_deref())
            } else if has_key(tool.runs, &key) && !self.is_project {
                (ListVariable::Programs, scripts(&value), None)
            } else {
                continue;
            };
            for name in names {
                let path = expand(&name, &self.findings.discovery, self.context);
                let path = path
                    .and_then(|it| if it.is_absolute() { Some(it) } else { Some(base?.join(it)) });
                if let Some(path) = path.as_ref().filter(|_| !self.is_project) {
                    self.add_directory(path, &chain);
                }
                for path in path.into_iter().flat_map(matching) {
                    if self.add(list, &path, &chain) && is_include && chain.len() < MAX_INCLUDES {
                        self.parse(&path, &chain);
                    }
                }
            }
        }
    }

    /// Whatever key of git's names a path in the workspace, git may run what is there.
    fn review_named(&mut self, file: &Path, text: &str) -> Option<()> {
        let (context, workspace) = (self.context, self.context.workspace.as_deref()?);
        let (entries, origin) = (parse_git(text).ok()?, format!("{} names it", file.display()));
        let worktree = context.repository().unwrap_or(workspace);
        let paths = entries.iter().flat_map(|it| it.paths(file, worktree, &context.home));
        let is_inside = |it: &PathBuf| it.starts_with(workspace) && it != workspace;
        for path in paths.map(|it| real_path(&it)).filter(is_inside).take(MAX_NAMED) {
            self.push(ListVariable::ProjectSettings, escape_path(path), &origin, &[]);
        }
        Some(())
    }

    /// A wildcard has the tool list a directory, and obey what an agent would add there.
    fn add_directory(&mut self, pattern: &Path, chain: &[PathBuf]) -> Option<()> {
        let (head, tail) = pattern.file_name()?.to_str()?.split_once('*')?;
        let directory =
            pattern.parent().filter(|it| !SYSTEM.iter().any(|top| it.starts_with(top)))?;
        let is_plain = !directory.components().any(|it| it == Component::ParentDir);
        let directory = escape_path(if is_plain { directory.into() } else { real_path(directory) });
        let origin = format!("{} names it", chain.last()?.display());
        let files = format!("{directory}/{}*{}", escape_path(head), escape_path(tail));
        self.push(ListVariable::Protected, files, &origin, &[]);
        self.push(ListVariable::Settings, directory + "/.", &origin, chain);
        Some(())
    }

    /// Returns whether the path is new.
    fn add(&mut self, list: ListVariable, path: &Path, chain: &[PathBuf]) -> bool {
        let path = match path
            .ancestors()
            .find(|it| it.components().next_back() == Some(Component::ParentDir))
        {
            Some(climb) => {
                PathBuf::from_iter(&real_path(climb).join(path.strip_prefix(climb).unwrap_or(path)))
            }
            None => PathBuf::from_iter(path),
        };
        let inside = self.context.workspace.as_ref().and_then(|it| path.strip_prefix(it).ok());
        let is_in_workspace = inside.is_some();
        let is_built = inside.into_iter().flatten().any(|name| BUILT.iter().any(|it| name == *it));
        if SYSTEM.iter().any(|it| path.starts_with(it))
            || is_built
            || !self.seen.insert(path.clone())
        {
            return false;
        }
        let (source, count) = (chain[chain.len() - 1].display(), self.seen.len());
        if count == MAX_NAMED + 1 {
            self.findings.notices.push(format!("{source}: only the first {MAX_NAMED} files that settings name are granted and protected"));
        }
        let origin = format!("{source} names it");
        if count > MAX_NAMED || self.is_project && (!is_in_workspace || path.is_dir()) {
            return false;
        } else if self.is_project
            || is_in_workspace && list == ListVariable::Programs && self.tool.format == "git"
        {
            self.push(ListVariable::ProjectSettings, escape_path(&path), &origin, &[]);
            return true;
        }
        self.protect(&path, &origin);
        if !self.tool.shared.is_empty() {
            self.protect(&chain[0], "it names other files");
        }
        if list == ListVariable::Programs || !may_be_secret(&path) {
            self.push(list, escape_path(&path), &origin, chain);
        }
        true
    }
}
