//! From one file's lists to patterns, with variables and braces expanded.

use std::mem::discriminant;
use std::path::Path;
use std::sync::Arc;

use crate::context::Context;
use crate::discovery::env_names;
use crate::document::{Text, Unit};
use crate::error::Error;
use crate::keys::{Key, Role, Tier};
use crate::pattern::{ListVariable, Matcher, Variables, names_of};
use crate::quota::Quota;
use crate::rules::{Derived, List, Rule};
use crate::substitute::{Substitution, Variant};

/// Before a path: only what the user's agents made there.
pub(crate) const OWN: &str = "own:";

/// Turns the patterns of one file into rules.
pub(crate) struct Expansion<'a> {
    pub unit: &'a Unit,
    pub substitution: Substitution<'a>,
    pub quota: &'a mut Quota,
}

impl Expansion<'_> {
    /// The file's lists, with variables and braces expanded.
    pub fn lists(&mut self) -> Result<Vec<List>, Error> {
        let document = &self.unit.document;
        let mut lists = Vec::new();
        for (tier, key, texts) in &document.lists {
            lists.push(self.list(Role::Rule, *tier, *key, texts)?);
        }
        // The agent is never to see what the gateway adds for it.
        let files = Vec::from_iter(document.credentials.iter().filter_map(|it| it.source("file:")));
        if !files.is_empty() {
            lists.push(self.list(Role::Rule, Tier::Deny, Key::Read, &files)?);
        }
        for (role, key, texts) in &document.roles {
            let tier = match role {
                Role::Record | Role::Review => Tier::Deny,
                Role::Caution => Tier::Ask,
                _ => Tier::Allow,
            };
            lists.push(self.list(*role, tier, *key, texts)?);
            if *role == Role::Private {
                lists.push(self.list(*role, Tier::Deny, *key, texts)?);
            }
        }
        Ok(lists)
    }

    fn list(&mut self, role: Role, tier: Tier, key: Key, texts: &[Text]) -> Result<List, Error> {
        let source = &self.unit.source;
        let mut list = List { role, ..List::new(tier, key, source.label.clone()) };
        let mut exception_spans = Vec::new();
        for text in texts {
            let is_exception = text.value.starts_with('!');
            let rules = self.rules(key, text, (tier == Tier::Allow) != is_exception)?;
            let may_be_own = (role, tier, is_exception) == (Role::Rule, Tier::Allow, false);
            if !may_be_own && rules.iter().any(|rule| rule.any.contains(&Matcher::Own)) {
                let error = Error::new("`self` can only be allowed")
                    .help("name the ports or sockets instead, as in \"localhost:8080\"");
                return Err(error.at(source.place(&text.span)));
            }
            if rules.iter().any(|rule| rule.is_own) && !list.takes_own(is_exception) {
                return Err(misplaced_own().at(source.place(&text.span)));
            }
            let mut matchers = rules.iter().flat_map(|rule| &rule.any);
            if (tier == Tier::Ask || role != Role::Rule)
                && matchers.any(|it| matches!(it, Matcher::Facility(_) | Matcher::Ports(_)))
            {
                let error = Error::new(
                    "`listen`, `ipc`, `keyring` and `containers` can only be allowed or denied",
                );
                return Err(error.at(source.place(&text.span)));
            }
            if is_exception {
                exception_spans.extend(rules.iter().map(|_| &text.span));
                list.exceptions.extend(rules);
            } else {
                list.rules.extend(rules);
            }
        }
        // Only with placeholders does every variable have a value. One for a host has none even so.
        let is_open = (key == Key::Connect || key.is_for_gateway())
            && texts.iter().any(|it| env_names(&it.value).next().is_some());
        if matches!(self.substitution.variables, Variables::Placeholders)
            && let Some(index) = idle_exception(&list).filter(|_| !is_open)
        {
            let error = Error::new("this exception has no rule to take anything out of")
                .help("`!` acts on rules of its kind in the same list and file; or use [deny], or [except]");
            return Err(error.at(source.place(exception_spans[index])));
        }
        Ok(list)
    }

    /// The file's `[except]`: for each key, a deny list that has only exceptions.
    pub fn excepts(&mut self) -> Result<Vec<List>, Error> {
        let Unit { source, document, .. } = self.unit;
        let mut lists = Vec::new();
        for (key, texts) in &document.excepts {
            let mut list = List::new(Tier::Deny, *key, source.label.clone());
            for text in texts {
                let error = match text.value.as_str() {
                    "self" if *key == Key::Connect => Error::new("`self` can only be allowed"),
                    value if value.starts_with('!') => Error::new("[except] takes no `!`")
                        .help("each of its patterns is an exception already"),
                    value if key.is_for_files() && value.starts_with(OWN) => misplaced_own(),
                    _ => {
                        list.exceptions.extend(self.rules(*key, text, true)?);
                        continue;
                    }
                };
                return Err(error.at(source.place(&text.span)));
            }
            lists.push(list);
        }
        Ok(lists)
    }

    /// A rule for all that the pattern says by itself, and one for each value that has an origin.
    fn rules(&mut self, key: Key, text: &Text, widens: bool) -> Result<Vec<Arc<Rule>>, Error> {
        let source = &self.unit.source;
        let pattern = text.value.strip_prefix('!').unwrap_or(&text.value);
        let is_own = key.is_for_files() && pattern.starts_with(OWN);
        let pattern = if is_own { &pattern[OWN.len()..] } else { pattern };
        let (mark, place) =
            (&text.value[..text.value.len() - pattern.len()], || source.place(&text.span));
        let written = Rule {
            is_own,
            ..Rule::new(text.value.clone(), source.line(text.span.start), Vec::new())
        };
        let (mut own, mut rules) = (written.clone(), Vec::new());
        let variants =
            self.substitution.variants(key, pattern, widens).map_err(|it| it.at(place()))?;
        for variant in variants {
            let any = match Matcher::parse(key, &variant.text, self.substitution.variables) {
                // `check` says that such a rule stands for nothing.
                Err(_) if widens && variant.derived.is_some() && !self.is_check() => continue,
                Err(error) if error.needs_workspace() && self.substitution.audits => continue,
                any => any.map_err(|error| error.at(place()))?,
            };
            self.quota.spend(&any).map_err(|error| error.at(place()))?;
            let Variant { text, origin, derived, list } = variant;
            let is_above = list == Some(ListVariable::WorkspaceParents) && !text.ends_with("/.");
            if origin.is_none() {
                own.any.extend(any);
                own.derived = is_above.then_some(Derived::Above);
                continue;
            }
            let pattern =
                if list.is_some() { [mark, &text].concat() } else { written.pattern.clone() };
            rules.push(Rule { pattern, any, origin, derived, ..written.clone() }.into());
        }
        if !own.any.is_empty() || rules.is_empty() {
            rules.insert(0, own.into());
        }
        Ok(rules)
    }

    fn is_check(&self) -> bool {
        matches!(self.substitution.variables, Variables::Placeholders)
    }
}

