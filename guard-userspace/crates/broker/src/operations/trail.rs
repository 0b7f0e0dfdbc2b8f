//! What the trail is told of agents and reviews, and the way to read it beside the denials.

use anyhow::{Context, ensure};
use guard_protocol::approvals::describe_person;
use guard_protocol::calls::NoteReview;
use guard_protocol::events::{Event, Milestone};
use guard_protocol::requests::Filter;
use guard_protocol::review::{self, MAX_NOTED_PATHS};

use crate::approvals::{MAX_PATH_BYTES, Person};
use crate::events::{Snapshot, Subscription};
use crate::state::{Broker, State};

/// Notes an agent's start or end. A subagent's isn't noted.
pub fn note_agent(state: &State, serial: u32, milestone: Milestone) {
    let record = &state.scopes[serial].record;
    let Some((agent, layer)) = record.agent().zip(record.layer.as_ref()) else { return };
    let (policy, mode) = (layer.policy.name(), if layer.audits() { "audit" } else { "enforce" });
    let starter = agent.launch.as_ref().filter(|_| milestone == Milestone::Started);
    state.broker.trail.add([Event {
        agent: record.id.clone(),
        target: record.cgroup.path.display().to_string(),
        uid: agent.user.uid,
        policy: policy.to_owned(),
        policy_hash: layer.policy.hash().to_owned(),
        reason: Some(format!("policy {policy}, mode {mode}")),
        workspace: agent.context.workspace.as_ref().map(|it| it.display().to_string()),
        home: Some(agent.context.home.display().to_string()),
        run: agent.run().map(str::to_owned),
        mode: Some(mode.to_owned()),
        by: starter.map(|it| Person::at_terminal(it.uid).name),
        ..milestone.event(if agent.attached { "attach" } else { "run" })
    }]);
}

/// The user's own programs settle these, so all but the uid is their word.
pub fn note_review(broker: &Broker, person: Person, call: NoteReview) -> anyhow::Result<()> {
    let NoteReview { workspace, paths, accept } = call;
    ensure!(
        paths.len() <= MAX_NOTED_PATHS
            && paths.iter().chain(&workspace).all(|it| it.len() <= MAX_PATH_BYTES),
        "the review is malformed"
    );
    let milestone = if accept == Some(true) { Milestone::ApprovedOnce } else { Milestone::Refused };
    let by = accept.map(|_| person.name);
    let reason = by.as_ref().map(|it| format!("by {}", describe_person(it)));
    let entry = Event {
        uid: person.uid,
        workspace,
        reason: reason.or(Some("set aside at the end of its run".into())),
        by,
        ..milestone.event(review::OP)
    };
    broker.trail.add(paths.into_iter().map(|target| Event { target, ..entry.clone() }));
    Ok(())
}

/// The event log and the trail so far, and everything after them.
pub fn follow(
    state: &mut State,
    uid: u32,
    filter: Filter,
) -> anyhow::Result<([Snapshot; 2], Subscription)> {
    let (config, mut trail) = (&state.broker.config, state.broker.trail.bus());
    state.events.flush();
    let [log, rest] =
        [&config.log, &config.trail].map(|it| Snapshot::take(it).context("reading the log"));
    Ok(([log?, rest?], state.events.follow_with(&mut trail, uid, filter)))
}
