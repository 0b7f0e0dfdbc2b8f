//! Where the person's caches are, and how each tool is led to the agents' own instead.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use guard_policy::tools::{TOOLS, Tool};
use guard_policy::{
    Context, Discovery, Found, ListVariable, Replacement, SHARED, STORES, escape_path,
};

use super::formats::{entries, expand, format_of};
use super::{Findings, read, shared};
use crate::document::decode;
use crate::machine::{Exposed, real_path};

/// One tool's cache for the agents.
pub struct Store {
    pub tool: &'static Tool,
    /// The person's, unless copying from it could give more away than a cache.
    pub cache: Option<PathBuf>,
    /// The tool's settings, which it looks for in its store: each name, and the file to link to.
    pub settings: Vec<(OsString, PathBuf)>,
}

/// The person's cache, and the file that has moved it there if one has. A variable wins over that.
fn locate(
    findings: &Findings,
    context: &Context,
    tool: &Tool,
) -> Option<(PathBuf, Option<PathBuf>)> {
    let by_variable = findings.discovery.paths(tool.cache, context);
    let is_moved = by_variable != Discovery::default().paths(tool.cache, context);
    let by_setting = |file: PathBuf| {
        let bytes = read(&file).filter(|it| str::from_utf8(it).is_ok())?;
        let entries = entries(format_of(&file, tool.format), &decode(&bytes)).ok()?;
        let (_, value) =
            entries.iter().rfind(|(key, _)| tool.cache_key.split(' ').any(|it| it == key))?;
        let path = expand(&value.replace("${user.home}", "${HOME}"), &findings.discovery, context)?;
        // Cargo starts from the directory that has `.cargo`, and the others from where they run.
        let above = file.parent().filter(|it| it.ends_with(".cargo")).and_then(Path::parent);
        let path = above.or(context.workspace.as_deref()).unwrap_or(&context.home).join(path);
        Some((without_climbs(&path), Some(file)))
    };
    let files = if is_moved { Vec::new() } else { findings.paths(tool.cache_settings, context) };
    // Go's variable is a list, and only its first part has the cache.
    let by_variable = by_variable.into_iter().find(|it| !it.to_string_lossy().contains(':'));
    files.into_iter().rev().find_map(by_setting).or(by_variable.map(|it| (it, None)))
}

/// A grant must not pass through a link unseen.
fn without_climbs(path: &Path) -> PathBuf {
    path.iter().fold(PathBuf::new(), |plain, name| match plain.parent().filter(|_| name == "..") {
        Some(parent) => parent.to_owned(),
        None => plain.join(name),
    })
}

fn store_of(context: &Context, tool: &Tool) -> PathBuf {
    context.home.join(STORES).join(tool.name)
}

fn variables(
    findings: &Findings,
    context: &Context,
    tool: &Tool,
    cache: &Path,
) -> Vec<(String, String)> {
    // The directory just below the home that has the workspace.
    let mut above = context.workspace.iter().flat_map(|it| it.ancestors());
    let top = above.find(|it| it.parent() == Some(&context.home)).unwrap_or("/".as_ref());
    let places = [("{store}", &*store_of(context, tool)), ("{cache}", cache), ("{top}", top)];
    shared::variables(findings, tool.store, &places)
}

/// The variables that lead a tool to its store, if it looks for its settings there.
pub fn variables_for_settings(
    findings: &Findings,
    context: &Context,
    tool: &Tool,
) -> Vec<(String, String)> {
    let cache =
        tool.shared.iter().any(|it| is_in_cache(tool, it)).then(|| locate(findings, context, tool));
    cache.flatten().map(|(cache, _)| variables(findings, context, tool, &cache)).unwrap_or_default()
}

fn is_in_cache(tool: &Tool, pattern: &str) -> bool {
    !tool.cache.is_empty() && pattern.strip_prefix(tool.cache).is_some_and(|it| it.starts_with('/'))
}

pub fn find(findings: &mut Findings, context: &Context, tool: &'static Tool) {
    let located = (!tool.store.is_empty()).then(|| locate(findings, context, tool));
    let Some((cache, source)) = located.flatten() else { return };
    if Exposed::of(context).has_no_room_for(STORES) {
        return;
    }
    // What a project's own settings name is never granted.
    let project = Exposed::of(context).project.filter(|it| !context.home.starts_with(it));
    if let Some(source) =
        source.filter(|it| !project.is_some_and(|project| it.starts_with(project)))
    {
        findings.discovery.found.extend(tool.cached_below(&escape_path(&cache)).map(|pattern| {
            Found {
                pattern,
                sources: vec![source.display().to_string()],
                ..Found::new(ListVariable::Caches, &cache, format!("{} names it", source.display()))
            }
        }));
    }
    let variables = variables(findings, context, tool, &cache);
    let [original, copy] = [cache, store_of(context, tool)].map(|it| it.display().to_string());
    findings.discovery.replacements.push(Replacement { original, copy, variables, is_cache: true });
}

/// The stores to which `variables` lead, for the person with this home and environment.
pub fn stores(
    home: &Path,
    env: Vec<(OsString, OsString)>,
    variables: &[(String, String)],
) -> Vec<Store> {
    let context = Context { home: home.to_owned(), ..Context::default() };
    let mut findings = Findings { discovery: Discovery::of_env(env), ..Findings::default() };
    let top = format!("{}/", home.join(STORES).display());
    let below = variables.iter().flat_map(|(_, value)| value.split(&top).skip(1));
    let used = Vec::from_iter(below.filter_map(|it| it.split(['/', ' ']).next()));
    let store = |tool: &'static Tool| {
        let cache = locate(&findings, &context, tool).map(|(cache, _)| cache).filter(|cache| {
            let real = real_path(cache);
            let holds = |it| home.join(it).starts_with(&real);
            Exposed::of(&context).planted_link(cache).is_none() && !SHARED.into_iter().any(holds)
        });
        let lists = [tool.shared, tool.settings, tool.secrets].into_iter().flatten().copied();
        let files =
            findings.paths(&Vec::from_iter(lists.filter(|it| is_in_cache(tool, it))), &context);
        if !files.is_empty() {
            shared::find(&mut findings, &context, tool);
        }
        let link = |file: PathBuf| {
            let copy =
                findings.discovery.replacements.iter().find(|it| Path::new(&it.original) == file);
            Some((
                file.file_name()?.to_owned(),
                copy.map_or(file.clone(), |it| it.copy.clone().into()),
            ))
        };
        Store { tool, settings: files.into_iter().filter_map(link).collect(), cache }
    };
    TOOLS.iter().filter(|it| used.contains(&it.name)).map(store).collect()
}
