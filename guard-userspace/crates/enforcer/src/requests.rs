//! All that the broker can ask of the enforcer, as functions.
//!
//! In a process that hasn't [connected](connect), each does its work directly, with that process's
//! own rights. That is how root's emergency commands work with the daemon dead.

use std::ffi::OsString;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, OnceLock};

use guard_common::maps::{Admission, AdmissionKey, Binding, GrantKey, Redirect};
use guard_sys::cgroup::Cgroup;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use crate::control::{Health, Options, Phase};
pub use crate::files::{FileChange, FileInfo, Open, Paths};
pub use crate::maps::{GrantChange, MAX_DEVICES, Reports, Rings, Unlogged};
pub use crate::processes::{Image, Mounts, ProcessAction, ProcessFile};
use crate::roles::Role;
pub use crate::scopes::{CgroupAction, NewScope, ScopeChange, ScopeState, Slot};
use crate::wire::{self, Failure};
pub use crate::wire::{Fd, MAX_REQUEST_BYTES};
use crate::{control, files, lock, maps, processes, roles, scopes};

macro_rules! requests {
    ($($(#[$doc:meta])* $module:ident::$name:ident($($argument:ident: $kind:ty),*) -> $reply:ty;)*) => {
        #[derive(Debug, Serialize, Deserialize)]
        #[expect(non_camel_case_types, reason = "each has the name of its function")]
        pub enum Request {
            /// Opens another connection. It has no reply.
            connection(Fd),
            $($name($($kind),*),)*
        }

        impl Request {
            fn answer(self, socket: &UnixStream) -> io::Result<()> {
                match self {
                    Self::connection(Fd(other)) => serve(other.into()),
                    $(Self::$name($($argument),*) => {
                        let reply: anyhow::Result<$reply> = $module::$name($($argument),*);
                        wire::send(socket, &reply.map_err(Failure::from), usize::MAX)
                    })*
                }
            }
        }

        $($(#[$doc])* pub fn $name($($argument: $kind),*) -> io::Result<$reply> {
            match LINK.get() {
                Some(link) => link.call(&Request::$name($($argument),*)),
                None => Ok($module::$name($($argument),*).map_err(Failure::from)?),
            }
        })*
    };
}

requests! {
    /// What the daemon was started with.
    control::options() -> Options;
    /// Tells how far the broker is. For `Ready` it gives the sockets of people and of agents.
    control::announce(phase: Phase) -> Vec<Fd>;
    control::health() -> Health;
    /// Provokes a real denial by a table that allows nothing.
    control::prove(binding: Binding) -> ();
    /// Which optimisations are in use, in words. It takes a while.
    control::speed() -> String;
    control::repair_pins() -> ();
    /// Removes the guard from the kernel. Unless forced, it refuses while a file is held.
    control::unload(force: bool) -> ();

    /// The slots that are in use.
    scopes::slots() -> Vec<Slot>;
    /// A free slot, and a serial above `after`. With a `stem` it makes the cgroup `stem`.SERIAL.
    scopes::reserve(after: u32, stem: Option<OsString>) -> (u32, u32, Option<Cgroup>);
    /// Starts guarding a cgroup, unless it is gone or guarded already.
    scopes::guard(scope: NewScope) -> ();
    /// Reads a slot, after any change.
    scopes::scope(slot: u32, change: ScopeChange) -> ScopeState;
    scopes::cgroup(cgroup: Cgroup, action: CgroupAction) -> ();

    /// Installs the cells in a file. Gives their index and stamp. It waits for an RCU grace period.
    maps::add_table(cells: Fd) -> (u16, u32);
    maps::remove_table(index: u16) -> ();
    /// The key of each device's filesystem, and whether it is new.
    maps::filesystem_keys(devices: Vec<u32>) -> Vec<(u32, bool)>;
    /// Gives whether the entry was there.
    maps::grant(key: GrantKey, change: GrantChange) -> bool;
    /// `None` removes the entry, if there is one. A full map gives `E2BIG`.
    maps::admit(key: AdmissionKey, admission: Option<Admission>) -> ();
    maps::admissions() -> Vec<AdmissionKey>;
    /// Closes a loopback port to guarded processes, or opens it again.
    maps::reserve_port(port: u16, is_reserved: bool) -> ();
    /// The note on the socket with this cookie, if the kernel sent that to `port`.
    maps::redirect(cookie: u64, port: u16) -> Option<Redirect>;
    /// Descriptors that become readable with the two rings.
    maps::rings() -> Rings;
    /// Takes up to `most` reports of denials.
    maps::take_reports(most: u32, unlogged: Unlogged) -> Reports;
    /// Takes the next records of allowed actions.
    maps::take_records() -> Reports;
    /// Writes the held files down for the next boot.
    maps::save_holds() -> ();

    /// Gives whether it was done, or is so.
    processes::process(pidfd: Fd, action: ProcessAction) -> bool;
    /// The path of a guarded process's program.
    processes::program(pidfd: Fd) -> OsString;
    /// What a held process is about to run.
    processes::image(pidfd: Fd) -> Image;
    /// The SHA-256 of a file that a held process would run.
    processes::hash(pidfd: Fd, file: ProcessFile) -> [u8; 32];
    processes::mounts(pidfd: Fd) -> Mounts;
    /// Whether a mount point, below the `root` of [`Mounts`], is known to be no directory.
    processes::is_file(root: Fd, point: OsString) -> bool;
    /// Writes a line to /dev/pts/`number`.
    processes::tell(number: u32, line: String) -> ();

    /// Names the files that config.toml does. It works once, before any user is served.
    files::configure(paths: Paths) -> ();
    files::open(path: OsString, how: Open) -> Fd;
    files::change_file(path: OsString, change: FileChange) -> ();
    /// A file, or with `list`, those in a directory.
    files::look(path: OsString, list: bool) -> Vec<FileInfo>;

    /// Starts this program in a role, with these as standard input and output. Gives its pid.
    roles::spawn(role: Role, input: Fd, output: Option<Fd>) -> u32;
    /// Gives that process's wait status if it has ended, or else kills it.
    roles::end(pid: u32) -> Option<i32>;
}

/// The items of [`Reports::bytes`]. Each has its length before it.
pub fn split(mut bytes: &mut [u8]) -> impl Iterator<Item = &mut [u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = std::mem::take(&mut bytes).split_first_chunk_mut()?;
        let item;
        (item, bytes) = rest.split_at_mut_checked(u32::from_ne_bytes(*length) as usize)?;
        Some(item)
    })
}

