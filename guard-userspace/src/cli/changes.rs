//! `agent-guard changes`, and how it and `undo` find a run.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use guard_checkpoint::{Review, Run, Selection, Step, Store};
use guard_harness::machine::real_path;
use guard_policy::text::{printable, warn};
use guard_protocol::calls;
use guard_protocol::events::timestamp;
use guard_protocol::journal::{ChangeRow, Journal, RunSummary, is_run_id};
use guard_sys::users::{User, become_user};
use serde_json::json;

use super::choice::settings;
use super::options::{counted, home_of, is_guarded, print, sudo_user};

/// Which changes of which run.
#[derive(Debug, clap::Args)]
pub struct Which {
    /// A run's id [default: the last run in this workspace], then files or directories [default: all]
    #[arg(value_name = "RUN|PATH")]
    words: Vec<OsString>,
    /// Only what this subagent changed, with those that it started
    #[arg(long, value_name = "ID")]
    subagent: Option<String>,
    /// Only what has changed since this step, by its number or its label
    #[arg(long, value_name = "STEP")]
    since: Option<String>,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Show the lines that changed
    #[arg(long, conflicts_with = "json")]
    diff: bool,
    /// Include what others changed during the run
    #[arg(long)]
    all: bool,
    /// List this workspace's runs and their steps instead
    #[arg(long, conflicts_with_all = ["words", "subagent", "since", "diff", "all"])]
    list: bool,
    /// List what the run's checkpoint lacks instead
    #[arg(long, conflicts_with_all = ["list", "subagent", "since", "diff", "all"])]
    unsaved: bool,
    /// Print JSON lines
    #[arg(long)]
    json: bool,
}

/// Becomes `user` for good, if that is somebody else than the caller.
pub fn become_owner(user: Option<&User>, home: &Path) -> anyhow::Result<()> {
    if let Some(user) = user.filter(|it| it.uid != rustix::process::geteuid().as_raw()) {
        become_user(user.uid, user.gid, &user.groups()?)?;
    }
    crate::containers::gain_subordinate_ids(home);
    Ok(())
}

/// Becomes `user` in that way, and opens their store.
pub fn open_store(user: Option<&User>, home: &Path) -> anyhow::Result<Store> {
    let limits = settings().checkpoints;
    become_owner(user, home)?;
    // A snapshot has held files too.
    guard_review::become_reader();
    Store::open(home, limits)
}

pub fn own_store() -> anyhow::Result<Store> {
    ensure!(!is_guarded(), "checkpoints are closed to agents: run this outside the guard");
    let user = sudo_user()?;
    open_store(user.as_ref(), &home_of(user.as_ref())?)
}

/// Lets the web page show a run. Without a daemon there is no page.
pub fn publish(review: &Review, undo: Option<String>) {
    let summary = RunSummary { undo, ..review.summary() };
    let _ = guard_protocol::ask(calls::Summarize { summary });
}

impl Which {
    /// The run, and the words that follow its id.
    fn run(&self, store: &Store, here: &Path) -> anyhow::Result<(Run, &[OsString])> {
        let first = self.words.first().and_then(|it| it.to_str()).filter(|it| is_run_id(it));
        Ok(match first.map(|id| store.find(id)).transpose()?.flatten() {
            Some(run) => (run, &self.words[1..]),
            None => {
                if let Some(id) = first {
                    ensure!(
                        Path::new(id).exists(),
                        "there is no run {id}; `agent-guard changes --list` names those of this workspace"
                    );
                }
                let last = store
                    .runs_at(here)
                    .find(|run| !run.as_ref().is_ok_and(|it| it.undoes.is_some()));
                let last = last.context(NO_RUN)??;
                let mut others =
                    store.runs_at(here).flatten().filter(|it| it.undoes.is_none() && !it.is_idle);
                if let Some(earlier) = last.is_idle.then(|| others.next()).flatten() {
                    warn(&format!(
                        "the last run changed nothing; for an earlier one, give its id: {}",
                        title(&earlier)
                    ));
                }
                (last, &self.words[..])
            }
        })
    }

