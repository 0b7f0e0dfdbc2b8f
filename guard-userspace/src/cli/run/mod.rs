//! `agent-guard run`.

mod checkpoint;
mod child;
mod environment;
mod git;
mod hide;
mod isolate;
mod keeper;
mod listener;
mod modules;
mod reporter;
mod review;
mod seccomp;
mod signals;
mod summary;
mod supervise;
mod terminal;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, anyhow, bail, ensure};

use self::checkpoint::Checkpoint;
use self::child::{Child, Task};
use self::environment::Start;
use self::modules::Modules;
use self::reporter::Reporter;
use self::review::Review;
use self::seccomp::Listening;
use super::choice::{self, Choice, new_agent};
use super::gateway::{self, Outfitter};
use super::launch::Launch;
use super::options::{as_default_workspace, home_of, is_root, named_user, sudo_user};
use super::review::recover;
use crate::cli::survey::Survey;
use crate::cli::transient::{Transient, connect_or_start};
use crate::containers::Engine;
use guard_policy::preset_for_command;
use guard_policy::text::{printable, warn};
use guard_policy::tools::Tool;
use guard_protocol::calls;
use guard_protocol::requests::{
    Entered, Journaling, LaunchInfo, NewAgent, NewSubagent, Proposal, Reviewing, Started,
    is_id_char,
};
use guard_protocol::{Client, Refused};
use guard_review::can_hold;
use guard_sys::users::User;

/// The status for the guard's own failures, as env(1) has it.
pub const FAILED: u8 = 125;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// The id in events and metrics [default: the command's name]
    #[arg(long, value_name = "ID")]
    agent: Option<String>,
    /// What ${workspace} stands for [default: the current directory, unless that is ~ or above]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// As root: run as this user [default: the caller; under sudo, the invoking user]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Let the agent be root
    #[arg(long)]
    allow_root: bool,
    /// Block nothing by this policy, and report what it would
    #[arg(long)]
    audit: bool,
    /// Append the denials to this file as JSON lines
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Save the workspace first, for `changes` and `undo` [default: unless the policy only audits, or can't write there]
    #[arg(long, overrides_with = "no_checkpoint")]
    checkpoint: bool,
    /// Don't save the workspace
    #[arg(long)]
    no_checkpoint: bool,
    /// Inside a guarded agent: run as a subagent with this id, which can only narrow
    #[arg(long, value_name = "ID", conflicts_with_all = ["agent", "with", "workspace", "user", "events", "checkpoint"])]
    subagent: Option<String>,
    /// The subagent's type, as in the policy's [subagents]
    #[arg(long = "type", value_name = "TYPE", requires = "subagent")]
    kind: Option<String>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        command
    }

    /// Whether the run is to have a checkpoint under any policy.
    fn insists_on_checkpoint(&self, agent: &NewAgent) -> bool {
        let names =
            [Path::new(&self.command[0]).file_name(), Some(agent.policy_source.policy.as_ref())];
        self.checkpoint || Tool::harnesses().any(|it| names.contains(&Some(it.name.as_ref())))
    }

    /// The user to become, if the agent is not to be the caller.
    fn other_user(&self) -> anyhow::Result<Option<User>> {
        let user = match &self.user {
            Some(name) => Some(named_user(name)?),
            None => sudo_user()?,
        };
        ensure!(
            self.allow_root || user.as_ref().map_or(!is_root(), |user| user.uid != 0),
            "refusing to start an agent as root: pass --user NAME, or --allow-root"
        );
        Ok(user)
    }

    /// `controller` is one that had to be started for this.
    fn agent(
        &self,
        user: Option<&User>,
        home: &Path,
        controller: &mut Option<Transient>,
    ) -> anyhow::Result<NewAgent> {
        let name = Path::new(&self.command[0]).file_name().unwrap_or_default().to_string_lossy();
        let from_name =
            || name.chars().take(32).map(|c| if is_id_char(c) { c } else { '_' }).collect();
        let policy_source = self.choice.policy_source(preset_for_command(&name))?;
        let workspace = match &self.workspace {
            Some(dir) => Some(dir.clone()),
            None => as_default_workspace(
                std::env::current_dir().context("the current directory")?,
                home,
            ),
        };
        let id = self.agent.clone().unwrap_or_else(from_name);
        let (context, has_store) = recover(user, home, workspace.as_deref(), controller)?;
        if let Some(root) = context
            .repository()
            .filter(|&it| self.workspace.is_none() && Some(it) != context.workspace.as_deref())
        {
            let root = root.to_string_lossy();
            let quoted = shlex::try_quote(&root)?;
            warn(&printable(&format!(
                "the agent can change only this directory of the repository; for all of it, pass --workspace {quoted}"
            )));
        }
        let launch = Launch {
            program: Some(self.command[0].clone()),
            audit: self.audit,
            ..Launch::of_caller()
        };
        let discovery = launch.discover(user, &context)?;
        let review = has_store.then(guard_review::Store::new_token).transpose()?;
        let review = review.map(|token| Reviewing { token, patterns: Vec::new() });
        Ok(NewAgent { review, ..new_agent(id, policy_source, user, context, Some(discovery))? })
    }
}

