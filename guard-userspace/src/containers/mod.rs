//! An agent's own container engine: a rootless Docker that runs inside its scope.
//!
//! | part | runs | job |
//! |---|---|---|
//! | here | as the person | checks the machine, makes the user namespace, and reaches the files of its ids |
//! | `engine`, `engine.sh` | guarded | waits for the first client, starts Docker, and ends it with the run |
//! | `runtime` | guarded | stands before runc, and makes each container a subagent |

pub mod engine;
pub mod runtime;

use std::fs;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use guard_policy::CONTAINERS;
use guard_policy::text::warn;
use guard_protocol::paths::TRUST;
use guard_sys::process::Process;
use guard_sys::subordinate::{self, Mapping};
use guard_sys::users::{User, as_user};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// Each program that the engine needs, and Debian's package of it.
const PROGRAMS: [(&str, &str); 7] = [
    ("dockerd", "docker.io"),
    ("docker", "docker-cli"),
    ("runc", "runc"),
    ("iptables", "iptables"),
    ("newuidmap", "uidmap"),
    ("pasta", "passt"),
    ("fuse-overlayfs", "fuse-overlayfs"),
];
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How long `run` waits for the engine to end.
const END_TIME: Timespec = Timespec { tv_sec: 120, tv_nsec: 0 };

fn find(program: &str) -> Option<PathBuf> {
    std::env::split_paths(PATH).map(|it| it.join(program)).find(|it| it.is_file())
}

fn caller() -> anyhow::Result<User> {
    User::with_uid(rustix::process::geteuid().as_raw())
}

/// What to do before `user` can have containers, if anything.
pub fn lacking(user: Option<&User>) -> anyhow::Result<Option<String>> {
    let user = user.cloned().map_or_else(caller, Ok)?;
    let packages = Vec::from_iter(PROGRAMS.iter().filter(|it| find(it.0).is_none()).map(|it| it.1));
    let install =
        (!packages.is_empty()).then(|| format!("sudo apt install {}", packages.join(" ")));
    let range = subordinate::ranges(&user).is_none().then(|| {
        format!("sudo usermod --add-subuids FIRST-LAST --add-subgids FIRST-LAST {}, with 65536 ids that nobody has in /etc/subuid and /etc/subgid", user.name)
    });
    Ok(install.into_iter().chain(range).reduce(|a, b| format!("{a}; and {b}")))
}

/// Lets this process reach what the user's containers have made, if they have had any. It must have one thread.
pub fn gain_subordinate_ids(home: &Path) {
    static ONCE: Once = Once::new();
    let gain = || {
        let namespace = subordinate::namespace(&caller()?, Mapping::Identity)?;
        // A thread that has ended may take a moment to go.
        let enter = |_| {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))
                .inspect_err(|_| std::thread::sleep(Duration::from_millis(20)))
                .ok()
        };
        (0..50).find_map(enter).context("entering their namespace failed")
    };
    if home.join(CONTAINERS).is_dir() && !rustix::process::geteuid().is_root() {
        ONCE.call_once(|| {
            gain().unwrap_or_else(|error| {
                warn(&format!("files that containers made may be out of reach: {error:#}"))
            })
        });
    }
}

/// Removes the images and volumes of all engines that aren't running, and gives the number of those that are.
pub fn clean(home: &Path) -> anyhow::Result<usize> {
    let mut busy = 0;
    // An agent can make a link in the place of its project's directory.
    let directories = |parent: PathBuf| {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path())
    };
    for store in directories(home.join(CONTAINERS)).flat_map(directories) {
        match engine::lock(&store)? {
            Some(_lock) => {
                fs::remove_dir_all(&store).with_context(|| store.display().to_string())?
            }
            None => busy += 1,
        }
    }
    Ok(busy)
}

/// What a run has of its engine, from before the command's process exists.
pub struct Engine {
    namespace: OwnedFd,
    /// The command's process tells the engine's pid.
    pid: (PipeReader, PipeWriter),
    stores: PathBuf,
}

impl Engine {
    pub fn prepare(user: Option<&User>, context: &guard_policy::Context) -> anyhow::Result<Self> {
        if let Some(steps) = lacking(user)? {
            anyhow::bail!("containers need this first: {steps}");
        }
        let user = user.cloned().map_or_else(caller, Ok)?;
        // The guard takes each network of a user namespace for one that the agent has made.
        let is_on_host = fs::read_to_string("/proc/self/uid_map")?.split_whitespace().eq([
            "0",
            "0",
            "4294967295",
        ]);
        ensure!(
            user.uid != 0 && is_on_host,
            "containers are for an ordinary user, outside any user namespace"
        );
        let stores = context.containers().context("containers need a workspace")?;
        as_user(user.uid, user.gid, || fs::create_dir_all(&stores))?
            .with_context(|| stores.display().to_string())?;
        let pid = io::pipe()?;
        rustix::io::ioctl_fionbio(&pid.0, true)?;
        Ok(Self { namespace: subordinate::namespace(&user, Mapping::AsRoot)?, pid, stores })
    }

    /// For the guarded process that is about to become `command`. The engine gets none of its secrets.
    pub fn start(&self, command: &mut Command) -> anyhow::Result<()> {
        let trust = command.get_envs().filter_map(|(name, value)| {
            Some((name, value.filter(|it| it.to_string_lossy().contains(TRUST))?))
        });
        let mut engine = Command::new(std::env::current_exe()?);
        engine
            .args(["internal", "engine"])
            .arg(&self.stores)
            .env_clear()
            .envs(trust)
            .env("PATH", PATH);
        let ran = engine
            .current_dir("/")
            .stdin(self.namespace.try_clone()?)
            .stderr(Stdio::inherit())
            .output()?;
        let (pid, store): (u32, String) =
            serde_json::from_slice(&ran.stdout).context("it failed")?;
        (&self.pid.1).write_all(&pid.to_ne_bytes())?;
        command
            .env("DOCKER_HOST", format!("unix://{store}/docker.sock"))
            .env_remove("DOCKER_CONTEXT");
        // The person's own has their logins. Testcontainers needs no helper to remove what it has started.
        command
            .env("DOCKER_CONFIG", format!("{store}/client"))
            .env("TESTCONTAINERS_RYUK_DISABLED", "true");
        Ok(())
    }

    /// The engine ends with the command. Until it has, its containers may still change the workspace.
    pub fn wait(&self) -> Option<()> {
        let mut pid = [0; 4];
        (&self.pid.0).read_exact(&mut pid).ok()?;
        let engine = Process::open(u32::from_ne_bytes(pid))
            .ok()
            .filter(|it| it.stat().is_ok_and(|it| it.comm.as_bytes() == engine::NAME.to_bytes()))?;
        poll(&mut [PollFd::new(&engine, PollFlags::IN)], Some(&END_TIME)).ok().map(drop)
    }
}
