//! Replaces `${env:…}` and the list variables, each of which can make several patterns of one.

use std::path::{Component, Path, PathBuf};

use crate::context::Context;
use crate::discovery::Discovery;
use crate::error::Error;
use crate::keys::Key;
use crate::limits::MAX_ALTERNATIVES;
use crate::pattern::{ListVariable, Matcher, Variables, escape_path, escape_word};
use crate::personal::STORES;
use crate::rules::Derived;
use crate::system::{EmptySystem, System};
use crate::tools::{TOOLS, Tool};

const ENV: &str = "${env:";
/// Each doubles the patterns of a deny rule.
const MAX_ENV_VARIABLES: usize = 8;

/// One of the patterns that a rule stands for. It may still have braces, `~` and other variables.
#[derive(Clone, Debug, Default)]
pub(crate) struct Variant {
    pub text: String,
    /// Where it comes from, unless the rule says it all.
    pub origin: Option<String>,
    pub derived: Option<Derived>,
    /// The list variable that it is a value of.
    pub list: Option<ListVariable>,
}

#[derive(Clone, Copy)]
pub(crate) struct Substitution<'a> {
    pub variables: Variables<'a>,
    pub discovery: &'a Discovery,
    pub system: &'a dyn System,
    /// Nothing of the caller's may widen it.
    pub is_ceiling: bool,
    /// It blocks nothing, so a pattern that lacks its workspace matches nothing and stops no run.
    pub audits: bool,
}

/// The parts of a pattern around its first `${env:NAME:-default}`.
struct Reference<'a> {
    head: &'a str,
    name: &'a str,
    default: Option<&'a str>,
    tail: &'a str,
}

impl<'a> Reference<'a> {
    fn first_in(text: &'a str) -> Result<Option<Self>, Error> {
        let is_escaped =
            |at: usize| text[..at].bytes().rev().take_while(|c| *c == b'\\').count() % 2 == 1;
        let Some(start) = text.match_indices(ENV).map(|(at, _)| at).find(|&at| !is_escaped(at))
        else {
            return Ok(None);
        };
        let mut depth = 0;
        let mut braces =
            text.match_indices(['{', '}']).filter(|&(at, _)| at > start && !is_escaped(at));
        let closes = |&(_, brace): &(usize, &str)| {
            depth += if brace == "{" { 1 } else { -1 };
            depth == 0
        };
        let (end, _) = braces.find(closes).ok_or_else(|| Error::new("`${` is never closed"))?;
        let inside = &text[start + ENV.len()..end];
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(a, b)| (a, Some(b)));
        if name.is_empty() || !name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_') {
            return Err(Error::new(format!("`{name}` is not the name of a variable"))
                .help("write `${env:NAME}` or `${env:NAME:-default}`"));
        }
        Ok(Some(Self { head: &text[..start], name, default, tail: &text[end + 1..] }))
    }

    fn with(&self, text: &str) -> String {
        [self.head, text, self.tail].concat()
    }
}