fn subagent(args: &Args, id: String) -> anyhow::Result<ExitCode> {
    let mut client = Client::connect_as_agent()?;
    let choose = |spec| choice::for_subagent(spec, &mut client);
    let policy = args.choice.policy.as_deref().map(choose).transpose()?;
    let has_policy = policy.is_some();
    let new = NewSubagent { id, kind: args.kind.clone(), policy, audit: args.audit };
    let Entered(path, env) = client.call(calls::Subagent { subagent: new })?;
    let mut command = args.command();
    // The agent's own CA covers the policies of its subagent types.
    let trust = has_policy.then(|| gateway::equip_subagent(&mut client)).transpose()?;
    Start::of(&LaunchInfo { env, ..LaunchInfo::default() }, trust.unwrap_or_default())
        .apply(&mut command, None);
    Ok(child::exec(command.env("AGENT_GUARD_SUBAGENT", path)).into())
}

/// Has the agent checked. `controller` is one that had to be started for this.
fn propose(
    agent: &NewAgent,
    controller: &mut Option<Transient>,
) -> anyhow::Result<(Client, Proposal)> {
    let attempt = |controller: &mut Option<Transient>| {
        let (mut client, started) = connect_or_start()?;
        *controller = started.or(controller.take());
        anyhow::Ok(client.call(calls::Run { agent: agent.clone() }).map(|it| (client, it)))
    };
    match attempt(controller)? {
        // The controller of another run may have been about to exit.
        Err(error) if controller.is_none() && !error.is::<Refused>() => attempt(controller)?,
        first => first,
    }
}

/// Returns the guarded child, and the connection that its events come on.
fn start(
    agent: NewAgent,
    command: impl Fn() -> Command,
    user: Option<&User>,
    controller: &mut Option<Transient>,
) -> anyhow::Result<(Child, Started, Client, Option<Engine>)> {
    let (mut client, Proposal { holds_commands: execs, has_containers }) =
        propose(&agent, controller)?;
    let engine = has_containers.then(|| Engine::prepare(user, &agent.context)).transpose()?;
    let command = || Task { command: command(), engine: engine.as_ref() };
    let guard_policy::Context { workspace, git_common_dir, .. } = &agent.context;
    let can_hold =
        agent.review.is_some() && workspace.iter().chain(git_common_dir).all(|it| can_hold(it));
    let wanted = Listening { execs, git: !can_hold && workspace.is_some() && !agent.audit };
    let below = (wanted != Listening::default())
        .then(|| Child::fork_below_listener(command(), user, wanted, workspace.as_deref()));
    if let Some(Err(error)) = below.as_ref().filter(|_| execs) {
        warn(&format!(
            "a shell with job control will take an asked command for a stopped job: {error:#}"
        ));
    }
    let below = below.and_then(Result::ok);
    let has_listener = execs && below.is_some();
    let child = below.map_or_else(|| Child::fork(command(), user), Ok)?;
    let started = client.call(calls::Guard { child: child.pid(), has_listener })?;
    Ok((child, started, client, engine))
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(id) = args.subagent.clone() {
        return subagent(&args, id);
    }
    launch(&args).map_err(|error| match Refused::from(&error).needs_workspace {
        true => anyhow!("Change to a project's directory. The workspace can't be your home directory or above, unless --workspace names it."),
        false => error,
    })
}