    pub fn review(&self, store: &Store) -> anyhow::Result<(Review, Selection)> {
        let here = std::env::current_dir().context("the current directory")?;
        let (run, paths) = self.run(store, &here)?;
        let since = self.since.as_ref().map_or(Ok(0), |name| run.step(name))?;
        // The agent may have made a link of a directory on the way, so a path stands for both.
        let spellings = |word: &OsString| {
            let path = PathBuf::from_iter(&here.join(word));
            let real = path.file_name().map_or_else(
                || real_path(&path),
                |name| real_path(&path.with_file_name("")).join(name),
            );
            [path, real]
        };
        let paths = paths.iter().flat_map(spellings).collect();
        let (id, was_closed) = (run.id.clone(), run.is_closed());
        let review = store.review(run, since, || Journal::fetch(&id))?;
        if !was_closed && since == 0 {
            publish(&review, None);
        }
        if let Some(gap) = &review.gap {
            warn(&format!("it isn't known who made each change: {gap}"));
        }
        if review.is_running {
            warn(&printable(&format!(
                "{} is still running, and may change more",
                review.run.agent
            )));
        }
        Ok((review, Selection { paths, subagent: self.subagent.clone(), ..Selection::default() }))
    }
}

const NO_RUN: &str = "no run in this directory has a checkpoint";

pub fn title(run: &Run) -> String {
    let time = humantime::format_rfc3339_seconds(run.started);
    printable(&match &run.undoes {
        Some(other) => format!("{} (the undo of {other}, {time})", run.id),
        None => format!("{} ({}, {time})", run.id, run.agent),
    })
}

/// The run, and the step from which it is looked at.
pub fn subject(review: &Review) -> String {
    let since =
        if review.since > 0 { format!(" since step {}", review.since) } else { String::new() };
    title(&review.run) + &since
}

/// What happened to a path, and who did it.
pub fn describe(row: &ChangeRow) -> String {
    let from = row.from.as_ref().map(|it| format!("{it} -> ")).unwrap_or_default();
    let by = if row.by.is_empty() { String::new() } else { format!(" [{}]", row.by.join(", ")) };
    printable(&format!("{:<8} {from}{}{by}", row.change, row.path))
}

fn list(store: &Store, json: bool) -> anyhow::Result<()> {
    let runs = Vec::from_iter(store.runs_at(&std::env::current_dir()?));
    ensure!(json || !runs.is_empty(), NO_RUN);
    for run in runs {
        match run {
            Ok(run) if json => {
                let Run { id, agent, undoes, started, roots, steps, .. } = run;
                let step = |(number, it): (usize, &Step)| json!({ "step": number, "label": it.label, "time": timestamp(it.time()) });
                let (started, steps) =
                    (timestamp(started), Vec::from_iter((1..).zip(&steps).map(step)));
                print(
                    json!({ "run": id, "agent": agent, "undoes": undoes, "started": started, "workspace": roots.workspace, "steps": steps }),
                )?;
            }
            Ok(run) => {
                print(title(&run))?;
                for (number, step) in (1..).zip(&run.steps) {
                    let time = humantime::format_rfc3339_seconds(step.time());
                    print(printable(
                        format!("  step {number} ({time}) {}", step.label).trim_end(),
                    ))?;
                }
            }
            Err(error) => warn(&format!("{error:#}")),
        }
    }
    Ok(())
}

fn list_unsaved(store: &Store, run: &Run, json: bool) -> anyhow::Result<()> {
    let all = store.unsaved(run)?;
    if json {
        return all.iter().try_for_each(|it| print(serde_json::to_string(it)?));
    }
    print(format_args!("Run {}: {} not saved", title(run), counted(all.len(), "path")))?;
    all.iter().try_for_each(|it| {
        let why = it.command.map_or(it.why.into(), |command| format!("`{command}` makes it again"));
        print(printable(&format!("  {:<11} {} ({why})", it.state, it.path)))
    })
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let store = own_store()?;
    if args.list {
        return list(&store, args.json).map(|()| ExitCode::SUCCESS);
    }
    if args.unsaved {
        let (run, paths) = args.which.run(&store, &std::env::current_dir()?)?;
        ensure!(paths.is_empty(), "--unsaved takes a run's id, and no path");
        return list_unsaved(&store, &run, args.json).map(|()| ExitCode::SUCCESS);
    }
    let (review, selection) = args.which.review(&store)?;
    let selection = Selection { by_anyone: args.all, ..selection };
    let rows = review.rows(&selection);
    if args.json {
        rows.iter().try_for_each(|row| print(serde_json::to_string(row)?))?;
    } else if args.diff {
        store.diff(&review, &selection, |line| print(line))?;
    } else {
        print(format_args!("Run {}: {}", subject(&review), counted(rows.len(), "change")))?;
        for row in &rows {
            let later = if row.runs_later { " (runs later)" } else { "" };
            let unsaved =
                row.unsaved.as_ref().map(|why| format!(" (not saved: {why})")).unwrap_or_default();
            print(format_args!("  {}{later}{unsaved}", describe(row)))?;
        }
        let others = review.changed_by_others();
        if others > 0 && !args.all {
            print(format_args!(
                "Others changed {} during the run; --all lists them.",
                counted(others, "path")
            ))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
