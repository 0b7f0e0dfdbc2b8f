//! Keys and values of the pinned maps. None has padding, so each can be hashed as it lies.

use crate::limits::{INDEX_BUCKETS, MAX_SUBAGENT_DEPTH};
use crate::verdict::{Layers, Op, Ruling, Verdict};

/// The maps that outlive the controller, by their names in the eBPF object.
pub const PINNED: [&str; 15] = [
    "CONTROL",
    "INDEX",
    "SCOPES",
    "TALLIES",
    "TABLES",
    "FILESYSTEMS",
    "REPORTS",
    "EXECS",
    "HELD",
    "LAUNCHING",
    "GRANTS",
    "LISTENERS",
    "ADMISSIONS",
    "RESERVED_PORTS",
    "REDIRECTS",
];

/// Pinned too, but the layout is whole without them: a missing one is made empty.
pub const PINNED_OPTIONAL: [&str; 14] = [
    "MARKS",
    "MARK_COUNTS",
    "RECORDS",
    "RECORD_TALLIES",
    "NOTES",
    "NOTE_COUNTS",
    "LINKED",
    "MAKERS",
    "MORE_TALLIES",
    "ROUTES",
    "WRITERS",
    "HELD_FILES",
    "HELD_FILTER",
    "HELD_COUNTS",
];

/// Root's requests about another process, sent as the `si_errno` of a signal 0. The guard answers
/// with [`PROBE_ERRNO`] if the process is then an agent's own.
pub mod mark_request {
    /// Only asks.
    pub const QUERY: u32 = 0x0a67_6770;
    /// Makes it the process that was launched.
    pub const LAUNCHED: u32 = QUERY + 1;
    /// Makes it one that the agent started, and that runs one of the agent's programs.
    pub const STARTED: u32 = QUERY + 2;
}

/// The ioctl that the guard answers with [`PROBE_ERRNO`] for anybody, to show that it is active.
pub const PROBE_IOCTL: u32 = 0x0a67_6775;
/// EMEDIUMTYPE, which no driver gives for an unknown request.
pub const PROBE_ERRNO: i32 = 124;

/// The ioctl by which anybody may ask whether the files in a directory can be judged. The answer is
/// an errno: [`SURVEY_ERRNO`] plus the `Reason` why not, plus [`SURVEY_FOLDS_CASE`] if that holds.
pub const SURVEY_IOCTL: u32 = PROBE_IOCTL + 1;
/// Above every errno that the kernel has.
pub const SURVEY_ERRNO: i32 = 0x400;
/// Directories on this filesystem can be set to ignore case.
pub const SURVEY_FOLDS_CASE: i32 = 0x100;

/// The ioctl on a terminal that the guard answers with [`PROBE_ERRNO`] if no process waits for its input.
pub const UNREAD_IOCTL: u32 = PROBE_IOCTL + 2;

/// The only value of `CONTROL`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Control {
    /// Changes when an existing cgroup becomes guarded, which voids every [`Bucket::unguarded`].
    pub epoch: u64,
    /// The running controller, or 0. Without one, nobody can answer, so asking means denying.
    pub controller_pid: u64,
    /// Reports that found no room in the ring.
    pub lost: u64,
    /// The last number handed out for a scope, a filesystem or a table.
    pub serial: u64,
}

/// A value of `INDEX`, which leads from a cgroup id to a slot of `SCOPES` without hashing.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Bucket {
    /// Up to [`Bucket::WAYS`] slots of 16 bits, in one word so that a change is atomic.
    pub slots: u64,
    /// `id ^ epoch` of a cgroup that was found to have no guarded ancestor.
    pub unguarded: u64,
}

impl Bucket {
    pub const WAYS: u32 = 4;

    pub const fn of(cgroup_id: u64) -> u32 {
        cgroup_id as u32 & (INDEX_BUCKETS - 1)
    }

    /// The slot in one way of `slots`. Slot 0 is never used, and means none.
    pub const fn slot(slots: u64, way: u32) -> u32 {
        (slots >> (16 * way)) as u16 as u32
    }
}

/// A scope's policy in one word, so that a reload switches table and mode in one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(transparent)]
pub struct Binding(pub u64);

impl Binding {
    pub const fn new(table: u16, enforcing: Layers, stamp: u32) -> Self {
        Self(table as u64 | (enforcing as u64) << 16 | (stamp as u64) << 32)
    }

    /// The index into `TABLES`.
    pub const fn table(self) -> u32 {
        self.0 as u16 as u32
    }

    pub const fn enforcing(self) -> Layers {
        (self.0 >> 16) as u16
    }

