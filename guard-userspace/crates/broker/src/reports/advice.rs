//! What a person can do about a denial.

use std::sync::LazyLock;

use guard_common::report::flag;
use guard_common::verdict::{CEILING, FLOOR, Layers, Op, Verdict};
use guard_policy::{
    Context, EmptySystem, Key, Lift, Resolved, Stack, Target, Tier, load_text, normalise_host,
    personal, preset_text,
};
use guard_protocol::events::Event;

use super::describe::commands;
use crate::approvals::suggest;
use crate::reports::Decoded;
use crate::scopes::Scopes;

/// Nobody reads a longer pattern. A command gets one for its like instead.
const MAX_OFFERED_BYTES: usize = 1024;

pub fn withheld(way_out: &str) -> String {
    format!("allowing it would give the boundary away: {way_out}")
}

/// The spelling of a command to which some layer objects, with only the names that it objects to.
pub fn refused_command(report: &Decoded, stack: &Stack) -> Option<Target> {
    let spellings = commands(report).filter(|_| !report.has(flag::TRUNCATED))?;
    spellings.into_iter().find_map(|command| {
        let Target::Command { mut names, args, piped } = command else { return None };
        names.retain(|name| {
            let alone = Target::Command { names: vec![name.clone()], args: args.clone(), piped };
            stack.explain(Op::Command, &alone).verdict != Verdict::Allow
        });
        (!names.is_empty()).then_some(Target::Command { names, args, piped })
    })
}

/// Whether the preset `packages` opens the host of `HOST:PORT`.
fn is_registry(peer: &str) -> bool {
    static PRESET: LazyLock<Option<Resolved>> = LazyLock::new(|| {
        let parsed = load_text("packages", preset_text("packages")?).ok()?;
        parsed.resolve(&Context::default(), &EmptySystem).ok()
    });
    let host = peer.rsplit_once(':').unwrap_or_default().0;
    PRESET.as_ref().is_some_and(|it| !it.host_rules(host).is_empty())
}

/// A refusal by some layers of a scope's stack.
pub struct Refusal<'a> {
    pub scopes: &'a Scopes,
    pub serial: u32,
    pub stack: &'a Stack,
    pub layers: Layers,
}

impl Refusal<'_> {
    /// Gives the event its advice. A connection that it tells by a host's name needs no `target`.
    pub fn advise(&self, op: Op, target: Option<&Target>, event: &mut Event) {
        let is_refused = event.verdict != Verdict::WouldDeny.name() && self.layers & FLOOR == 0;
        let Some(key) = Key::of(op).filter(|_| is_refused) else { return };
        match self.pattern(key, target, event) {
            Ok(Some(pattern)) => {
                let agent = self.scopes.agent_of(self.serial).record;
                event.offer(pattern, !agent.answers_to(agent.user.uid));
                if let Some(advice) = event
                    .advice
                    .as_mut()
                    .filter(|_| key == Key::Connect && is_registry(&event.target))
                {
                    *advice +=
                        "; to install and fetch but not publish, start it with --with packages";
                }
                // A tool that the presets don't know needs its settings in every project.
                let is_own = agent.launch.as_ref().is_some_and(|it| it.policy_source.personal);
                let settings =
                    personal::settings_around(&agent.context.home, event.target.as_ref())
                        .filter(|_| is_own && key == Key::Read && event.rule.is_none());
                let is_plain =
                    |it: &&str| it.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
                if let Some(path) = settings.as_ref().and_then(|it| it.to_str()).filter(is_plain) {
                    event.advice = Some(format!(
                        "to allow it, with any token there: agent-guard allow --everywhere read {path}"
                    ));
                }
            }
            Ok(None) => {}
            Err(obstacle) => event.advice = Some(obstacle),
        }
    }

    fn pattern(
        &self,
        key: Key,
        target: Option<&Target>,
        event: &Event,
    ) -> Result<Option<String>, String> {
        if self.layers & CEILING != 0 {
            return Err("only an administrator can change the ceiling".into());
        }
        let mut causes = self.stack.policies().filter(|(bit, _)| self.layers >> bit & 1 == 1);
        let launch = self.scopes.agent_of(self.serial).record.launch.as_ref();
        let chosen =
            launch.and_then(|it| it.unsaved.as_ref()).into_iter().chain(&self.stack.layers[..1]);
        let is_chosen = |policy| chosen.clone().any(|it| it.brings(policy));
        if let Some((_, policy)) = causes.find(|(_, policy)| !is_chosen(policy)) {
            return Err(format!(
                "`allow` can't lift {}, which you didn't choose at launch",
                policy.name()
            ));
        }
        let host =
            event.target.rsplit_once(':').filter(|_| key == Key::Connect).map(|(host, _)| host);
        let is_named = |host: &str| {
            host != "unix"
                && host.parse::<std::net::Ipv4Addr>().is_err()
                && normalise_host(host).as_deref() == Some(host)
        };
        if host.is_some_and(is_named) {
            let Ok(lift) = Lift::new(key, &event.target, Tier::Deny) else { return Ok(None) };
            let is_private = event.rule.as_ref().is_some_and(|rule| rule.tier == "private");
            if let Some(way_out) =
                self.scopes.boundary(self.serial).given_away_by(&lift).filter(|_| is_private)
            {
                return Err(withheld(way_out));
            }
            return lift.obstacle(self.stack).map_or(Ok(Some(event.target.clone())), Err);
        }
        let Some(target) = target else { return Ok(None) };
        if let Some(way_out) = self.scopes.boundary(self.serial).crossed_by(key, target) {
            return Err(withheld(way_out));
        }
        let exact = Lift::pattern_for(target).filter(|it| it.len() <= MAX_OFFERED_BYTES);
        if key != Key::Command {
            return Ok(exact);
        }
        // The log must not get a secret by way of the pattern.
        let is_fit = |_: &String| !event.target.contains("[redacted]");
        Ok(exact.filter(is_fit).or_else(|| suggest(target, "/".as_ref())))
    }
}
