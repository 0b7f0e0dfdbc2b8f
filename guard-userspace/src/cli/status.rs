//! `agent-guard status`.

use std::process::ExitCode;

use super::options::print;
use guard_policy::text::{printable, warn};
use guard_protocol::requests::{Standing, Status, SubagentStatus};
use guard_protocol::{Client, calls};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print one line, for a prompt or a harness's status line. It works inside a guard too
    #[arg(long, conflicts_with = "json")]
    line: bool,
}

type Row = [String; 7];

fn add_tree(rows: &mut Vec<Row>, subagents: &[SubagentStatus], indent: &str) {
    for (index, subagent) in subagents.iter().enumerate() {
        let (branch, below) =
            if index + 1 == subagents.len() { ("└─", "   ") } else { ("├─", "│  ") };
        let kind = subagent.kind.as_ref().map(|kind| format!(" ({kind})")).unwrap_or_default();
        let mut row = Row::default();
        row[0] = format!("{indent}{branch} {}{kind}", subagent.id);
        row[2] = subagent.policy.clone().unwrap_or_default();
        row[4] = subagent.processes.to_string();
        rows.push(row);
        add_tree(rows, &subagent.subagents, &format!("{indent}{below}"));
    }
}

fn table(status: Status) -> String {
    let titles = ["AGENT", "USER", "POLICY", "MODE", "PROCESSES", "DENIALS", "WORKSPACE"];
    let mut rows = vec![titles.map(str::to_owned)];
    for agent in status.agents {
        let left =
            agent.override_seconds.map(|left| format!(" ({left}s left)")).unwrap_or_default();
        let workspace = agent.workspace.map(|dir| dir.display().to_string()).unwrap_or_default();
        let (processes, denials) = (agent.processes.to_string(), agent.denials.to_string());
        rows.push([
            agent.id,
            agent.user,
            agent.policy,
            if agent.frozen.is_some() { "frozen".to_owned() } else { agent.mode + &left },
            processes,
            denials,
            workspace,
        ]);
        add_tree(&mut rows, &agent.subagents, "");
    }
    let rows: Vec<Row> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; 7] = std::array::from_fn(width);
    let line = |row: &Row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// That of the caller's own agent, or outside a guard, of all the caller's agents.
fn standing() -> anyhow::Result<Standing> {
    if let Ok(own) = Client::connect_as_agent().and_then(|mut it| it.call(calls::GetStanding)) {
        return Ok(own);
    }
    let Status { enforcing, agents } = guard_protocol::ask(calls::GetStatus {})?;
    let listing = guard_protocol::ask(calls::ListApprovals { reveal: false, after: None })?;
    let mode = match enforcing {
        true => format!("unguarded here, agents {}", agents.len()),
        false => "NOT ENFORCING".to_owned(),
    };
    let denials = agents.iter().map(|it| it.denials).sum();
    Ok(Standing { mode, denials, waiting: listing.pending.len() })
}

fn line() -> String {
    let Ok(Standing { mode, denials, waiting }) = standing() else {
        return "agent-guard: no daemon answers".to_owned();
    };
    let waiting = (waiting > 0).then(|| format!(", WAITING {waiting}: see `agent-guard watch`"));
    format!("agent-guard: {mode}, denials {denials}{}", waiting.unwrap_or_default())
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.line {
        return print(line()).map(|()| ExitCode::SUCCESS);
    }
    let status: Status = guard_protocol::ask(calls::GetStatus {})?;
    if args.json {
        print(serde_json::to_string(&status)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    print(if status.enforcing { "enforcing" } else { "NOT ENFORCING: see `agent-guard doctor`" })?;
    let frozen = status
        .agents
        .iter()
        .filter_map(|it| Some((it.id.clone(), it.frozen.clone()?)))
        .collect::<Vec<_>>();
    print(if status.agents.is_empty() { "no agents".to_owned() } else { table(status) })?;
    for (id, cause) in frozen {
        warn(&format!("agent {id} is frozen until its table can be built: {cause}"));
    }
    Ok(ExitCode::SUCCESS)
}