    /// Tells this table from every other that its index ever held. Never 0.
    pub const fn stamp(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// A value of `SCOPES`: an agent or a subagent.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Scope {
    /// 0 in a free slot.
    pub cgroup_id: u64,
    pub binding: Binding,
    /// Set once a process here has been held, so that other scopes skip the look-up in `HELD`.
    pub holds: u64,
    /// As [`Ports::to_word`] gives them, plus [`Self::CONTAINERS`].
    pub ports: u64,
    /// In an agent's slot: until when, on the boot clock, an `override` lasts.
    pub override_until: u64,
    /// The slot of the agent that this is, or is below.
    pub agent_slot: u32,
    /// The inode number of the mount namespace from which names are taken.
    pub mount_namespace: u32,
    pub serial: u32,
    pub depth: u32,
    /// The serials of the agent and of each subagent down to this one, then zeros.
    pub lineage: [u32; MAX_SUBAGENT_DEPTH + 1],
    /// In an agent's slot: a number that all runs of one user, id and workspace have, or 0. Its
    /// highest bit is set, so that it is no serial.
    pub family: u32,
}

impl Scope {
    /// Added to `family` once a run's command has ended and left processes behind.
    pub const LEFT: u32 = 1;
    /// What lies wholly inside a user namespace isn't judged: its networks, its FUSE and its tmpfs.
    pub const CONTAINERS: u64 = 1 << 32;
}

/// The loopback ports to which a scope's traffic is redirected. Each is 0 if there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Ports {
    pub dns: u16,
    pub gateway: u16,
}

impl Ports {
    pub const fn from_word(word: u64) -> Self {
        Self { dns: word as u16, gateway: (word >> 16) as u16 }
    }

    pub const fn to_word(self) -> u64 {
        self.dns as u64 | (self.gateway as u64) << 16
    }
}

/// A value of `TALLIES`, at an agent's slot.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tally {
    pub denials: [u64; Tally::IN_PLACE],
    /// Reports sent into a crowded ring since the reader passed `window`.
    pub crowded: u64,
    pub window: u64,
}

impl Tally {
    pub const COUNTERS: usize = 2 * Op::ALL.len() * Verdict::REPORTED.len();
    /// The counters that a tally holds itself. Those from `listen` on are a [`MoreTally`].
    pub const IN_PLACE: usize = 2 * Op::Listen as usize * Verdict::REPORTED.len();

    pub const fn index(subagent: bool, op: u8, verdict: u8) -> usize {
        let (subagent, listen) = (subagent as usize, Op::Listen as usize);
        let row = if op as usize >= listen {
            2 * op as usize + subagent
        } else {
            subagent * listen + op as usize
        };
        row * Verdict::REPORTED.len() + verdict as usize
    }
}

/// A value of `MORE_TALLIES`, at an agent's slot.
pub type MoreTally = [u64; Tally::COUNTERS - Tally::IN_PLACE];

/// A value of `RECORD_TALLIES`, at an agent's slot. Slot 0 counts the machine's losses, and as
/// `handled`, the reports that have left the other ring and aren't in the log.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RecordTally {
    /// Records that went into the ring, and those that a controller has finished with. What a
    /// crashed one had in its memory is the difference.
    pub sent: u64,
    pub handled: u64,
    /// Records that found no room.
    pub lost: u64,
    /// As in [`Tally`].
    pub crowded: u64,
    pub window: u64,
}

/// A key of `GRANTS`: an approved file or connect request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct GrantKey {
    /// The agent's serial.
    pub agent: u32,
    /// The table's `record::GRANT` for the target.
    pub number: u32,
    pub op: u32,
}

/// A value of `GRANTS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Grant {
    /// On the boot clock.
    pub expires: u64,
    /// If not 0, the first use removes the entry.
    pub once: u64,
}

/// An address as the table and `ADMISSIONS` see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Endpoint {
    /// IPv6, or IPv4-mapped, in network order.
    pub address: [u32; 4],
    /// In network order.
    pub port: u16,
    pub zero: u16,
}

impl Endpoint {
    /// The bytes that make a table key: the address and the port.
    pub const KEY_BYTES: u32 = 18;
    const MAPPED: u32 = 0xffff_u32.to_be();

    pub const fn v4(address: u32, port: u16) -> Self {
        Self::v6([0, 0, Self::MAPPED, address], port)
    }

    pub const fn v6(address: [u32; 4], port: u16) -> Self {
        Self { address, port, zero: 0 }
    }

    pub const fn is_v4(&self) -> bool {
        self.address[0] | self.address[1] == 0 && self.address[2] == Self::MAPPED
    }

