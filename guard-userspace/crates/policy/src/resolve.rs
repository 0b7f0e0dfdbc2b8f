//! From a parsed policy to a resolved one: variables, braces and symlinks.

use std::collections::{BTreeMap, HashMap};
use std::mem::discriminant;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use guard_common::verdict::{Op, Verdict};

use super::context::Context;
use super::digest::{Json, Memo};
use super::error::Error;
use super::limits::{MAX_EXPANDED_BYTES, MAX_PATTERNS};
use super::load::{Parsed, Unit};
use super::pattern::{Matcher, Variables};
use super::rules::{List, Resolved, Rule, Tier};
use super::symlinks::Symlinks;
use super::target::Target;

/// Counts a policy's patterns against the limits.
#[derive(Default)]
pub(super) struct Allowance {
    patterns: usize,
    bytes: usize,
}

impl Allowance {
    pub fn spend(&mut self, matchers: &[Matcher]) -> Result<(), Error> {
        self.patterns += matchers.len().max(1);
        self.bytes += matchers.iter().map(Matcher::size).sum::<usize>();
        if self.patterns > MAX_PATTERNS || self.bytes > MAX_EXPANDED_BYTES {
            let megabytes = MAX_EXPANDED_BYTES >> 20;
            return Err(Error::new(format!(
                "the policy is too large: the limit is {MAX_PATTERNS} patterns, {megabytes} MiB in all"
            )));
        }
        Ok(())
    }
}

/// The lists of one file, with variables and braces expanded.
pub(super) fn expand(
    unit: &Unit,
    variables: Variables<'_>,
    allowance: &mut Allowance,
) -> Result<Vec<List>, Error> {
    let Unit { source, document } = unit;
    let mut lists = Vec::new();
    for &(tier, key, ref texts) in &document.lists {
        let file = source.label.clone();
        let mut list = List { tier, key, file, rules: Vec::new(), exceptions: Vec::new() };
        let mut exception_spans = Vec::new();
        for text in texts {
            let exception = text.value.strip_prefix('!');
            let any = Matcher::parse(key, exception.unwrap_or(&text.value), variables)
                .and_then(|any| allowance.spend(&any).map(|()| any))
                .map_err(|error| error.at(source.place(&text.span)))?;
            if any.contains(&Matcher::Own) && (tier != Tier::Allow || exception.is_some()) {
                let error = Error::new("`self` can only be allowed")
                    .help("name the ports or sockets instead, as in \"localhost:8080\"");
                return Err(error.at(source.place(&text.span)));
            }
            let line = source.line(text.span.start);
            let rule = Arc::new(Rule { pattern: text.value.clone(), line, any, unfollowed: None });
            if exception.is_some() {
                list.exceptions.push(rule);
                exception_spans.push(&text.span);
            } else {
                list.rules.push(rule);
            }
        }
        // Only with placeholders does every variable have a value.
        if let (Variables::Placeholders, Some(index)) = (variables, idle_exception(&list)) {
            let error = Error::new("this exception has no rule to take anything out of")
                .help("`!` acts on rules of its kind in the same list and file; or use [deny]");
            return Err(error.at(source.place(exception_spans[index])));
        }
        lists.push(list);
    }
    Ok(lists)
}

fn idle_exception(list: &List) -> Option<usize> {
    let kinds: std::collections::HashSet<_> = list.matchers().map(discriminant).collect();
    let acts = |rule: &Rule| rule.any.iter().any(|matcher| kinds.contains(&discriminant(matcher)));
    list.exceptions.iter().position(|rule| !acts(rule))
}

impl Parsed {
    /// Fills in the variables and resolves symlinks. It needs only lstat(2) and readlink(2).
    pub fn resolve(&self, context: &Context) -> Result<Resolved, Error> {
        self.resolve_through(context, &mut Symlinks::default())
    }

