//! From a parsed policy to a resolved one: variables, braces and symlinks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::context::Context;
use crate::credential_text;
use crate::digest::{Json, Memo};
use crate::env::EnvRules;
use crate::error::Error;
use crate::expand::Expansion;
use crate::keys::{Role, Tier};
use crate::launch::LaunchCheck;
use crate::notices::{allowed_proxies, likely_mistakes};
use crate::parsed::Parsed;
use crate::pattern::{Matcher, Variables};
use crate::presets::preset_of_label;
use crate::quota::Quota;
use crate::rules::{Derived, List, Resolved, Rule};
use crate::substitute::Substitution;
use crate::system::{Symlinks, System};
use crate::vetting::Vetter;

impl Parsed {
    /// Fills in the variables and resolves symlinks. It needs only lstat(2) and readlink(2).
    pub fn resolve(&self, context: &Context, system: &dyn System) -> Result<Resolved, Error> {
        self.resolve_through(context, &mut Symlinks::new(system))
    }

    /// As [`Self::resolve`]. Afterwards `symlinks` knows the paths on which the result depends.
    pub fn resolve_through(
        &self,
        context: &Context,
        symlinks: &mut Symlinks,
    ) -> Result<Resolved, Error> {
        let (variables, discovery, system) =
            (Variables::Of(context), &*self.discovery, symlinks.system);
        let (is_ceiling, audits) =
            (self.is_ceiling, self.audits() || !self.is_ceiling && discovery.audits);
        let substitution = Substitution { variables, discovery, system, is_ceiling, audits };
        let mut resolved =
            self.resolve_with(context, substitution, symlinks, &mut Quota::default())?;
        let launch = LaunchCheck { policy: &resolved, discovery, context, system };
        if !self.is_ceiling && self.extends_preset("read-only-base") {
            launch.check_blockers()?;
        }
        resolved.replacement_env = launch.replacement_env();
        resolved.notices.extend(allowed_proxies(&resolved, discovery));
        resolved.validate()?;
        Ok(resolved)
    }

    fn resolve_with(
        &self,
        context: &Context,
        substitution: Substitution,
        symlinks: &mut Symlinks,
        quota: &mut Quota,
    ) -> Result<Resolved, Error> {
        let (mut by_unit, mut excepts, mut env) = (Vec::new(), Vec::new(), EnvRules::default());
        let (mut recorded, mut credentials) = (Vec::new(), Vec::new());
        for unit in &self.units {
            let mut lists = Expansion { unit, substitution, quota }.lists()?;
            recorded.extend(lists.extract_if(.., |list| list.role == Role::Record));
            by_unit.push(lists);
            env.add(unit)?;
            credential_text::add(&mut credentials, unit, substitution)?;
        }
        if self.is_ceiling {
            env.leave_secrets_to_agents();
        }
        // Whoever keeps a harness's key for its commands means them to have it.
        credentials.retain(|it| {
            let is_presets = it.files.iter().all(|file| preset_of_label(file).is_some());
            !(it.is_private && is_presets && env.keeps_for_commands(&it.variable))
        });
        for (unit, bases) in self.units.iter().zip(&self.bases) {
            for except in (Expansion { unit, substitution, quota }).excepts()? {
                for &base in bases {
                    take_out(&except, by_unit.get_mut(base).into_iter().flatten(), quota)?;
                }
                excepts.push(except);
            }
        }
        // Untrusted files come last.
        let trusted = self.units.iter().zip(&by_unit).take_while(|(unit, _)| !unit.untrusted);
        let trusted_lists =
            trusted.flat_map(|(_, lists)| lists).filter(|it| it.binds_agent()).count();
        let (lists, mut aside): (_, Vec<_>) =
            by_unit.into_iter().flatten().partition(List::binds_agent);
        let reviewed = aside.extract_if(.., |list| list.role == Role::Review).collect();
        let mut policy = Resolved {
            name: self.name().to_owned(),
            hash: self.hash().to_owned(),
            files: self.files().to_vec(),
            audit: self.audits(),
            defaults: self.settings.defaults.map(|tier| tier.unwrap_or(Tier::Deny)),
            lists,
            aside,
            recorded,
            reviewed,
            env,
            credentials,
            replacement_env: Vec::new(),
            notices: Vec::new(),
            excepts,
            subagents: BTreeMap::new(),
            digest: Memo::default(),
            json: Json::default(),
        };
        follow_symlinks(&mut policy, trusted_lists, context, symlinks)?;
        policy.notices.extend(likely_mistakes(&policy));
        for (kind, parsed) in &self.subagents {
            let resolved = parsed.resolve_with(context, substitution, symlinks, quota)?;
            policy.subagents.insert(kind.clone(), resolved);
        }
        Ok(policy)
    }
}

/// Makes the patterns of an `[except]` exceptions of the deny, ask, review and private lists of its key.
fn take_out<'a>(
    except: &List,
    lists: impl Iterator<Item = &'a mut List>,
    quota: &mut Quota,
) -> Result<(), Error> {
    let restricts = |list: &List| list.tier != Tier::Allow || list.role == Role::Private;
    for list in lists.filter(|list| restricts(list) && list.key == except.key) {
        for rule in &except.exceptions {
            quota.spend(&rule.any)?;
            list.exceptions.push(Rule { foreign: true, ..Rule::clone(rule) }.into());
        }
    }
    Ok(())
}

/// Gives each rule the names that its symlinks lead to, and vets what the launch has added.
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
    context: &Context,
    symlinks: &mut Symlinks,
) -> Result<(), Error> {
    let mut widest = policy.clone();
    widest.lists.truncate(trusted_lists);
    for list in &mut widest.lists {
        for rule in list.rules.iter_mut().chain(&mut list.exceptions) {
            add_names(rule, symlinks, |_, _| true);
        }
    }
    let mut vetter = Vetter::new(widest, context);
    let Resolved { lists, aside, recorded, reviewed, excepts, .. } = policy;
    for list in [lists, aside, recorded, reviewed, excepts].into_iter().flatten() {
        let (file, [widening, narrowing]) = (list.file.clone(), list.sides());
        for rule in widening {
            let is_presets = !rule.foreign && preset_of_label(&file).is_some();
            let derived = rule.derived.clone().or(is_presets.then_some(Derived::Preset));
            add_names(rule, symlinks, |way, links| vetter.follows(way, derived.as_ref(), links));
        }
        for rule in narrowing {
            if let Some((path, cause)) = add_names(rule, symlinks, |_, _| true) {
                let (pattern, line, path) = (&rule.pattern, rule.line, path.display());
                return Err(Error::new(format!("can't tell whether {path} is a symlink: {cause}"))
                    .help(format!("\"{pattern}\" at {file}:{line} must hold wherever it leads")));
            }
        }
        policy.notices.extend(vetter.vet(list, symlinks));
    }
    policy.credentials.iter_mut().for_each(|it| vetter.vet_credential(it, symlinks));
    Ok(())
}

/// Returns a place at which a link may have been missed, if there is one.
fn add_names(
    rule: &mut Arc<Rule>,
    symlinks: &mut Symlinks,
    mut follows: impl FnMut((&Path, &Path), &mut Symlinks) -> bool,
) -> Option<(PathBuf, std::io::Error)> {
    let mut unknown = None;
    for index in 0..rule.any.len() {
        let Matcher::Path(glob) = &rule.any[index] else { continue };
        let mut aliases = Vec::new();
        let start = glob.literal_part();
        let route = symlinks.walk(&start);
        unknown = unknown.or(route.unknown);
        for hop in route.hops {
            if !follows((&hop.link, &start), symlinks) {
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
