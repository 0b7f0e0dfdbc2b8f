//! A run's checkpoint, and what `run` says of the changes at its end.
//!
//! Each snapshot is taken by a process of its own, which can become the user and be interrupted.

use std::io::IsTerminal;

use anyhow::Context as _;
use guard_checkpoint::{Review, Roots, Selection};
use guard_policy::Context;
use guard_policy::text::{printable, warn};
use guard_protocol::journal::{ChangeRow, Journal};
use guard_sys::users::User;

use super::signals;
use crate::cli::apart::apart;
use crate::cli::changes::{describe, open_store, publish};
use crate::cli::options::counted;

const SHOWN_UNSAVED: usize = 5;
const SHOWN_LATER: usize = 10;

pub struct Checkpoint<'a> {
    pub id: String,
    pub user: Option<&'a User>,
    pub context: Context,
}

impl Checkpoint<'_> {
    pub fn take(&self, agent: &str) -> anyhow::Result<()> {
        let take = || {
            let store = open_store(self.user, &self.context.home)?;
            let roots = Roots::of(&self.context, |name| std::env::var_os(name))?;
            let unsaved = store.begin(&self.id, agent, roots)?;
            let mut names = Vec::from_iter(
                unsaved.iter().take(SHOWN_UNSAVED).map(|(path, why)| format!("{path} ({why})")),
            );
            names.extend(
                (unsaved.len() > SHOWN_UNSAVED)
                    .then(|| format!("{} more", unsaved.len() - SHOWN_UNSAVED)),
            );
            if !names.is_empty() {
                warn(&printable(&format!("`undo` can't bring back {}", names.join(", "))));
            }
            Ok(())
        };
        apart(|way| Ok(way.into()), take).context("taking a checkpoint")
    }

    /// Takes the closing snapshot. Returns what there is to say.
    pub fn close(&self) -> Vec<String> {
        let close = || {
            signals::allow_interrupt();
            let store = open_store(self.user, &self.context.home)?;
            let run = store.find(&self.id)?.context("the checkpoint has gone")?;
            let review = store.close(run, || Journal::fetch(&self.id))?;
            publish(&review);
            let mut messages = closing(&review);
            messages.extend(
                store.prune().err().map(|error| format!("removing old checkpoints: {error:#}")),
            );
            Ok(messages)
        };
        apart(|way| Ok(way.into()), close).unwrap_or_else(|error| {
            vec![format!(
                "can't tell what was changed: {error:#}; `agent-guard changes {}` tries again",
                self.id
            )]
        })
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

fn closing(review: &Review) -> Vec<String> {
    let (rows, id, mut messages) = (review.rows(&Selection::default()), &review.run.id, Vec::new());
    if !rows.is_empty() && std::io::stderr().is_terminal() {
        let changes = counted(rows.len(), "change");
        messages.push(format!("{changes} in run {id}. To see them: agent-guard changes; to undo them: agent-guard undo"));
    }
    let later = Vec::from_iter(rows.iter().filter(|row| row.runs_later));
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
