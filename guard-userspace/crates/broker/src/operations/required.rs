//! `[require]`: keeps its table in the kernel, and tells of the programs that it stops.

use std::time::Duration;

use anyhow::Context;
use guard_common::maps::Binding;
use guard_common::verdict::{Op, Verdict};
use guard_enforcer::requests::{self as enforcer, ScopeChange};
use guard_policy::{EmptySystem, Stack, load_text};
use guard_protocol::events::Event;
use guard_protocol::require::Mode;

use crate::library::typical_context;
use crate::mounts::View;
use crate::reports::Decoded;
use crate::reports::describe::{filled, targets};
use crate::state::{Broker, State};
use crate::tables::{Lease, Purpose};

/// The `policy` of its events.
const NAME: &str = "require";
/// Their `agent`, which no agent can have as its id.
const NOBODY: &str = "(unguarded)";
pub const ADVICE: &str = "start it with `agent-guard run -- COMMAND`, and without --audit";
/// How long a program on a new filesystem may go unnoticed. So no user's mounts keep the compiler busy.
const PAUSE: Duration = Duration::from_secs(2);

async fn bind(broker: &Broker, policy: &str, view: &View) -> anyhow::Result<Lease> {
    // No symlink is followed: one may lead to a shim, or to a launcher that other programs share.
    let mut stack = Stack::of(load_text(NAME, policy)?.resolve(&typical_context(), &EmptySystem)?);
    if broker.config.require.mode == Mode::Audit {
        stack.enforcing = 0;
    }
    let table = broker.tables.build(0, &stack.into(), view, Purpose::Replacement).await?;
    enforcer::scope(0, ScopeChange::Bind(table.binding))?;
    Ok(table)
}

/// Puts it in force, and keeps it in step with the host's mounts. Until then an earlier daemon's holds.
pub async fn start(broker: &'static Broker) -> anyhow::Result<()> {
    let Some(policy) = broker.config.require.policy() else {
        return Ok(enforcer::scope(0, ScopeChange::Bind(Binding::default())).map(drop)?);
    };
    let mut known = broker.lock().mounts.view(&[]);
    let table = bind(broker, &policy, &known).await.context("in [require]")?;
    tokio::spawn(async move {
        // The kernel needs the table after this process has gone.
        let mut table = std::mem::ManuallyDrop::new(table);
        loop {
            tokio::time::sleep(PAUSE).await;
            let view = broker.lock().mounts.view(&[]);
            if view.digest != known.digest {
                match bind(broker, &policy, &view).await {
                    Ok(new) => (*table, known) = (new, view),
                    Err(error) => tracing::error!("[require] misses new filesystems: {error:#}"),
                }
            }
        }
    });
    Ok(())
}

/// The event for a process that is in no scope. Its user is told in their terminal.
pub fn describe(state: &mut State, report: &Decoded) -> Event {
    let view = state.mounts.view(&[]);
    let blank = Event {
        agent: NOBODY.into(),
        policy: NAME.into(),
        reason: Some(report.reason.text().into()),
        advice: Some(ADVICE.into()),
        ..Event::now(Op::Floor, report.verdict)
    };
    let event = Event { process: None, ..filled(blank, report, &view, targets(report, &view).1) };
    if report.verdict == Verdict::Deny {
        let text = format!("{}: {}; {ADVICE}", event.target, report.reason.text());
        state.terminals.tell(event.uid, report.head.detail, event.target.as_ref(), &text);
    }
    event
}