impl Substitution<'_> {
    fn context(&self) -> Option<&Context> {
        if let Variables::Of(context) = self.variables { Some(context) } else { None }
    }

    /// `widens` is true for an allow rule, and for an exception to any other.
    pub fn variants(&self, key: Key, text: &str, widens: bool) -> Result<Vec<Variant>, Error> {
        if text.matches(ENV).count() > MAX_ENV_VARIABLES {
            return Err(Error::new(format!(
                "a pattern may have {MAX_ENV_VARIABLES} of `${{env:…}}`"
            )));
        }
        let is_path = key.is_for_files();
        let listed = if is_path { self.of_list(text, widens)? } else { None };
        let mut variants = Vec::new();
        for variant in listed.unwrap_or(vec![Variant { text: text.into(), ..Variant::default() }]) {
            self.of_env(key, variant, widens, &mut variants)?;
        }
        Ok(variants)
    }

    /// `None` unless the pattern starts with a list variable.
    fn of_list(&self, text: &str, widens: bool) -> Result<Option<Vec<Variant>>, Error> {
        let Some((inside, rest)) = text.strip_prefix("${").and_then(|it| it.split_once('}')) else {
            return Ok(None);
        };
        let (name, wanted) = inside.split_once(':').map_or((inside, None), |(a, b)| (a, Some(b)));
        let Some(&(_, list)) = ListVariable::NAMES.iter().find(|(known, _)| *known == name) else {
            return Ok(None);
        };
        if let Some(wanted) = wanted.filter(|wanted| Tool::named(wanted).is_none()) {
            let names = Vec::from_iter(TOOLS.iter().map(|tool| tool.name));
            return Err(
                Error::new(format!("no tool is called `{wanted}`")).choose_from(wanted, &names)
            );
        }
        if !rest.is_empty() && !rest.starts_with('/') {
            return Err(Error::new("`~` or a variable must be followed by `/`"));
        }
        let variant = |value: &str, origin, derived| Variant {
            text: [value, rest].concat(),
            origin,
            derived,
            list: Some(list),
        };
        let Some(context) = self.context() else {
            return Ok(Some(vec![variant("/-", None, None)]));
        };
        let is_granted =
            matches!(list, ListVariable::Programs | ListVariable::Settings | ListVariable::Stores);
        let counts = |tool: &Tool| {
            wanted.map_or(!(is_granted && tool.is_on_request()), |it| it == tool.name)
        };

        let mut variants = Vec::new();
        // One wildcard stands for every tool's store. No link can take a store's place.
        let is_every_store = list == ListVariable::Stores && wanted.is_none() && rest.is_empty();
        if is_every_store {
            variants.push(variant(&format!("~/{STORES}/*/{{.,*/**}}"), None, None));
        }
        for tool in TOOLS.iter().filter(|tool| counts(tool) && !is_every_store) {
            // A tool's pattern may need a workspace where the policy doesn't.
            let usable = known(tool, list)
                .filter(|it| context.workspace.is_some() || !it.contains("${workspace"));
            variants
                .extend(usable.map(|it| variant(&it, Some(format!("for {}", tool.name)), None)));
        }
        variants.extend(of_context(list, context).iter().map(|value| variant(value, None, None)));
        for found in
            self.discovery.found.iter().filter(|it| it.list == list && !(widens && self.is_ceiling))
        {
            if found.tool.as_deref().and_then(Tool::named).map_or(wanted.is_none(), counts) {
                let derived = Derived::Found(found.sources.clone());
                variants.push(variant(&found.pattern, Some(found.origin.clone()), Some(derived)));
            }
        }
        Ok(Some(variants))
    }

    fn of_env(
        &self,
        key: Key,
        variant: Variant,
        widens: bool,
        done: &mut Vec<Variant>,
    ) -> Result<(), Error> {
        let Some(reference) = Reference::first_in(&variant.text)? else {
            done.push(variant);
            return Ok(());
        };
        let name = reference.name;
        let mut values = self.values(key, &reference, widens)?;
        let is_unset =
            values.is_empty() && (self.is_ceiling || !self.discovery.env.contains_key(name));
        // A variable that repeats its default adds nothing to what the policy's author wrote.
        let home = self.context().map(|context| escape_path(&context.home)).unwrap_or_default();
        let usual =
            reference.default.map(|it| it.strip_prefix('~').map_or(it.into(), |rest| home + rest));
        let is_usual = values.extract_if(.., |value| Some(&*value) == usual.as_ref()).count() > 0;
        if done.len() + values.len() > 16 * MAX_ALTERNATIVES {
            return Err(Error::new(format!("{name} makes too many patterns of this one")));
        }
        if let Some(default) = reference
            .default
            .filter(|_| is_unset || is_usual || !widens || self.context().is_none())
        {
            self.of_env(
                key,
                Variant { text: reference.with(default), ..variant.clone() },
                widens,
                done,
            )?;
        }
        let source = self.discovery.env_sources.get(name);
        for value in values {
            let origin = Some(format!("from the variable {name}"));
            let next = Variant {
                text: reference.with(&value),
                origin,
                derived: Some(
                    source.map_or(Derived::Variable, |it| Derived::Found(vec![it.clone()])),
                ),
                ..variant.clone()
            };
            self.of_env(key, next, widens, done)?;
        }
        Ok(())
    }

    /// The variable's value as pattern text: none, one, or for a list of paths several.
    fn values(
        &self,
        key: Key,
        &Reference { head, name, .. }: &Reference,
        widens: bool,
    ) -> Result<Vec<String>, Error> {
        let is_words = key == Key::Command || head.starts_with("unix:@");
        let is_url = key.is_for_gateway();
        let is_peer =
            is_url || key == Key::Listen || key == Key::Connect && !head.starts_with("unix:");
        let start = head.trim_start_matches("unix:");
        let starts_path = !is_words
            && !is_peer
            && (start.is_empty() || start.starts_with('{') && start.ends_with(['{', ',']));
        let Some(context) = self.context() else {
            // No one placeholder is both a host and a port.
            return Ok(Vec::from_iter(
                (!is_peer).then(|| if starts_path { "/-" } else { "x" }.into()),
            ));
        };
        let value = match self.discovery.env.get(name) {
            Some(Some(value)) if !(widens && self.is_ceiling) => value,
            Some(None) if !widens => {
                return Err(Error::new(format!("the value of {name} can't be part of a rule"))
                    .help("it looks like a secret, is too long, or isn't UTF-8"));
            }
            _ => return Ok(Vec::new()),
        };
        if is_peer {
            let marks = if is_url { ".:-_[]/@+" } else { ".:-_[]" };
            let is_plain = value.chars().all(|c| c.is_alphanumeric() || marks.contains(c));
            return match (is_plain && !Matcher::WORDS.contains(&&**value), widens) {
                (true, _) => Ok(vec![value.clone()]),
                (false, true) => Ok(Vec::new()),
                (false, false) => Err(Error::new(format!("{name} holds no host or port"))),
            };
        }
        if is_words {
            let is_program = key == Key::Command && matches!(head, "" | "| ");
            let word = value.rsplit('/').next().filter(|_| is_program).unwrap_or(value);
            return Ok(vec![escape_word(word)]);
        }
        if !starts_path {
            return Ok(vec![escape_path(value)]);
        }
        // That is how a tool is told to do without the file.
        if value == "/dev/null" {
            return Ok(Vec::new());
        }
        // KUBECONFIG and GOPATH are lists, and a directory's name may have a colon too.
        let parts = value.split(':').filter(|part| !part.is_empty() && value.contains(':'));
        let paths = std::iter::once(&**value)
            .chain(parts)
            .filter_map(|it| absolute(it, context, widens, self.system));
        Ok(paths.map(escape_path).collect())
    }
}

