//! Another process, pinned by a pidfd so that what /proc says is known to be about it.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use procfs_core::{FromRead, ProcessCGroups};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

pub struct Process {
    pid: u32,
    fd: OwnedFd,
}

/// The parts of /proc/PID/status that decide what may be done to a process.
pub struct Status {
    pub parent: u32,
    /// Real, effective, saved and filesystem.
    pub uids: Vec<u32>,
    /// By a signal, or by a tracer.
    pub is_stopped: bool,
}

/// Parses a file of /proc. A process's name may hold any bytes, and the parsers take only UTF-8.
pub fn parse_proc<T: FromRead>(path: impl AsRef<Path>) -> io::Result<T> {
    T::from_read(String::from_utf8_lossy(&fs::read(path)?).as_bytes()).map_err(io::Error::other)
}

/// The v2 cgroup of `pid`, below `root`.
pub fn cgroup_of(pid: u32, root: &Path) -> io::Result<PathBuf> {
    // A path that isn't UTF-8 is an error: with its bytes replaced, it might name another cgroup.
    let list =
        ProcessCGroups::from_file(format!("/proc/{pid}/cgroup")).map_err(io::Error::other)?;
    let unified = list.0.into_iter().find(|cgroup| cgroup.hierarchy == 0);
    Ok(root.join(unified.ok_or(io::ErrorKind::InvalidData)?.pathname.trim_start_matches('/')))
}

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        let raw = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(rustix::io::Errno::SRCH)?;
        Ok(Self::pinned(pid, pidfd_open(raw, PidfdFlags::empty())?))
    }

    pub fn pinned(pid: u32, fd: OwnedFd) -> Self {
        Self { pid, fd }
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn is_alive(&self) -> bool {
        let mut fds = [PollFd::new(&self.fd, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default()))) == Ok(0)
    }

    /// What `look` finds under the pid. It counts only if the pid was not free to be reused.
    pub fn examine<T>(&self, look: impl FnOnce(u32) -> io::Result<T>) -> io::Result<T> {
        let found = look(self.pid)?;
        if self.is_alive() { Ok(found) } else { Err(rustix::io::Errno::SRCH.into()) }
    }

    pub fn cgroup(&self, root: &Path) -> io::Result<PathBuf> {
        self.examine(|pid| cgroup_of(pid, root))
    }

    pub fn status(&self) -> io::Result<Status> {
        let status: procfs_core::process::Status =
            self.examine(|pid| parse_proc(format!("/proc/{pid}/status")))?;
        Ok(Status {
            parent: status.ppid as u32,
            uids: vec![status.ruid, status.euid, status.suid, status.fuid],
            is_stopped: status.state.starts_with(['T', 't']),
        })
    }

    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.fd, signal)?)
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
