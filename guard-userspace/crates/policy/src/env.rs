//! `[env]`: the variables that an agent is started without.

use serde::{Deserialize, Serialize};

use super::document::{Text, Unit};
use super::error::Error;
use super::pattern::Words;

/// One name under `drop` or `keep`, which may have `*` and braces.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct EnvRule {
    pub pattern: String,
    pub file: String,
    pub line: u32,
    any: Vec<Words>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EnvRules {
    pub(super) drop: Vec<EnvRule>,
    pub(super) keep: Vec<EnvRule>,
}

impl EnvRules {
    pub(super) fn add(&mut self, Unit { source, document, .. }: &Unit) -> Result<(), Error> {
        for (rules, texts) in
            [(&mut self.drop, &document.dropped), (&mut self.keep, &document.kept)]
        {
            for Text { value, span } in texts {
                let any = Words::of_names(value).map_err(|error| error.at(source.place(span)))?;
                let (file, line) = (source.label.clone(), source.line(span.start));
                rules.push(EnvRule { pattern: value.clone(), file, line, any });
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.drop.is_empty() && self.keep.is_empty()
    }

    /// The patterns of each list.
    pub fn to_json(&self) -> serde_json::Value {
        let patterns =
            |rules: &[EnvRule]| Vec::from_iter(rules.iter().map(|it| it.pattern.clone()));
        serde_json::json!({ "drop": patterns(&self.drop), "keep": patterns(&self.keep) })
    }

    pub fn drops_any(&self) -> bool {
        !self.drop.is_empty()
    }

    /// How closely the rules name a variable: not at all, by a wildcard, or in full.
    fn closeness(rules: &[EnvRule], name: &[u8]) -> Option<bool> {
        let matching = rules.iter().flat_map(|rule| &rule.any).filter(|words| words.matches(name));
        matching.map(Words::is_literal).max()
    }

    /// `keep` wins, unless it has only a wildcard for a name that `drop` gives in full.
    pub fn drops(&self, name: &[u8]) -> bool {
        Self::closeness(&self.drop, name) > Self::closeness(&self.keep, name)
    }

    pub fn keeps(&self, name: &[u8]) -> bool {
        Self::closeness(&self.keep, name).is_some()
    }
}
