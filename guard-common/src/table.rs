//! The compiled policy: one immutable array of 64-bit cells that holds a byte automaton.
//!
//! Every question is a key, fed from [`State::ROOT`]:
//!
//! | key | bytes |
//! |---|---|
//! | file | [`tag::FILE`], the filesystem's key (4 bytes, little endian), then the path below the filesystem's root; a directory's name ends in `/`. On NFS the path is the server's |
//! | address | [`tag::ADDRESS`], 16 bytes of IPv6 or IPv4-mapped address, the port (big endian) |
//! | abstract socket | [`tag::ABSTRACT`], the name without its leading NUL |
//! | port | [`tag::PORT`], a port that the agent listens on (big endian) |
//! | facility | [`tag::FACILITY`], a [`Facility`] |
//! | command | [`tag::COMMAND`] or [`tag::PIPED_COMMAND`], the program as a path or a base name, then NUL and the argument for each argument |
//!
//! States overlap in the array (row displacement). For a state at `base`:
//!
//! | cell | high half | low half |
//! |---|---|---|
//! | `base` | [`HEADER`] plus the index of its record | the next state for bytes without a cell |
//! | `base + 1 + byte` | `base`, if the cell is this state's | the next state |
//!
//! Unused cells are [`EMPTY`]. Records lie beyond the last cell that any state can reach.

use crate::verdict::Right;

/// Marks a state's header, so that it is never taken for a neighbour's transition.
pub const HEADER: u32 = 1 << 31;
/// A cell that belongs to no state.
pub const EMPTY: u64 = u64::MAX;

/// The first byte of a key.
pub mod tag {
    pub const FILE: u8 = b'f';
    pub const ADDRESS: u8 = b'n';
    pub const ABSTRACT: u8 = b'a';
    pub const PORT: u8 = b'l';
    pub const FACILITY: u8 = b'k';
    pub const COMMAND: u8 = b'c';
    /// A command whose standard input is a pipe.
    pub const PIPED_COMMAND: u8 = b'p';
}

/// A kind of kernel object that has no name in any filesystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Facility {
    /// System V shared memory, semaphores and message queues.
    Ipc = 0,
    Keyring = 1,
    /// An engine of the agent's own. The kernel has this as a flag of the scope.
    Containers = 2,
}

impl Facility {
    pub const ALL: [Self; 3] = [Self::Ipc, Self::Keyring, Self::Containers];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Ipc => "ipc",
            Self::Keyring => "keyring",
            Self::Containers => "containers",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|facility| facility.name() == name)
    }
}

/// Filesystem keys with a fixed meaning: every instance of these types is judged as the host's.
pub mod fs_key {
    /// No key: a filesystem that the controller hasn't seen.
    pub const NONE: u32 = 0;
    pub const PROC: u32 = 1;
    pub const DEVPTS: u32 = 2;
    pub const SYSFS: u32 = 3;
    pub const MQUEUE: u32 = 4;
    /// Keys from here on are handed out by the controller, and never twice.
    pub const FIRST_DYNAMIC: u32 = 16;
    /// The kernel adds this to the key of a filesystem whose directories can be set to ignore case.
    pub const FOLDS_CASE: u32 = 1 << 31;
}

/// The cells of a record. It starts with one `Ruling` for each [`Right`].
pub mod record {
    /// Two directories have the same class if the enforcing layers treat everything in them alike.
    pub const MOVE_CLASS: u32 = 6;
    /// In the low half, the number of the approved target that this is, or 0. In the high half, a
    /// directory's [plain initials](super::Shortcut).
    pub const GRANT: u32 = 7;
    /// A set of the flags below.
    pub const FLAGS: u32 = 8;
    /// With [`PRIVATE`]: the first of the rulings for the agent's own process, one for each right.
    pub const OWN: u32 = 9;
    pub const CELLS: u32 = 15;

