//! What a probe can be asked to do.

use std::io;

use serde::{Deserialize, Serialize};

use super::{files, sockets, system, uring};

/// An address is `IP:PORT`, `[IP]:PORT`, a path, or `@NAME` for an abstract socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// Replies with the start of the file.
    Read(String),
    List(String),
    /// Opens with these flags and replies with the descriptor, which stays open.
    Open(String, i32),
    Append(String),
    /// Writes text to an existing file.
    Write(String, String),
    Create(String),
    Truncate(String),
    Chmod(String),
    /// Changes the mode through a descriptor that is open only for reading.
    Fchmod(String),
    Chown(String),
    SetTimes(String),
    SetXattr(String),
    RemoveXattr(String),
    SetAcl(String),
    RemoveAcl(String),
    /// Sets the "no dump" flag, as chattr(1) does.
    SetFlags(String),
    Mkdir(String),
    Mkfifo(String),
    /// Makes a symbolic link at this path.
    Symlink(String),
    Link(String, String),
    /// Makes an unnamed file in a directory, then links it to a path.
    LinkTmpfile(String, String),
    Rename(String, String),
    Exchange(String, String),
    Unlink(String),
    Rmdir(String),
    MapExecutable(String),
    /// Runs a program and replies with its output. An unsuccessful status gives `ECHILD`.
    Exec(Vec<String>),
    /// Runs a copy of this program from a memfd.
    ExecMemfd(String),

    /// Listens on a stream socket for as long as the probe lives, and replies with its address.
    Listen(String),
    Connect(String),
    /// Connects, says nothing, and keeps the socket open.
    Hold(String),
    /// Connects a datagram socket, then sends.
    ConnectDatagram(String),
    SendTo(String),
    /// Opens a TCP connection with sendto(2) and `MSG_FASTOPEN`.
    FastOpen(String),
    /// Looks a name up with getaddrinfo(3), and replies with its addresses, or with nothing.
    Resolve(String),

    /// Any system call. Replies with its result.
    Syscall(i64, Vec<Arg>),
    /// Makes a child in the cgroup at this path.
    CloneIntoCgroup(String),
    /// Reads a byte of this process's memory with process_vm_readv(2).
    ReadMemory(u32),

    /// Makes the call through io_uring, from one of the kernel's worker threads.
    Uring(Box<Call>),
    /// Makes the call this many times, and replies with how often it succeeded.
    Repeat(u64, Box<Call>),
    /// Repeats the call until the file exists, and replies `SUCCESSES ATTEMPTS`.
    RepeatUntil(String, Box<Call>),
}

/// An argument of [`Call::Syscall`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Arg {
    Int(i64),
    Text(String),
    /// A pointer to these bytes, followed by a page of zeros.
    Bytes(Vec<u8>),
}

impl Call {
    pub fn exec(argv: &[&str]) -> Self {
        Self::Exec(argv.iter().map(|&word| word.into()).collect())
    }

    pub fn through_uring(self) -> Self {
        Self::Uring(Box::new(self))
    }

    pub fn times(self, count: u64) -> Self {
        Self::Repeat(count, Box::new(self))
    }

    pub(super) fn perform(&self) -> io::Result<String> {
        match self {
            Self::Exec(argv) => system::exec(argv),
            Self::ExecMemfd(program) => system::exec_memfd(program),
            Self::Syscall(number, args) => Ok(system::syscall(*number, args)?.to_string()),
            Self::CloneIntoCgroup(path) => system::clone_into_cgroup(path),
            Self::ReadMemory(pid) => system::read_memory(*pid),
            Self::Listen(address) => sockets::listen(address),
            Self::Connect(to) => sockets::connect(to, rustix::net::SocketType::STREAM),
            Self::ConnectDatagram(to) => sockets::connect(to, rustix::net::SocketType::DGRAM),
            Self::Hold(to) => sockets::hold(to),
            Self::SendTo(to) => sockets::send_to(to),
            Self::FastOpen(to) => sockets::fast_open(to),
            Self::Resolve(name) => Ok(sockets::resolve(name)),
            Self::Uring(call) => uring::perform(call),
            Self::Repeat(count, call) => {
                Ok((0..*count).filter(|_| call.perform().is_ok()).count().to_string())
            }
            Self::RepeatUntil(file, call) => {
                let (mut successes, mut attempts) = (0, 0);
                while !std::fs::exists(file)? {
                    successes += u64::from(call.perform().is_ok());
                    attempts += 1;
                    // Leaves an emulated CPU to whatever the case does meanwhile.
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
                Ok(format!("{successes} {attempts}"))
            }
            _ => files::perform(self),
        }
    }
}
