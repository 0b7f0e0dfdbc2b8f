//! Remembers the last few resolutions, since most runs repeat the one before.

use std::collections::VecDeque;
use std::sync::Arc;

use super::context::Context;
use super::error::Error;
use super::parsed::Parsed;
use super::rules::Resolved;
use super::symlinks::Symlinks;

const KEPT: usize = 8;

/// A resolved policy, and everything that it was made from.
struct Resolution {
    parsed: Parsed,
    context: Context,
    symlinks: Symlinks,
    policy: Arc<Resolved>,
}

impl Resolved {
    /// Most rules are the same in every workspace. This keeps those that `kin` has in memory once.
    pub fn share_rules(&mut self, kin: &Self) {
        for (list, kin) in self.lists.iter_mut().zip(&kin.lists) {
            let rules = list.rules.iter_mut().chain(&mut list.exceptions);
            for (rule, kin) in rules.zip(kin.rules.iter().chain(&kin.exceptions)) {
                if rule == kin {
                    *rule = kin.clone();
                }
            }
        }
    }
}

/// Most recently used first.
#[derive(Default)]
pub struct Recent(VecDeque<Resolution>);

impl Recent {
    /// Gives what [`Parsed::resolve`] would. Every path that an earlier call looked at is looked
    /// at again, with the rights of the moment.
    pub fn resolve(&mut self, parsed: &Parsed, context: &Context) -> Result<Arc<Resolved>, Error> {
        let known =
            self.0.iter().position(|it| it.context == *context && it.parsed.is_same(parsed));
        let known = known.and_then(|index| self.0.remove(index));
        let resolution = match known.filter(|it| it.symlinks.are_unchanged()) {
            Some(resolution) => resolution,
            None => {
                let mut symlinks = Symlinks::default();
                let mut policy = parsed.resolve_through(context, &mut symlinks)?;
                if let Some(kin) = self.0.iter().find(|it| it.parsed.is_same(parsed)) {
                    policy.share_rules(&kin.policy);
                }
                let policy = policy.into();
                Resolution { parsed: parsed.clone(), context: context.clone(), symlinks, policy }
            }
        };
        let policy = resolution.policy.clone();
        self.0.push_front(resolution);
        self.0.truncate(KEPT);
        Ok(policy)
    }
}
