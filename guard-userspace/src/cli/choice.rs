//! From the policies that a person names, and their own files, to what the controller is sent.
//!
//! Files are read here, with the caller's own rights. The controller opens no path that a client names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use guard_harness::discover::Findings;
use guard_harness::machine::{Files, OsSystem, absolute_spec, find_context, load_with, within};
use guard_policy::text::warn;
use guard_policy::{self as policy, Addition, Context, Discovery, Parsed};
use guard_protocol::Client;
use guard_protocol::calls;
use guard_protocol::config::Config;
use guard_protocol::requests::{NewAgent, PolicyChoice, PolicySource, check_id};
use guard_sys::users::{User, become_user};

use super::gateway::github;
use super::launch::Launch;
use super::options::is_root;

/// The options by which `run` and `explain` choose a policy.
#[derive(Debug, Default, clap::Args)]
pub struct Choice {
    /// A policy's name or file. It leaves out your own policy and the project's
    /// [default: the command's own preset, or workspace]
    #[arg(long, value_name = "NAME|FILE")]
    pub policy: Option<String>,
    /// Presets or files to add to that policy
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub with: Vec<String>,
}

impl Choice {
    pub fn policy_source(&self, default: &str) -> anyhow::Result<PolicySource> {
        // "a, b" and "a,b," mean what "a,b" does.
        let with = self.with.iter().map(|spec| spec.trim()).filter(|spec| !spec.is_empty());
        Ok(PolicySource {
            policy: absolute_spec(self.policy.as_deref().unwrap_or(default))?,
            with: with.map(absolute_spec).collect::<Result<_, _>>()?,
            personal: self.policy.is_none(),
        })
    }
}

/// The daemon's settings. Inside a guard they may be unreadable.
pub fn settings() -> Config {
    Config::load(None, &OsSystem).unwrap_or_default()
}

/// Runs `work` under a deadline, and as `user` if the agent is to be another than the caller.
pub fn as_agent<T: Send + 'static>(
    user: Option<&User>,
    settings: &Config,
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let other = user.filter(|user| is_root() && user.uid != 0);
    let identity =
        other.map(|user| user.groups().map(|groups| (user.uid, user.gid, groups))).transpose()?;
    within(settings.shares.resolve_time, move || {
        // FUSE answers only to the real ids. They change for this thread alone, which then ends.
        identity.map(|(uid, gid, groups)| become_user(uid, gid, &groups)).transpose()?;
        work()
    })?
}

/// What its source adds to its policy, the paths of the user's own files, and that of their checkpoints.
fn additions(
    policy_source: &PolicySource,
    user: Option<&User>,
    context: &Context,
    settings: &Config,
) -> anyhow::Result<(Vec<Addition>, Vec<PathBuf>, PathBuf)> {
    let read = |spec| Addition::read(spec, &settings.policy_dir, &OsSystem);
    let with: Vec<_> = policy_source.with.iter().cloned().map(read).collect::<Result<_, _>>()?;
    let (context, policy_dir, is_personal) =
        (context.clone(), settings.policy_dir.clone(), policy_source.personal);
    let (personal, protected, sealed) = as_agent(user, settings, move || {
        let files = Files { home: &context.home, policy_dir: &policy_dir };
        let personal = is_personal.then(|| files.personal(&context)).transpose()?;
        Ok((personal.unwrap_or_default(), files.protected(), files.sealed()))
    })?;
    personal.notices.iter().for_each(|notice| warn(notice));
    Ok(([with, personal.additions].concat(), protected, sealed))
}

/// The whole policy that `run` would have for the caller.
pub fn load(
    policy_source: &PolicySource,
    context: &Context,
    settings: &Config,
) -> anyhow::Result<Parsed> {
    let (mut additions, ..) = additions(policy_source, None, context, settings)?;
    let mut discovery = Launch::of_caller().discover(None, context)?;
    github::add_to(
        Arc::make_mut(&mut discovery),
        (policy_source, &additions),
        (None, context),
        false,
    )?;
    additions.push(discovery.into());
    Ok(load_with(&policy_source.policy, &additions, &settings.policy_dir)?)
}

/// A name is the controller's to look up, and a file is resolved here.
fn choose(
    spec: &str,
    additions: &[Addition],
    user: Option<&User>,
    context: impl FnOnce() -> anyhow::Result<Context>,
) -> anyhow::Result<PolicyChoice> {
    if policy::is_name(spec) {
        return Ok(PolicyChoice::Named(spec.to_owned()));
    }
    let (settings, context) = (settings(), context()?);
    let parsed = load_with(spec, additions, &settings.policy_dir)?;
    Ok(PolicyChoice::Given(
        as_agent(user, &settings, move || Ok(parsed.resolve(&context, &OsSystem)?))?.into(),
    ))
}

/// A file's variables are the caller's own, and the rest is what the agent's launch found.
pub fn for_subagent(spec: &str, client: &mut Client) -> anyhow::Result<PolicyChoice> {
    let mut additions = Vec::new();
    if !policy::is_name(spec) {
        let mut discovery = Findings::of_env(std::env::vars_os().collect()).discovery;
        discovery.found = client.call(calls::GetFound)?;
        additions.push(Arc::new(discovery).into());
    }
    choose(spec, &additions, None, || client.call(calls::GetContext))
}

/// The context of a new agent.
pub fn discover(home: &Path, workspace: Option<&Path>) -> anyhow::Result<Context> {
    let (home, workspace) = (home.to_owned(), workspace.map(Path::to_owned));
    let discover = move || find_context(&home, workspace.as_deref());
    Ok(within(settings().shares.resolve_time, discover)??)
}

/// The parts of a request that `run`, `attach` and `reload` fill in alike.
pub fn new_agent(
    id: String,
    mut policy_source: PolicySource,
    user: Option<&User>,
    context: Context,
    mut discovery: Option<Arc<Discovery>>,
) -> anyhow::Result<NewAgent> {
    check_id(&id)?;
    let (mut additions, protected, sealed) =
        additions(&policy_source, user, &context, &settings())?;
    if let Some(discovery) = &mut discovery {
        github::add_to(
            Arc::make_mut(discovery),
            (&policy_source, &additions),
            (user, &context),
            true,
        )?;
    }
    additions.extend(discovery.map(Addition::from));
    let policy = choose(&policy_source.policy, &additions, user, || Ok(context.clone()))?;
    // Real paths for `reload`, since the agent may be able to change a symlink on the way.
    let real = |spec: &String| {
        let file = (!policy::is_name(spec)).then(|| Path::new(spec).canonicalize().ok());
        file.flatten().filter(|file| file.is_file())
    };
    let file = real(&policy_source.policy);
    for spec in policy_source.with.iter_mut().chain([&mut policy_source.policy]) {
        *spec = real(spec)
            .and_then(|it| it.into_os_string().into_string().ok())
            .unwrap_or(spec.clone());
    }
    Ok(NewAgent {
        id,
        policy,
        additions,
        policy_source,
        protected,
        sealed: vec![sealed],
        run: None,
        insists_on_run: false,
        review: None,
        file,
        context,
        user: user.map(|user| user.uid),
        audit: false,
        program: std::env::current_exe().ok(),
        events: None,
    })
}