fn launch(args: &Args) -> anyhow::Result<ExitCode> {
    let user = args.other_user()?;
    let home = home_of(user.as_ref())?;
    let mut controller = None;
    let mut agent = args.agent(user.as_ref(), &home, &mut controller)?;
    let reviewing = agent.review.as_ref().map(|it| (it.token.clone(), agent.context.clone()));
    let reporter = Reporter::new(args.events.as_deref())?;
    agent.events =
        args.events.as_deref().filter(|it| it.is_file()).and_then(|it| it.canonicalize().ok());
    agent.audit = args.audit;
    let may_have_run = args.checkpoint || !args.no_checkpoint && agent.context.workspace.is_some();
    agent.run = may_have_run.then(guard_checkpoint::new_id).transpose()?;
    agent.insists_on_run = args.insists_on_checkpoint(&agent);
    let (context, keeper) = (agent.context.clone(), None);
    let checkpoint =
        agent.run.clone().map(|id| Checkpoint { id, user: user.as_ref(), context, keeper });

    let (id, path) = (agent.id.clone(), std::env::var_os("PATH").unwrap_or_default());
    let command = || {
        let mut command = args.command();
        command.env("AGENT_GUARD_AGENT", &id).env_remove("AGENT_GUARD_SUBAGENT");
        if let Some(user) = &user {
            command.env("HOME", &user.home).env("USER", &user.name).env("LOGNAME", &user.name);
        }
        command.envs(guard_harness::launch_env(&args.command[0], &home, &path));
        command
    };
    let (context, workspace) = (agent.context.clone(), agent.context.workspace.clone());
    let discovery = agent.discovery();
    let (mut child, Started { serial, info, journaling }, client, engine) =
        start(agent, command, user.as_ref(), &mut controller)
            .inspect_err(|_| controller.take().into_iter().for_each(|it| it.release(true)))?;
    workspace.as_deref().into_iter().for_each(Survey::warn_about);
    let outfitter =
        Outfitter { user: user.as_ref(), context: &context, discovery: &discovery, starts: true };
    let is_wanted = info.has_gateway || info.enforcing && !discovery.proxies.is_empty();
    let variables = is_wanted.then(|| outfitter.equip(serial)).transpose();
    let start = Start::of(&info, variables.context("preparing the gateway")?.unwrap_or_default());
    environment::prepare(&start, &home, user.as_ref());
    let _modules = Modules::hand_over(workspace, &info, &home, user.as_ref());
    let mut checkpoint = checkpoint.filter(|_| journaling != Journaling::Off);
    let is_enforced = journaling == Journaling::Enforced;
    match checkpoint.as_mut().map(|it| it.take(&id, is_enforced)) {
        Some(Err(error)) if args.checkpoint || is_enforced => {
            child.abandon();
            drop(client);
            controller.into_iter().for_each(|it| it.release(true));
            bail!(
                "taking a checkpoint: {error:#}\nTo start without one, and so without `undo`, pass --no-checkpoint."
            );
        }
        // An audit stops nothing.
        Some(Err(error)) => {
            warn(&format!("this run can't be undone: {error:#}"));
            checkpoint = None;
        }
        _ => {}
    }
    let reviewing = reviewing.filter(|_| info.is_reviewed);
    let review = reviewing.map(|(token, context)| Review::start(token, user.as_ref(), context));
    let review = review.transpose().context("noting the files under review")?;
    let signals = signals::catch_for_command()?;
    child.release(&start)?;
    supervise::supervise(
        child,
        &signals,
        (client, serial),
        controller,
        reporter,
        (checkpoint, review, engine),
    )
    .map(Into::into)
}
