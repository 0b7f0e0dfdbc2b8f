//! The probe's calls on processes, and raw system calls.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};

use rustix::fs::{MemfdFlags, Mode, OFlags};

use super::Arg;

pub(super) fn syscall(number: i64, args: &[Arg]) -> io::Result<i64> {
    let mut buffers = Vec::new();
    let mut words = [0; 6];
    for (word, arg) in words.iter_mut().zip(args) {
        let bytes = match arg {
            Arg::Int(value) => {
                *word = *value;
                continue;
            }
            Arg::Text(text) => text.as_bytes(),
            Arg::Bytes(bytes) => bytes,
        };
        let mut buffer = [bytes, &[0; 4096]].concat();
        *word = buffer.as_mut_ptr() as i64;
        buffers.push(buffer);
    }
    let [a, b, c, d, e, f] = words;
    // SAFETY: the buffers outlive the call, and have a page to spare for what it writes. Cases
    // answer for asking no call that harms the probe's memory otherwise.
    match unsafe { libc::syscall(number, a, b, c, d, e, f) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

pub(super) fn exec(argv: &[String]) -> io::Result<String> {
    let mut command = Command::new(&argv[0]);
    let output = command.args(&argv[1..]).stdin(Stdio::null()).stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(io::Error::from_raw_os_error(libc::ECHILD));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}

pub(super) fn exec_memfd(program: &str) -> io::Result<String> {
    let mut copy = File::from(rustix::fs::memfd_create("copy", MemfdFlags::empty())?);
    io::copy(&mut File::open(program)?, &mut copy)?;
    exec(&[format!("/proc/self/fd/{}", copy.as_raw_fd())])
}

pub(super) fn clone_into_cgroup(path: &str) -> io::Result<String> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let cgroup = rustix::fs::open(path, OFlags::PATH, Mode::empty())?;
    // struct clone_args
    let mut args = [0u64; 11];
    (args[0], args[4]) = (CLONE_INTO_CGROUP, libc::SIGCHLD as u64);
    args[10] = cgroup.as_raw_fd() as u64;
    let bytes = args.map(u64::to_ne_bytes).concat();
    match syscall(libc::SYS_clone3, &[Arg::Bytes(bytes), Arg::Int(size_of_val(&args) as i64)])? {
        // SAFETY: the child only exits.
        0 => unsafe { libc::_exit(0) },
        child => Ok(syscall(libc::SYS_wait4, &[Arg::Int(child)])?.to_string()),
    }
}

pub(super) fn read_memory(pid: u32) -> io::Result<String> {
    let mut byte = 0u8;
    let local = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let remote = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 1 };
    // SAFETY: `local` describes one byte that we own.
    unsafe { libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) };
    // Nothing is mapped at address 0, which the kernel finds only once it has granted access.
    match io::Error::last_os_error() {
        error if error.raw_os_error() == Some(libc::EFAULT) => Ok(String::new()),
        error => Err(error),
    }
}
