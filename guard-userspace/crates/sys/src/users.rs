//! The machine's users, and acting as one.

use std::ffi::CString;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, bail};
use nix::unistd;
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
}

impl From<unistd::User> for User {
    fn from(entry: unistd::User) -> Self {
        Self { name: entry.name, uid: entry.uid.as_raw(), gid: entry.gid.as_raw(), home: entry.dir }
    }
}

impl User {
    /// A uid without an entry, as in many containers, gets its number as a name and no real home.
    pub fn with_uid(uid: u32) -> anyhow::Result<Self> {
        let entry =
            unistd::User::from_uid(uid.into()).with_context(|| format!("looking up uid {uid}"))?;
        let unlisted =
            || Self { name: uid.to_string(), uid, gid: uid, home: "/nonexistent".into() };
        Ok(entry.map_or_else(unlisted, Self::from))
    }

    /// By name, or else by number.
    pub fn named(name: &str) -> anyhow::Result<Self> {
        let entry =
            unistd::User::from_name(name).with_context(|| format!("looking up user {name:?}"))?;
        match (entry, name.parse()) {
            (Some(entry), _) => Ok(entry.into()),
            (None, Ok(uid)) if uid != u32::MAX => Self::with_uid(uid),
            (None, _) => bail!("there is no user {name:?}"),
        }
    }

    /// The user's groups, the primary one included.
    pub fn groups(&self) -> io::Result<Vec<Gid>> {
        let groups = unistd::getgrouplist(&CString::new(self.name.as_str())?, self.gid.into())?;
        Ok(groups.into_iter().map(|gid| Gid::from_raw(gid.as_raw())).collect())
    }
}

/// Puts the thread's own identity back, also after a panic.
struct Identity(Uid, Gid, Vec<Gid>);

impl Drop for Identity {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, self.0, None)
            .and_then(|()| set_thread_res_gid(None, self.1, None))
            .and_then(|()| set_thread_groups(&self.2));
        if restored.is_err() {
            // The thread would go on to other work as the wrong user.
            std::process::abort();
        }
    }
}

fn with_identity<T>(uid: u32, gid: u32, groups: &[Gid], work: impl FnOnce() -> T) -> io::Result<T> {
    let own = (geteuid(), getegid(), getgroups()?);
    set_thread_groups(groups)?;
    let _own = Identity(own.0, own.1, own.2);
    // Only the effective ids change. With the real uid, that user could signal the controller.
    set_thread_res_gid(None, Gid::from_raw(gid), None)?;
    set_thread_res_uid(None, Uid::from_raw(uid), None)?;
    Ok(work())
}

/// Runs `work` on this thread with a user's file access rights instead of root's.
pub fn as_user<T>(uid: u32, gid: u32, work: impl FnOnce() -> T) -> io::Result<T> {
    if geteuid().as_raw() == uid { Ok(work()) } else { with_identity(uid, gid, &[], work) }
}

/// Gives this thread, and those that it starts, these ids for good. With them go root's capabilities.
pub fn become_user(uid: u32, gid: u32, groups: &[Gid]) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    set_thread_groups(groups)?;
    set_thread_res_gid(gid, gid, gid)?;
    Ok(set_thread_res_uid(uid, uid, uid)?)
}
