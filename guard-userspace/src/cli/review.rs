//! `agent-guard review`, and what `run` and `attach` share with it.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::cli::transient::{Transient, connect_or_start};
use anyhow::{Context as _, bail, ensure};
use guard_harness::machine::{OsSystem, find_context, real_path};
use guard_policy::text::{printable, warn};
use guard_policy::{Context, Resolved, Reviewed, Stack};
use guard_protocol::calls::NoteReview;
use guard_protocol::review::MAX_NOTED_PATHS;
use guard_review::{Carried, Change, Outcome, Reviewer, Store, become_reader};
use guard_sys::process::keep_only;
use guard_sys::users::User;

use super::apart::apart;
use super::changes::become_owner;
use super::choice::{self, settings};
use super::options::{counted, home_of, is_guarded, print, sudo_user};

const SHOWN: usize = 10;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Release the changes, or put back those that are set aside
    #[arg(long, conflicts_with = "reject")]
    accept: bool,
    /// Set aside what is held, and forget what is set aside already
    #[arg(long)]
    reject: bool,
    /// Print JSON lines
    #[arg(long, conflicts_with_all = ["accept", "reject"])]
    json: bool,
    /// Files or directories [default: all in this workspace]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

/// Becomes `user` for good, and opens their store.
pub fn open_store(user: Option<&User>, home: &Path) -> anyhow::Result<Store> {
    become_owner(user, home)?;
    become_reader();
    Store::open(&real_path(home))
}

/// What is under review for an agent with this policy and no ceiling.
pub fn rules_of(policy: &Resolved, context: &Context) -> anyhow::Result<Reviewed> {
    Ok(Stack::of(policy.reviewing(context, &[])?).reviewed())
}

pub fn describe(change: &Change) -> String {
    let state = if change.is_aside { "set aside" } else { "held" };
    let head = printable(&format!("{} {} ({state})", change.shown.change, change.shown.path));
    change.shown.diff.lines().fold(head, |text, line| format!("{text}\n    {line}"))
}

fn listed(heading: &str, lines: Vec<String>) -> Option<String> {
    let more = (lines.len() > SHOWN).then(|| format!("… and {} more", lines.len() - SHOWN));
    let text = lines
        .iter()
        .take(SHOWN)
        .chain(&more)
        .fold(heading.to_owned(), |text, it| format!("{text}\n  {}", printable(it)));
    (!lines.is_empty()).then_some(text)
}

fn carried(all: &[Carried]) -> Option<String> {
    let lines = all.iter().map(|it| format!("{} in {}", it.name, it.place)).collect();
    listed(
        "git has versions that nobody accepted, and a checkout of yours would put them in place:",
        lines,
    )
}

/// Tells the trail of settled changes. Without `accept`, nobody answered. They stay settled if that fails.
pub fn note(workspace: Option<&Path>, paths: &[String], accept: Option<bool>) {
    let tell = |paths: &[String]| {
        let workspace = workspace.map(|it| it.display().to_string());
        guard_protocol::ask(NoteReview { workspace, paths: paths.to_vec(), accept })
    };
    if let Err(error) = paths.chunks(MAX_NOTED_PATHS).try_for_each(tell) {
        warn(&format!("the trail lacks this review: {error:#}"));
    }
}

/// What there is to say of a run's end.
pub fn messages(outcome: Outcome) -> Vec<String> {
    let aside = "set aside, since these would run outside the guard. To see or accept them: agent-guard review";
    let failures = listed("these stay held; `agent-guard review` tries again:", outcome.failures);
    [listed(aside, outcome.aside), carried(&outcome.carried), failures]
        .into_iter()
        .flatten()
        .collect()
}

/// Settles what runs that have lost their monitors left in a workspace. Returns its context after
/// that, and whether the user can have a store. `controller` is one that had to be started for this.
pub fn recover(
    user: Option<&User>,
    home: &Path,
    workspace: Option<&Path>,
    controller: &mut Option<Transient>,
) -> anyhow::Result<(Context, bool)> {
    let context = choice::discover(home, workspace)?;
    let places =
        Vec::from_iter(context.workspace.iter().chain(&context.git_common_dir).map(|it| &**it));
    let dead = |store: Store| {
        anyhow::Ok(Vec::from_iter(store.runs_at(&places)?.into_iter().filter(|it| !it.is_alive())))
    };
    let look =
        || open_store(user, &context.home).ok().map(|it| Ok(!dead(it)?.is_empty())).transpose();
    let Some(has_dead) = apart(keep_only, look)? else {
        context.warning().iter().for_each(|it| warn(it));
        return Ok((context, false));
    };
    if has_dead {
        *controller = connect_or_start()?.1;
        let finish = || {
            dead(open_store(user, &context.home)?)?
                .iter_mut()
                .map(Reviewer::finish)
                .collect::<anyhow::Result<Vec<_>>>()
        };
        for outcome in apart(keep_only, finish).context("settling what an earlier run left")? {
            note(context.workspace.as_deref(), &outcome.aside, None);
            let is_whole = outcome.failures.is_empty();
            messages(outcome).iter().for_each(|it| warn(&format!("of an earlier run: {it}")));
            ensure!(is_whole, "an earlier run has left changes that can't be settled");
        }
    }
    let context = if has_dead { choice::discover(home, workspace)? } else { context };
    context.warning().iter().for_each(|it| warn(it));
    Ok((context, true))
}

