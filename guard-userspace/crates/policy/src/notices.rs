//! What whoever starts an agent must hear about its policy: rules that can't mean what they seem
//! to, and what the launch does to the others.

use guard_common::verdict::{Op, Verdict};

use crate::discovery::{Discovery, env_names};
use crate::keys::{Key, Tier};
use crate::presets::preset_of_label;
use crate::rules::{List, Resolved, Warning};
use crate::target::Target;
use crate::text::printable;
use crate::vetting::LEFT_OUT;

/// A generated policy may repeat one mistake thousands of times.
const MAX_MISTAKES: usize = 50;
/// Those of Squid, SOCKS and Privoxy.
const PROXY_PORTS: [u16; 3] = [3128, 1080, 8118];
/// The shell does these itself, and starts no program.
pub const SHELL_BUILTINS: [&str; 13] = [
    ".", "alias", "cd", "command", "eval", "exec", "export", "read", "set", "source", "trap",
    "ulimit", "unset",
];

/// Whether `text` has `c` without a backslash before it, and `then` holds for what follows.
fn has(text: &str, c: char, then: impl Fn(&str) -> bool) -> bool {
    text.match_indices(c)
        .any(|(at, _)| !text[..at].ends_with('\\') && then(&text[at + c.len_utf8()..]))
}

/// Why a pattern that is valid is unlikely to match what its author meant.
fn mistake(key: Key, pattern: &str) -> Option<&'static str> {
    let is_odd = |c: char| {
        !c.is_ascii()
            && (c.is_whitespace()
                || c == '\u{ad}'
                || printable(&c.to_string()).len() != c.len_utf8())
    };
    if pattern.contains(is_odd) {
        return Some("it has a no-break space or an invisible character: type it again");
    }
    if has(pattern, '$', |rest| {
        rest.starts_with(|c: char| c.is_ascii_alphabetic() || "_(".contains(c))
    }) {
        return Some("no shell expands it, so `$` is plain text: write `~`, or `${env:NAME}`");
    }
    if pattern.contains(['“', '”', '‘', '’']) && key == Key::Command {
        return Some("its quotes are matched as text: leave them out");
    }
    match key {
        Key::Command => command_mistake(pattern.trim().trim_start_matches("| ")),
        Key::Request | Key::Push => None,
        Key::Connect if !pattern.starts_with("unix:") => None,
        _ => path_mistake(pattern),
    }
}

fn path_mistake(pattern: &str) -> Option<&'static str> {
    let is_next = |rest: &str| rest.trim_start().starts_with(['/', '~']) && !pattern.contains('{');
    if has(pattern, ',', is_next) || has(pattern, ' ', |rest| rest.starts_with("~/")) {
        Some("it is one path: give each path its own quotes")
    } else if pattern.contains('{') && has(pattern, ',', |rest| rest.starts_with(' ')) {
        Some("the space after a comma is part of the name: leave it out")
    } else if has(pattern, '(', |rest| rest.split(')').next().is_some_and(|it| it.contains('|'))) {
        Some("it is no regular expression: write `{a,b}` for either")
    } else if pattern.contains("/~/") {
        Some("`~` is the home directory only at the start")
    } else {
        None
    }
}

fn command_mistake(pattern: &str) -> Option<&'static str> {
    let program = pattern.split([' ', '\t']).next().unwrap_or_default();
    let has_word = |test: &dyn Fn(&str) -> bool| pattern.split([' ', '\t']).any(test);
    Some(if program.contains('(') {
        "that is a harness's own syntax: write only the command, as in `git push *`"
    } else if pattern.ends_with(":*") && !pattern.ends_with("\\:*") {
        "`:*` is matched as text: for any further arguments, write ` *`"
    } else if has_word(&|word| {
        word.trim_start_matches('-').starts_with(['‐', '‑', '‒', '–', '—', '−'])
    }) {
        "an option starts with a typographic dash: type `-` or `--`"
    } else if has_word(&|word| word.starts_with(['"', '\'', '`'])) {
        "the shell removes quotes before a rule sees the words: leave them out"
    } else if has_word(&|word| {
        matches!(word, ">" | ">>" | "<" | "&" | "2>&1")
            || word.len() > 1 && word.ends_with(';') && !word.ends_with("\\;")
    }) {
        "a rule sees one program's words, and none of the shell's operators"
    } else if program.starts_with('^') || has_word(&|word| word == ".+") || pattern.ends_with(".*$")
    {
        "it is no regular expression: `*` stands for any text"
    } else if program.contains('=') || SHELL_BUILTINS.contains(&program) {
        "the shell does that itself, and starts no such program"
    } else {
        return None;
    })
}

