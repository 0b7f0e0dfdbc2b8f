//! New agents, by `run` and `attach`, and their policies anew by a user's `reload`.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, bail, ensure};
use guard_policy::{Addition, Stack};
use guard_protocol::calls::Guard;
use guard_protocol::journal::is_run_id;
use guard_protocol::requests::{
    Journaling, Launched, NewAgent, Proposal, Reviewing, Started, check_id,
};
use guard_protocol::review::MAX_ADDED_PATTERNS;
use guard_sys::cgroup::{self, Cgroup};
use guard_sys::process::{Process, cgroup_of};
use guard_sys::users::User;

use super::checkpoints::may_change;
use super::lifecycle::{self, NewScope};
use super::{health, names, rebuild};
use crate::library::is_roots;
use crate::mounts;
use crate::policies::Generation;
use crate::scopes::granted::GrantRules;
use crate::scopes::records::{AgentRecord, Extension, Launch, Layer, Role, ScopeRecord};
use crate::scopes::running::{mark, mark_own};
use crate::scopes::stack::{self, Below};
use crate::scopes::{Agent, AgentRef, Built, Caller, Scopes};
use crate::state::{Broker, State};
use crate::tables::Purpose;

/// An agent that has passed every check, with its policies resolved.
pub struct Candidate {
    id: String,
    record: AgentRecord,
    layer: Layer,
    roots: Arc<Generation>,
    notices: Vec<String>,
}

impl Candidate {
    fn holds_commands(&self) -> bool {
        !self.layer.audit && self.layer.policy.asks_to_run()
            || self.record.ceiling.as_ref().is_some_and(|it| it.asks_to_run())
    }

    pub fn proposal(&self) -> anyhow::Result<Proposal> {
        let has_containers = self.layer.policy.containers_rule().is_some();
        let ceiling = self.record.ceiling.as_ref().filter(|it| has_containers && !it.audits());
        ensure!(
            ceiling.is_none_or(|it| it.admits_containers()),
            "the administrator's ceiling allows no containers; it would have to extend the preset `containers`"
        );
        Ok(Proposal { holds_commands: self.holds_commands(), has_containers })
    }
}

pub async fn validate(
    broker: &Broker,
    caller: &Caller,
    new: NewAgent,
) -> anyhow::Result<Candidate> {
    health::require_enforcing()?;
    check_id(&new.id)?;
    let (uid, policies) = (new.user.unwrap_or(caller.uid), &broker.policies);
    ensure!(caller.uid == 0 || uid == caller.uid, "only root may pass --user");
    let user = policies.look_up(uid, "the user database", move || User::with_uid(uid)).await?;
    let NewAgent { id, context, program, events, policy_source, protected, sealed, run, .. } = new;
    ensure!(run.as_deref().is_none_or(is_run_id), "the run's id is malformed");
    let roots = policies.current();
    let (mut layer, mut notices) =
        policies.layer(&roots, new.policy, new.additions, (&user, &context)).await?;
    layer.audit = new.audit;
    if caller.uid == 0 && layer.source.is_none() {
        let policy = layer.policy.clone();
        let is_roots =
            policies.look_up(0, "the policy's file", move || Ok(is_roots(policy.files()))).await?;
        let file = new.file.filter(|_| is_roots);
        layer.source = file.and_then(|file| file.into_os_string().into_string().ok());
    }
    let discovery = layer.discovery().cloned();
    if layer.source.is_none() {
        layer.extension = Extension::of("", Vec::from_iter(discovery.clone().map(Addition::from)));
    }
    notices.extend(layer.policy.notices().iter().map(|it| it.describe(layer.policy.name())));
    let ceiling = policies.ceiling(&roots, (&user, &context), discovery, caller.uid != 0).await?;
    // The program can be run despite every default, the ceiling's too. So under a ceiling
    // only root may name it, and others get the daemon's own.
    let is_trusted = caller.uid == 0 || ceiling.is_none();
    let program = if is_trusted { program } else { std::env::current_exe().ok() };
    let needs_run = || {
        let may_change = |workspace| may_change(&layer.policy, workspace);
        !layer.audits() && context.workspace.as_deref().is_some_and(may_change)
    };
    let (uid, run) = (caller.uid, run.filter(|_| new.insists_on_run || needs_run()));
    let is_fit = |it: &Reviewing| it.token.len() <= 64 && it.patterns.len() <= MAX_ADDED_PATTERNS;
    ensure!(new.review.as_ref().is_none_or(is_fit), "the run's review is malformed");
    let (unsaved, review, has_listener) = (None, new.review, false);
    let launch =
        Some(Launch { uid, policy_source, protected, sealed, run, unsaved, review, has_listener });
    let (attached, namespaces, frozen) = Default::default();
    let record = AgentRecord {
        user,
        context,
        ceiling,
        attached,
        namespaces,
        program,
        events,
        frozen,
        launch,
    };
    Ok(Candidate { id, record, layer, roots, notices })
}

