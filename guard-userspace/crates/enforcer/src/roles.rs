//! The daemon's other processes: `agent-guard internal ROLE`. Each starts as root, and gives that
//! up here, before it reads any input.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, ensure};
use guard_sys::users::{User, become_user};
use rustix::process::{
    DumpableBehavior, Gid, Resource, Rlimit, Signal, getppid, set_dumpable_behavior,
    set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_keep_capabilities};
use serde::{Deserialize, Serialize};

use crate::control::options;
use crate::lock;
use crate::wire::Fd;

/// The package's users, and the uids that serve without it: one that distributions reserve, and nobody.
const BROKER_USER: (&str, u32) = ("agent-guard-broker", 65_533);
const SERVICE_USER: (&str, u32) = ("agent-guard", 65_534);
/// The compiler's own budget for states keeps it far below this.
const WORKER_BYTES: u64 = 2 << 30;
const GATEWAY_BYTES: u64 = 512 << 20;
/// What the clients of Telegram and OTLP take from the environment.
const NETWORK_VARIABLES: [&str; 8] = [
    "ALL_PROXY",
    "all_proxy",
    "HTTPS_PROXY",
    "https_proxy",
    "NO_PROXY",
    "no_proxy",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Broker,
    Compile,
    /// For this uid.
    Resolve(u32),
    Gateway,
    Metrics,
    Otlp,
    Page,
    Resolver,
    Telegram,
}

/// Those that [`spawn`] started, by pid.
static CHILDREN: Mutex<BTreeMap<u32, Child>> = Mutex::new(BTreeMap::new());

pub fn limit(resource: Resource, value: u64) -> anyhow::Result<()> {
    Ok(setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) })?)
}

fn system_user((name, fallback): (&str, u32)) -> (u32, u32) {
    let user = User::named(name).ok().filter(|user| user.uid != 0);
    user.map_or((fallback, fallback), |user| (user.uid, user.gid))
}

/// The group that sees other users' processes, if /proc hides them.
fn proc_group() -> anyhow::Result<Option<Gid>> {
    let mounts = std::fs::read("/proc/self/mounts")?;
    let mounts = String::from_utf8_lossy(&mounts);
    let line = mounts.lines().rfind(|it| it.split(' ').nth(1) == Some("/proc")).unwrap_or_default();
    let option = |name| line.split([' ', ',']).find_map(|it| it.strip_prefix(name));
    let group = || option("gid=").map_or(Ok(0), str::parse).map(Gid::from_raw);
    Ok(option("hidepid=").map(|_| group()).transpose()?)
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Broker => "broker",
            Self::Compile => "compile",
            Self::Resolve(_) => "resolve",
            Self::Gateway => "gateway",
            Self::Metrics => "metrics",
            Self::Otlp => "otlp",
            Self::Page => "page",
            Self::Resolver => "resolver",
            Self::Telegram => "telegram",
        }
    }

    /// From the words after `internal`.
    pub fn parse(words: &[String]) -> Option<Self> {
        let resolve = words.get(1).and_then(|uid| uid.parse().ok()).map(Self::Resolve);
        let others = [
            Self::Broker,
            Self::Compile,
            Self::Gateway,
            Self::Metrics,
            Self::Otlp,
            Self::Page,
            Self::Resolver,
            Self::Telegram,
        ];
        others
            .into_iter()
            .chain(resolve)
            .find(|it| words.first().is_some_and(|word| word == it.name()))
    }

    pub(crate) fn command(self) -> Command {
        // This is the running build, even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("agent-guard").args(["internal", self.name()]).env_clear().current_dir("/");
        if let Self::Resolve(uid) = self {
            command.arg(uid.to_string());
        }
        let network =
            NETWORK_VARIABLES.into_iter().filter(|_| matches!(self, Self::Otlp | Self::Telegram));
        let names = network.chain(["JOURNAL_STREAM"]);
        command.envs(names.filter_map(|name| Some((name, std::env::var_os(name)?))));
        command
    }

    /// Gives up root for good. No process of the new user can trace this one, and it dies with the enforcer.
    pub fn enter(self) -> anyhow::Result<()> {
        // SAFETY: this process has opened nothing yet. A `run` that started the daemon may have.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
        let (enforcer, is_worker) = (getppid(), matches!(self, Self::Compile | Self::Resolve(_)));
        rustix::thread::set_name(&CString::new(format!("guard-{}", self.name()))?)?;
        // It has the enforcer's protection from the OOM killer, which should take a worker first.
        if self != Self::Broker {
            let _ =
                std::fs::write("/proc/self/oom_score_adj", if is_worker { "1000" } else { "0" });
        }
        let ((uid, gid), groups) = match self {
            Self::Broker => (system_user(BROKER_USER), Vec::from_iter(proc_group()?)),
            // With the user's real ids, it sees what the agent will, on FUSE and NFS too.
            Self::Resolve(uid @ 1..) => {
                let user = User::with_uid(uid)?;
                ((uid, user.gid), user.groups()?)
            }
            _ => (system_user(SERVICE_USER), Vec::new()),
        };
        // For root's agents it must see as much as root, and needn't be able to change anything.
        set_keep_capabilities(self == Self::Resolve(0))?;
        become_user(uid, gid, &groups).with_context(|| format!("becoming uid {uid}"))?;
        let (none, read) = (CapabilitySet::empty(), CapabilitySet::DAC_READ_SEARCH);
        let kept = if self == Self::Resolve(0) { read } else { none };
        set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable: none },
        )?;
        rustix::thread::set_no_new_privs(true)?;
        // A change of ids resets both.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        set_parent_process_death_signal(Some(Signal::KILL))?;
        ensure!(getppid() == enforcer, "the enforcer has gone");
        if self == Self::Compile {
            // It can open no file or socket, and start no process.
            rustix::process::nice(10)?;
            limit(Resource::Nofile, 0).and(limit(Resource::Nproc, 0))?;
        }
        if self == Self::Gateway {
            // An agent decides how much work it has, and it holds secrets.
            rustix::process::nice(5)?;
            limit(Resource::Core, 0).and(limit(Resource::Data, GATEWAY_BYTES))?;
        }
        if is_worker { limit(Resource::Data, WORKER_BYTES) } else { Ok(()) }
    }
}

pub(crate) fn spawn(role: Role, Fd(input): Fd, output: Option<Fd>) -> anyhow::Result<u32> {
    ensure!(role != Role::Broker, "there is a broker already");
    let mut command = role.command();
    command.process_group(0).stdin(input).stdout(output.map_or_else(Stdio::null, |it| it.0.into()));
    if options()?.transient || matches!(role, Role::Compile | Role::Resolve(_)) {
        command.stderr(Stdio::null());
    }
    let child = command.spawn()?;
    let pid = child.id();
    lock(&CHILDREN).insert(pid, child);
    Ok(pid)
}

pub(crate) fn end(pid: u32) -> anyhow::Result<Option<i32>> {
    let mut children = lock(&CHILDREN);
    let child = children.get_mut(&pid).context("the enforcer has no such child")?;
    let Some(status) = child.try_wait()? else { return Ok(child.kill().map(|()| None)?) };
    children.remove(&pid);
    Ok(Some(status.into_raw()))
}
