//! What a scope's gateway needs from whoever starts its command, and the taking of it.

use anyhow::{Context, ensure};
use guard_policy::{Credential, Site, Stack};
use guard_protocol::gateway::{Authority, Delivery, Equipment, Needs, Secret};

use crate::operations::names;
use crate::state::State;

/// In one call.
const MAX_PEERS: usize = 256;

/// The credentials of a scope's policy that have a value.
pub(super) fn secrets(state: &State, serial: u32) -> impl Iterator<Item = (&Credential, &Secret)> {
    let scope = &state.scopes[serial];
    let secrets = state.gateways.equipment(scope.lineage[0]).into_iter().flat_map(|it| &it.secrets);
    secrets.filter_map(|secret| {
        Some((scope.stack.credentials().iter().find(|it| it.variable == secret.variable)?, secret))
    })
}

/// The CAs that a scope's tools trust, outermost first.
pub(super) fn authorities(
    state: &State,
    serial: u32,
) -> impl DoubleEndedIterator<Item = &Authority> {
    let lineage = state.scopes[serial].lineage.iter();
    lineage.filter_map(|&it| state.gateways.equipment(it)?.authority.as_ref())
}

/// `serial`, if that is an agent which `uid` has started.
pub fn started_by(state: &State, uid: u32, serial: u32) -> anyhow::Result<u32> {
    let launch = state.scopes.get(serial).and_then(|it| it.record.agent()?.launch.as_ref());
    launch.filter(|it| it.uid == uid).map(|_| serial).context("no such agent of yours is running")
}

pub fn needs(state: &State, serial: u32, peers: Vec<String>) -> anyhow::Result<Needs> {
    let scope = &state.scopes[serial];
    let inherited = authorities(state, serial).flat_map(|it| &it.sites);
    let inherited = scope.path.is_some().then(|| inherited.collect());
    let is_equipped = state.gateways.equipment(serial).is_some();
    Ok(Needs { is_equipped, ..needs_of(serial, &scope.stack, inherited, peers)? })
}

/// Only a subagent has `inherited`: the sites that its tools already trust the gateway for.
pub fn needs_of(
    serial: u32,
    stack: &Stack,
    inherited: Option<Vec<&Site>>,
    mut peers: Vec<String>,
) -> anyhow::Result<Needs> {
    ensure!(peers.len() <= MAX_PEERS, "the settings have logins for over {MAX_PEERS} hosts");
    let (is_agent, inherited) = (inherited.is_none(), inherited.unwrap_or_default());
    let is_new = |site: &&Site| !inherited.contains(site);
    let sites = stack.sites_with_subagents().into_iter().filter(is_new).cloned().collect();
    let credentials = if is_agent { stack.credentials().to_vec() } else { Vec::new() };
    let hosts = credentials.iter().flat_map(|it| &it.sites).take(MAX_PEERS);
    peers.extend(hosts.map(|it| format!("{}:22", it.name())));
    peers.retain(|peer| stack.reaches(peer));
    Ok(Needs {
        serial,
        has_gateway: stack.needs_gateway(),
        is_equipped: false,
        sites,
        credentials,
        reached: peers,
        is_open: stack.reaches("q7q.example:443"),
    })
}

pub fn equip(state: &mut State, serial: u32, delivery: Delivery) -> anyhow::Result<()> {
    let uid = state.scopes.user_of(serial).context("the scope has ended")?;
    state.gateways.equip(serial, uid, delivery)?;
    state.scopes.family(serial).into_iter().try_for_each(|it| names::sync(state, it))
}

/// A guarded process can bring only the CA that its own subagent's tools are to trust. The first one stays.
pub fn equip_subagent(
    state: &mut State,
    serial: u32,
    Delivery { equipment, files }: Delivery,
) -> anyhow::Result<()> {
    ensure!(state.scopes[serial].path.is_some(), "this works only inside a subagent");
    if state.gateways.equipment(serial).is_some() {
        return Ok(());
    }
    let equipment = Equipment { authority: equipment.authority, ..Equipment::default() };
    equip(state, serial, Delivery { equipment, files })
}
