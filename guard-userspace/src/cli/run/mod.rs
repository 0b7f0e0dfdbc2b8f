//! `agent-guard run`.

mod child;
mod reporter;
mod supervise;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};

use self::child::Child;
use self::reporter::Reporter;
use super::options::{as_default_workspace, choose_policy, is_root, named_user, new_agent};
use guard_controller::daemon::transient::{Transient, connect_or_start};
use guard_controller::kernel::Survey;
use guard_policy::preset_for_command;
use guard_protocol::requests::{AgentRequest, NewAgent, NewSubagent, Request, is_id_char};
use guard_protocol::{Client, Refused};
use guard_sys::users::User;

/// The status for the guard's own failures, as env(1) has it.
pub const FAILED: u8 = 125;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A policy's name or file [default: the command's own preset, or workspace]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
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
    /// Inside a guarded agent: run as a subagent with this id, which can only narrow
    #[arg(long, value_name = "ID", conflicts_with_all = ["agent", "workspace", "user", "events"])]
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

    /// The user to become, if the agent is not to be the caller.
    fn other_user(&self) -> anyhow::Result<Option<User>> {
        let invoker = || std::env::var("SUDO_UID").ok()?.parse().ok().filter(|_| is_root());
        let user = match &self.user {
            Some(name) => Some(named_user(name)?),
            None => invoker().map(User::with_uid).transpose()?,
        };
        ensure!(
            self.allow_root || user.as_ref().map_or(!is_root(), |user| user.uid != 0),
            "refusing to start an agent as root: pass --user NAME, or --allow-root"
        );
        Ok(user)
    }

    fn agent(&self, user: Option<&User>, home: &Path) -> anyhow::Result<NewAgent> {
        let name = Path::new(&self.command[0]).file_name().unwrap_or_default().to_string_lossy();
        let from_name =
            || name.chars().take(32).map(|c| if is_id_char(c) { c } else { '_' }).collect();
        let policy = self.policy.as_deref().unwrap_or_else(|| preset_for_command(&name));
        let workspace = match &self.workspace {
            Some(dir) => Some(dir.clone()),
            None => as_default_workspace(
                std::env::current_dir().context("the current directory")?,
                home,
            ),
        };
        new_agent(
            self.agent.clone().unwrap_or_else(from_name),
            policy,
            user,
            home,
            workspace.as_deref(),
        )
    }
}

fn subagent(args: &Args, id: String) -> anyhow::Result<ExitCode> {
    let mut client = Client::connect_as_agent()?;
    let choose = |spec| choose_policy(spec, None, || client.call(&AgentRequest::Context));
    let policy = args.policy.as_deref().map(choose).transpose()?;
    let new = NewSubagent { id, kind: args.kind.clone(), policy, audit: args.audit };
    let path: String = client.call(&AgentRequest::Subagent(new))?;
    Ok(child::exec(args.command().env("AGENT_GUARD_SUBAGENT", path)).into())
}

/// Has the child guarded. Returns the connection that its events come on, and its serial.
fn guard(request: &Request) -> anyhow::Result<(Client, u32, Option<Transient>)> {
    let attempt = || {
        let (mut client, controller) = connect_or_start()?;
        Ok::<_, anyhow::Error>((client.call(request), client, controller))
    };
    let (serial, client, controller) = match attempt()? {
        // The controller of another run may have been about to exit.
        (Err(error), _, None) if !error.is::<Refused>() => attempt()?,
        first => first,
    };
    match serial {
        Ok(serial) => Ok((client, serial, controller)),
        Err(error) => {
            controller.into_iter().for_each(|controller| controller.release(true));
            Err(error)
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(id) = args.subagent.clone() {
        return subagent(&args, id);
    }
    let user = args.other_user()?;
    let home = match (&user, std::env::var_os("HOME").map(PathBuf::from)) {
        (Some(user), _) => user.home.clone(),
        (None, Some(home)) if home.is_absolute() => home,
        (None, _) => User::with_uid(rustix::process::getuid().as_raw())?.home,
    };
    let mut agent = args.agent(user.as_ref(), &home)?;
    let reporter = Reporter::new(args.events.as_deref())?;
    agent.events =
        args.events.as_deref().filter(|it| it.is_file()).and_then(|it| it.canonicalize().ok());
    agent.audit = args.audit;

    let mut command = args.command();
    command.env("AGENT_GUARD_AGENT", &agent.id).env_remove("AGENT_GUARD_SUBAGENT");
    if let Some(user) = &user {
        command.env("HOME", &user.home).env("USER", &user.name).env("LOGNAME", &user.name);
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    command.envs(guard_harness::launch_env(&args.command[0], &home, &path));
    let mut child = Child::fork(command, user.as_ref())?;
    let workspace = agent.context.workspace.clone();
    let (client, serial, controller) = guard(&Request::Run { agent, child: child.pid() })?;
    workspace.as_deref().into_iter().for_each(Survey::warn_about);
    let signals = supervise::catch_signals()?;
    child.release()?;
    supervise::supervise(child, &signals, (client, serial), controller, reporter).map(Into::into)
}