pub(crate) type Bytes = ByteBuf;

/// Reads the next request from a socket.
pub fn next_request(socket: &UnixStream) -> io::Result<Request> {
    wire::receive(socket, MAX_REQUEST_BYTES)
}

/// Answers a connection on a thread of its own, so that a call that hangs holds up no other.
pub(crate) fn serve(socket: UnixStream) -> io::Result<()> {
    let work = move || {
        while next_request(&socket).and_then(|request| request.answer(&socket)).is_ok() {}
    };
    std::thread::Builder::new().name("requests".into()).spawn(work).map(drop)
}

/// The broker's connections. None is closed, since a worker dies with the thread that started it.
struct Link {
    /// It only opens the others.
    first: Mutex<UnixStream>,
    idle: Mutex<Vec<UnixStream>>,
}

static LINK: OnceLock<Link> = OnceLock::new();

/// Sends this process's requests to the enforcer from now on.
pub fn connect(socket: UnixStream) {
    LINK.get_or_init(|| Link { first: socket.into(), idle: Mutex::default() });
}

impl Link {
    fn open(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        wire::send(&lock(&self.first), &Request::connection(Fd(theirs.into())), usize::MAX)?;
        Ok(ours)
    }

    fn call<T: serde::de::DeserializeOwned>(&self, request: &Request) -> io::Result<T> {
        let idle = lock(&self.idle).pop();
        let socket = idle.map_or_else(|| self.open(), Ok)?;
        let reply = match wire::send(&socket, request, MAX_REQUEST_BYTES) {
            Ok(()) => wire::receive::<Result<T, Failure>>(&socket, usize::MAX)?.map_err(Into::into),
            Err(error) => Err(error),
        };
        lock(&self.idle).push(socket);
        reply
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    fn through_a_socket(bytes: &[u8]) -> io::Result<Request> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.write_all(bytes)?;
        drop(ours);
        next_request(&theirs)
    }

    fn framed(request: &Request) -> Vec<u8> {
        let bytes = postcard::to_allocvec(request).unwrap();
        [&(bytes.len() as u32).to_ne_bytes()[..], &bytes].concat()
    }

    #[test]
    fn a_request_is_refused_if_it_is_long_or_lacks_its_descriptor() {
        let tell = |length| framed(&Request::tell(0, "x".repeat(length)));
        assert!(through_a_socket(&tell(MAX_REQUEST_BYTES - 8)).is_ok());
        assert!(through_a_socket(&tell(MAX_REQUEST_BYTES)).is_err());
        let request = Request::program(Fd::of(io::stderr()).unwrap());
        let (ours, theirs) = UnixStream::pair().unwrap();
        wire::send(&ours, &request, MAX_REQUEST_BYTES).unwrap();
        assert!(matches!(next_request(&theirs), Ok(Request::program(_))));
        assert!(through_a_socket(&framed(&request)).is_err());
    }

    fn sample() -> Vec<u8> {
        let draft = FileChange::Rename("/var/lib/agent-guard/approvals.json".into());
        framed(&Request::change_file("/var/lib/agent-guard/draft".into(), draft))
    }

    proptest! {
        #![proptest_config(crate::fuzz::config())]

        #[test]
        fn fuzz_a_damaged_request_is_refused_or_means_one_thing(bytes in crate::fuzz::damaged(sample())) {
            if let Ok(request) = through_a_socket(&bytes) {
                let again = through_a_socket(&framed(&request))?;
                prop_assert_eq!(format!("{again:?}"), format!("{request:?}"));
            }
        }
    }
}
