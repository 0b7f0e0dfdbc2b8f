//! A resolved policy, spelled out for people.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::credentials::{Credential, SecretSource};
use crate::expand::OWN;
use crate::keys::{Key, Role, Tier};
use crate::pattern::Matcher;
use crate::rules::{List, Resolved, Rule, RuleRef};
use crate::target::Target;
use crate::text::printable;

/// One rule, and the plain patterns that it stands for.
#[derive(Clone, Debug, Serialize)]
pub struct ListedRule {
    pub key: Key,
    #[serde(flatten)]
    pub rule: RuleRef,
    pub resolved: Vec<String>,
    /// Where a variable got this value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// It stands under `private.program`, and its key says nothing.
    #[serde(rename = "program", skip_serializing_if = "std::ops::Not::not")]
    pub is_program: bool,
}

impl ListedRule {
    fn key_name(&self) -> &'static str {
        if self.is_program { "program" } else { self.key.name() }
    }
}

impl List {
    fn listed(&self) -> impl Iterator<Item = ListedRule> {
        let rules = self.rules.iter().map(|rule| self.spell(rule, ""));
        rules.chain(self.own_exceptions().map(|rule| self.spell(rule, "!")))
    }

    fn listed_as_except(&self) -> impl Iterator<Item = ListedRule> {
        self.exceptions.iter().map(|rule| {
            let mut listed = self.spell(rule, "");
            listed.rule.tier = "except".into();
            listed
        })
    }

    fn spell(&self, rule: &Rule, mark: &str) -> ListedRule {
        let mark = [mark, if rule.is_own { OWN } else { "" }].concat();
        let spell = |matcher: &Matcher| format!("{mark}{}", matcher.spell(self.key));
        let mut resolved: Vec<_> = rule.any.iter().map(spell).collect();
        resolved.dedup();
        ListedRule {
            key: self.key,
            rule: self.cite(rule),
            resolved,
            origin: rule.origin.clone(),
            is_program: self.role == Role::Program,
        }
    }
}

impl Resolved {
    /// Every rule, those of extended policies first.
    pub fn rules(&self) -> impl Iterator<Item = ListedRule> {
        let excepts = self.excepts.iter().flat_map(List::listed_as_except);
        self.written_lists().flat_map(List::listed).chain(excepts)
    }

    /// Each list of `[private]` once.
    fn written_lists(&self) -> impl Iterator<Item = &List> {
        let aside = self.aside.iter().filter(|list| list.role != Role::Private);
        self.lists.iter().chain(aside).chain(&self.reviewed).chain(&self.recorded)
    }

    pub fn rule_count(&self) -> usize {
        let lists = self.written_lists().chain(&self.excepts);
        let rules: usize = lists.map(|list| list.rules.len() + list.own_exceptions().count()).sum();
        rules + self.env.drop.len() + self.env.keep.len()
    }

    /// Where the rule behind a verdict on `target` got its pattern, if from a variable.
    pub fn origin(&self, cited: &RuleRef, target: &Target) -> Option<&str> {
        let lists = self.lists.iter().chain(&self.aside).filter(|list| list.file == cited.file);
        let mut rules = lists
            .flat_map(|list| &list.rules)
            .filter(|it| (it.line, &it.pattern) == (cited.line, &cited.pattern));
        rules.find(|rule| rule.any.iter().any(|it| it.covers(target, false)))?.origin.as_deref()
    }

    /// Each subagent type, and its policy.
    pub fn subagents(&self) -> impl Iterator<Item = (&str, &Resolved)> {
        self.subagents.iter().map(|(kind, policy)| (kind.as_str(), policy))
    }
}

/// The effective policy in the syntax of a policy file, with each pattern's origin.
impl fmt::Display for Resolved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &str| toml::Value::from(printable(text));
        writeln!(f, "# {} ({})", self.name, self.hash)?;
        writeln!(f, "# Each `!` pattern acts only on the patterns from its own file.")?;
        writeln!(f, "version = 1\nmode = \"{}\"", if self.audit { "audit" } else { "enforce" })?;
        let rules = Vec::from_iter(self.rules());
        let line = |f: &mut fmt::Formatter,
                    pattern: &str,
                    file: &str,
                    line: u32,
                    origin: Option<&String>| {
            let origin = origin.map(|it| format!(", {it}")).unwrap_or_default();
            writeln!(
                f,
                "    {:<55} # {}",
                format!("{},", quoted(pattern)),
                printable(&format!("{file}:{line}{origin}"))
            )
        };
        for table in Tier::ALL
            .map(Tier::name)
            .into_iter()
            .chain(["review", "private", "quiet", "record", "except"])
        {
            let rules = || rules.iter().filter(|listed| listed.rule.tier == table);
            let keys = BTreeSet::from_iter(rules().map(|listed| (listed.key, listed.key_name())));
            if !keys.is_empty() {
                writeln!(f, "\n[{table}]")?;
            }
            for (_, key) in keys {
                writeln!(f, "{key} = [")?;
                for ListedRule { rule, resolved, origin, .. } in
                    rules().filter(|it| it.key_name() == key)
                {
                    resolved
                        .iter()
                        .try_for_each(|it| line(f, it, &rule.file, rule.line, origin.as_ref()))?;
                }
                writeln!(f, "]")?;
            }
        }
        if !self.env.is_empty() {
            writeln!(f, "\n[env]")?;
            for (key, rules) in [("drop", &self.env.drop), ("keep", &self.env.keep)] {
                writeln!(f, "{key} = [")?;
                rules.iter().try_for_each(|it| line(f, &it.pattern, &it.file, it.line, None))?;
                writeln!(f, "]")?;
            }
        }
        for Credential { variable, from, sites, is_private, files, .. } in &self.credentials {
            writeln!(f, "\n[credentials.{variable}] # {}", printable(&files.join(", ")))?;
            match from {
                SecretSource::Variable => {}
                SecretSource::Command(it) => {
                    writeln!(f, "from = {}", quoted(&format!("command:{it}")))?
                }
                SecretSource::File(it) => {
                    writeln!(f, "from = {}", quoted(&format!("file:{}", it.display())))?
                }
            }
            let hosts = toml::Value::from(Vec::from_iter(sites.iter().map(ToString::to_string)));
            writeln!(f, "hosts = {hosts}\nprivate = {is_private}")?;
        }
        writeln!(f, "\n[default]")?;
        for (key, tier) in Key::WITH_DEFAULT.into_iter().zip(self.defaults) {
            writeln!(f, "{} = \"{}\"", key.name(), tier.name())?;
        }
        if !self.subagents.is_empty() {
            writeln!(f, "\n[subagents]")?;
        }
        self.subagents().try_for_each(|(kind, policy)| {
            writeln!(f, "{} = {}", quoted(kind), quoted(&policy.name))
        })
    }
}
