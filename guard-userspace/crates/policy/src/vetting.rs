//! Which symlinks, variables and settings may widen a policy.
//!
//! An agent must not be able to plant the cause of a later grant. And a variable is set for many
//! reasons, so no value may open the home directory or move a deny off a secret.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use guard_common::verdict::{Op, Verdict};

use crate::boundary::{Boundary, LAUNCHES};
use crate::context::Context;
use crate::credentials::Credential;
use crate::keys::{Key, Role, Tier};
use crate::pattern::{Matcher, Name, names_of};
use crate::personal::SHARED;
use crate::presets::preset_of_label;
use crate::rules::{Derived, List, Resolved, Rule, Warning};
use crate::system::Symlinks;
use crate::target::Target;

/// Starts the notice for a rule that was vetted and dropped.
pub(crate) const LEFT_OUT: &str = "left out";

pub(crate) struct Vetter<'a> {
    /// The policy with every link followed and nothing vetted.
    widest: Resolved,
    context: &'a Context,
    writable: HashMap<PathBuf, Option<Verdict>>,
    ways_out: OnceCell<Boundary>,
}

/// Whether the pattern covers files of any name in `directory`.
fn opens(matcher: &Matcher, directory: &Path, grants: bool) -> bool {
    let Matcher::Path(glob) = matcher else { return false };
    let mut names = names_of(directory);
    names.push(b"q7q");
    glob.matches(&names, false, grants)
}

impl<'a> Vetter<'a> {
    pub fn new(widest: Resolved, context: &'a Context) -> Self {
        Self { widest, context, writable: HashMap::new(), ways_out: OnceCell::new() }
    }

    fn write_verdict(&mut self, path: &Path) -> Option<Verdict> {
        let decide = || self.widest.decide(Op::Write, &Target::file(path)).verdict;
        *self.writable.entry(path.to_owned()).or_insert_with(decide)
    }

    /// Whether an agent may have made or changed `path`, which the path `start` leads to.
    fn is_suspect(&self, path: &Path, start: &Path, symlinks: &mut Symlinks) -> bool {
        let mut is_exposed = |path| symlinks.system.is_exposed(path, self.context, symlinks);
        // The home's settings are protected in every run, also where they lead into a repository of
        // dotfiles. What a variable names is protected only in the runs that have that variable.
        let is_protected = || {
            let rule = self.widest.decide(Op::Write, &Target::file(path)).rule;
            rule.is_some_and(|it| it.tier == "deny")
        };
        is_exposed(path) && (is_exposed(start) || !is_protected())
    }

    /// Whether a rule that widens access follows this link, on its way from the path `start`.
    pub fn follows(
        &mut self,
        (link, start): (&Path, &Path),
        derived: Option<&Derived>,
        symlinks: &mut Symlinks,
    ) -> bool {
        let is_suspect = match derived {
            None => false,
            Some(Derived::Above) => true,
            Some(Derived::Variable) => symlinks.system.is_exposed(link, self.context, symlinks),
            Some(Derived::Preset | Derived::Found(_)) => self.is_suspect(link, start, symlinks),
        };
        !is_suspect && self.write_verdict(link) != Some(Verdict::Allow)
    }

    /// Takes from a list what the launch may not add, and says what that was.
    pub fn vet(&mut self, list: &mut List, symlinks: &mut Symlinks) -> Vec<Warning> {
        let widening = if list.tier == Tier::Allow { &list.rules } else { &list.exceptions };
        let objections =
            Vec::from_iter(widening.iter().map(|rule| self.objection(list, rule, symlinks)));
        let said = widening.iter().zip(&objections).filter(|(rule, _)| !rule.foreign);
        let warnings = Vec::from_iter(said.filter_map(|(rule, why)| {
            let message = format!("{LEFT_OUT} ({}): {}", rule.origin.as_ref()?, why.as_ref()?);
            Some(Warning { message, rule: Some(list.cite(rule)) })
        }));
        let ([widening, narrowing], mut objections) = (list.sides(), objections.iter());
        widening.retain(|_| objections.next().is_some_and(Option::is_none));
        for rule in widening.iter_mut().chain(narrowing).filter(|rule| rule.derived.is_some()) {
            Arc::make_mut(rule).derived = None;
        }
        warnings
    }

    /// A secret goes to no host that an agent may have named.
    pub fn vet_credential(&mut self, credential: &mut Credential, symlinks: &mut Symlinks) {
        let sites = credential.unvetted.drain(..);
        let sites = sites.filter(|(_, sources)| self.planted(sources, &[], symlinks).is_none());
        credential.sites.extend(sites.map(|(site, _)| site));
    }

    /// Says so if an agent can write one of the files that led to these patterns.
    fn planted(
        &mut self,
        sources: &[String],
        patterns: &[Matcher],
        symlinks: &mut Symlinks,
    ) -> Option<String> {
        let home = &self.context.home;
        sources.iter().find_map(|source| {
            let route = symlinks.walk(source.as_ref());
            // A link leads to the file, whatever that holds.
            let is_link = patterns.iter().any(|it| it.covers(&Target::file(&route.real), true));
            let real = (!is_link || route.hops.is_empty()).then_some(route.real);
            let links = Vec::from_iter(route.hops.into_iter().map(|hop| hop.link));
            // Discovery protects the files that it reads, and the links to them, in every run.
            let start = if real.is_some() { home.as_path() } else { source.as_ref() };
            let name = links.into_iter().chain(real).find(|name| {
                self.write_verdict(name) != Some(Verdict::Deny)
                    || self.is_suspect(name, start, symlinks)
            })?;
            Some(format!("an agent can write {}, which names it", name.display()))
        })
    }

    fn objection(&mut self, list: &List, rule: &Rule, symlinks: &mut Symlinks) -> Option<String> {
        let derived = rule.derived.as_ref()?;
        let grants = list.tier == Tier::Allow;
        let opened = |directory: &Path| rule.any.iter().any(|it| opens(it, directory, grants));
        let home = &self.context.home;
        let shared = SHARED
            .iter()
            .map(|it| home.join(it))
            .chain(home.ancestors().skip(1).map(PathBuf::from));
        if let Some(directory) = shared.into_iter().find(|it| opened(it)) {
            return Some(format!("it would open all of {}", directory.display()));
        }
        match derived {
            Derived::Found(sources) => self.planted(sources, &rule.any, symlinks),
            // In a person's own rule, a variable means what they say.
            Derived::Variable if preset_of_label(&list.file).is_none() => None,
            Derived::Variable if grants => {
                let ways_out = self.ways_out.get_or_init(|| Boundary::of_context(self.context));
                // A preset may grant an agent's socket, but none that starts processes.
                let key = if list.key == Key::Connect { Key::Read } else { list.key };
                let why = rule.any.iter().find_map(|it| {
                    ways_out
                        .met_by(key, it)
                        .filter(|why| list.key != Key::Connect || *why == LAUNCHES)
                })?;
                Some(why.to_owned())
            }
            Derived::Variable if rule.foreign || list.role == Role::Private => None,
            Derived::Variable => {
                let is_placed = |it: &&Matcher| matches!(it, Matcher::Path(glob) if glob.names.first() != Some(&Name::AnyDepth));
                let meets = |denied: &Matcher| rule.any.iter().any(|it| it.meets(denied));
                let mut projects =
                    self.context.workspace.as_deref().into_iter().chain(self.context.repository());
                (projects.any(opened) || list.matchers().filter(is_placed).any(meets))
                    .then(|| "it would take a deny off a secret".to_owned())
            }
            Derived::Above | Derived::Preset => None,
        }
    }
}
