//! A run's checkpoint, and what `run` says of the changes at its end.
//!
//! Each snapshot is taken by a process of its own, which can become the user and be interrupted.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Context as _;
use guard_checkpoint::{Choice, Review, Roots, Run, Selection, Store, Unsaved};
use guard_harness::machine::OsSystem;
use guard_policy::text::{printable, warn};
use guard_policy::{Context, Reviewed, escape_path};
use guard_protocol::calls;
use guard_protocol::journal::{ChangeRow, Journal};
use guard_sys::users::User;
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;

use super::keeper::Keeper;
use super::signals;
use crate::cli::apart::apart;
use crate::cli::changes::{become_owner, describe, open_store, publish};
use crate::cli::choice::{as_agent, settings};
use crate::cli::options::counted;

const SHOWN_UNSAVED: usize = 5;
const SHOWN_LATER: usize = 10;

pub struct Checkpoint<'a> {
    pub id: String,
    pub user: Option<&'a User>,
    pub context: Context,
    pub keeper: Option<Keeper>,
}

fn named(files: &[&Unsaved]) -> String {
    let mut names = Vec::from_iter(
        files.iter().take(SHOWN_UNSAVED).map(|it| format!("{} ({})", it.path, it.why)),
    );
    names.extend(
        (files.len() > SHOWN_UNSAVED).then(|| format!("{} more", files.len() - SHOWN_UNSAVED)),
    );
    printable(&names.join(", "))
}

/// Asks on a terminal what is to become of files that the checkpoint lacks.
fn offer(files: &[&Unsaved]) -> Option<Choice> {
    // A job in the background would be stopped for reading.
    if tcgetpgrp(std::io::stdin()) != Ok(getpgrp()) || !std::io::stderr().is_terminal() {
        return None;
    }
    let megabytes = files.iter().filter_map(|it| it.bytes).sum::<u64>().div_ceil(1_000_000);
    warn(&format!("the checkpoint lacks {}", named(files)));
    eprint!(
        "  g  guard it: ask before the agent changes it\n  s  save it all the same ({megabytes} MB)\n"
    );
    eprint!(
        "  o  leave it open: the agent may change it for good\nFor this and later runs? [G/s/o] "
    );
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).ok().filter(|&length| length > 0)?;
    match answer.trim().to_lowercase().as_str() {
        "" | "g" => Some(Choice::Guard),
        "s" => Some(Choice::Save),
        "o" => Some(Choice::Open),
        _ => None,
    }
}

impl Checkpoint<'_> {
    pub fn become_user(&self) -> anyhow::Result<()> {
        become_owner(self.user, &self.context.home)
    }

    fn open(&self) -> anyhow::Result<(Store, Run)> {
        let store = open_store(self.user, &self.context.home)?;
        let run = store.find(&self.id)?.context("the checkpoint has gone")?;
        Ok((store, run))
    }

    /// Saves the workspace. If the agent's policy `is_enforced`, what can't be saved is guarded.
    pub fn take(&mut self, agent: &str, is_enforced: bool) -> anyhow::Result<()> {
        let take = || {
            let store = open_store(self.user, &self.context.home)?;
            let roots = Roots::of(&self.context, |name| std::env::var_os(name))?;
            let unsaved =
                store.begin(&self.id, agent, roots, |it| is_enforced.then(|| offer(it))?)?;
            let undecided = Vec::from_iter(unsaved.iter().filter(|it| it.is_undecided));
            if !undecided.is_empty() {
                let so = if is_enforced {
                    ", so the agent has to ask before it changes that"
                } else {
                    ""
                };
                warn(&format!("`undo` can't bring back {}{so}", named(&undecided)));
            }
            let patterns = |path: PathBuf| [escape_path(&path), escape_path(path) + "/**"];
            Ok(Vec::from_iter(Unsaved::to_guard(&unsaved).into_iter().flat_map(patterns)))
        };
        let guarded = apart(|way| Ok(way.into()), take)?;
        if is_enforced && !guarded.is_empty() {
            self.guard(&guarded).context("guarding what it lacks")?;
        }
        self.keeper = Some(Keeper::start(self)?);
        Ok(())
    }

    /// Gives the agent a layer that asks before any change to these, and allows all else.
    fn guard(&self, patterns: &[String]) -> anyhow::Result<()> {
        let (settings, context) = (settings(), self.context.clone());
        let defaults =
            guard_policy::Key::WITH_DEFAULT.map(|it| format!("default.{} = 'allow'\n", it.name()));
        let patterns = serde_json::to_string(patterns)?;
        let text = format!("version = 1\nask.write = {patterns}\n{}", defaults.concat());
        let parsed = guard_policy::load_text("unsaved", &text)?;
        let policy =
            as_agent(self.user, &settings, move || Ok(parsed.resolve(&context, &OsSystem)?))?
                .into();
        guard_protocol::ask(calls::GuardUnsaved { run: self.id.clone(), policy })
    }

    pub fn add_step(&self, label: &str) -> anyhow::Result<usize> {
        self.open().and_then(|(store, run)| store.add_step(&run, label))
    }

    /// Finds out what has changed, and closes the run if its agent has ended.
    pub fn review(&self) -> anyhow::Result<(Review, Option<String>)> {
        let (store, run) = self.open()?;
        let review = store.review(run, 0, || Journal::fetch(&self.id))?;
        // The page shows only the last few.
        if !review.run.is_idle {
            publish(&review, None);
        }
        Ok((
            review,
            store.prune().err().map(|error| format!("removing old checkpoints: {error:#}")),
        ))
    }

    /// For a run whose command has ended. Returns what there is to say.
    pub fn close(self, reviewed: &Reviewed) -> Vec<String> {
        let close = || {
            signals::allow_interrupt();
            let (review, problem) = self.review()?;
            Ok((
                Vec::from_iter(closing(&review, reviewed).into_iter().chain(problem)),
                review.run.is_closed(),
            ))
        };
        let (messages, is_closed) = apart(|way| Ok(way.into()), close).unwrap_or_else(|error| {
            let id = &self.id;
            (
                vec![format!(
                    "can't tell what was changed: {error:#}; `agent-guard changes {id}` tries again"
                )],
                false,
            )
        });
        self.keeper.into_iter().filter(|_| is_closed).for_each(Keeper::stop);
        messages
    }
}

