//! From a parsed policy to a resolved one: variables, braces and symlinks.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use guard_common::verdict::{Op, Verdict};

use super::allowance::Allowance;
use super::context::Context;
use super::digest::{Json, Memo};
use super::error::Error;
use super::expand::expand;
use super::load::Parsed;
use super::pattern::{Matcher, Variables};
use super::rules::{Resolved, Rule, Tier};
use super::symlinks::Symlinks;
use super::target::Target;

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
