//! User namespaces that have a user's subordinate ids. shadow's `newuidmap` writes the maps, and so only for that user's own ranges.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::users::User;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mapping {
    /// The user is root, and the range follows: as containers need it.
    AsRoot,
    /// Each id is itself. Whoever enters can reach what those ids own.
    Identity,
}

/// The start and the length of a user's first range in /etc/subuid or /etc/subgid.
fn range(file: &str, user: &User) -> Option<(u32, u32)> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| {
        let [name, start, count] = Vec::from_iter(line.trim().split(':'))[..] else { return None };
        (name == user.name || name == user.uid.to_string())
            .then_some((start.parse().ok()?, count.parse().ok()?))
    })
}

/// Of uids, and of gids.
pub fn ranges(user: &User) -> Option<[(u32, u32); 2]> {
    Some([range("/etc/subuid", user)?, range("/etc/subgid", user)?])
}

/// Makes one that `user` owns. The caller is that user or root, and isn't guarded.
pub fn namespace(user: &User, mapping: Mapping) -> anyhow::Result<OwnedFd> {
    let ranges = ranges(user).context("there is no range of subordinate ids")?;
    let gid = if rustix::process::geteuid().is_root() {
        user.gid
    } else {
        rustix::process::getgid().as_raw()
    };
    let command = |program: &str| {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", "/usr/bin:/bin").current_dir("/").uid(user.uid).gid(gid);
        command
    };
    let mut holder = command("cat");
    // SAFETY: it makes one system call, in a child that has a single thread.
    unsafe { holder.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWUSER)?)) };
    let mut holder = holder.stdin(Stdio::piped()).spawn().context("making a user namespace")?;
    let map = || {
        for ((program, own), (start, count)) in
            [("newuidmap", user.uid), ("newgidmap", gid)].into_iter().zip(ranges)
        {
            let [first, rest] = if mapping == Mapping::AsRoot { [0, 1] } else { [own, start] };
            let numbers = [holder.id(), first, own, 1, rest, start, count].map(|it| it.to_string());
            let ran = command(program).args(numbers).output().context(program)?;
            ensure!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr).trim());
        }
        Ok(File::open(format!("/proc/{}/ns/user", holder.id()))?.into())
    };
    let namespace = map();
    let _ = (holder.kill(), holder.wait());
    namespace
}
