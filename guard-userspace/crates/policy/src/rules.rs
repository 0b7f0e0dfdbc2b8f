//! A resolved policy: plain rules, with no variable, brace or symlink left in them.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use crate::credentials::Credential;
use crate::digest::{Json, Memo, digest};
use crate::env::EnvRules;
use crate::keys::{Key, Role, Tier};
use crate::pattern::Matcher;
use crate::presets::preset_of_label;
use crate::text::printable;

/// The rule behind a verdict.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RuleRef {
    /// `allow`, `ask`, `deny`, `private` or `review`.
    pub tier: String,
    pub pattern: String,
    pub file: String,
    pub line: u32,
}

impl RuleRef {
    /// Whether it stands for a person's approval, and for no line of a file.
    pub fn is_approval(&self) -> bool {
        self.line == 0
    }

    /// The name of the preset that has the rule.
    pub fn preset(&self) -> Option<&str> {
        preset_of_label(&self.file)
    }
}

impl fmt::Display for RuleRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tier, pattern, file, line } = self;
        match self.is_approval() {
            true => write!(f, "{tier} \"{pattern}\" by {file}"),
            false => write!(f, "{tier} \"{pattern}\" at {file}:{line}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Warning {
    pub message: String,
    /// `None` if a default or the workspace is the cause.
    pub rule: Option<RuleRef>,
}

impl Warning {
    /// In one line, with the rule's place, or else the name of the policy.
    pub fn describe(&self, policy: &str) -> String {
        let place = |rule: &RuleRef| format!("{}:{}: \"{}\"", rule.file, rule.line, rule.pattern);
        printable(&format!("{}: {}", self.rule.as_ref().map_or(policy.into(), place), self.message))
    }
}

/// A policy for one user and workspace. It may come from an untrusted client: see
/// [`Resolved::validate`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resolved {
    pub(crate) name: String,
    pub(crate) hash: String,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) audit: bool,
    /// By [`Key`].
    pub(crate) defaults: [Tier; Key::WITH_DEFAULT.len()],
    /// Those that give the agent's own process its verdicts.
    pub(crate) lists: Vec<List>,
    /// The others: what `[private]` denies to children, its programs, and `[quiet]`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) aside: Vec<List>,
    /// Those of `[record]`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) recorded: Vec<List>,
    /// Those of `[review]`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) reviewed: Vec<List>,
    #[serde(default, skip_serializing_if = "EnvRules::is_empty")]
    pub(crate) env: EnvRules,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) credentials: Vec<Credential>,
    /// The variables that lead tools to their settings without tokens.
    #[serde(rename = "stand_ins", default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) replacement_env: Vec<(String, String)>,
    /// What whoever starts an agent under it must hear.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) notices: Vec<Warning>,
    /// Each `[except]` as written. It acts through its copies among the exceptions of `lists`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) excepts: Vec<List>,
    pub(crate) subagents: BTreeMap<String, Resolved>,
    #[serde(skip)]
    pub(crate) digest: Memo<[u8; 32]>,
    #[serde(skip)]
    pub(crate) json: Json,
}

impl Hash for Resolved {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self { name, hash, files, audit, defaults, lists, excepts, subagents, .. } = self;
        let whole = (name, hash, files, audit, defaults, lists, excepts, subagents);
        let whole =
            (whole, &self.aside, &self.recorded, &self.env, &self.replacement_env, &self.notices);
        hasher.write(
            self.digest.0.get_or_init(|| digest(&(whole, &self.reviewed, &self.credentials))),
        );
    }
}

/// One list of one file: the reach of a `!` pattern.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct List {
    pub tier: Tier,
    pub key: Key,
    pub file: String,
    pub rules: Vec<Arc<Rule>>,
    pub exceptions: Vec<Arc<Rule>>,
    /// For the allow list of a [`Lift`](crate::Lift): the strictest tier that it wins over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifts: Option<Tier>,
    #[serde(default, skip_serializing_if = "Role::is_rule")]
    pub role: Role,
}

/// What a pattern has from the launch. If it widens access, it is vetted for that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Derived {
    /// Only its symlinks, which a preset's author never saw.
    Preset,
    /// The value of an environment variable.
    Variable,
    /// A path to which these files led.
    Found(Vec<String>),
    /// A name above the workspace, where other agents may have worked.
    Above,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Rule {
    /// As written; for a value of a list variable, that value.
    pub pattern: String,
    pub line: u32,
    /// All that it stands for.
    pub any: Vec<Matcher>,
    /// A symlink that it didn't follow, because the agent could have made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unfollowed: Option<String>,
    /// It is an exception that comes from another file's `[except]`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub foreign: bool,
    /// Where a variable got this value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// Set only while the policy is being resolved.
    #[serde(skip)]
    pub derived: Option<Derived>,
    /// It stands in for a review, so a run's listener may make harmless changes to git's configuration.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_vetted: bool,
    /// It says `own:`, and so matches only what the user's agents made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_own: bool,
}

impl Rule {
    pub fn new(pattern: String, line: u32, any: Vec<Matcher>) -> Self {
        Self {
            pattern,
            line,
            any,
            unfollowed: None,
            foreign: false,
            origin: None,
            derived: None,
            is_vetted: false,
            is_own: false,
        }
    }
}

