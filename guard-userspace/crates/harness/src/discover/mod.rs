//! Looks at a launch, as the user, for the values of the presets' list variables.
//!
//! Nothing here grants anything. The policy decides what a value is for, and leaves out a grant
//! whose cause an agent could have written.

mod caches;
mod committed;
mod formats;
mod git;
mod node;
mod redact;
mod settings;
mod shared;
mod toolchains;
mod tree;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use guard_policy::tools::TOOLS;
use guard_policy::{Blocker, Context, Discovery, Found, ListVariable};

use crate::machine::looking_at;

pub(crate) use self::caches::{Store, stores};
pub use self::shared::{Redacted, files_with_secrets};
use crate::document::decode;

/// The most that is read of any settings or committed file.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// What was found, and what the person should hear of it.
#[derive(Default)]
pub struct Findings {
    pub discovery: Discovery,
    /// The files that `discovery.replacements` name. Nothing has written them yet.
    pub copies: Vec<Redacted>,
    pub notices: Vec<String>,
}

impl Findings {
    /// Only the values of the variables.
    pub fn of_env(env: Vec<(OsString, OsString)>) -> Self {
        let mut findings = Self { discovery: Discovery::of_env(env.clone()), ..Self::default() };
        for &name in TOOLS.iter().flat_map(|tool| tool.servers) {
            if let Some((_, url)) = env.iter().find(|(it, url)| it == name && !url.is_empty()) {
                findings.note_server(name, &url.to_string_lossy(), None);
            }
        }
        findings
    }

    /// Stops the run for a file whose tokens and scripts can't be told.
    fn cannot_parse(&mut self, file: &Path, problem: &str) {
        let (file, problem) =
            (file.display().to_string(), format!("it can't be parsed: {problem}"));
        let remedy = "mend it, since its tokens can't be hidden nor its scripts protected".into();
        if !self.discovery.blockers.iter().any(|it| it.file == file) {
            self.discovery.blockers.push(Blocker { file, problem, remedy });
        }
    }

    /// The text of a file of settings, if there is one.
    fn text_of(&mut self, file: &Path) -> Option<String> {
        let Some(bytes) = read(file) else {
            if file.metadata().is_ok_and(|it| it.is_file() && it.len() > MAX_FILE_BYTES) {
                self.cannot_parse(file, "it is larger than 1 MiB");
            }
            return None;
        };
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            self.cannot_parse(file, "it is UTF-16; save it as UTF-8");
            return None;
        }
        Some(decode(&bytes))
    }

    /// Keeps a file with a token from the agent's children. Returns whether it did: one that is
    /// committed is in the repository's history anyway, and git needs it.
    fn hide(&mut self, file: &Path, tool: &str, context: &Context) -> bool {
        let is_hidden =
            !context.repository().is_some_and(|root| committed::has(&context.home, root, file));
        let found = Found::new(ListVariable::Tokens, file, format!("it may hold {tool}'s tokens"));
        self.discovery.found.extend(is_hidden.then(|| Found { tool: Some(tool.into()), ..found }));
        is_hidden
    }

    /// Has a variable with a model's URL stand for its `HOST:PORT`. The rest of the URL may hold a key.
    fn note_server(&mut self, name: &str, url: &str, source: Option<&Path>) {
        let server = peer(url).filter(|_| url.trim().starts_with("http"));
        self.notices.extend(
            server.is_none().then(|| format!("{name} is no URL, so no rule opens its server")),
        );
        self.discovery.set_variable(name, server, source);
    }

    /// Where a tool's patterns point.
    fn paths(&self, patterns: &[&str], context: &Context) -> Vec<PathBuf> {
        let mut paths =
            Vec::from_iter(patterns.iter().flat_map(|it| self.discovery.paths(it, context)));
        paths.dedup();
        paths
    }
}

/// The content of a regular file that isn't too large.
fn read(path: &Path) -> Option<Vec<u8>> {
    looking_at(path);
    guard_git::read_regular(path, MAX_FILE_BYTES)
}

/// `HOST:PORT` of a URL. A proxy's often lacks the scheme.
fn peer(url: &str) -> Option<String> {
    let uri: ureq::http::Uri = url.trim().parse().ok()?;
    let usual = match uri.scheme_str() {
        Some("https") => 443,
        Some("http") => 80,
        _ => 1080,
    };
    let host = uri.host().map(|host| if host == "localhost" { "127.0.0.1" } else { host })?;
    Some(format!("{host}:{}", uri.port_u16().unwrap_or(usual)))
}

/// `command` is the program that is about to be started, if any.
pub fn discover(
    context: &Context,
    env: Vec<(OsString, OsString)>,
    command: Option<&OsStr>,
) -> Findings {
    let proxies = env.iter().filter_map(|(name, value)| {
        let is_proxy = ["http_proxy", "https_proxy", "all_proxy"]
            .iter()
            .any(|it| name.eq_ignore_ascii_case(it));
        Some((name.to_str().filter(|_| is_proxy)?.to_owned(), peer(value.to_str()?)?))
    });
    let proxies = proxies.collect();
    let path = env.iter().find(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
    let mut findings = Findings::of_env(env);
    findings.discovery.proxies = proxies;

    toolchains::find(&mut findings, context, path.unwrap_or_default(), command);
    for tool in TOOLS {
        settings::find(&mut findings, context, tool);
        shared::find(&mut findings, context, tool);
        caches::find(&mut findings, context, tool);
    }
    git::find(&mut findings, context);
    tree::find(&mut findings, context);
    // The same launch gives the same policy, whose table is then at hand.
    let found = &mut findings.discovery.found;
    found.sort();
    found.dedup_by(|a, b| (a.list, &a.pattern, &a.tool) == (b.list, &b.pattern, &b.tool));
    findings
}
