//! Turns what a policy refused by default into a policy that extends it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use guard_common::verdict::Verdict;

use super::generalise::{self, HOME, Use, WORKSPACE};
use super::history::{Attempt, Error, History, Replay, is_own};
use crate::context::Context;
use crate::decide::sources;
use crate::keys::{Key, Tier};
use crate::lift::Lift;
use crate::load::load_text;
use crate::parsed::Parsed;
use crate::pattern::escape_word;
use crate::rules::Resolved;
use crate::system::System;
use crate::target::Target;
use crate::text::printable;

#[derive(Debug)]
pub struct Proposal {
    /// The policy file.
    pub text: String,
    /// What it leaves out on purpose: op, target and the reason.
    pub withheld: BTreeSet<(Key, String, &'static str)>,
}

type Patterns = BTreeMap<Key, BTreeSet<String>>;

/// A policy that extends `base`, which it calls `base_spec`, and allows what `history` tried.
pub fn propose(
    base: &Parsed,
    base_spec: &str,
    history: &History,
    fallback: &Context,
    system: &dyn System,
) -> Result<Proposal, Error> {
    // Paths of all users and workspaces are compared in one imaginary place.
    let anywhere =
        Context { home: HOME.into(), workspace: Some(WORKSPACE.into()), ..Context::default() };
    let resolve = |text: &str| load_text("learn", text)?.resolve(&anywhere, system);
    let never = resolve(include_str!("never.toml"))?;
    let secrets = resolve("version = 1\nextends = ['secrets']")?;

    let mut replay = Replay::new(base, fallback, system);
    let mut withheld = BTreeSet::new();
    let (mut fences, mut look_ups) = (Vec::new(), BTreeSet::new());
    let mut uses = BTreeMap::<Key, BTreeSet<Use>>::new();
    let (mut allowed, mut excepts) = (Patterns::new(), Patterns::new());
    // By each user's home.
    let mut needs = BTreeMap::<_, Vec<(Key, Target)>>::new();
    for attempt in history.attempts.keys() {
        let decision = replay.decide(attempt)?;
        if matches!(decision.verdict, None | Some(Verdict::Allow)) {
            continue;
        }
        let target = portable(attempt, fallback)?;
        let reason = if attempt.by_rule || decision.rule.is_some() {
            Some("a rule denies it or asks")
        } else {
            let risky = never.decide(attempt.key.op(), &target).rule.is_some();
            risky.then_some("it may be a secret or a way out of the guard")
        };
        needs
            .entry(&attempt.home)
            .or_default()
            .extend(reason.is_none().then(|| (attempt.key, target.clone())));
        match (reason, target) {
            (Some(reason), target) => {
                if decision.rule.is_some() {
                    let (key, pattern) = exception(&mut replay, attempt, &target)?;
                    excepts.entry(key).or_default().extend(pattern);
                }
                withheld.insert((attempt.key, attempt.target.clone(), reason));
                // The proposal's own deny rules hold under a wider grant. The rest needs a fence.
                let rule = decision.rule.or_else(|| secrets.decide(attempt.key.op(), &target).rule);
                if let (None, Target::Path { names, .. }) = (rule, target) {
                    fences.extend(names.into_iter().map(|path| (attempt.key, path)));
                }
            }
            (None, Target::Path { names, directory }) => {
                let found = names.into_iter().map(|path| Use { path, directory });
                uses.entry(attempt.key).or_default().extend(found);
            }
            (None, _) if attempt.look_up().is_some() => look_ups.extend(attempt.look_up()),
            (None, target) => allowed.entry(attempt.key).or_default().extend(peer_pattern(&target)),
        }
    }

    // A look-up has no port. Where no connection followed, the port is a guess.
    let mut guesses = String::new();
    for (name, port) in look_ups {
        let (peers, start) = (allowed.entry(Key::Connect).or_default(), format!("{name}:"));
        if !peers.range(start.clone()..).next().is_some_and(|peer| peer.starts_with(&start)) {
            peers.insert(format!("{name}:{port}"));
            guesses += &format!("# {name} was only looked up, so its port is a guess.\n");
        }
    }

    // Wider rights first, since they bring the narrower ones with them.
    for key in [Key::Write, Key::Exec, Key::Delete, Key::Read] {
        let so_far = resolve(&render(&[], &allowed, |_, _| None))?;
        let is_missing = |used: &&Use| !allows(&so_far, key, used);
        let missing: Vec<&Use> = uses.get(&key).into_iter().flatten().filter(is_missing).collect();
        let is_granted_too = |fenced: Key| {
            fenced == key
                || fenced == Key::Read && key != Key::Delete
                || (fenced, key) == (Key::Delete, Key::Write)
        };
        let fences: Vec<_> = fences
            .iter()
            .filter(|(fenced, _)| is_granted_too(*fenced))
            .map(|(_, path)| &**path)
            .collect();
        allowed.insert(key, generalise::patterns(key, &missing, &fences));
    }
    let extends: &[&str] =
        if base.extends_preset("secrets") { &[base_spec] } else { &[base_spec, "secrets"] };
    let users = |key: Key, pattern: &str| {
        let alone = Patterns::from([(key, [pattern.to_owned()].into())]);
        let rule = (needs.len() > 1).then(|| resolve(&render(&[], &alone, |_, _| None)))?.ok()?;
        let is_met = |(key, target): &(Key, Target)| rule.decide(key.op(), target).rule.is_some();
        let count = needs.values().filter(|needs| needs.iter().any(is_met)).count();
        (count > 0).then(|| format!(" # {count} of {} users", needs.len()))
    };
    let mut text = render(extends, &allowed, users) + &guesses;
    if !excepts.is_empty() {
        text += "\n# Rules refused these, so the same work fails again. To lift the rules, take out the `#`,\n\
                 # and add to [allow] what isn't granted then.\n# [except]\n";
        text.extend(
            lists(&excepts, |_, _| None).lines().map(|line| format!("# {}\n", printable(line))),
        );
    }
    Ok(Proposal { text, withheld })
}

/// What `[except]` would need for an attempt that a rule refused. Such rules flow up from `read`.
fn exception(
    replay: &mut Replay,
    attempt: &Attempt,
    target: &Target,
) -> Result<(Key, Option<String>), Error> {
    let Target::Path { names, directory } = target else {
        return Ok((attempt.key, peer_pattern(target).or_else(|| Lift::pattern_for(target))));
    };
    let pattern =
        names.first().map(|it| generalise::spell(it) + if *directory { "/." } else { "" });
    for &key in sources(Tier::Deny, attempt.key).iter().rev() {
        let decision = replay.decide(&Attempt { key, ..attempt.clone() })?;
        if decision.rule.is_some() && decision.verdict != Some(Verdict::Allow) {
            return Ok((key, pattern));
        }
    }
    Ok((attempt.key, pattern))
}

fn allows(policy: &Resolved, key: Key, used: &Use) -> bool {
    let target = Target::Path { names: vec![used.path.clone()], directory: used.directory };
    policy.decide(key.op(), &target).verdict == Some(Verdict::Allow)
}

/// The attempt's target, moved from its own home or workspace to the imaginary one.
fn portable(attempt: &Attempt, fallback: &Context) -> Result<Target, Error> {
    let (home, workspace) = attempt.places(fallback);
    // A workspace that holds the home directory must not hide the secrets in it.
    let workspace = workspace.filter(|workspace| !home.starts_with(workspace));
    let places = [(workspace, WORKSPACE), (home.parent().is_some().then_some(home), HOME)];
    let rebase = |path: &PathBuf| {
        let within = places.iter().find_map(|(real, imaginary)| {
            Some(Path::new(imaginary).join(path.strip_prefix(real.as_ref()?).ok()?))
        });
        within.as_ref().unwrap_or(path).components().collect()
    };
    let mut target = attempt.parsed_target()?;
    if let Target::Path { names, .. } | Target::Socket { names } = &mut target {
        *names = names.iter().map(rebase).collect();
    }
    Ok(target)
}

fn peer_pattern(target: &Target) -> Option<String> {
    match target {
        _ if is_own(target) => Some("self".into()),
        Target::Address(peer) => {
            Some(SocketAddr::new(peer.ip().to_canonical(), peer.port()).to_string())
        }
        Target::Host { name, port } => Some(format!("{name}:{port}")),
        Target::Abstract(name) => Some(format!("unix:@{}", escape_word(name))),
        Target::Socket { names } => Some(format!("unix:{}", generalise::spell(names.first()?))),
        Target::Facility(_) | Target::Port(_) | Target::Request(_) | Target::Push(_) => {
            Lift::pattern_for(target)
        }
        Target::Path { .. } | Target::Command { .. } => None,
    }
}

fn render(
    extends: &[&str],
    allowed: &Patterns,
    comment: impl Fn(Key, &str) -> Option<String>,
) -> String {
    let head = format!(
        "# Proposed by `agent-guard learn`. It allows what the agent tried, wanted or not: read it first.\n\
         version = 1\nextends = {}\nmode = \"enforce\"\n\n[allow]\n",
        toml::Value::from(extends.to_vec())
    );
    head + &lists(allowed, comment)
}

fn lists(allowed: &Patterns, comment: impl Fn(Key, &str) -> Option<String>) -> String {
    let mut text = String::new();
    for (key, patterns) in allowed.iter().filter(|(_, patterns)| !patterns.is_empty()) {
        let lines = patterns.iter().map(|pattern| {
            let comment = comment(*key, pattern).unwrap_or_default();
            format!("    {},{comment}\n", toml::Value::from(&**pattern))
        });
        text += &format!("{} = [\n{}]\n", key.name(), lines.collect::<String>());
    }
    text
}
