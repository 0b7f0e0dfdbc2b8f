//! `agent-guard attach`.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};

use super::apart::apart;
use super::choice::{Choice, new_agent, settings};
use super::gateway::{Outfitter, Variables};
use super::launch::{Launch, as_agent_apart};
use super::options::{as_default_workspace, is_root, named_user};
use super::review::{open_store, recover, rules_of};
use crate::cli::transient::connect_or_start;
use guard_harness::machine::{OsSystem, load_with};
use guard_policy::text::warn;
use guard_protocol::calls;
use guard_protocol::requests::{NewAgent, PolicyChoice, Reviewing};
use guard_review::{Reviewer, Store};
use guard_sys::process::{cgroup_of, keep_only};
use guard_sys::users::User;

#[derive(Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("target").required(true)))]
pub struct Args {
    /// The cgroup's directory
    #[arg(long, value_name = "DIR", group = "target")]
    cgroup: Option<PathBuf>,
    /// The systemd unit whose cgroup it is
    #[arg(long, value_name = "NAME", group = "target")]
    unit: Option<String>,
    /// The id in events and metrics
    #[arg(long, value_name = "ID")]
    agent: String,
    /// A policy's name or file
    #[arg(long, value_name = "NAME|FILE")]
    policy: String,
    /// What ${workspace} stands for [default: the unit's WorkingDirectory]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Whose agent it is, and whose home ~ is [default: the unit's User, or the cgroup's]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Block nothing by this policy, and report what it would
    #[arg(long)]
    audit: bool,
    /// Write the variables that the gateway needs the agent to have, for a unit's EnvironmentFile=
    #[arg(long, value_name = "FILE")]
    environment_file: Option<PathBuf>,
}

/// What is known about the cgroup besides the flags.
struct Target {
    cgroup: PathBuf,
    user: Option<String>,
    directory: Option<PathBuf>,
}

fn of_unit(unit: &str) -> anyhow::Result<Target> {
    let mut systemctl = Command::new("systemctl");
    systemctl.args((!is_root()).then_some("--user"));
    systemctl.args(["show", "--property=ControlGroup,User,WorkingDirectory", "--", unit]);
    let output = systemctl.output().context("running systemctl")?;
    ensure!(
        output.status.success(),
        "systemctl: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let text = String::from_utf8(output.stdout)?;
    let property =
        |name| text.lines().find_map(|it| it.strip_prefix(name)).filter(|it| !it.is_empty());
    let cgroup = property("ControlGroup=/").with_context(|| format!("{unit} isn't running"))?;
    let directory = property("WorkingDirectory=").map(|dir| dir.trim_start_matches(['-', '!']));
    Ok(Target {
        cgroup: guard_sys::cgroup::root().context("cgroup v2 isn't mounted")?.join(cgroup),
        user: Some(property("User=").unwrap_or("root").to_owned()).filter(|_| is_root()),
        directory: directory.map(PathBuf::from).filter(|dir| dir.is_absolute()),
    })
}

fn of_cgroup(dir: PathBuf) -> anyhow::Result<Target> {
    let cgroup = guard_sys::cgroup::Cgroup::open(&dir)?;
    let status = |pid| guard_sys::process::Process::open(pid).ok()?.status().ok();
    let uid =
        cgroup.processes().into_iter().find_map(status).and_then(|it| it.uids.first().copied());
    let user = uid.filter(|_| is_root()).map(|uid| uid.to_string());
    Ok(Target { cgroup: cgroup.path, user, directory: None })
}

/// An attached agent has no monitor, so what it changes stays held until `review`, or the next `run` there.
fn begin_review(agent: &NewAgent, user: &User) -> anyhow::Result<Option<Reviewing>> {
    let (directory, context) = (settings().policy_dir, &agent.context);
    let policy = match &agent.policy {
        PolicyChoice::Given(policy) => policy.clone(),
        PolicyChoice::Named(name) => {
            let (parsed, context) =
                (load_with(name, &agent.additions, &directory)?, context.clone());
            as_agent_apart(Some(user), move || Ok(parsed.resolve(&context, &OsSystem)?))?.into()
        }
    };
    apart(keep_only, || {
        let mut reviewer =
            Reviewer::new(&open_store(Some(user), &context.home)?, &Store::new_token()?);
        reviewer.begin(context, Some(rules_of(&policy, context)?))?;
        reviewer.reviewing().map(Some)
    })
}

/// In quotes that both systemd and a shell read. It follows no link in the file's place.
fn write_environment(file: &Path, variables: &Variables) -> anyhow::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(std::path::absolute(file)?.with_file_name(""))?;
    for (name, value) in variables {
        let special = ["\\", "\"", "$", "`"].into_iter();
        let value = special.fold(value.clone().unwrap_or_default(), |text, it| {
            text.replace(it, &format!("\\{it}"))
        });
        writeln!(draft, "{name}=\"{value}\"")?;
    }
    Ok(draft.persist(file)?.set_permissions(PermissionsExt::from_mode(0o644))?)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let target = match args.unit {
        Some(unit) => of_unit(&unit)?,
        None => of_cgroup(args.cgroup.context("give --cgroup or --unit")?)?,
    };
    let user = match args.user.or(target.user) {
        Some(name) => named_user(&name)?,
        None => User::with_uid(rustix::process::getuid().as_raw())?,
    };
    let workspace = args.workspace.or_else(|| as_default_workspace(target.directory?, &user.home));
    let policy_source = Choice { policy: Some(args.policy), with: Vec::new() }.policy_source("")?;
    let mut controller = None;
    let (context, has_store) =
        recover(Some(&user), &user.home, workspace.as_deref(), &mut controller)?;
    // A unit that attaches itself gives this its environment. Any other caller's isn't the agent's.
    let own = guard_sys::cgroup::root().and_then(|root| cgroup_of(std::process::id(), &root).ok());
    let is_inside = own.is_some_and(|own| own.starts_with(&target.cgroup));
    let launch = if is_inside { Launch::of_caller() } else { Launch::default() };
    let launch = Launch { attaches: true, audit: args.audit, ..launch };
    let discovery = launch.discover(Some(&user), &context)?;
    let mut agent = new_agent(args.agent, policy_source, Some(&user), context, Some(discovery))?;
    agent.audit = args.audit;
    let (mut client, _controller) = connect_or_start()?;
    if has_store {
        agent.review = begin_review(&agent, &user).context("noting the files under review")?;
    }
    let (context, discovery) = (agent.context.clone(), agent.discovery());
    let outfitter = Outfitter {
        user: Some(&user),
        context: &context,
        discovery: &discovery,
        starts: args.environment_file.is_some(),
    };
    // The agent may be running as this user, and this process is about to hold secrets.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    let attach = |peers| client.call(calls::Attach { agent, cgroup: target.cgroup, peers });
    let (variables, delivery) = outfitter.gather(attach)?;
    match args.environment_file {
        Some(file) => {
            write_environment(&file, &variables).with_context(|| file.display().to_string())?
        }
        None if variables.is_empty() => {}
        None => warn(
            "the policy has the gateway decrypt, so the agent's tools must trust its CA: pass --environment-file, and start them with that",
        ),
    }
    client.call(calls::Cover { delivery })?.iter().for_each(|notice| warn(notice));
    Ok(ExitCode::SUCCESS)
}
