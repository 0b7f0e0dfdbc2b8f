//! Checks a resolved policy that another process sent.

use std::path::PathBuf;

use guard_common::limits::MAX_SUBAGENT_DEPTH;

use crate::error::Error;
use crate::keys::{Key, Role, Tier};
use crate::limits::{MAX_FILES, MAX_NAME_BYTES, MAX_PATTERN_BYTES};
use crate::pattern::Matcher;
use crate::quota::Quota;
use crate::rules::{List, Resolved};
use crate::text::printable;

/// For each file, a list for each key in its tables; and as many again for approvals.
const MAX_LISTS: usize = 2 * MAX_FILES * 8 * Key::ALL.len();

const MAX_SITES: usize = 4096;

impl Resolved {
    /// Checks what [`Parsed::resolve`](crate::Parsed::resolve) guarantees but a client could forge.
    pub fn validate(&self) -> Result<(), Error> {
        self.validate_within(0, &mut Quota::default())
    }

    fn validate_within(&self, depth: usize, quota: &mut Quota) -> Result<(), Error> {
        let require = |holds: bool, what: &str| match holds {
            true => Ok(()),
            false => Err(Error::new(format!("the resolved policy is malformed: bad {what}"))),
        };
        let is_short = |text: &str| (1..=MAX_NAME_BYTES).contains(&text.len());
        let fits = |length: usize| length <= MAX_PATTERN_BYTES;
        require(depth <= MAX_SUBAGENT_DEPTH, "nesting of subagents")?;
        require(is_short(&self.name) && printable(&self.name) == self.name, "name")?;
        require(is_short(&self.hash) && self.hash.bytes().all(|c| c.is_ascii_hexdigit()), "hash")?;
        require(self.files.len() <= MAX_FILES, "number of files")?;
        let is_path = |file: &PathBuf| file.is_absolute() && fits(file.as_os_str().len());
        require(self.files.iter().all(is_path), "file")?;
        let lists = [&self.lists, &self.aside, &self.recorded, &self.reviewed, &self.excepts];
        let lists = lists.into_iter().flatten();
        require(lists.clone().count() <= MAX_LISTS, "list count")?;
        require(self.lists.iter().all(List::binds_agent), "list")?;
        require(!self.aside.iter().any(List::binds_agent), "list")?;
        require(
            self.recorded.iter().all(|it| it.role == Role::Record && it.lifts.is_none()),
            "list",
        )?;
        let is_review =
            |it: &List| (it.role, it.tier, it.key) == (Role::Review, Tier::Deny, Key::Write);
        require(self.reviewed.iter().all(is_review), "list")?;
        require(self.aside.iter().all(|it| it.role != Role::Review), "list")?;
        for list in lists {
            require(list.role != Role::Caution || list.tier == Tier::Ask, "list")?;
            require(list.lifts.is_none() || list.tier == Tier::Allow, "approval")?;
            require(fits(list.file.len()), "file")?;
            for (rules, except) in [(&list.rules, false), (&list.exceptions, true)] {
                for rule in rules {
                    let belongs = |matcher: &Matcher| matcher.fits(list.tier, list.key, except);
                    require(fits(rule.pattern.len()) && rule.any.iter().all(belongs), "rule")?;
                    require(!rule.is_own || list.takes_own(except), "`own:`")?;
                    quota.spend(&rule.any)?;
                }
            }
        }
        let sites = self.credentials.iter().map(|it| it.sites.len() + it.files.len() + 1);
        require(sites.sum::<usize>() <= MAX_SITES, "number of credentials and their hosts")?;
        require(self.subagents.len() <= MAX_FILES, "number of subagent types")?;
        for (kind, policy) in &self.subagents {
            require(is_short(kind), "subagent type")?;
            policy.validate_within(depth + 1, quota)?;
        }
        Ok(())
    }
}