/// A row's path as a shell takes it from here. One that can't be typed is left out.
fn argument(review: &Review, row: &ChangeRow) -> String {
    let (workspace, path) = (&review.run.roots.workspace, row.path.trim_end_matches('/'));
    let (home, path) = match path.strip_prefix("~/") {
        Some(rest) => ("~/", rest.to_owned()),
        None if std::env::current_dir().is_ok_and(|it| it == *workspace) => ("", path.to_owned()),
        None => ("", workspace.join(path).to_string_lossy().into_owned()),
    };
    let quoted =
        shlex::try_quote(&path).ok().filter(|_| printable(&path) == path && !path.contains("\\x"));
    quoted.map(|it| format!(" {home}{it}")).unwrap_or_default()
}

/// The files that were `reviewed` have been vetted, accepted or set aside.
fn closing(review: &Review, reviewed: &Reviewed) -> Vec<String> {
    let (rows, id, mut messages) = (review.rows(&Selection::default()), &review.run.id, Vec::new());
    if !rows.is_empty() && std::io::stderr().is_terminal() {
        let changes =
            counted(rows.len(), "change") + if review.is_running { " so far" } else { "" };
        messages.push(format!("{changes} in run {id}. To see them: agent-guard changes; to undo them: agent-guard undo"));
    }
    let is_settled = |row: &ChangeRow| reviewed.covers(&review.run.roots.workspace.join(&row.path));
    let later = Vec::from_iter(rows.iter().filter(|row| row.runs_later && !is_settled(row)));
    if !later.is_empty() {
        let mut text = String::from(
            "these changed, and your own tools will run them later, outside the guard:",
        );
        for row in later.iter().take(SHOWN_LATER) {
            let path = argument(review, row);
            text += &format!("\n  {}", describe(row));
            text += &match &row.unsaved {
                Some(why) => format!(
                    "\n      to see it: agent-guard activity --agent {} --since {}\n      to undo it, delete it ({why}, so it wasn't saved)",
                    review.run.agent,
                    humantime::format_rfc3339_seconds(review.run.started)
                ),
                None => format!(
                    "\n      to see it: agent-guard changes {id} --diff{path}\n      to undo it: agent-guard undo {id}{path}"
                ),
            };
        }
        if later.len() > SHOWN_LATER {
            text += &format!(
                "\n  … and {} more: see `agent-guard changes {id}`",
                later.len() - SHOWN_LATER
            );
        }
        messages.push(text);
    }
    messages.extend(
        review
            .gap
            .iter()
            .filter(|_| !rows.is_empty())
            .map(|gap| format!("it isn't known who made each change: {gap}")),
    );
    messages
}