impl List {
    pub fn new(tier: Tier, key: Key, file: String) -> Self {
        Self {
            tier,
            key,
            file,
            rules: Vec::new(),
            exceptions: Vec::new(),
            lifts: None,
            role: Role::Rule,
        }
    }

    /// The exceptions that stand in its own file.
    pub fn own_exceptions(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.exceptions.iter().filter(|rule| !rule.foreign)
    }

    /// Whether it gives the agent's own process verdicts.
    pub fn binds_agent(&self) -> bool {
        matches!(self.role, Role::Rule | Role::Caution)
            || (self.role, self.tier) == (Role::Private, Tier::Allow)
    }

    /// Whether one of its rules, or else of its exceptions, may say `own:`.
    pub fn takes_own(&self, is_exception: bool) -> bool {
        (self.tier == Tier::Allow) != is_exception
            && self.key.is_for_files()
            && (self.role, self.lifts) == (Role::Rule, None)
    }

    /// Its rules or exceptions that widen access, and then those that narrow it.
    pub fn sides(&mut self) -> [&mut Vec<Arc<Rule>>; 2] {
        match self.tier {
            Tier::Allow => [&mut self.rules, &mut self.exceptions],
            Tier::Ask | Tier::Deny => [&mut self.exceptions, &mut self.rules],
        }
    }

    /// The name of the table that it stands in.
    pub fn table(&self) -> &'static str {
        match self.role {
            Role::Rule | Role::Caution => self.tier.name(),
            Role::Private | Role::Program => "private",
            Role::Quiet => "quiet",
            Role::Record => "record",
            Role::Review => "review",
        }
    }

    pub fn cite(&self, rule: &Rule) -> RuleRef {
        RuleRef {
            tier: self.table().to_owned(),
            pattern: rule.pattern.clone(),
            file: self.file.clone(),
            line: rule.line,
        }
    }

    pub fn matchers(&self) -> impl Iterator<Item = &Matcher> {
        self.rules.iter().flat_map(|rule| &rule.any)
    }
}

impl Resolved {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn hash(&self) -> &str {
        &self.hash
    }

    /// The real paths of the files used, those of subagent types included.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Whether the policy says `mode = "audit"`.
    pub fn audits(&self) -> bool {
        self.audit
    }

    /// The policy that this one gives to subagents of type `kind`.
    pub fn subagent(&self, kind: &str) -> Option<&Resolved> {
        self.subagents.get(kind)
    }

    /// The verdict where no rule matches. Commands have none.
    pub fn default_for(&self, key: Key) -> Option<Tier> {
        self.defaults.get(key as usize).copied()
    }

    /// Whether the guard must answer the scope's DNS for this policy to hold.
    pub fn has_host_rules(&self) -> bool {
        self.lists.iter().flat_map(List::matchers).any(Matcher::needs_resolver)
            || self.recorded.iter().any(|list| list.key.is_for_gateway())
            || !self.credentials.is_empty()
    }

    /// Whether any rule or default asks.
    pub fn asks(&self) -> bool {
        self.defaults.contains(&Tier::Ask)
            || self.lists.iter().any(|list| list.tier == Tier::Ask && !list.rules.is_empty())
    }

    /// Whether it, or the policy of a subagent type, has a program wait for an answer.
    pub fn asks_to_run(&self) -> bool {
        let asks = |list: &List| {
            list.tier == Tier::Ask
                && matches!(list.key, Key::Exec | Key::Command)
                && !list.rules.is_empty()
        };
        !self.audit
            && (self.default_for(Key::Exec) == Some(Tier::Ask) || self.lists.iter().any(asks))
            || self.subagents.values().any(Self::asks_to_run)
    }

    /// Whether it keeps any right from the agent's children.
    pub fn has_private_rules(&self) -> bool {
        self.aside.iter().any(|list| list.role == Role::Private && !list.rules.is_empty())
    }

    pub fn env(&self) -> &EnvRules {
        &self.env
    }

    /// The variables to set, so that tools get their settings without the tokens beside them.
    pub fn replacement_env(&self) -> &[(String, String)] {
        &self.replacement_env
    }

    /// The rule `self`, if the policy has it.
    pub fn self_rule(&self) -> Option<RuleRef> {
        self.lists.iter().find_map(|list| {
            let rule = list.rules.iter().find(|rule| rule.any.contains(&Matcher::Own))?;
            Some(list.cite(rule))
        })
    }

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

    /// Serialises it as JSON. A policy that is used more than once keeps the text.
    pub fn serialize_again<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(self, serializer)
    }

    /// Works out its digest and its JSON now, so that using it later takes little time.
    pub fn warm_up(&self) {
        digest(self);
        self.json.keep(self);
    }

    /// A copy with more lists under `[review]` and `[record]`. Each launch makes one, so its digest is
    /// worked out from this one's, if that is known.
    pub(crate) fn also_watching(&self, reviewed: Vec<List>, recorded: Vec<List>) -> Self {
        let mut policy = self.clone();
        if self.has_digest() {
            policy.digest.0 = digest(&(self, &reviewed, &recorded)).into();
        }
        policy.reviewed.extend(reviewed);
        policy.recorded.extend(recorded);
        policy
    }

    /// Whether its digest has been worked out.
    pub fn has_digest(&self) -> bool {
        self.digest.0.get().is_some()
    }
}
