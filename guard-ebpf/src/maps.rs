//! The pinned maps. Their layouts are in guard-common, but for those that only the kernel reads.

use aya_ebpf::bindings::{BPF_F_INNER_MAP, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::{Array, ArrayOfMaps, HashMap, LruHashMap, RingBuf};
use aya_ebpf::macros::btf_map;
use guard_common::limits::*;
use guard_common::maps::*;
use guard_common::report::Report;
use guard_common::review::{ACCOUNTS, HeldFile, HeldKey};
use guard_common::table::Table;
use guard_common::verdict::Ruling;

use crate::kernel::{Dentry, Inode};

/// The controller maps these into its memory, where it can change single words atomically.
const SHARED: usize = BPF_F_MMAPABLE as usize;
/// For maps that are mostly empty.
const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

pub type Cells = Array<u64, 1, { (BPF_F_INNER_MAP | BPF_F_MMAPABLE) as usize }>;

#[btf_map]
pub static CONTROL: Array<Control, 1, SHARED> = Array::new();
#[btf_map]
pub static INDEX: Array<Bucket, { INDEX_BUCKETS as usize }, SHARED> = Array::new();
#[btf_map]
pub static SCOPES: Array<Scope, { MAX_SCOPES as usize + 1 }, SHARED> = Array::new();
#[btf_map]
pub static TALLIES: Array<Tally, { MAX_SCOPES as usize + 1 }, SHARED> = Array::new();
#[btf_map]
pub static MORE_TALLIES: Array<MoreTally, { MAX_SCOPES as usize + 1 }, SHARED> = Array::new();
#[btf_map]
pub static TABLES: ArrayOfMaps<Cells, { MAX_TABLES as usize }> = ArrayOfMaps::new();
/// From `s_dev` to table key. An entry dies with its superblock, since device numbers are reused.
#[btf_map]
pub static FILESYSTEMS: HashMap<u32, u32, { MAX_FILESYSTEMS as usize }, ON_DEMAND> = HashMap::new();
#[btf_map]
pub static REPORTS: RingBuf<Report, { RING_BYTES as usize }> = RingBuf::new();
/// Allowed actions, in a ring of their own so that they never take a denial's place.
#[btf_map]
pub static RECORDS: RingBuf<Report, { RECORD_RING_BYTES as usize }> = RingBuf::new();
#[btf_map]
pub static RECORD_TALLIES: Array<RecordTally, { MAX_SCOPES as usize + 1 }, SHARED> = Array::new();
/// By task address: what `bprm_check_security` leaves for `bprm_committed_creds`.
#[btf_map]
pub static EXECS: HashMap<u64, Exec, { MAX_EXECS as usize }> = HashMap::new();
#[btf_map]
pub static HELD: HashMap<u32, Hold, { MAX_EXECS as usize }> = HashMap::new();
/// By task address: children of systemd that are still setting a service up.
#[btf_map]
pub static LAUNCHING: HashMap<u64, u8, 1024> = HashMap::new();
/// By the address of a process's main task.
#[btf_map]
pub static MARKS: HashMap<u64, Mark, { MAX_MARKS as usize }> = HashMap::new();
/// The entries of `MARKS`, by their [`Mark::account`] less one.
#[btf_map]
pub static MARK_COUNTS: Array<u64, { Mark::ACCOUNTS as usize }> = Array::new();
/// The files that agents made.
#[btf_map]
pub static NOTES: HashMap<FileId, Note, { MAX_NOTES as usize }, ON_DEMAND> = HashMap::new();
/// The entries of `NOTES`, by their uid modulo [`Mark::ACCOUNTS`].
#[btf_map]
pub static NOTE_COUNTS: Array<u64, { Mark::ACCOUNTS as usize }> = Array::new();
/// The files that got all their further names from agents.
#[btf_map]
pub static LINKED: LruHashMap<FileId, Note, { MAX_LINKED as usize }> = LruHashMap::new();
/// By a hash of the inode's address.
#[btf_map]
pub static WRITERS: Array<[Writer; Writer::WAYS], { 1 << Writer::SET_BITS }> = Array::new();
/// Its entries are allocated beforehand, since not every hook that adds one can fail.
#[btf_map]
pub static HELD_FILES: HashMap<HeldKey, HeldFile, { MAX_HELD_FILES as usize }> = HashMap::new();
#[btf_map]
pub static HELD_FILTER: Array<u64, { HeldKey::FILTER as usize }, SHARED> = Array::new();
#[btf_map]
pub static HELD_COUNTS: Array<u64, { ACCOUNTS as usize }, SHARED> = Array::new();
/// From the address of a System V object or a key to the user whose agent made it.
#[btf_map]
pub static MAKERS: LruHashMap<u64, u32, { MAX_MAKERS as usize }> = LruHashMap::new();
#[btf_map]
pub static GRANTS: HashMap<GrantKey, Grant, { MAX_GRANTS as usize }, ON_DEMAND> = HashMap::new();
/// To the address of the `struct sock`.
#[btf_map]
pub static LISTENERS: LruHashMap<ListenerKey, u64, { MAX_LISTENERS as usize }> = LruHashMap::new();
#[btf_map]
pub static ADMISSIONS: HashMap<AdmissionKey, Admission, { MAX_ADMISSIONS as usize }, ON_DEMAND> =
    HashMap::new();
/// Loopback ports, in host order, that no guarded process may address.
#[btf_map]
pub static RESERVED_PORTS: HashMap<u32, u8, { 2 * MAX_SCOPES as usize }, ON_DEMAND> =
    HashMap::new();
/// By socket cookie.
#[btf_map]
pub static REDIRECTS: LruHashMap<u64, Redirect, 8192> = LruHashMap::new();
/// By task address: where its latest TCP connection is to go. A `port` of 0 means straight to the server.
#[btf_map]
pub static ROUTES: LruHashMap<u64, Redirect, 8192> = LruHashMap::new();

/// What is known of an exec before its point of no return.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Exec {
    /// The file that the caller named. It stays pinned until the call returns.
    pub program: Dentry,
    /// The caller's own `argc`, before any `#!` line added to it.
    pub argc: u64,
    /// The `Exec` rulings of the program, and of all its interpreters together.
    pub own: Ruling,
    pub interpreters: Ruling,
}

