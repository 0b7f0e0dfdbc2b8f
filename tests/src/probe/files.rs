//! The probe's calls on files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, IntoRawFd};

use rustix::fs::{
    self as sys, AtFlags, CWD, FileType, IFlags, Mode, OFlags, RenameFlags, XattrFlags,
};
use rustix::mm::{MapFlags, ProtFlags};

use super::system::syscall;
use super::{Arg, Call};

pub(super) const XATTR: &str = "user.test";
const ACL: &str = "system.posix_acl_access";
const NEW_MODE: Mode = Mode::from_raw_mode(0o750);

/// An access ACL, in the kernel's format, that lets the user `other` read.
fn acl() -> Vec<u8> {
    let entries: [(u16, u16, u32); 5] =
        [(1, 6, !0), (2, 4, 1001), (4, 4, !0), (16, 4, !0), (32, 4, !0)];
    let mut bytes = 2u32.to_le_bytes().to_vec();
    for (tag, permissions, id) in entries {
        bytes.extend(
            [&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat(),
        );
    }
    bytes
}

pub(super) fn perform(call: &Call) -> io::Result<String> {
    match call {
        Call::Read(path) => {
            let mut start = [0; 4096];
            let length = File::open(path)?.read(&mut start)?;
            return Ok(String::from_utf8_lossy(&start[..length]).into_owned());
        }
        Call::List(path) => return Ok(fs::read_dir(path)?.count().to_string()),
        Call::Open(path, flags) => {
            let fd = sys::open(path, OFlags::from_bits_retain(*flags as u32), NEW_MODE)?;
            return Ok(fd.into_raw_fd().to_string());
        }
        Call::Append(path) => File::options().append(true).open(path)?.write_all(b"more")?,
        Call::Write(path, text) => {
            File::options().write(true).open(path)?.write_all(text.as_bytes())?
        }
        Call::Create(path) => drop(File::create_new(path)?),
        Call::Truncate(path) => {
            syscall(libc::SYS_truncate, &[Arg::Text(path.clone()), Arg::Int(1)])?;
        }
        Call::Chmod(path) => sys::chmod(path, NEW_MODE)?,
        Call::Fchmod(path) => sys::fchmod(File::open(path)?, NEW_MODE)?,
        Call::Chown(path) => sys::chown(path, None, Some(rustix::process::getgid()))?,
        Call::SetTimes(path) => {
            let time = sys::Timespec { tv_sec: 1_000_000_000, tv_nsec: 0 };
            let times = sys::Timestamps { last_access: time, last_modification: time };
            sys::utimensat(CWD, path, &times, AtFlags::empty())?;
        }
        Call::SetXattr(path) => sys::setxattr(path, XATTR, b"value", XattrFlags::empty())?,
        Call::RemoveXattr(path) => sys::removexattr(path, XATTR)?,
        Call::SetAcl(path) => sys::setxattr(path, ACL, &acl(), XattrFlags::empty())?,
        Call::RemoveAcl(path) => sys::removexattr(path, ACL)?,
        Call::SetFlags(path) => {
            let file = File::open(path)?;
            sys::ioctl_setflags(&file, sys::ioctl_getflags(&file)? | IFlags::NODUMP)?;
        }
        Call::Mkdir(path) => fs::create_dir(path)?,
        Call::Mkfifo(path) => sys::mknodat(CWD, path, FileType::Fifo, NEW_MODE, 0)?,
        Call::Symlink(path) => sys::symlink("target", path)?,
        Call::Link(from, to) => fs::hard_link(from, to)?,
        Call::LinkTmpfile(dir, to) => {
            let file = sys::open(dir, OFlags::TMPFILE | OFlags::WRONLY, NEW_MODE)?;
            let from = format!("/proc/self/fd/{}", file.as_raw_fd());
            sys::linkat(CWD, from, CWD, to, AtFlags::SYMLINK_FOLLOW)?;
        }
        Call::Rename(from, to) => fs::rename(from, to)?,
        Call::Exchange(one, two) => sys::renameat_with(CWD, one, CWD, two, RenameFlags::EXCHANGE)?,
        Call::Unlink(path) => fs::remove_file(path)?,
        Call::Rmdir(path) => fs::remove_dir(path)?,
        Call::MapExecutable(path) => {
            let (file, protection) = (File::open(path)?, ProtFlags::READ | ProtFlags::EXEC);
            // SAFETY: the kernel chooses the address, and the mapping is never used.
            unsafe {
                rustix::mm::mmap(std::ptr::null_mut(), 1, protection, MapFlags::PRIVATE, file, 0)
            }?;
        }
        _ => unreachable!("{call:?} isn't a call on files"),
    }
    Ok(String::new())
}