    /// The table has no such filesystem. Every right is denied by the floor.
    pub const UNKNOWN_FILESYSTEM: u64 = 1;
    /// A refused `Connect` is an expected probe (a resolver's cache daemon), and isn't reported.
    pub const QUIET: u64 = 2;
    /// The first rulings are for the agent's children, and its own process has others.
    pub const PRIVATE: u64 = 4;
    /// A process that the agent starts stays its own when it runs this file.
    pub const PROGRAM: u64 = 8;
    /// In the root's record: the agent's own processes have rights that its children must not take.
    pub const SHIELDED: u64 = 16;
    /// A child that is refused a new file here leaves no event: the agent's own shell tries it.
    pub const QUIET_IF_NEW: u64 = 32;
    /// A rule denies the name to all but the agent's own files, which must be regular and have no other.
    pub const SECRET: u64 = 64;
    /// The agent's policy lets a file here be changed in place even if it has other names.
    pub const ANY_LINKS: u64 = 128;
    /// A file that is changed here is held for review.
    pub const REVIEW: u64 = 1 << 24;
    /// The same for a symlink, which would lead a reviewed path elsewhere.
    pub const REVIEW_LINK: u64 = 1 << 25;
    /// From this bit on: the layers that ask instead, where the file can't be held.
    pub const REVIEWERS: u32 = 32;

    /// The flags of which any has a file held, by whether it is a regular one.
    pub const fn review(is_regular: bool) -> u64 {
        if is_regular { REVIEW } else { REVIEW | REVIEW_LINK }
    }

    /// The flag which says that the agent's own process is refused `op` without an event.
    pub const fn quiet_for_agent(op: u8) -> u64 {
        1 << (8 + (op & 7))
    }

    /// The flag which says that `op` is recorded when it goes ahead.
    pub const fn recorded(op: u8) -> u64 {
        1 << (16 + (op & 7))
    }
}

/// A state: the index of its header, and flags that save the kernel further look-ups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct State(pub u32);

impl State {
    pub const ROOT: Self = Self(0);
    pub const BASE_MASK: u32 = (1 << 24) - 1;
    /// No byte other than `/` or NUL leaves this state, so the rest of a name can be skipped.
    pub const NAME_SETTLED: u32 = 1 << 30;
    /// No byte leaves this state. It implies [`Self::NAME_SETTLED`].
    pub const FINAL: u32 = 1 << 31;

    /// The flag which says that no layer objects to `right`, or records it.
    pub const fn clear_flag(right: Right) -> u32 {
        1 << (24 + right as u32)
    }

    pub const fn base(self) -> u32 {
        self.0 & Self::BASE_MASK
    }

    /// Whether all of `flags` are set.
    pub const fn has(self, flags: u32) -> bool {
        self.0 & flags == flags
    }
}

/// The state that most names in a directory have, and the first bytes that are enough to tell.
///
/// The high half has bit `n` if each name whose first byte is `n` modulo 32 has the state in the
/// low half. With none set, it says nothing.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Shortcut(pub u64);

impl Shortcut {
    pub const fn bit(initial: u8) -> u64 {
        1 << (32 + (initial & 31))
    }

    /// The state of a file whose name starts with `initial`, if it is the usual one.
    #[inline(always)]
    pub const fn state(self, initial: u8) -> Option<State> {
        if self.0 >> (32 | initial & 31) & 1 == 1 { Some(State(self.0 as u32)) } else { None }
    }
}

/// A table in memory or in a map. `None` means a missing cell, which callers treat as a denial.
pub trait Table {
    fn cell(&self, index: u32) -> Option<u64>;

    /// The automaton's step.
    #[inline(always)]
    fn step(&self, state: State, byte: u8) -> Option<State> {
        let base = state.base();
        let cell = self.cell(base + 1 + u32::from(byte))?;
        if (cell >> 32) as u32 == base {
            return Some(State(cell as u32));
        }
        Some(State(self.cell(base)? as u32))
    }

    /// Cell `field` of the state's record: a [`Right`], or a constant of [`record`].
    #[inline(always)]
    fn field(&self, state: State, field: u32) -> Option<u64> {
        let header = self.cell(state.base())?;
        self.cell(((header >> 32) as u32 & !HEADER) + field)
    }

    #[inline(always)]
    fn shortcut(&self, directory: State) -> Option<Shortcut> {
        let header = self.cell(directory.base())?;
        let initials = self.cell(((header >> 32) as u32 & !HEADER) + record::GRANT)? >> 32;
        Some(Shortcut(initials << 32 | u64::from(header as u32)))
    }

    #[inline(always)]
    fn feed(&self, state: State, bytes: &[u8]) -> Option<State> {
        bytes.iter().try_fold(state, |state, &byte| self.step(state, byte))
    }
}

impl Table for [u64] {
    fn cell(&self, index: u32) -> Option<u64> {
        self.get(index as usize).copied()
    }
}
