//! The machine's users, and acting as one.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, bail};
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

type Query<'a> = &'a dyn Fn(*mut libc::passwd, &mut [libc::c_char], *mut *mut libc::passwd) -> i32;

fn look_up(query: Query) -> io::Result<Option<User>> {
    let mut entry = std::mem::MaybeUninit::uninit();
    let (mut buffer, mut found) = (vec![0; 16_384], std::ptr::null_mut());
    match query(entry.as_mut_ptr(), &mut buffer, &mut found) {
        0 => {}
        errno => return Err(io::Error::from_raw_os_error(errno)),
    }
    // SAFETY: `found` is null or points to `entry`, whose strings lie in `buffer`.
    Ok(unsafe {
        found.as_ref().map(|entry| User {
            name: CStr::from_ptr(entry.pw_name).to_string_lossy().into_owned(),
            uid: entry.pw_uid,
            gid: entry.pw_gid,
            home: OsStr::from_bytes(CStr::from_ptr(entry.pw_dir).to_bytes()).into(),
        })
    })
}

impl User {
    /// A uid without an entry, as in many containers, gets its number as a name and no real home.
    pub fn with_uid(uid: u32) -> anyhow::Result<Self> {
        // SAFETY: the pointers and the length describe memory that `look_up` owns.
        let user = look_up(&|entry, buffer, found| unsafe {
            libc::getpwuid_r(uid, entry, buffer.as_mut_ptr(), buffer.len(), found)
        });
        let unlisted =
            || Self { name: uid.to_string(), uid, gid: uid, home: "/nonexistent".into() };
        Ok(user.with_context(|| format!("looking up uid {uid}"))?.unwrap_or_else(unlisted))
    }

    /// By name, or else by number.
    pub fn named(name: &str) -> anyhow::Result<Self> {
        let c_name = CString::new(name)?;
        // SAFETY: as in `with_uid`.
        let user = look_up(&|entry, buffer, found| unsafe {
            libc::getpwnam_r(c_name.as_ptr(), entry, buffer.as_mut_ptr(), buffer.len(), found)
        });
        match (user.with_context(|| format!("looking up user {name:?}"))?, name.parse()) {
            (Some(user), _) => Ok(user),
            (None, Ok(uid)) if uid != u32::MAX => Self::with_uid(uid),
            (None, _) => bail!("there is no user {name:?}"),
        }
    }

    /// The user's groups, the primary one included.
    pub fn groups(&self) -> io::Result<Vec<Gid>> {
        let name = CString::new(self.name.as_str())?;
        let mut count = 64;
        loop {
            let mut groups = vec![0; count as usize];
            // SAFETY: `groups` has room for `count` entries.
            let found = unsafe {
                libc::getgrouplist(name.as_ptr(), self.gid, groups.as_mut_ptr(), &mut count)
            };
            if let Ok(found) = usize::try_from(found) {
                return Ok(groups[..found].iter().map(|&gid| Gid::from_raw(gid)).collect());
            }
            if count as usize <= groups.len() {
                return Err(io::Error::other("the user's groups can't be listed"));
            }
        }
    }

    /// Runs `work` with this user's rights, as [`as_user`] does, and all of the user's groups.
    pub fn act<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        if geteuid().as_raw() == self.uid {
            return Ok(work());
        }
        with_identity(self.uid, self.gid, &self.groups()?, work)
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
