//! The marks that tell an agent's own processes from its children.

use std::os::fd::{AsFd, AsRawFd};

use guard_common::maps::{PROBE_ERRNO, mark_request};
use guard_sys::process::Process;

/// Only the kernel knows a task's address, so a request goes to the hook for signals.
fn request(process: &Process, request: u32) -> bool {
    // SAFETY: all zeros is a valid value, and the kernel only reads it. Signal 0 isn't delivered.
    let result = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        (info.si_errno, info.si_code) = (request as i32, libc::SI_QUEUE);
        libc::syscall(libc::SYS_pidfd_send_signal, process.as_fd().as_raw_fd(), 0, &info, 0)
    };
    result == -1 && std::io::Error::last_os_error().raw_os_error() == Some(PROBE_ERRNO)
}

pub fn is_own(process: &Process) -> bool {
    request(process, mark_request::QUERY)
}

/// Makes a guarded process its agent's own. Returns whether there was room.
pub fn set(process: &Process, launched: bool) -> bool {
    request(process, if launched { mark_request::LAUNCHED } else { mark_request::STARTED })
}
