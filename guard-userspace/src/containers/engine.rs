//! `agent-guard internal engine STORES`: the guarded process that starts Docker for its first client.
//!
//! Its standard input is the user namespace, and its parent is about to become the agent.

use std::ffi::CStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write, stdin};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use guard_sys::process::{Process, fork};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub const NAME: &CStr = c"guard-engine";
/// What the engine's network has for its name server. pasta passes that on.
const NAME_SERVER: &str = "10.0.2.3";
const NETWORK: &str = "--config-net --ns-ifname tap0 --ipv4-only --address 10.0.2.100 --netmask 24 --gateway 10.0.2.2 --no-map-gw \
    --tcp-ports auto --udp-ports auto --tcp-ns none --udp-ns none --quiet";

/// `None` if an engine is using the store.
pub fn lock(store: &Path) -> io::Result<Option<File>> {
    let directory = File::open(store)?;
    match directory.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(None),
        locked => Ok(locked.map(|()| Some(directory))?),
    }
}

/// Docker can't share a store, so each further run in a workspace at one time has another.
fn take_store(stores: &Path) -> anyhow::Result<(PathBuf, File)> {
    for store in (0..).map(|number| stores.join(format!("{number}"))) {
        fs::create_dir_all(&store).with_context(|| store.display().to_string())?;
        if let Some(lock) = lock(&store)? {
            return Ok((store, lock));
        }
    }
    anyhow::bail!("every store is in use")
}

/// Gives which of the two is readable first, the second if both are.
fn is_second_ready(first: impl AsFd, second: impl AsFd) -> io::Result<bool> {
    let mut both = [PollFd::new(&first, PollFlags::IN), PollFd::new(&second, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut both, None))?;
    Ok(!both[1].revents().is_empty())
}

fn serve(
    store: &Path,
    listener: UnixListener,
    namespace: OwnedFd,
    agent: &Process,
) -> anyhow::Result<()> {
    if is_second_ready(&listener, agent)? {
        return Ok(());
    }
    let mut unshare = Command::new("unshare");
    unshare.args([
        "--net",
        "--ipc",
        "--uts",
        "--pid",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-ec",
        include_str!("engine.sh"),
        "engine",
    ]);
    unshare
        .arg(store)
        .arg(std::env::current_exe()?)
        .arg(NAME_SERVER)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let enter = move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // SAFETY: the first descriptor is open, and this process uses no other but its standard streams.
        // The listener's own number is higher, so the copy outlives the exec.
        if unsafe { libc::dup2(listener.as_raw_fd(), 3) } < 0 {
            Err(io::Error::last_os_error())
        } else {
            Ok(())
        }
    };
    // SAFETY: it makes only system calls, in a child that has a single thread.
    let mut init = unsafe { unshare.pre_exec(enter) }.spawn().context("unshare")?;
    // With Docker gone, its clients must be refused.
    drop(unshare);
    let mut said = BufReader::new(init.stdout.take().context("no pipe")?);
    said.read_line(&mut String::new())?;

    let (pid_file, mut pasta) = (store.join("pasta.pid"), Command::new("pasta"));
    pasta
        .args(NETWORK.split_whitespace())
        .args(["--dns-forward", NAME_SERVER, "--log-file"])
        .arg(store.join("pasta.log"));
    // A port that is published on 127.0.0.1 needs this. It was the rule before it was an option.
    let knows = |it: &&str| {
        Command::new("pasta").args([it, "--version"]).output().is_ok_and(|it| it.status.success())
    };
    pasta.args(Some("--host-lo-to-ns-lo").filter(knows));
    ensure!(
        pasta.arg("--pid").arg(&pid_file).arg(init.id().to_string()).status()?.success(),
        "pasta failed"
    );
    let pasta = Process::open(fs::read_to_string(pid_file)?.trim().parse()?)?;
    let ended = (|| {
        init.stdin.as_ref().context("no pipe")?.write_all(b"\n")?;
        is_second_ready(said.get_ref(), agent)?;
        // This closes its input, which tells it to end.
        anyhow::Ok(init.wait()?)
    })();
    pasta.signal(Signal::KILL)?;
    is_second_ready(&pasta, &pasta)?;
    ended.map(drop)
}

/// Prints the pid of the process that stays, and its store.
pub fn run(stores: &Path) -> anyhow::Result<()> {
    let (agent, namespace) = (Process::open(parent_id())?, stdin().as_fd().try_clone_to_owned()?);
    let (store, _lock) = take_store(stores)?;
    let socket = store.join("docker.sock");
    let _ = fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket).with_context(|| socket.display().to_string())?;
    let log = File::create(store.join("engine.log"))?;
    rustix::thread::set_name(NAME)?;
    let stay = || {
        rustix::process::setsid()?;
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        rustix::stdio::dup2_stdout(&log).and(rustix::stdio::dup2_stderr(&log))?;
        serve(&store, listener, namespace, &agent)
    };
    let (pid, ()) = fork((), || {
        stay().inspect_err(|error| eprintln!("agent-guard: {error:#}")).is_err().into()
    })?;
    Ok(serde_json::to_writer(io::stdout(), &(pid, store))?)
}