/// Builds a candidate's table. The mounts of `process` name its files too.
async fn prepare(
    broker: &'static Broker,
    Candidate { id, mut record, layer, roots, .. }: Candidate,
    process: Option<&Process>,
) -> anyhow::Result<NewScope> {
    let view = {
        let mounts = &mut broker.lock().mounts;
        mounts.refresh_all();
        record.namespaces.extend(mounts.follow_if_alive(process)?);
        mounts.view(&record.namespaces)
    };
    let rules =
        GrantRules::default().updated(&broker.approvals.active(&record.owner(&id)), &record);
    let (uid, mut role) = (record.user.uid, Role::Agent(record.into()));
    let stack = stack::stack(&role, Some(&layer), Below::Machine(&roots.floor, &rules))?;
    // It gets no monitor, so any rule that `reload` brings will have to ask.
    if let Role::Agent(record) = &mut role
        && !stack.holds_files()
    {
        record.launch.iter_mut().for_each(|it| it.review = None);
    }
    lifecycle::make_room(broker, uid, None).await?;
    let table = broker.tables.build(uid, &stack, &view, Purpose::NewScope).await?;
    names::require_resolver(broker, &stack).await?;
    let agent = Some(Agent::new(view, rules, Some(roots.number)));
    Ok(NewScope { id, role, layer: Some(layer), built: Built { stack, table }, agent })
}

/// Guards a child of the caller, which waits for that. Also returns any warnings.
pub async fn start(
    broker: &'static Broker,
    caller: &Caller,
    (new, mut candidate): (NewAgent, Candidate),
    Guard { child, has_listener }: Guard,
) -> anyhow::Result<(Started, Vec<String>)> {
    let child = Process::open(child).context("finding the command's process")?;
    require_own_child(&broker.lock(), caller, &child)?;
    let (number, is_roots) = mounts::of(&child).map(|it| (it.number, it.is_arranged_by_root))?;
    let own_mounts = (is_roots && !broker.lock().mounts.is_host(number)).then_some(&child);
    loop {
        candidate.record.launch.iter_mut().for_each(|it| it.has_listener = has_listener);
        let (generation, mut notices) = (candidate.roots.number, candidate.notices.clone());
        let journaling = match candidate.record.run() {
            None => Journaling::Off,
            Some(_) if candidate.layer.audits() => Journaling::Audited,
            Some(_) => Journaling::Enforced,
        };
        let scope = prepare(broker, candidate, own_mounts).await?;
        // A reload that came meanwhile didn't know of this agent.
        if broker.policies.current().number == generation {
            let (info, state) = (stack::launch_info(&scope.built.stack, 0), &mut broker.lock());
            state.mounts.follow_if_alive(own_mounts)?;
            let serial = guard_child(state, caller, &child, scope)?;
            if !mark(&child, true) {
                notices.push("the guard has no room to mark the agent's process, so it has no [private] rights".into());
            }
            return Ok((Started { serial, info, journaling }, notices));
        }
        candidate = validate(broker, caller, new.clone()).await?;
    }
}

