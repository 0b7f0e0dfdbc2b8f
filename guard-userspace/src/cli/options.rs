//! What several commands share.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};

use guard_policy::{self as policy, Context};
use guard_protocol::Client;
use guard_protocol::config::Config;
use guard_protocol::requests::{AgentRequest, NewAgent, PolicyChoice, check_id};
use guard_sys::process::cgroup_of;
use guard_sys::users::{User, become_user};

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The user that `--user` names.
pub fn named_user(name: &str) -> anyhow::Result<User> {
    ensure!(is_root(), "only root may pass --user");
    User::named(name)
}

/// The daemon's settings. Inside a guard they may be unreadable.
fn settings() -> Config {
    Config::load(None).unwrap_or_default()
}

/// A name is the controller's to look up. A file is read here, with the caller's own rights, and its
/// symlinks are followed as `user` if the agent is to be another than the caller.
pub fn choose_policy(
    spec: &str,
    user: Option<&User>,
    context: impl FnOnce() -> anyhow::Result<Context>,
) -> anyhow::Result<PolicyChoice> {
    if policy::is_name(spec) {
        return Ok(PolicyChoice::Named(spec.to_owned()));
    }
    let (settings, context) = (settings(), context()?);
    let parsed = policy::load(spec, &settings.policy_dir)?;
    let other = user.filter(|user| is_root() && user.uid != 0);
    let identity =
        other.map(|user| user.groups().map(|groups| (user.uid, user.gid, groups))).transpose()?;
    let resolve = move || {
        // FUSE answers only to the real ids. They change for this thread alone, which then ends.
        identity.map(|(uid, gid, groups)| become_user(uid, gid, &groups)).transpose()?;
        anyhow::Ok(parsed.resolve(&context)?)
    };
    Ok(PolicyChoice::Given(policy::within(settings.shares.resolve_time, resolve)??.into()))
}

/// The parts of a request that `run` and `attach` fill in alike.
pub fn new_agent(
    id: String,
    policy: &str,
    user: Option<&User>,
    home: &Path,
    workspace: Option<&Path>,
) -> anyhow::Result<NewAgent> {
    check_id(&id)?;
    let (home, workspace) = (home.to_owned(), workspace.map(Path::to_owned));
    let discover = move || Context::discover(&home, workspace.as_deref());
    let context = policy::within(settings().shares.resolve_time, discover)??;
    if let Some(warning) = context.warning() {
        guard_policy::text::warn(&warning);
    }
    // The real path, since the agent may be able to change a symlink on the way to it.
    let file = Path::new(policy).canonicalize().ok().filter(|_| !policy::is_name(policy));
    let policy = choose_policy(policy, user, || Ok(context.clone()))?;
    let program = std::env::current_exe().ok();
    Ok(NewAgent {
        id,
        policy,
        file,
        context,
        user: user.map(|user| user.uid),
        audit: false,
        program,
        events: None,
    })
}

/// `dir`, unless granting it would grant a whole home or the machine.
pub fn as_default_workspace(dir: PathBuf, home: &Path) -> Option<PathBuf> {
    let home = home.canonicalize().unwrap_or_else(|_| home.to_owned());
    Some(dir).filter(|dir| !home.starts_with(dir))
}

/// Prints a line. A reader that has had enough, such as `head`, ends the program quietly.
pub fn print(line: impl std::fmt::Display) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(0),
        result => result.context("writing to standard output"),
    }
}

/// Asks on standard error, and takes anything but a yes for a no.
pub fn confirm(question: &str) -> anyhow::Result<bool> {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    ensure!(
        std::io::stdin().read_line(&mut answer)? > 0,
        "nobody answered; pass --yes to go ahead"
    );
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// Asks the kernel: an inherited AGENT_GUARD_AGENT proves nothing. A run's cgroup tells by its name,
/// and the controller knows the attached ones.
pub fn is_guarded() -> bool {
    let is_runs = |name: &OsStr| {
        let serial =
            name.to_str().and_then(|name| name.strip_prefix("agent-guard-")?.rsplit_once('.'));
        serial.is_some_and(|(_, serial)| serial.parse::<u32>().is_ok())
    };
    let own = cgroup_of(std::process::id(), "/".as_ref()).unwrap_or_default();
    own.starts_with("/agent-guard")
        || own.iter().any(is_runs)
        || Client::connect_as_agent()
            .and_then(|mut it| it.call::<Context>(&AgentRequest::Context))
            .is_ok()
}
