//! A resolved policy, spelled out for people.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::pattern::Matcher;
use super::rules::{Key, List, Resolved, Rule, Tier};
use crate::rules::RuleRef;
use crate::text::printable;

/// One rule, and the plain patterns that it stands for.
#[derive(Clone, Debug, Serialize)]
pub struct ListedRule {
    pub key: Key,
    #[serde(flatten)]
    pub rule: RuleRef,
    pub resolved: Vec<String>,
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
        let spell = |matcher: &Matcher| match (self.key, matcher) {
            (Key::Connect, Matcher::Path(glob)) => format!("{mark}unix:{glob}"),
            _ => format!("{mark}{matcher}"),
        };
        let mut resolved: Vec<_> = rule.any.iter().map(spell).collect();
        resolved.dedup();
        ListedRule { key: self.key, rule: self.cite(rule), resolved }
    }
}

impl Resolved {
    /// Every rule, those of extended policies first.
    pub fn rules(&self) -> impl Iterator<Item = ListedRule> {
        let excepts = self.excepts.iter().flat_map(List::listed_as_except);
        self.lists.iter().flat_map(List::listed).chain(excepts)
    }

    pub fn rule_count(&self) -> usize {
        let lists = self.lists.iter().chain(&self.excepts);
        lists.map(|list| list.rules.len() + list.own_exceptions().count()).sum()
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
        for table in Tier::ALL.map(Tier::name).into_iter().chain(["except"]) {
            let rules = || rules.iter().filter(|listed| listed.rule.tier == table);
            let keys: BTreeSet<Key> = rules().map(|listed| listed.key).collect();
            if !keys.is_empty() {
                writeln!(f, "\n[{table}]")?;
            }
            for key in keys {
                writeln!(f, "{} = [", key.name())?;
                for listed in rules().filter(|listed| listed.key == key) {
                    let (file, line) = (printable(&listed.rule.file), listed.rule.line);
                    for pattern in &listed.resolved {
                        writeln!(f, "    {:<55} # {file}:{line}", format!("{},", quoted(pattern)))?;
                    }
                }
                writeln!(f, "]")?;
            }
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
