//! From a scope's record to the layers that judge it.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::ensure;
use guard_common::table::Facility;
use guard_common::verdict::{AGENT_LAYER, CEILING, Layers, Op, Verdict, with_floor};
use guard_policy::{Floor, Resolved, Stack, Target, personal};
use guard_protocol::config::Config;
use guard_protocol::paths;
use guard_protocol::requests::LaunchInfo;

use super::granted::GrantRules;
use super::records::{Layer, Role};
use crate::events::own_files;
use crate::files;

/// `path` with the symlinks resolved in the part of it that exists.
fn real(path: &Path) -> PathBuf {
    let as_root = |error: io::Error| match error.kind() {
        io::ErrorKind::PermissionDenied => files::look(path).map(|it| it.path.into()),
        _ => Err(error),
    };
    path.canonicalize().or_else(as_root).unwrap_or_else(|_| {
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => real(parent).join(name),
            _ => path.to_owned(),
        }
    })
}

fn all_real(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<PathBuf> {
    paths.into_iter().map(|path| real(path.as_ref())).collect()
}

/// With these closed, glibc falls back to DNS, where host name rules apply.
fn resolver_sockets() -> Vec<PathBuf> {
    all_real(["/run/nscd/socket", "/run/systemd/resolve/io.systemd.Resolve"])
}

/// The guard's own files and sockets.
pub fn floor(config: &Config, config_file: Option<&Path>) -> Floor {
    use paths::{CONFIG, CONFIG_DIR, LOG_DIR, PINS, RUN_DIR, STATE_DIR};
    let own = [CONFIG_DIR, CONFIG, RUN_DIR, STATE_DIR, LOG_DIR, PINS];
    let logs = config.logs().into_iter().flat_map(own_files);
    let logs = logs.filter(|file| !real(file).starts_with(LOG_DIR));
    let configured = logs.chain([config.policy_dir.clone()]);
    // glibc asks these about users and groups, and falls back to the files.
    let user_databases = ["DynamicUser", "Multiplexer", "Home", "Machine"]
        .map(|name| format!("/run/systemd/userdb/io.systemd.{name}"));
    Floor {
        unwritable: [all_real(own), all_real(configured), all_real(config_file)].concat(),
        unreadable: [all_real(config.secret_files()), all_real([paths::RECORDS, paths::GATEWAYS])]
            .concat(),
        closed_sockets: all_real([paths::CONTROL_SOCKET]),
        open_sockets: all_real([paths::AGENT_SOCKET]),
        quiet_sockets: [resolver_sockets(), all_real(user_databases)].concat(),
        runnable: Vec::new(),
    }
}

fn push_layer(stack: &mut Stack, policy: Arc<Resolved>, audit: bool) -> anyhow::Result<()> {
    let bit = AGENT_LAYER + stack.layers.len();
    // A monitor knows what the files had before only for the rules that its agent began with.
    let holding = stack
        .policies()
        .filter(|it| it.0 <= AGENT_LAYER && stack.enforcing >> it.0 & 1 == 1)
        .map(|it| it.1);
    let asking =
        (bit > AGENT_LAYER).then(|| policy.asking_for_reviews(&Vec::from_iter(holding))).flatten();
    let policy = asking.map_or(policy, Arc::new);
    ensure!(bit < Layers::BITS as usize, "too many policies are nested");
    if !audit && !policy.audits() {
        stack.enforcing = with_floor(stack.enforcing | 1 << bit);
    }
    stack.floor.unwritable.extend_from_slice(policy.files());
    stack.layers.push(policy);
    Ok(())
}

fn push_ceiling(stack: &mut Stack, ceiling: Option<Arc<Resolved>>) {
    if let Some(ceiling) = &ceiling {
        stack.enforcing = with_floor(if ceiling.audits() { 0 } else { CEILING });
        stack.floor.unwritable.extend_from_slice(ceiling.files());
    }
    stack.ceiling = ceiling;
}

/// What a scope's own layers come on top of.
pub enum Below<'a> {
    Machine(&'a Floor, &'a GrantRules),
    Parent(&'a Stack),
}

/// The layers of a scope.
pub fn stack(role: &Role, layer: Option<&Layer>, below: Below) -> anyhow::Result<Arc<Stack>> {
    let mut stack = match below {
        Below::Machine(floor, grants) => {
            Stack { floor: floor.clone(), grants: grants.numbered.clone(), ..Stack::default() }
        }
        Below::Parent(parent) => parent.clone(),
    };
    let had_names = stack.has_host_rules();
    match role {
        Role::Agent(agent) => {
            push_ceiling(&mut stack, agent.ceiling.clone());
            let homes =
                [&agent.user.home, &agent.context.home].map(|it| it.join(personal::DIRECTORY));
            let protected = agent.launch.iter().flat_map(|launch| &launch.protected);
            let mut own =
                Vec::from_iter(homes.iter().chain(protected).chain(&agent.events).cloned());
            own.dedup();
            stack.floor.unwritable.extend(own);
            let stores = [&agent.user.home, &agent.context.home].map(|it| it.join(personal::STATE));
            let sealed = agent.launch.iter().flat_map(|launch| &launch.sealed);
            stack
                .floor
                .unreadable
                .extend(BTreeSet::from_iter(stores.iter().chain(sealed).cloned()));
            stack.floor.runnable.extend(agent.program.clone());
        }
        Role::Subagent { kind, .. } => {
            // A type that no policy lists is only a label; one already applied adds nothing.
            let typed = kind.as_deref().and_then(|kind| stack.subagent(kind)).cloned();
            let is_new = |it: &Arc<Resolved>| {
                stack.layers[1..]
                    .iter()
                    .all(|old| (old.name(), old.hash()) != (it.name(), it.hash()))
            };
            if let Some(policy) = typed.map(Arc::new).filter(is_new) {
                push_layer(&mut stack, policy, false)?;
            }
        }
    }
    if let Some(Layer { policy, audit, .. }) = layer {
        // No person chose a policy that a subagent brought along, so `allow` lifts none of its denies.
        let lifted = match below {
            Below::Machine(_, grants) => {
                (!grants.lifts.is_empty()).then(|| policy.lifted(&grants.lifts))
            }
            Below::Parent(parent) => policy.answered_like(&parent.layers[0]),
        };
        let lifted = match role {
            Role::Agent(agent) => {
                let patterns = agent.review().map_or(&[][..], |it| &it.patterns);
                let own = lifted.as_ref().unwrap_or(policy).reviewing(&agent.context, patterns)?;
                Some(if agent.run().is_some() {
                    own.recording_changes(&agent.context)
                } else {
                    own
                })
            }
            Role::Subagent { .. } => lifted,
        };
        push_layer(&mut stack, lifted.map_or_else(|| policy.clone(), Arc::new), *audit)?;
    }
    if let Role::Agent(agent) = role {
        let workspace = agent.context.workspace.as_deref();
        let is_reviewed = |it: &Path| {
            it.ends_with(personal::PROJECT_FILE) && workspace.is_some_and(|top| it.starts_with(top))
        };
        stack.floor.unwritable.retain(|it| !is_reviewed(it));
        for policy in
            stack.ceiling.iter_mut().chain(&mut stack.layers).filter(|_| agent.review().is_none())
        {
            policy.asking_for_reviews(&[]).into_iter().for_each(|it| *policy = it.into());
        }
    }
    // A pattern answers the ceiling's questions, and lifts none of its denies.
    if let Below::Machine(_, grants) = below
        && let Some(ceiling) = stack.ceiling.as_mut().filter(|it| it.asks())
    {
        let answers = grants.lifts.iter().map(|(id, lift)| (id.clone(), lift.as_answer()));
        *ceiling = ceiling.lifted(&Vec::from_iter(answers)).into();
    }
    if let (Role::Agent(agent), Below::Machine(_, grants)) = (role, &below)
        && let Some(unsaved) = agent.launch.as_ref().and_then(|launch| launch.unsaved.as_ref())
    {
        let audit = stack.enforcing >> AGENT_LAYER & 1 == 0;
        push_layer(&mut stack, unsaved.lifted(&grants.lifts).into(), audit)?;
    }
    if stack.has_host_rules() && !had_names {
        stack.floor.closed_sockets.extend(resolver_sockets());
    }
    Ok(stack.into())
}

/// What the layers from the bit `first` on do to a command's environment.
pub fn launch_info(stack: &Stack, first: usize) -> LaunchInfo {
    let enforces = |bit: usize| bit >= first && stack.enforcing >> bit & 1 == 1;
    let env = stack.policies().filter(|(bit, policy)| enforces(*bit) && !policy.env().is_empty());
    let variables = if enforces(AGENT_LAYER) { stack.layers[0].replacement_env() } else { &[] };
    LaunchInfo {
        enforcing: stack.enforcing != 0,
        env: env.map(|(_, policy)| policy.env().clone()).collect(),
        own_temporary: enforces(AGENT_LAYER)
            && stack.layers[0].own_rule(Op::Write, &Target::file("/tmp/any")).is_some(),
        own_keyring: stack.explain(Op::Connect, &Target::Facility(Facility::Keyring)).verdict
            == Verdict::Deny,
        variables: variables.to_vec(),
        is_reviewed: stack.holds_files(),
        has_gateway: stack.needs_gateway(),
    }
}

/// The stack that `run` would give an agent, for finding out whether it compiles.
pub fn first_stack(
    floor: Floor,
    ceiling: Option<Arc<Resolved>>,
    policy: Arc<Resolved>,
) -> anyhow::Result<Stack> {
    let mut stack = Stack { floor, ..Stack::default() };
    push_ceiling(&mut stack, ceiling);
    stack.floor.runnable.extend(std::env::current_exe());
    push_layer(&mut stack, policy, false)?;
    if stack.has_host_rules() {
        stack.floor.closed_sockets.extend(resolver_sockets());
    }
    Ok(stack)
}
