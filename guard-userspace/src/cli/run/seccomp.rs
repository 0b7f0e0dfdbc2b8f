//! A seccomp filter under which each execve(2) waits for a word from the listener.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// `AUDIT_ARCH_*`. A 32-bit program's calls go through, and the kernel judges them all the same.
const ARCHITECTURE: u32 = if cfg!(target_arch = "aarch64") { 0xc000_00b7 } else { 0xc000_003e };

/// The descriptor on which the filter's calls arrive.
pub struct Execs(OwnedFd);

/// A call that waits.
pub struct Exec {
    id: u64,
    pub thread: i32,
}

impl Execs {
    /// Puts this process and all that it starts under the filter. It must have `no_new_privs`.
    pub fn intercept() -> io::Result<Self> {
        let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
        let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
        let skip_if = |value, equal, other| step(BPF_JMP | BPF_JEQ | BPF_K, value, equal, other);
        let mut steps = [
            load(std::mem::offset_of!(libc::seccomp_data, arch)),
            skip_if(ARCHITECTURE, 0, 3),
            load(std::mem::offset_of!(libc::seccomp_data, nr)),
            skip_if(libc::SYS_execve as u32, 2, 0),
            skip_if(libc::SYS_execveat as u32, 1, 0),
            step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0),
            step(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
            | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
            | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: the program outlives the call, and the descriptor is new.
        unsafe {
            match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self(OwnedFd::from_raw_fd(fd as i32))),
            }
        }
    }

    /// The next call, unless its caller was interrupted first.
    pub fn receive(&self) -> Option<Exec> {
        // SAFETY: all zeros is a valid value, and the kernel fills in no more than it.
        unsafe {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            let result = libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call);
            (result == 0).then_some(Exec { id: call.id, thread: call.pid as i32 })
        }
    }

    /// Lets the call go on to the kernel, which judges it. This fails only if its caller has died.
    pub fn resume(&self, exec: Exec) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let answer = libc::seccomp_notif_resp { id: exec.id, val: 0, error: 0, flags };
        // SAFETY: the kernel only reads the answer.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
    }
}

impl AsFd for Execs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