impl Discovery {
    /// Where one of a tool's patterns points in this environment, up to its first wildcard.
    pub fn paths(&self, pattern: &str, context: &Context) -> Vec<PathBuf> {
        let variables = Variables::Of(context);
        // Only a rule that narrows access looks at the machine.
        let substitution = Substitution {
            variables,
            discovery: self,
            system: &EmptySystem,
            is_ceiling: false,
            audits: false,
        };
        let variants = substitution.variants(Key::Read, pattern, true).unwrap_or_default();
        let matchers =
            variants.iter().flat_map(|it| Matcher::parse(Key::Read, &it.text, variables));
        let path = |matcher| match matcher {
            Matcher::Path(glob) => Some(glob.literal_part()),
            _ => None,
        };
        matchers.flatten().filter_map(path).collect()
    }
}

/// A relative value leads somewhere else from each directory, so it grants nothing.
fn absolute(value: &str, context: &Context, widens: bool, system: &dyn System) -> Option<PathBuf> {
    let path = match Path::new(value).strip_prefix("~") {
        Ok(rest) => context.home.join(rest),
        Err(_) if value.starts_with('/') => value.into(),
        Err(_) => context.workspace.as_ref().filter(|_| !widens)?.join(value),
    };
    if !path.components().any(|it| it == Component::ParentDir) {
        return Some(path.components().collect());
    }
    // A grant must not pass through a link unseen.
    let mut plain = PathBuf::new();
    path.components().for_each(|it| {
        if it == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(it)
        }
    });
    Some(if widens { plain } else { system.real_path(&path) })
}

/// What the data says of a tool.
fn known(tool: &Tool, list: ListVariable) -> impl Iterator<Item = String> {
    let lists: [&[&str]; 2] = match list {
        ListVariable::Programs => [tool.programs, &[]],
        ListVariable::Settings => [tool.settings, tool.sources],
        ListVariable::Secrets => [tool.secrets, &[]],
        ListVariable::Tokens => [tool.tokens, &[]],
        ListVariable::Protected => [tool.sources, &[]],
        ListVariable::ProjectSettings => [tool.project_settings, &[]],
        ListVariable::ProjectOpen => [tool.project_open, &[]],
        _ => [&[], &[]],
    };
    let own = match list {
        ListVariable::Caches => tool.cached_below(tool.cache),
        ListVariable::Stores if !tool.store.is_empty() => {
            Some(format!("~/{STORES}/{}/", tool.name))
        }
        _ => None,
    };
    lists.into_iter().flatten().map(ToString::to_string).chain(own)
}

fn of_context(list: ListVariable, context: &Context) -> Vec<String> {
    match (list, &context.workspace, &context.git_common_dir) {
        (ListVariable::WorkspaceParents, Some(workspace), _) => {
            let text = |path: &Path| escape_path(path).trim_end_matches('/').to_owned();
            workspace.ancestors().skip(1).map(text).collect()
        }
        (ListVariable::GitDirs | ListVariable::Repositories, Some(workspace), common) => {
            let is_apart = |it: &&PathBuf| !it.starts_with(workspace) || !it.ends_with(".git");
            let inside = escape_path(workspace).trim_end_matches('/').to_owned() + "/**/.git";
            let tops = common.iter().filter(is_apart).map(escape_path).chain([inside]);
            let modules = if list == ListVariable::GitDirs { ",/modules/*/**" } else { "" };
            tops.map(|top| format!("{top}{{,/worktrees/*{modules}}}")).collect()
        }
        _ => Vec::new(),
    }
}
