//! A person's approval of a pattern, which a running agent's policy takes in.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use guard_common::verdict::{CEILING_LAYER, Op, Verdict};

use crate::decide::sources;
use crate::error::Error;
use crate::keys::{Key, Tier};
use crate::pattern::{End, Matcher, PathGlob, Variables, escape_word};
use crate::quota::Quota;
use crate::rules::{List, Resolved, Rule};
use crate::stack::Stack;
use crate::target::Target;

/// It grants what an allow rule with its pattern would, and wins over the rules and defaults of one
/// tier: `Ask`, or `Deny` and `Ask` both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lift {
    key: Key,
    pattern: String,
    over: Tier,
    pub(crate) any: Vec<Matcher>,
}

/// A pattern that stands for each of `patterns`.
pub(crate) fn any_of(mut patterns: Vec<String>) -> String {
    patterns.dedup();
    if patterns.len() == 1 { patterns.concat() } else { format!("{{{}}}", patterns.join(",")) }
}

impl Lift {
    /// `pattern` has no `~` and no variable, and its symlinks are not followed.
    pub fn new(key: Key, pattern: &str, over: Tier) -> Result<Self, Error> {
        if pattern.starts_with('!') {
            return Err(Error::new("an approval can't be an exception"));
        }
        let any = Matcher::parse(key, pattern, Variables::Forbidden)?;
        Quota::default().spend(&any)?;
        if any.contains(&Matcher::Own) {
            return Err(Error::new("`self` can be allowed only in a policy"));
        }
        Ok(Self { key, pattern: pattern.to_owned(), over, any })
    }

    /// The pattern that stands for this target and no other.
    pub fn pattern_for(target: &Target) -> Option<String> {
        Some(match target {
            Target::Path { names, directory } => {
                let end = if *directory { End::Itself } else { End::Any };
                PathGlob::literal(names.first()?, end).to_string()
            }
            Target::Socket { names } => {
                format!("unix:{}", PathGlob::literal(names.first()?, End::Any))
            }
            Target::Abstract(name) => format!("unix:@{}", escape_word(name)),
            Target::Address(address) => address.to_string(),
            Target::Facility(facility) => facility.name().into(),
            Target::Request(request) => request.pattern(),
            Target::Push(push) => push.pattern(),
            Target::Port(port) => port.to_string(),
            Target::Host { name, port } => format!("{name}:{port}"),
            Target::Command { names, args, .. } => {
                let base = |name: &Vec<u8>| {
                    let path = Path::new(std::ffi::OsStr::from_bytes(name));
                    escape_word(path.file_name().unwrap_or_default().as_bytes())
                };
                let program = any_of(names.iter().map(base).collect());
                // A pattern has no way to spell an empty argument.
                let args = args.iter().map(|arg| (!arg.is_empty()).then(|| escape_word(arg)));
                [Some(program)].into_iter().chain(args).collect::<Option<Vec<_>>>()?.join(" ")
            }
        })
    }

    /// This approval, with its paths at or below `from` at the same places below `to`.
    #[must_use]
    pub fn moved(&self, from: &Path, to: &Path) -> Self {
        let mut any = self.any.clone();
        for matcher in &mut any {
            if let Matcher::Path(glob) = matcher
                && let Ok(rest) = glob.literal_part().strip_prefix(from)
            {
                *glob = glob.with_literal_part(&to.join(rest));
            }
        }
        if any == self.any {
            return self.clone();
        }
        Self { pattern: any_of(any.iter().map(|it| it.spell(self.key)).collect()), any, ..*self }
    }

    /// This approval, winning over no deny.
    #[must_use]
    pub fn as_answer(&self) -> Self {
        Self { over: Tier::Ask, ..self.clone() }
    }

    pub fn key(&self) -> Key {
        self.key
    }

    pub fn pattern(&self) -> &str {
        &self.pattern
    }

    /// The strictest tier that it wins over.
    pub fn over(&self) -> Tier {
        self.over
    }

    /// Whether it grants that operation on any name of the target.
    pub fn covers(&self, op: Op, target: &Target) -> bool {
        Key::of(op).is_some_and(|key| sources(Tier::Allow, key).contains(&self.key))
            && self.any.iter().any(|matcher| matcher.covers(target, true))
    }

    /// As [`Self::covers`], for a target as events spell it. A host's may have a range of ports.
    pub fn covers_text(&self, op: Op, text: &str) -> bool {
        let targets = Target::parse(op, text)
            .map(|target| vec![target])
            .or_else(|_| Self::new(Key::Connect, text, Tier::Ask).map(|range| range.samples()));
        targets.is_ok_and(|targets| targets.iter().all(|target| self.covers(op, target)))
    }

    fn samples(&self) -> Vec<Target> {
        self.any.iter().flat_map(Matcher::samples).collect()
    }

    /// Why it would do nothing for an agent with this stack, if that is so.
    pub fn obstacle(&self, stack: &Stack) -> Option<String> {
        let obstacle = |target: &Target| {
            let explanation = stack.explain(self.key.op(), target);
            let mut layers = explanation.layers.iter();
            let ceiling =
                layers.find(|it| it.bit == CEILING_LAYER && stack.enforcing >> it.bit & 1 == 1);
            if let Some(why) = explanation.floor {
                Some(format!("no agent may do that: {why}"))
            } else if ceiling.is_some_and(|it| it.decision.verdict == Some(Verdict::Deny)) {
                Some("the administrator's ceiling denies it".to_owned())
            } else {
                blanket_deny(stack.layers.first()?, target)
            }
        };
        let obstacles: Option<Vec<_>> = self.samples().iter().map(obstacle).collect();
        obstacles?.into_iter().next()
    }
}

impl Resolved {
    /// This policy and those of its subagent types, with approvals. Each has its id.
    pub fn lifted(&self, lifts: &[(String, Lift)]) -> Self {
        let list = |(id, lift): &(String, Lift)| List {
            rules: vec![Rule::new(lift.pattern.clone(), 0, lift.any.clone()).into()],
            lifts: Some(lift.over),
            ..List::new(Tier::Allow, lift.key, format!("approval {id}"))
        };
        self.with_lists(&Vec::from_iter(lifts.iter().map(list)))
    }

    /// This policy with the approvals of `parent` that only answer questions, if it has any.
    pub fn answered_like(&self, parent: &Self) -> Option<Self> {
        let answers = parent.lists.iter().filter(|list| list.lifts == Some(Tier::Ask));
        let answers = Vec::from_iter(answers.cloned());
        (!answers.is_empty()).then(|| self.with_lists(&answers))
    }

    fn with_lists(&self, lists: &[List]) -> Self {
        let mut policy = self.clone();
        policy.lists.extend_from_slice(lists);
        policy.subagents.values_mut().for_each(|it| *it = it.with_lists(lists));
        policy
    }

    /// Whether `other` is this policy, or one that it gives to a type of subagent.
    pub fn brings(&self, other: &Self) -> bool {
        self.hash == other.hash || self.subagents.values().any(|it| it.brings(other))
    }
}

/// A rule like `*:443` denies every address, and the kernel knows no name that could lift it.
fn blanket_deny(policy: &Resolved, target: &Target) -> Option<String> {
    let Target::Host { port, .. } = target else { return None };
    let mut rules = policy.host_rules("").into_iter();
    let rule = rules.find(|it| it.tier == Tier::Deny && it.ports.contains(port))?.rule;
    Some(format!("{rule} holds for every name; allow an address instead"))
}
