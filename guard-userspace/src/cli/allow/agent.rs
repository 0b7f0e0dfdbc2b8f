//! Which agent a person means, and whether a pattern is one to give it.

use std::collections::{HashSet, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, bail};
use guard_harness::machine::{OsSystem, find_context, real_path};
use guard_policy::{Boundary, Context, Key, Lift, Stack, Tier, load, preset_for_command};
use guard_protocol::Client;
use guard_protocol::approvals::Owner;
use guard_protocol::calls;
use guard_protocol::events::{Event, timestamp};
use guard_protocol::requests::{Filter, Reply, Status};
use guard_sys::users::User;

use crate::cli::machine::Machine;

/// How far back an agent that has ended still counts.
const RECENT: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_EVENTS: usize = 20_000;

pub fn owner_of(event: &Event) -> Owner {
    Owner::new(event.uid, event.agent.clone(), event.workspace.as_ref().map(Into::into))
}

/// The caller's latest events of the last day, oldest first.
pub fn recent_events() -> anyhow::Result<VecDeque<Event>> {
    let filter = Filter { since: Some(timestamp(SystemTime::now() - RECENT)), ..Filter::default() };
    let (mut client, mut events) = (Client::connect()?, VecDeque::new());
    client.begin(calls::Events { records: false, filter, follow: false })?;
    loop {
        match client.receive::<calls::Events>()? {
            Reply::Event(event) if event.count > 0 => {
                events.drain(..events.len().saturating_sub(MAX_EVENTS - 1));
                events.push_back(Arc::unwrap_or_clone(event));
            }
            Reply::Done(_) => return Ok(events),
            _ => {}
        }
    }
}

/// Of those with this id, the ones whose workspace is nearest at or above `here`.
fn nearest(mut owners: Vec<Owner>, id: Option<&str>, here: &Path) -> (Vec<Owner>, Vec<Owner>) {
    let mut seen = HashSet::new();
    owners.retain(|owner| id.is_none_or(|id| id == owner.agent) && seen.insert(owner.clone()));
    let depth = |owner: &Owner| {
        owner.workspace.as_ref().filter(|it| here.starts_with(it)).map(|it| it.iter().count())
    };
    let deepest = owners.iter().filter_map(depth).max();
    owners.into_iter().partition(|owner| deepest.is_some() && depth(owner) == deepest)
}

/// A running agent here; else one that was denied something here lately; else, by its id, the only
/// such agent elsewhere; else the next run of that id in this directory.
pub fn find_owner(id: Option<&str>, workspace: Option<&Path>) -> anyhow::Result<Owner> {
    let here = real_path(&std::path::absolute(workspace.unwrap_or(".".as_ref()))?);
    let Status { agents, .. } = guard_protocol::ask(calls::GetStatus {})?;
    let running = agents.into_iter().map(|it| Owner::new(it.uid, it.id, it.workspace));
    let (mut found, running_elsewhere) = nearest(running.collect(), id, &here);
    if found.is_empty() {
        let (ended, ended_elsewhere) =
            nearest(recent_events()?.iter().map(owner_of).collect(), id, &here);
        let elsewhere = [running_elsewhere, ended_elsewhere]
            .into_iter()
            .filter(|_| id.is_some() && workspace.is_none());
        found = [ended].into_iter().chain(elsewhere).find(|it| !it.is_empty()).unwrap_or_default();
    }
    match (&found[..], id) {
        ([owner], _) => Ok(owner.clone()),
        ([], None) => bail!(
            "no agent of yours works in {}: change to its directory, or pass --agent",
            here.display()
        ),
        ([], Some(id)) if workspace.is_some() => {
            Ok(Owner::new(rustix::process::getuid().as_raw(), id.into(), Some(here)))
        }
        ([], Some(id)) => bail!(
            "no agent of yours has had the id {id:?} lately; for a later run, add --workspace DIR"
        ),
        (several, _) => {
            let name = |it: &Owner| {
                let place =
                    it.workspace.as_ref().map(|it| format!(" --workspace {}", it.display()));
                format!("\n  --agent {}{}  (uid {})", it.agent, place.unwrap_or_default(), it.uid)
            };
            bail!("say which agent you mean:{}", String::from_iter(several.iter().map(name)))
        }
    }
}

/// The owner with its repository, if its workspace is still there and lies in a linked worktree.
pub fn with_repository(owner: Owner) -> Owner {
    let context = |user: User| find_context(&user.home, owner.workspace.as_deref()).ok();
    let context = User::with_uid(owner.uid).ok().and_then(context);
    Owner { main_workspace: context.and_then(|it| it.main_workspace), ..owner }
}

/// What an agent is judged by.
pub struct Agent {
    stack: Stack,
    context: Context,
}

impl Agent {
    /// For one that isn't running, the preset that its id suggests stands in.
    pub fn of(owner: &Owner) -> anyhow::Result<Self> {
        if let Some((stack, context)) = guard_protocol::ask(calls::Owned { owner: owner.clone() })?
        {
            return Ok(Self { stack: Arc::unwrap_or_clone(stack), context });
        }
        let (machine, home) = (Machine::as_configured()?, User::with_uid(owner.uid)?.home);
        let context = find_context(&home, owner.workspace.as_deref())?;
        let preset =
            if owner.workspace.is_some() { preset_for_command(&owner.agent) } else { "secrets" };
        let policy =
            machine.resolve(&load(preset, &machine.config.policy_dir, &OsSystem)?, &context)?;
        Ok(Self { stack: machine.stack(policy, &context)?, context })
    }

    /// Reads a pattern as it was typed here. It is an error if it would do nothing, or, without
    /// `force`, if it gives the boundary away.
    pub fn vet(&self, typed: (Key, &str, Tier), force: bool) -> anyhow::Result<Lift> {
        let (here, policy) =
            (std::env::current_dir().context("the current directory")?, &self.stack.layers[0]);
        let lift = Lift::typed(typed, &here, policy, &self.context, &OsSystem)?;
        let what = format!("{} {}", lift.key().name(), lift.pattern());
        if let Some(obstacle) = lift.obstacle(&self.stack) {
            bail!("{what} can't be allowed: {obstacle}");
        }
        // An answer lifts no deny, so its command can't be one that a preset forbids.
        let is_harmless = force || (lift.key(), lift.over()) == (Key::Command, Tier::Ask);
        if let Some(why) =
            Boundary::of(policy, &self.context).given_away_by(&lift).filter(|_| !is_harmless)
        {
            bail!("{what} would give the boundary away: {why}\n  help: name less, or pass --force");
        }
        Ok(lift)
    }
}
