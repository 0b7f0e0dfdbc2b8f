//! What a stack wants of the gateway: which hosts it decrypts, and which requests get a secret.

use guard_common::verdict::{AGENT_LAYER, Op, Verdict};

use crate::credentials::Credential;
use crate::keys::{Key, Tier};
use crate::pattern::{Matcher, Origin, Site};
use crate::presets::preset_of_label;
use crate::rules::{List, Resolved};
use crate::spelling::Spelling;
use crate::stack::Stack;
use crate::target::Target;

impl Resolved {
    fn sites(&self) -> impl Iterator<Item = &Site> {
        let lists = self.lists.iter().chain(&self.recorded).filter(|it| it.key.is_for_gateway());
        lists.flat_map(List::matchers).filter_map(Matcher::site)
    }

    fn add_sites<'a>(&'a self, all: &mut Vec<&'a Site>) {
        all.extend(self.sites());
        self.subagents.values().for_each(|it| it.add_sites(all));
    }

    /// Whether a request or push is allowed by a rule of the person's, or of one of these files.
    /// Another preset's rule was written without the secret in mind.
    pub fn vouches_for(&self, key: Key, target: &Target, files: &[String]) -> bool {
        let names = target.target_names(Spelling::Exact);
        let counts = |it: &&List| preset_of_label(&it.file).is_none() || files.contains(&it.file);
        self.lists.iter().filter(|it| it.key == key && it.role.is_rule()).filter(counts).any(
            |list| {
                list.tier == Tier::Allow && names.iter().any(|name| list.find(name).is_some())
                    || list.tier != Tier::Deny
                        && matches!(target, Target::Push(it) if list.prepares(it).is_some())
            },
        )
    }

    /// Whether one of these files has rules for the requests to `origin`.
    pub fn limits(&self, origin: &Origin, files: &[String]) -> bool {
        let lists =
            self.lists.iter().filter(|it| it.key.is_for_gateway() && files.contains(&it.file));
        lists.flat_map(List::matchers).filter_map(Matcher::site).any(|site| site.covers(origin))
    }
}

impl Stack {
    /// The servers whose requests its rules judge or record.
    pub fn sites(&self) -> impl Iterator<Item = &Site> {
        self.policies().flat_map(|(_, policy)| policy.sites())
    }

    /// The same, with those of its subagent types.
    pub fn sites_with_subagents(&self) -> Vec<&Site> {
        let mut all = Vec::new();
        self.policies().for_each(|(_, policy)| policy.add_sites(&mut all));
        all
    }

    /// If nothing is enforced, no program may notice the guard, unless its requests are wanted.
    pub fn needs_gateway(&self) -> bool {
        self.has_host_rules() && (self.enforcing != 0 || self.sites().next().is_some())
    }

    /// Those of the agent's policy, unless that only audits.
    pub fn credentials(&self) -> &[Credential] {
        let policy = self.layer(AGENT_LAYER).filter(|_| self.enforcing >> AGENT_LAYER & 1 == 1);
        policy.map_or(&[], |it| &it.credentials)
    }

    /// Whether every layer that declares this variable lets its secret go to `origin`.
    pub fn lets_secret(&self, variable: &str, origin: &Origin, is_own: bool) -> bool {
        let enforcing = self.policies().filter(|(bit, _)| self.enforcing >> bit & 1 == 1);
        let mut declared =
            enforcing.flat_map(|(_, it)| &it.credentials).filter(|it| it.variable == variable);
        declared
            .all(|it| (is_own || !it.is_private) && it.sites.iter().any(|site| site.covers(origin)))
    }

    /// Whether the agent's own process may connect to `HOST:PORT`.
    pub fn reaches(&self, peer: &str) -> bool {
        let verdict = |it| self.explain(Op::Connect, &it).verdict;
        Target::parse(Op::Connect, peer).is_ok_and(|it| verdict(it) >= Verdict::WouldDeny)
    }
}