impl Resolved {
    /// What `run` and `check` say about it, and about its subagent types.
    pub fn notices(&self) -> Vec<Warning> {
        let mut notices = Vec::new();
        for notice in
            self.notices.iter().cloned().chain(self.subagents.values().flat_map(Self::notices))
        {
            // One cause, such as a variable, may bear on several rules.
            let is_said = |it: &Warning| {
                *it == notice
                    || it.message == notice.message && notice.message.starts_with(LEFT_OUT)
            };
            if !notices.iter().any(is_said) {
                notices.push(notice);
            }
        }
        notices
    }
}

pub(crate) fn likely_mistakes(policy: &Resolved) -> Vec<Warning> {
    let lists =
        policy.lists.iter().chain(&policy.excepts).filter(|it| preset_of_label(&it.file).is_none());
    let rules = lists
        .flat_map(|list| list.rules.iter().chain(list.own_exceptions()).map(move |it| (list, it)));
    let mistakes = rules.filter(|(_, rule)| rule.origin.is_none()).filter_map(|(list, rule)| {
        let unset = env_names(&rule.pattern)
            .next()
            .filter(|_| rule.any.is_empty() && list.tier != Tier::Allow);
        let message = match unset {
            Some(name) => format!("it matches nothing here, since {name} has no usable value"),
            None => format!(
                "it may not match what you mean: {}",
                mistake(list.key, rule.pattern.trim_start_matches('!'))?
            ),
        };
        Some(Warning { message, rule: Some(list.cite(rule)) })
    });
    let mut mistakes = Vec::from_iter(mistakes.take(MAX_MISTAKES + 1));
    if mistakes.len() > MAX_MISTAKES {
        mistakes[MAX_MISTAKES] =
            Warning { message: "more rules may not match what you mean".into(), rule: None };
    }
    mistakes
}

pub(crate) fn allowed_proxies(policy: &Resolved, discovery: &Discovery) -> Vec<Warning> {
    let anywhere = Target::Host { name: "q7q.example".into(), port: 443 };
    let restricts = |list: &List| {
        list.key == Key::Connect && list.tier != Tier::Allow && !list.rules.is_empty()
    };
    if policy.decide(Op::Connect, &anywhere).verdict == Some(Verdict::Allow)
        && !policy.lists.iter().chain(&policy.aside).any(restricts)
    {
        return Vec::new();
    }
    let named =
        discovery.proxies.iter().map(|(name, peer)| (format!("the proxy of {name}"), peer.clone()));
    let rules = policy
        .lists
        .iter()
        .filter(|it| (it.tier, it.key) == (Tier::Allow, Key::Connect))
        .flat_map(|it| it.matchers());
    let usual = rules
        .map(ToString::to_string)
        .filter(|it| PROXY_PORTS.iter().any(|port| it.ends_with(&format!(":{port}"))));
    let mut notices: Vec<Warning> = Vec::new();
    for (what, peer) in named.chain(usual.map(|peer| ("a proxy's usual port".into(), peer))) {
        let Ok(target) = Target::parse(Op::Connect, &peer) else { continue };
        let decision = policy.decide(Op::Connect, &target);
        if decision.verdict == Some(Verdict::Allow)
            && notices.iter().all(|it| it.rule != decision.rule)
        {
            let message = format!(
                "it allows {peer}, {what}. A proxy reaches any host, so it voids the rules about hosts. Leave the rule out: the gateway uses the proxy by itself"
            );
            notices.push(Warning { message, rule: decision.rule });
        }
    }
    notices
}
