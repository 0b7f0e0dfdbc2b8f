//! What the kernel sends through a ring buffer for each operation that is refused or recorded.

use crate::verdict::Layers;

macro_rules! reasons {
    ($($name:ident = $text:literal,)*) => {
        /// The cause of a verdict. All but `Policy` belong to the floor.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum Reason {
            $(#[doc = $text] $name,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub const fn text(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                }
            }
        }
    };
}

reasons! {
    Policy = "the policy's rules",
    Internal = "the guard could not read what it needs to judge this",
    UnknownFilesystem = "the filesystem is not among the agent's mounts",
    Disconnected = "the file has no path to its filesystem's root",
    TooDeep = "the path is more than 2048 names deep",
    CaseFolding = "names here ignore case, so rules could be dodged by spelling",
    Unsettled = "renames kept changing the path while it was judged",
    Anonymous = "a file without a name on this machine can't be run",
    Device = "block devices and new device nodes are out of bounds",
    Cgroup = "a guarded process can't leave its cgroup",
    Signal = "signals reach only the caller's scope and those below it",
    Trace = "tracing, memory and environment reach only the caller's scope and those below it",
    Limits = "the resource limits of other processes are out of bounds",
    Privilege = "a guarded process can't gain privileges by running a file",
    Terminal = "typing into a terminal is out of bounds",
    Bpf = "bpf(2) is out of bounds",
    Capability = "modules, reboot, raw I/O and security settings are out of bounds",
    Mount = "the mounts from which files take their names can't be changed",
    Overlay = "an overlay mount would give files new names",
    Subvolume = "a subvolume or snapshot would give files new names",
    Family = "only TCP, UDP, ping, Unix and routing sockets can be judged",
    ReservedPort = "the port belongs to the guard",
    Woken = "the process was woken before anybody approved it",
    NoController = "it needs approval, and no controller is running",
    Traced = "it needs approval, and a traced process can't be held",
    Private = "the agent's own process has private rights, which its children can't take",
    Held = "the file is held until `agent-guard review` settles it",
    CannotHold = "the change needs review, and no controller is running or too many files are held",
    BeingRead = "the change needs review, and the file is open for reading",
    Required = "the administrator requires this program to run under an enforced policy",
}

/// Bits of [`Report::flags`].
pub mod flag {
    /// The target is a directory.
    pub const DIRECTORY: u16 = 1;
    /// The text is an `Endpoint`'s key.
    pub const ADDRESS: u16 = 1 << 1;
    /// The text is the name of an abstract socket.
    pub const ABSTRACT: u16 = 1 << 2;
    /// The text is the program as invoked, its interpreter as named, and `argv`, each string ending
    /// in NUL. `detail` is the index in `argv` of the first argument that the caller gave.
    pub const COMMAND: u16 = 1 << 3;
    /// The command's standard input is a pipe.
    pub const PIPED: u16 = 1 << 4;
    /// The process is stopped, waiting for an answer.
    pub const HELD: u16 = 1 << 5;
    /// Something didn't fit.
    pub const TRUNCATED: u16 = 1 << 6;
    /// No denial: the once-only approval with the number in `detail` was used up.
    pub const GRANT_USED: u16 = 1 << 7;
    /// No denial: systemd has started a service's program, which is stopped until the controller
    /// has read the mounts that were made for it.
    pub const LAUNCHED: u16 = 1 << 8;
    /// The process is the agent's own, and not a child.
    pub const OWN: u16 = 1 << 9;
    /// In a record: the target is one of the two names of a rename.
    pub const RENAMED: u16 = 1 << 10;
    /// In a record: the target gets another name, through which it can be changed.
    pub const LINKED: u16 = 1 << 11;
    /// The target can't be changed in place, because it has other names.
    pub const SHARED: u16 = 1 << 12;
    /// `detail` is a `Facility`.
    pub const FACILITY: u16 = 1 << 13;
    /// No denial of an agent's: a file under review is being written or deleted, or without a target
    /// the holds have changed. `detail` is a `review::notice`. With
    /// `Read`, an unguarded process was refused a held file, and `detail` is its terminal's inode.
    pub const REVIEW: u16 = 1 << 14;
}

/// The head of a record. The payload follows: the target's names, the program's names, then text.
/// Names run from the file up to its filesystem's root, and each ends in NUL. On NFS the last is
/// the export, as `HOST:/PATH`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Report {
    /// On the boot clock, in nanoseconds.
    pub time: u64,
    /// A number that goes with the reason: a pid, a capability, an address family, a port.
    pub detail: u64,
    /// The scope's serial.
    pub scope: u32,
    pub pid: u32,
    pub uid: u32,
    /// The `s_dev` of the target's filesystem, or 0 if the target isn't a file.
    pub target_device: u32,
    pub exe_device: u32,
    /// The table key of the target's filesystem.
    pub target_filesystem: u32,
    /// Where each part of the payload ends.
    pub target_end: u32,
    pub exe_end: u32,
    pub text_end: u32,
    /// The layers that caused the verdict.
    pub layers: Layers,
    pub flags: u16,
    pub op: u8,
    pub verdict: u8,
    pub reason: u8,
    /// One of [`change`], if a [`Stamp`] follows the text. Otherwise 0.
    pub change: u8,
    pub zero: [u8; 4],
}

/// How a record's file is changed.
pub mod change {
    /// It gets or loses a name, or its attributes are set.
    pub const OTHER: u8 = 1;
    /// It is opened for writing.
    pub const OPENED: u8 = 2;
    /// Its size or its time is set by name.
    pub const RESIZED: u8 = 3;
    /// The agent has opened it for writing, and what follows is no longer its work. The record has no names.
    pub const CLOSED: u8 = 4;
    /// An open has just made it.
    pub const CREATED: u8 = 5;
}

/// A file just before a recorded change, or as an agent has left it. A new name has inode 0.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Stamp {
    pub inode: u64,
    /// The inode of the directory that has the name.
    pub directory: u64,
    /// For the new name of a rename or a link: the inode that gets it.
    pub source: u64,
    pub size: u64,
    /// In nanoseconds.
    pub modified: i64,
    /// In seconds.
    pub changed: i64,
    pub generation: u32,
    pub mode: u32,
}

const _: () = assert!(size_of::<Report>() == 64 && size_of::<Stamp>() == 56);