    /// All that this learns of the filesystem comes from `symlinks`.
    pub(super) fn resolve_through(
        &self,
        context: &Context,
        symlinks: &mut Symlinks,
    ) -> Result<Resolved, Error> {
        let resolved = self.resolve_with(context, symlinks, &mut Allowance::default())?;
        resolved.validate()?;
        Ok(resolved)
    }

    fn resolve_with(
        &self,
        context: &Context,
        symlinks: &mut Symlinks,
        allowance: &mut Allowance,
    ) -> Result<Resolved, Error> {
        let mut lists = Vec::new();
        for unit in &self.units {
            lists.extend(expand(unit, Variables::Of(context), allowance)?);
        }
        let mut policy = Resolved {
            name: self.name().to_owned(),
            hash: self.hash().to_owned(),
            files: self.files().to_vec(),
            audit: self.settings.audit.unwrap_or(false),
            defaults: self.settings.defaults.map(|tier| tier.unwrap_or(Tier::Deny)),
            lists,
            subagents: BTreeMap::new(),
            digest: Memo::default(),
            json: Json::default(),
        };
        follow_symlinks(&mut policy, symlinks)?;
        for (kind, parsed) in &self.subagents {
            let resolved = parsed.resolve_with(context, symlinks, allowance)?;
            policy.subagents.insert(kind.clone(), resolved);
        }
        Ok(policy)
    }
}

/// Gives each rule the names that its symlinks lead to.
///
/// A rule that widens access must not follow a link that the agent could have planted in an earlier
/// run. Where the agent can write depends on links too, so that is judged with all of them followed.
/// A rule that narrows access must not miss a link, so a path that can't be looked at is an error.
fn follow_symlinks(policy: &mut Resolved, symlinks: &mut Symlinks) -> Result<(), Error> {
    let mut widest = policy.clone();
    for list in &mut widest.lists {
        for rule in list.rules.iter_mut().chain(&mut list.exceptions) {
            add_names(rule, symlinks, |_| true);
        }
    }
    let mut trusted = HashMap::<PathBuf, bool>::new();
    let mut is_trusted = |link: &Path| {
        *trusted.entry(link.to_owned()).or_insert_with(|| {
            widest.decide(Op::Write, &Target::file(link)).verdict != Some(Verdict::Allow)
        })
    };
    for list in &mut policy.lists {
        let (widening, narrowing) = match list.tier {
            Tier::Allow => (&mut list.rules, &mut list.exceptions),
            Tier::Ask | Tier::Deny => (&mut list.exceptions, &mut list.rules),
        };
        for rule in widening {
            add_names(rule, symlinks, &mut is_trusted);
        }
        for rule in narrowing {
            if let Some((path, cause)) = add_names(rule, symlinks, |_| true) {
                let (pattern, file, line, path) =
                    (&rule.pattern, &list.file, rule.line, path.display());
                return Err(Error::new(format!("can't tell whether {path} is a symlink: {cause}"))
                    .help(format!("\"{pattern}\" at {file}:{line} must hold wherever it leads")));
            }
        }
    }
    Ok(())
}

/// Returns a place at which a link may have been missed, if there is one.
fn add_names(
    rule: &mut Arc<Rule>,
    symlinks: &mut Symlinks,
    mut follows: impl FnMut(&Path) -> bool,
) -> Option<(PathBuf, std::io::Error)> {
    let mut unknown = None;
    for index in 0..rule.any.len() {
        let Matcher::Path(glob) = &rule.any[index] else { continue };
        let mut aliases = Vec::new();
        let route = symlinks.walk(&glob.literal_part());
        unknown = unknown.or(route.unknown);
        for hop in route.hops {
            if !follows(&hop.link) {
                Arc::make_mut(rule).unfollowed = Some(hop.link.display().to_string());
                break;
            }
            aliases.extend(hop.path.map(|path| Matcher::Path(glob.with_literal_part(&path))));
        }
        for alias in aliases {
            if !rule.any.contains(&alias) {
                Arc::make_mut(rule).any.push(alias);
            }
        }
    }
    unknown
}