/// Returns the child's cgroup.
fn require_own_child(state: &State, caller: &Caller, child: &Process) -> anyhow::Result<PathBuf> {
    let (status, origin) = (child.status()?, child.cgroup(&state.broker.cgroups)?);
    // A run's listener stands between the two.
    let grandparent = || Some(Process::open(status.parent).ok()?.status().ok()?.parent);
    ensure!(
        (status.parent == caller.process.pid() || grandparent() == Some(caller.process.pid()))
            && caller.process.is_alive()
            && (caller.uid == 0 || status.uids == [caller.uid; 4])
            && state.scopes.at(&origin).is_none(),
        "only the caller's own unguarded child can be guarded, from the daemon's PID namespace"
    );
    Ok(origin)
}

fn guard_child(
    state: &mut State,
    caller: &Caller,
    child: &Process,
    scope: NewScope,
) -> anyhow::Result<u32> {
    // Inside the caller's cgroup, the agent stays under the limits and the lifetime of its
    // slice, login and unit.
    let stem = match require_own_child(state, caller, child)? {
        origin if origin == state.broker.cgroups => cgroup::own(&origin).join(&scope.id),
        origin => origin.join(format!("agent-guard-{}", scope.id)),
    };
    let serial = lifecycle::create(state, &stem, scope)?;
    state.scopes[serial].record.admit(child).inspect_err(|_| _ = lifecycle::reap(state, serial))?;
    state.events.expect_run(serial, caller.uid);
    Ok(serial)
}

/// The serial and the stack that an agent will have once it is attached.
pub async fn foresee(
    broker: &'static Broker,
    caller: &Caller,
    new: NewAgent,
    path: PathBuf,
) -> anyhow::Result<(u32, Arc<Stack>)> {
    let cgroup = attachable(broker, caller, path).await?;
    let Candidate { id, record, layer, roots, .. } = validate(broker, caller, new).await?;
    let earlier = earlier_attachment(&broker.lock().scopes, &cgroup, &id, &record.user)?;
    let rules =
        GrantRules::default().updated(&broker.approvals.active(&record.owner(&id)), &record);
    let stack = stack::stack(
        &Role::Agent(record.into()),
        Some(&layer),
        Below::Machine(&roots.floor, &rules),
    )?;
    Ok((earlier.map_or_else(lifecycle::next_serial, Ok)?, stack))
}

/// Guards a cgroup that exists, or replaces its policy. `serial` is from [`foresee`]. Returns any warnings.
pub async fn attach(
    broker: &'static Broker,
    caller: &Caller,
    (serial, new): (u32, NewAgent),
    path: PathBuf,
) -> anyhow::Result<Vec<String>> {
    let cgroup = attachable(broker, caller, path).await?;
    // Root vouches for a container's mounts by attaching it; a user's word isn't enough.
    let is_trusted =
        |it: &Process| caller.uid == 0 || mounts::of(it).is_ok_and(|it| it.is_arranged_by_root);
    let first =
        cgroup.processes().into_iter().find_map(|pid| Process::open(pid).ok()).filter(is_trusted);
    loop {
        let mut candidate = validate(broker, caller, new.clone()).await?;
        candidate.record.attached = true;
        let (generation, mut notices) = (candidate.roots.number, candidate.notices.clone());
        if candidate.layer.policy.env().drops_any() {
            notices.push("`attach` starts no process, so env.drop has no effect: unset those variables in the unit".into());
        }
        let user = candidate.record.user.clone();
        let earlier = earlier_attachment(&broker.lock().scopes, &cgroup, &new.id, &user)?;
        if let Some(agent) = earlier {
            ensure!(agent == serial, "another `attach` came in between");
            rebuild::replace(broker, agent, candidate.record, candidate.layer).await?;
            return Ok(notices);
        }
        let scope = prepare(broker, candidate, first.as_ref()).await?;
        let state = &mut broker.lock();
        if broker.policies.current().number == generation
            && earlier_attachment(&state.scopes, &cgroup, &new.id, &user)?.is_none()
        {
            state.mounts.follow_if_alive(first.as_ref())?;
            lifecycle::attach(state, serial, cgroup.clone(), scope)?;
            mark_own(&cgroup, &state.scopes[serial].stack);
            return Ok(notices);
        }
    }
}