fn misplaced_own() -> Error {
    Error::new(
        "`own:` stands only before a path under [allow], or after a `!` under [deny] or [ask]",
    )
}

fn idle_exception(list: &List) -> Option<usize> {
    let kinds: std::collections::HashSet<_> = list.matchers().map(discriminant).collect();
    let acts = |rule: &Rule| rule.any.iter().any(|matcher| kinds.contains(&discriminant(matcher)));
    list.exceptions.iter().position(|rule| !acts(rule))
}

/// Whether a file's `workspaces` take in `directory`. With `below`, what lies in a match counts too.
pub(crate) fn covers(
    unit: &Unit,
    list: &[Text],
    home: &Path,
    directory: &Path,
    below: bool,
) -> Result<bool, Error> {
    let context = Context { home: home.to_owned(), ..Context::default() };
    let (mut listed, mut excepted) = (false, false);
    for text in list {
        let exception = text.value.strip_prefix('!');
        let any = match text.value.contains("${") {
            true => Err(Error::new("`workspaces` takes no variable but `~`")),
            false => {
                Matcher::parse(Key::Read, exception.unwrap_or(&text.value), Variables::Of(&context))
            }
        };
        let any = any.map_err(|error| error.at(unit.source.place(&text.span)))?;
        let exactly = !below && exception.is_none();
        let matches = |matcher: &Matcher| matches!(matcher, Matcher::Path(glob) if glob.matches(&names_of(directory), true, exactly));
        *if exception.is_some() { &mut excepted } else { &mut listed } |= any.iter().any(matches);
    }
    Ok(listed && !excepted)
}

/// Checks the syntax of a file's `workspaces`.
pub(crate) fn check_workspaces(unit: &Unit) -> Result<(), Error> {
    let (list, anywhere) = (unit.document.workspaces.as_deref(), Path::new("/home"));
    covers(unit, list.unwrap_or_default(), anywhere, anywhere, false).map(drop)
}