/// Says that a process is an agent's own.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Mark {
    /// The agent's serial.
    pub agent: u32,
    /// Not 0 for the process that was launched, which stays the agent's own whatever it runs.
    pub launched: u8,
    /// Not 0 if the file of its latest execve(2) is one of the agent's programs.
    pub runs_program: u8,
    /// Whose share it counts against. 0 for one that root made.
    pub account: u16,
}

impl Mark {
    /// Users whose ids differ by a multiple of this prime have one share between them.
    pub const ACCOUNTS: u32 = 16_381;
}

/// The agent that last opened a file for writing.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Writer {
    pub inode: Inode,
    /// Its serial, and in the low half its slot.
    pub agent: u64,
}

impl Writer {
    pub const SET_BITS: u32 = 13;
    pub const WAYS: usize = 4;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct FileId {
    pub inode: u64,
    pub device: u32,
    pub generation: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Note {
    pub uid: u32,
    /// On btrfs, where each subvolume numbers its inodes by itself. Elsewhere 0.
    pub subvolume: u32,
}

/// An address of the wildcard kind is all zeros, IPv4-mapped for an IPv4 socket.
#[repr(C)]
pub struct ListenerKey {
    pub network: u64,
    pub endpoint: Endpoint,
    /// The agent's family, or else its serial.
    pub agent: u32,
    pub datagram: u64,
}

/// The table that a scope is bound to.
#[derive(Clone, Copy)]
pub struct BoundTable(&'static Cells);

impl BoundTable {
    #[inline(always)]
    pub fn of(binding: Binding) -> Option<Self> {
        TABLES.get(binding.table()).map(Self)
    }
}

impl Table for BoundTable {
    #[inline(always)]
    fn cell(&self, index: u32) -> Option<u64> {
        self.0.get(index).copied()
    }
}

/// A copy of the value under `key`.
#[inline(always)]
pub fn lookup<K, V: Copy, const N: usize, const F: usize>(
    map: &HashMap<K, V, N, F>,
    key: &K,
) -> Option<V> {
    // SAFETY: the entry stays allocated while this program runs.
    map.get_ptr(key).map(|value| unsafe { *value })
}

/// A word of a map that other CPUs and the controller also use.
#[derive(Clone, Copy)]
pub struct Word(pub *mut u64);

/// The [`Word`] for a field of the map value that `$value` points to.
macro_rules! word {
    ($value:expr, $field:ident) => {{
        let value = $value;
        // SAFETY: `value` came from a map look-up, so it points to a whole value.
        $crate::maps::Word(unsafe { &raw mut (*value).$field }.cast())
    }};
}
pub(crate) use word;

impl Word {
    #[inline(always)]
    pub fn get(self) -> u64 {
        // SAFETY: it points to an aligned word of a map value.
        unsafe { self.0.read_volatile() }
    }

    #[inline(always)]
    pub fn set(self, value: u64) {
        // SAFETY: as in `get`.
        unsafe { self.0.write_volatile(value) }
    }

    /// Replaces `old` by `new` atomically, and returns whether it did. That orders like a fence.
    #[inline(always)]
    pub fn replace(self, old: u64, new: u64) -> bool {
        let found: u64;
        // SAFETY: as in `get`.
        unsafe {
            core::arch::asm!(
                "r0 = cmpxchg_64({} + 0, r0, {})", in(reg) self.0, in(reg) new, inout("r0") old => found
            );
        }
        found == old
    }

    /// Adds atomically. The BPF target has no atomic read-modify-write in `core`.
    #[inline(always)]
    pub fn add(self, change: i64) {
        // SAFETY: as in `get`.
        unsafe { core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) self.0, in(reg) change) }
    }

    #[inline(always)]
    pub fn set_bits(self, bits: u64) {
        // SAFETY: as in `get`.
        unsafe { core::arch::asm!("lock *(u64 *)({} + 0) |= {}", in(reg) self.0, in(reg) bits) }
    }

    #[inline(always)]
    pub fn clear_bits(self, bits: u64) {
        // SAFETY: as in `get`.
        unsafe { core::arch::asm!("lock *(u64 *)({} + 0) &= {}", in(reg) self.0, in(reg) !bits) }
    }

    #[inline(always)]
    pub fn increment(self) {
        self.add(1);
    }
}