/// The cgroup that a caller may attach: for root any, for others only the one that they are
/// in and own, as a user's service is.
async fn attachable(broker: &Broker, caller: &Caller, path: PathBuf) -> anyhow::Result<Cgroup> {
    let root = &broker.cgroups;
    if caller.uid != 0 {
        let own = caller.process.cgroup(root)?;
        ensure!(
            own == path && own.metadata()?.uid() == caller.uid,
            "only root may attach a cgroup, but for a user's service that attaches itself"
        );
    }
    let open = move || Cgroup::open(&path);
    let cgroup = broker.policies.look_up(caller.uid, "the cgroup's path", open).await?;
    let (path, shown) = (&cgroup.path, cgroup.path.display());
    ensure!(path.starts_with(root), "{shown} is outside {}", root.display());
    for vital in [1, std::process::id()].map(|pid| cgroup_of(pid, root)) {
        ensure!(!vital?.starts_with(path), "{shown} holds init or the controller itself");
    }
    ensure!(!path.starts_with(cgroup::own(root)), "{shown} overlaps the guard's own cgroups");
    Ok(cgroup)
}

/// The agent that attaching `cgroup` again would replace. Any other overlap is an error, but a
/// run that was started in this cgroup keeps its own policy.
fn earlier_attachment(
    scopes: &Scopes,
    cgroup: &Cgroup,
    id: &str,
    user: &User,
) -> anyhow::Result<Option<u32>> {
    let overlaps = |other: &&ScopeRecord| {
        (cgroup.path.starts_with(&other.cgroup.path)
            || other.is_attached() && other.cgroup.path.starts_with(&cgroup.path))
            && !other.cgroup.is_gone()
    };
    let Some(other) = scopes.agents().map(|agent| &scopes[agent.serial].record).find(overlaps)
    else {
        return Ok(None);
    };
    let old = scopes.agent_of(other.serial).record;
    if !old.attached || other.cgroup != *cgroup || other.id != id || old.user != *user {
        bail!("{} overlaps agent {}", cgroup.path.display(), other.id);
    }
    Ok(Some(other.serial))
}

/// The running agents whose policies `uid` chose.
pub fn launched_by(scopes: &Scopes, uid: u32) -> Vec<Launched> {
    let launched = |AgentRef { serial, id, record }| {
        let launch = record.launch.as_ref().filter(|launch| launch.uid == uid)?;
        (!scopes[serial].record.has_ended()).then(|| Launched {
            serial,
            id: id.to_owned(),
            uid: record.user.uid,
            context: record.context.clone(),
            policy_source: launch.policy_source.clone(),
            discovery: scopes.discovery_of(serial),
        })
    };
    scopes.agents().filter_map(launched).collect()
}

/// Gives an agent the policy of `new`, which its client has read again, and keeps all else. Returns any warnings.
pub async fn reapply(
    broker: &'static Broker,
    caller: &Caller,
    serial: u32,
    new: NewAgent,
) -> anyhow::Result<Vec<String>> {
    let record = broker.lock().scopes.get(serial).map(|scope| scope.record.clone());
    let (old, launch) = (record.as_ref().and_then(ScopeRecord::agent))
        .and_then(|it| Some((it.clone(), it.launch.clone().filter(|it| it.uid == caller.uid)?)))
        .context("no such agent of yours is running")?;
    let ScopeRecord { id, layer, .. } = record.context("the agent has ended")?;
    ensure!(new.id == id && new.context == old.context, "the request is for another agent");
    let launch = Launch { protected: new.protected.clone(), ..launch };
    let new = NewAgent { user: Some(old.user.uid), audit: layer.is_some_and(|it| it.audit), ..new };
    let mut candidate = validate(broker, caller, new).await?;
    if candidate.holds_commands() && !launch.has_listener && !old.attached {
        candidate.notices.push(format!(
            "{id} was started without asked commands. Until it is started again, a shell with job \
             control takes one that waits for a stopped job"
        ));
    }
    let record = AgentRecord { launch: Some(launch), ..old };
    rebuild::replace(broker, serial, record, candidate.layer).await?;
    tracing::info!("uid {} reloaded the policy of agent {id}", caller.uid);
    Ok(candidate.notices)
}