    pub const fn is_unspecified(&self) -> bool {
        self.address[0] | self.address[1] | self.address[3] == 0
            && (self.address[2] == 0 || self.address[2] == Self::MAPPED)
    }

    pub const fn is_loopback(&self) -> bool {
        if self.is_v4() {
            return u32::from_be(self.address[3]) >> 24 == 127;
        }
        self.address[0] | self.address[1] | self.address[2] == 0 && self.address[3] == 1_u32.to_be()
    }

    /// The last word of 127.0.0.1 or ::1, whichever is of this address's family.
    pub const fn loopback_word(&self) -> u32 {
        if self.is_v4() { 0x7f00_0001_u32.to_be() } else { 1_u32.to_be() }
    }
}

/// A key of `ADMISSIONS`: an address and an aligned block of ports. The smallest block counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct AdmissionKey {
    /// The scope's serial.
    pub scope: u32,
    /// As in [`Endpoint`].
    pub address: [u32; 4],
    /// The block's first port, in host order.
    pub port: u16,
    /// The block has `1 << bits` ports.
    pub bits: u16,
}

impl AdmissionKey {
    /// The sizes of blocks, in the order of look-up. They keep a range of ports to a few entries.
    pub const BITS: [u16; 5] = [0, 4, 8, 12, 16];

    /// The key of the block of that size around `port`.
    pub const fn new(scope: u32, address: [u32; 4], port: u16, bits: u16) -> Self {
        Self { scope, address, port: (port as u32 >> bits << bits) as u16, bits }
    }
}

/// A value of `ADMISSIONS`: what host name rules say about an address that a name resolved to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Admission {
    /// On the boot clock.
    pub expires: u64,
    /// Layers whose default this settles. A rule by address still wins.
    pub allow: Layers,
    /// Layers with a rule that asks about the name on these ports.
    pub ask: Layers,
    /// Layers with a rule that denies the name on these ports, and [`Self::private`] ones.
    pub deny: Layers,
    /// Layers that ask about every address, by a rule like `*:443`, and have had their answer.
    /// It may also have [`Self::GATEWAY`].
    pub approved: Layers,
}

impl Admission {
    /// A bit of `approved` that no layer has: the connection goes through the gateway even if its
    /// address is allowed.
    pub const GATEWAY: Layers = 1 << 15;

    /// From the bits of the ceiling and the agent to two that no layer has.
    const PRIVATE_SHIFT: u32 = 13;

    /// The bits of `deny` by which `layers` deny a name only to the agent's children. Only the
    /// ceiling and the agent's policy can, since a subagent's processes are all children.
    pub const fn private(layers: Layers) -> Layers {
        layers << Self::PRIVATE_SHIFT
    }

    pub const fn is_private(&self) -> bool {
        self.deny >> Self::PRIVATE_SHIFT != 0
    }

    /// What it says to the agent's own process, or else to a child.
    #[must_use]
    pub const fn for_process(self, is_own: bool) -> Self {
        let private = self.deny >> Self::PRIVATE_SHIFT;
        let deny = self.deny & !Self::private(private);
        Self { deny: if is_own { deny } else { deny | private }, ..self }
    }

    /// The ruling on the address, given `by_address`, that of the rules by address alone.
    pub const fn apply(&self, by_address: Ruling) -> Ruling {
        let ruling = by_address.settled_by(self.allow);
        Ruling {
            ask: ruling.ask & !self.approved | self.ask,
            deny: ruling.deny | self.deny,
            ..ruling
        }
    }
}

/// A value of `REDIRECTS`, under the cookie of a socket that was sent to the resolver or the gateway.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Redirect {
    /// The server that the client meant.
    pub server: Endpoint,
    /// Where it went, in network order.
    pub port: u16,
    /// For the gateway: the scope's slot, plus [`Self::OWN`] for the agent's own process.
    pub caller: u16,
    pub pid: u32,
}

impl Redirect {
    pub const OWN: u16 = 1 << 15;
}

/// A value of `HELD`, under the pid of a process that has no rights until it is released.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Hold {
    /// The address of its task, since its pid may be reused before that is freed.
    pub task: u64,
    /// The serial of its scope.
    pub scope: u64,
}

const _: () = {
    assert!(size_of::<Control>() == 32);
    assert!(size_of::<Bucket>() == 16);
    assert!(size_of::<Scope>() == 96);
    assert!(size_of::<Tally>() == 352);
    assert!(size_of::<GrantKey>() == 12);
    assert!(size_of::<AdmissionKey>() == 24);
    assert!(size_of::<Admission>() == 16);
    assert!(size_of::<Redirect>() == 28);
    assert!(size_of::<Hold>() == 16);
};
