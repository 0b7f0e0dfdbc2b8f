//! From a parsed policy to a resolved one: variables, braces and symlinks.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use guard_common::verdict::{Op, Verdict};

use super::allowance::Allowance;
use super::context::Context;
use super::digest::{Json, Memo};
use super::error::Error;
use super::expand::{expand, expand_excepts};
use super::parsed::Parsed;
use super::pattern::{Matcher, Variables};
use super::rules::{List, Resolved, Rule, Tier};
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
        let (mut by_unit, mut excepts) = (Vec::new(), Vec::new());
        for unit in &self.units {
            by_unit.push(expand(unit, Variables::Of(context), allowance)?);
        }
        for (unit, bases) in self.units.iter().zip(&self.bases) {
            for except in expand_excepts(unit, Variables::Of(context), allowance)? {
                for &base in bases {
                    take_out(&except, by_unit.get_mut(base).into_iter().flatten(), allowance)?;
                }
                excepts.push(except);
            }
        }
        // Untrusted files come last.
        let trusted = self.units.iter().zip(&by_unit).take_while(|(unit, _)| !unit.untrusted);
        let trusted_lists = trusted.map(|(_, lists)| lists.len()).sum();
        let mut policy = Resolved {
            name: self.name().to_owned(),
            hash: self.hash().to_owned(),
            files: self.files().to_vec(),
            audit: self.settings.audit.unwrap_or(false),
            defaults: self.settings.defaults.map(|tier| tier.unwrap_or(Tier::Deny)),
            lists: by_unit.into_iter().flatten().collect(),
            excepts,
            subagents: BTreeMap::new(),
            digest: Memo::default(),
            json: Json::default(),
        };
        follow_symlinks(&mut policy, trusted_lists, symlinks)?;
        for (kind, parsed) in &self.subagents {
            let resolved = parsed.resolve_with(context, symlinks, allowance)?;
            policy.subagents.insert(kind.clone(), resolved);
        }
        Ok(policy)
    }
}

/// Makes the patterns of an `[except]` exceptions of the deny and ask lists of its key.
fn take_out<'a>(
    except: &List,
    lists: impl Iterator<Item = &'a mut List>,
    allowance: &mut Allowance,
) -> Result<(), Error> {
    for list in lists.filter(|list| list.tier != Tier::Allow && list.key == except.key) {
        for rule in &except.exceptions {
            allowance.spend(&rule.any)?;
            list.exceptions.push(Rule { foreign: true, ..Rule::clone(rule) }.into());
        }
    }
    Ok(())
}

/// Gives each rule the names that its symlinks lead to.
///
/// A rule that widens access must not follow a link that the agent could have planted in an earlier
/// run. Where the agent can write depends on links too, so that is judged with all of them followed.
/// A rule that narrows access must not miss a link, so a path that can't be looked at is an error.
///
/// Only the first `trusted_lists` can protect a link: a cloned repository could bring both the link
/// and the deny rule.
fn follow_symlinks(
    policy: &mut Resolved,
    trusted_lists: usize,
    symlinks: &mut Symlinks,
) -> Result<(), Error> {
    let mut widest = policy.clone();
    widest.lists.truncate(trusted_lists);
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
    for list in policy.lists.iter_mut().chain(&mut policy.excepts) {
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
