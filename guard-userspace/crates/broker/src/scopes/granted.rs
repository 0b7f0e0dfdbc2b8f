//! An agent's grants, as the kernel has them.
//!
//! A pattern is a rule of the agent's tables. An exact file or address has a number there, and an
//! entry in `GRANTS` makes that number count: so it needs new tables, but taking it back needs none.
//! A host name is the resolver's business.

use std::collections::HashMap;
use std::time::SystemTime;

use anyhow::Context;
use guard_common::maps::{self, GrantKey};
use guard_common::verdict::Op;
use guard_enforcer::boot_time;
use guard_enforcer::requests::{self as enforcer, GrantChange};
use guard_policy::{GrantTarget, Lift, Tier};

use super::records::AgentRecord;
use crate::approvals::{Grant, Granted, Subject};

/// What an agent's tables take in of its grants.
#[derive(Clone, Default, PartialEq)]
pub struct GrantRules {
    pub numbered: Vec<guard_policy::Grant>,
    /// By the grant's id.
    pub lifts: Vec<(String, Lift)>,
    last_number: u32,
}

/// An agent's entries in `GRANTS`, by the grant's id.
#[derive(Default)]
pub struct GrantEntries(HashMap<String, GrantKey>);

fn target_of(grant: &Grant) -> Option<(Op, GrantTarget)> {
    match grant.subject()? {
        Subject::File { op, path } => Some((*op, GrantTarget::Path(path.components().collect()))),
        Subject::Connect { target } => {
            let target = match target.strip_prefix("unix:") {
                Some(name) => match name.strip_prefix('@') {
                    Some(name) => GrantTarget::Abstract(name.into()),
                    None => GrantTarget::Path(name.into()),
                },
                None => GrantTarget::Address(target.parse().ok()?),
            };
            Some((Op::Connect, target))
        }
        Subject::Command(_) | Subject::Web { .. } => None,
    }
}

/// A time of day on the boot clock, in nanoseconds.
pub fn deadline(expires: Option<SystemTime>) -> u64 {
    let left = expires.map(|time| time.duration_since(SystemTime::now()).unwrap_or_default());
    left.and_then(|left| (boot_time() + left).as_nanos().try_into().ok()).unwrap_or(u64::MAX)
}

impl GrantRules {
    fn number(&self, target: &GrantTarget) -> Option<u32> {
        self.numbered.iter().find(|it| it.target == *target).map(|it| it.number)
    }

    /// The rules for exactly these grants. A new number is never one that an older table has.
    pub fn updated(&self, grants: &[Grant], agent: &AgentRecord) -> Self {
        let lift = |grant: &Grant| match &grant.what {
            // A deny is lifted only by a user who may widen the policy.
            Granted::Pattern { lift, giver, .. }
                if lift.over() == Tier::Ask || agent.answers_to(*giver) =>
            {
                Some((grant.id.clone(), lift.clone()))
            }
            _ => None,
        };
        let mut rules = Self { lifts: grants.iter().filter_map(lift).collect(), ..self.clone() };
        let wanted = Vec::from_iter(grants.iter().filter_map(target_of).map(|it| it.1));
        rules.numbered.retain(|it| wanted.contains(&it.target));
        for target in wanted {
            if rules.number(&target).is_none() {
                rules.last_number += 1;
                rules.numbered.push(guard_policy::Grant { number: rules.last_number, target });
            }
        }
        rules
    }
}

impl GrantEntries {
    /// The ids of the grants behind an entry.
    pub fn behind(&self, key: GrantKey) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(_, it)| **it == key).map(|(id, _)| id.as_str())
    }

    /// Makes the entries those of `grants`, and tells `consume` of each that the kernel has used up.
    /// Returns whether `rules` number all of them; the others have no effect yet.
    pub fn sync(
        &mut self,
        agent: u32,
        grants: &[Grant],
        rules: &GrantRules,
        consume: impl Fn(&str),
    ) -> anyhow::Result<bool> {
        let mut used = Vec::new();
        for (id, key) in self.0.clone() {
            let target = grants.iter().find(|it| it.id == id).and_then(target_of);
            let stays = target.is_some_and(|(_, target)| rules.number(&target) == Some(key.number));
            let change = if stays { GrantChange::None } else { GrantChange::Remove };
            // A missing entry is a once-only grant that was used, even if its report was lost.
            if !enforcer::grant(key, change).context("withdrawing an approval")? {
                consume(&id);
                used.push(id.clone());
            }
            if !stays {
                self.0.remove(&id);
            }
        }
        let mut is_complete = true;
        for grant in grants.iter().filter(|it| !(it.once && used.contains(&it.id))) {
            let Some((op, target)) = target_of(grant) else { continue };
            let Some(number) = rules.number(&target) else {
                is_complete = false;
                continue;
            };
            let key = GrantKey { agent, number, op: op as u32 };
            // A lasting grant is written again, since the clock may have been set. A once-only one
            // never is: the kernel may be using it up at this moment.
            if !grant.once || !self.0.contains_key(&grant.id) {
                let entry =
                    maps::Grant { expires: deadline(grant.expires), once: grant.once.into() };
                enforcer::grant(key, GrantChange::Insert(entry))
                    .context("installing an approval")?;
                self.0.insert(grant.id.clone(), key);
            }
        }
        Ok(is_complete)
    }
}