/// A run for the files that are held in a workspace, although the store has none there.
fn stand_in(store: &Store, home: &Path, place: &Path) -> anyhow::Result<Option<Reviewer>> {
    let directory =
        place.ancestors().filter(|it| it.is_dir()).find(|it| it.iter().all(|name| name != ".git"));
    let found = find_context(home, directory)?;
    let top = found
        .repository()
        .or(directory)
        .filter(|it| !found.home.starts_with(it) && guard_review::can_hold(it));
    let Some(top) = top else { return Ok(None) };
    let (context, mut reviewer) =
        (find_context(home, Some(top))?, Reviewer::new(store, &Store::new_token()?));
    let policy = guard_policy::load("workspace", &settings().policy_dir, &OsSystem)?
        .resolve(&context, &OsSystem)?;
    reviewer.begin(&context, Some(rules_of(&policy, &context)?))?;
    Ok(Some(reviewer))
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(!is_guarded(), "an agent can't review its own changes: run this outside the guard");
    let user = sudo_user()?;
    let home = home_of(user.as_ref())?;
    // Only a controller knows which agents have ended, and after a restart which files are held.
    let controller = connect_or_start()?.1;
    let status =
        apart(|way| Ok(way.into()), || settle(&args, &open_store(user.as_ref(), &home)?, &home));
    controller.into_iter().for_each(|it| it.release(true));
    Ok(ExitCode::from(status?))
}

fn settle(args: &Args, store: &Store, home: &Path) -> anyhow::Result<u8> {
    let here = std::env::current_dir().context("the current directory")?;
    // The path itself may be a held symlink.
    let real = |word: &PathBuf| {
        let path = PathBuf::from_iter(&here.join(word));
        path.file_name()
            .map_or_else(|| real_path(&path), |name| real_path(&path.with_file_name("")).join(name))
    };
    let named = Vec::from_iter(args.paths.iter().map(real));
    let places =
        if named.is_empty() { vec![&*here] } else { named.iter().map(|it| &**it).collect() };
    let mut runs = store.runs_at(&places)?;
    if runs.is_empty() {
        runs.extend(stand_in(store, home, places[0])?);
    }
    let mut changes = Vec::new();
    for (at, run) in runs.iter_mut().enumerate() {
        changes
            .extend(run.catch_up()?.into_iter().filter(|it| !it.is_aside).map(|it| (Some(at), it)));
        run.note_commits()?;
    }
    let mut in_git = Vec::new();
    for place in &places {
        let (aside, carried) = store.left_at(place)?;
        let is_new =
            |it: &Change| changes.iter().all(|old| (old.0, &old.1.shown) != (None, &it.shown));
        changes.extend(Vec::from_iter(aside.into_iter().rev().filter(is_new).map(|it| (None, it))));
        in_git.extend(carried.into_iter().filter(|_| named.is_empty()));
    }
    changes.retain(|it| named.is_empty() || named.iter().any(|top| it.1.path.starts_with(top)));

    let (mut status, mut done) = (0, Vec::<&Change>::new());
    for (run, change) in &changes {
        if args.json {
            let Change { shown, is_aside, .. } = change;
            print(
                serde_json::json!({ "path": shown.path, "change": shown.change, "state": if *is_aside { "aside" } else { "held" }, "diff": shown.diff }),
            )?;
        } else if !args.accept && !args.reject {
            print(describe(change))?;
        // Of several versions of one file, only the newest is put in place.
        } else if args.reject
            || change.path.ends_with("config")
            || done.iter().all(|it| it.path != change.path)
        {
            let result = match run {
                Some(at) => runs[*at].decide(change, args.accept),
                None => store.decide(change, args.accept),
            };
            let verb = if args.accept {
                "accepted"
            } else if change.is_aside {
                "forgot"
            } else {
                "set aside"
            };
            match result {
                Ok(()) => {
                    note(None, std::slice::from_ref(&change.shown.path), Some(args.accept));
                    print(printable(&format!("{verb} {}", change.shown.path)))?;
                }
                Err(error) => {
                    warn(&printable(&format!("{}: {error:#}", change.shown.path)));
                    status = 1;
                }
            }
            done.push(change);
        }
    }
    for run in runs.iter_mut().filter(|it| !it.is_alive()) {
        if run.is_over()? && run.catch_up()?.iter().all(|it| it.is_aside) {
            run.conclude(true)?;
        }
    }
    if args.accept || args.reject {
        if changes.is_empty() && !named.is_empty() {
            bail!("nothing is held or set aside there");
        } else if named.is_empty() {
            store.forget_commits(&here)?;
        }
    } else if !args.json {
        carried(&in_git).into_iter().try_for_each(print)?;
        print(match changes.len() {
            0 => "Nothing is held or set aside.".to_owned(),
            count => format!(
                "{}. To settle them: agent-guard review --accept [PATH…], or --reject",
                counted(count, "change")
            ),
        })?;
    }
    Ok(status)
}
