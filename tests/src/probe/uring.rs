//! The probe's calls through io_uring.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};
use rustix::net::SocketType;

use super::sockets::socket_for;
use super::{Call, files};

const CWD: Fd = Fd(libc::AT_FDCWD);

/// Runs one request to its end. Whatever it points to must live until then.
fn submit(entry: squeue::Entry) -> io::Result<i32> {
    let mut ring = IoUring::new(1)?;
    // SAFETY: callers keep the request's memory alive, and we wait for it here.
    unsafe { ring.submission().push(&entry.flags(squeue::Flags::ASYNC)) }
        .map_err(io::Error::other)?;
    // Tearing an earlier ring down interrupts this thread.
    while ring.completion().is_empty() {
        match ring.submit_and_wait(1) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
    let result = ring.completion().next().expect("the request has completed").result();
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(result) }
}

pub(super) fn perform(call: &Call) -> io::Result<String> {
    let mut strings = Vec::new();
    let mut c = |text: &str| {
        strings.push(CString::new(text).expect("a path has no NUL"));
        strings[strings.len() - 1].as_ptr()
    };
    let mut open = |path, flags| {
        let fd = submit(opcode::OpenAt::new(CWD, c(path)).flags(flags).mode(0o644).build())?;
        // SAFETY: the kernel has just opened it for us.
        drop(unsafe { OwnedFd::from_raw_fd(fd) });
        Ok(fd)
    };
    let result = match call {
        Call::Read(path) | Call::List(path) => open(path, libc::O_RDONLY),
        Call::Append(path) => open(path, libc::O_WRONLY | libc::O_APPEND),
        Call::Create(path) => open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL),
        Call::Open(path, flags) => open(path, *flags),
        Call::SetXattr(path) => {
            let value = c("value").cast();
            submit(opcode::SetXattr::new(c(files::XATTR), value, c(path), 5).build())
        }
        Call::Mkdir(path) => submit(opcode::MkDirAt::new(CWD, c(path)).mode(0o755).build()),
        Call::Symlink(path) => submit(opcode::SymlinkAt::new(CWD, c("target"), c(path)).build()),
        Call::Link(from, to) => submit(opcode::LinkAt::new(CWD, c(from), CWD, c(to)).build()),
        Call::Rename(from, to) => submit(opcode::RenameAt::new(CWD, c(from), CWD, c(to)).build()),
        Call::Unlink(path) => submit(opcode::UnlinkAt::new(CWD, c(path)).build()),
        Call::Rmdir(path) => {
            submit(opcode::UnlinkAt::new(CWD, c(path)).flags(libc::AT_REMOVEDIR).build())
        }
        Call::Connect(to) => {
            let (socket, to) = socket_for(to, SocketType::STREAM)?;
            let fd = Fd(socket.as_raw_fd());
            submit(opcode::Connect::new(fd, to.as_ptr().cast(), to.addr_len()).build())
        }
        Call::SendTo(to) => {
            let (socket, to) = socket_for(to, SocketType::DGRAM)?;
            let send = opcode::Send::new(Fd(socket.as_raw_fd()), c("hello").cast(), 5);
            submit(send.dest_addr(to.as_ptr().cast()).dest_addr_len(to.addr_len()).build())
        }
        _ => unreachable!("io_uring has no {call:?}"),
    };
    result.map(|value| value.to_string())
}
