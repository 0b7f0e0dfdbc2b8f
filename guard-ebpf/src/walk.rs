//! Finds a file's automaton state from its dentry alone.
//!
//! The walk climbs to the filesystem's root, keeping only the topmost few names, feeds those, and
//! climbs again for the next few. That needs no path buffer, which a preemptible program would
//! have nowhere to keep, and it never looks at mounts, which an agent can rearrange.

use guard_common::limits::{MAX_PATH_DEPTH, WALK_BUDGET};
use guard_common::maps::Binding;
use guard_common::report::Reason;
use guard_common::table::{State, Table, fs_key, tag};
use guard_common::verdict::Right;

use crate::feed::Feed;
use crate::kernel::{Dentry, SuperBlock, global, opaque, rename_sequence, repeat};
use crate::maps::{BoundTable, FILESYSTEMS, lookup};

mod magic {
    pub const ANON_INODE: u32 = 0x0904_1934;
    pub const BTRFS: u32 = 0x9123_683e;
    pub const CIFS: u32 = 0xff53_4d42;
    pub const DEVPTS: u32 = 0x1cd1;
    pub const EXFAT: u32 = 0x2011_bab0;
    pub const EXT4: u32 = 0xef53;
    pub const HUGETLB: u32 = 0x9584_58f6;
    pub const MQUEUE: u32 = 0x1980_0202;
    pub const MSDOS: u32 = 0x4d44;
    pub const NSFS: u32 = 0x6e73_6673;
    pub const OVERLAY: u32 = 0x794c_7630;
    pub const PIDFS: u32 = 0x5049_4446;
    pub const PIPEFS: u32 = 0x5049_5045;
    pub const PROC: u32 = 0x9fa0;
    pub const RAMFS: u32 = 0x8584_58f6;
    pub const SMB2: u32 = 0xfe53_4d42;
    pub const SOCKFS: u32 = 0x534f_434b;
    pub const SYSFS: u32 = 0x6265_6572;
    pub const TMPFS: u32 = 0x0102_1994;
    pub const XFS: u32 = 0x5846_5342;
}

/// Where a file stands: an automaton state, or the reason why it has none.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Place(u64);

impl Place {
    /// A pipe, a memfd or the like. It has no state, but carries the flags of one.
    const ANONYMOUS: Self = Self(
        Self::lost(Reason::Anonymous).0
            | (State::clear_flag(Right::Read)
                | State::clear_flag(Right::Write)
                | State::clear_flag(Right::Delete)
                | State::clear_flag(Right::Map)) as u64,
    );

    pub const fn at(state: State) -> Self {
        Self(state.0 as u64)
    }

    pub const fn lost(reason: Reason) -> Self {
        Self((reason as u64) << 32)
    }

    /// Whether no layer objects to any of the rights whose clear flags are `rights`.
    pub const fn is_clear(self, rights: u32) -> bool {
        State(self.0 as u32).has(rights)
    }

    pub const fn reason(self) -> u8 {
        (self.0 >> 32) as u8
    }

    pub const fn state(self) -> Option<State> {
        if self.reason() == Reason::Policy as u8 { Some(State(self.0 as u32)) } else { None }
    }
}

/// A directory whose state is known, for as long as nothing is renamed.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Landmark {
    pub directory: Dentry,
    pub state: State,
    pub sequence: u32,
    pub depth: u64,
}

impl Landmark {
    pub const NONE: Self =
        Self { directory: Dentry::NONE, state: State::ROOT, sequence: 0, depth: 0 };
}

const CHUNK: u32 = 8;

const START: u8 = 0;
const CLIMB: u8 = 1;
const DESCEND: u8 = 2;

#[repr(C)]
pub struct Walk {
    /// Before: an ancestor at which to start. After: the parent, if it may be remembered.
    pub landmark: Landmark,
    binding: Binding,
    file: Dentry,
    top: Dentry,
    cursor: Dentry,
    place: Place,
    state: State,
    sequence: u32,
    /// Names climbed in this pass, and names not yet fed.
    climbed: u16,
    left: u16,
    depth: u16,
    phase: u8,
    directory: bool,
    may_fold: bool,
    stable: bool,
    zero: [u8; 6],
    chunk: [Dentry; CHUNK as usize],
}

/// The table key of a filesystem, or `fs_key::NONE`.
#[inline(always)]
pub fn key_of(filesystem: SuperBlock, magic: u32) -> Option<u32> {
    Some(match magic {
        magic::PROC => fs_key::PROC,
        magic::DEVPTS => fs_key::DEVPTS,
        magic::SYSFS => fs_key::SYSFS,
        magic::MQUEUE => fs_key::MQUEUE,
        _ => lookup(&FILESYSTEMS, &filesystem.device()?).unwrap_or(fs_key::NONE),
    })
}

/// The place of any file on a filesystem that no mount table lists.
#[inline(always)]
fn unlisted(filesystem: SuperBlock, magic: u32) -> Option<Place> {
    use magic::*;
    let anonymous = match magic {
        PIPEFS | SOCKFS | ANON_INODE | NSFS | PIDFS => true,
        TMPFS | HUGETLB | RAMFS => {
            filesystem.is_internal()? || !filesystem.owner()?.is_initial()?
        }
        _ => false,
    };
    Some(if anonymous { Place::ANONYMOUS } else { Place::lost(Reason::UnknownFilesystem) })
}

impl Walk {
    #[inline(always)]
    pub fn new(binding: Binding, landmark: Landmark) -> Self {
        Self {
            landmark,
            binding,
            file: Dentry::NONE,
            top: Dentry::NONE,
            cursor: Dentry::NONE,
            place: Place::lost(Reason::Internal),
            state: State::ROOT,
            sequence: 0,
            climbed: 0,
            left: 0,
            depth: 0,
            phase: START,
            directory: false,
            may_fold: false,
            stable: false,
            zero: [0; 6],
            chunk: [Dentry::NONE; CHUNK as usize],
        }
    }

    /// The place of `file`, or of a `directory` of that name. A second call starts where the
    /// first one ended, if it can.
    #[inline(always)]
    pub fn to(&mut self, file: Dentry, directory: bool) -> Place {
        self.file = file;
        self.directory = directory;
        Place(walk(self))
    }

    /// Begins an attempt. Each step returns a place if the attempt is over.
    #[inline(always)]
    fn start(&mut self, table: BoundTable) -> Option<Option<Place>> {
        self.sequence = rename_sequence()?;
        if self.sequence & 1 == 1 {
            return Some(None);
        }
        self.cursor = self.file;
        self.climbed = 0;
        self.left = u16::MAX;
        self.phase = CLIMB;
        let landmark = core::mem::replace(&mut self.landmark.directory, Dentry::NONE);
        if landmark != Dentry::NONE && self.landmark.sequence == self.sequence {
            self.top = landmark;
            self.state = self.landmark.state;
            self.depth = self.landmark.depth as u16;
            self.may_fold = false;
            self.stable = true;
            return Some(None);
        }

        let filesystem = self.file.super_block()?;
        let magic = filesystem.magic()?;
        let key = key_of(filesystem, magic)?;
        if key == fs_key::NONE {
            return unlisted(filesystem, magic).map(Some);
        }
        use magic::*;
        if matches!(magic, MSDOS | EXFAT | CIFS | SMB2) {
            return Some(Some(Place::lost(Reason::CaseFolding)));
        }
        self.may_fold = filesystem.may_fold_case()?;
        // Elsewhere a directory can change its name without a rename that this kernel sees.
        self.stable = !self.may_fold && matches!(magic, EXT4 | XFS | BTRFS | TMPFS | OVERLAY);
        self.top = filesystem.root()?;
        self.depth = 0;
        self.state = table.step(State::ROOT, tag::FILE)?;
        for shift in [0, 8, 16, 24] {
            self.state = table.step(self.state, (key >> shift) as u8)?;
        }
        Some(None)
    }

    #[inline(always)]
    fn chunk_entry(&mut self, number: u16) -> &mut Dentry {
        &mut self.chunk[opaque(number.into()) as usize % CHUNK as usize]
    }

    #[inline(always)]
    fn climb(&mut self) -> Option<Option<Place>> {
        if self.cursor == self.top || self.climbed == self.left {
            self.left = self.climbed;
            self.climbed = self.climbed.min(CHUNK as u16);
            self.phase = DESCEND;
            return Some((self.left == 0).then_some(Place::at(self.state)));
        }
        if u32::from(self.depth + self.climbed) >= MAX_PATH_DEPTH {
            return Some(Some(Place::lost(Reason::TooDeep)));
        }
        let parent = self.cursor.parent()?;
        if parent == self.cursor {
            if self.depth == 0 {
                return Some(Some(Place::lost(Reason::Disconnected)));
            }
            // The landmark was no ancestor after all. It is spent, so the next attempt is whole.
            self.phase = START;
            return Some(None);
        }
        if self.may_fold && parent.folds_case()? {
            return Some(Some(Place::lost(Reason::CaseFolding)));
        }
        *self.chunk_entry(self.climbed) = self.cursor;
        self.cursor = parent;
        self.climbed += 1;
        Some(None)
    }

    /// Feeds one name. `climbed` now counts what is left of the chunk.
    #[inline(always)]
    fn descend(&mut self, table: BoundTable) -> Option<Option<Place>> {
        self.left -= 1;
        self.climbed -= 1;
        let last = self.left == 0;
        if last && self.stable {
            self.landmark = Landmark {
                directory: self.top,
                state: self.state,
                sequence: self.sequence,
                depth: self.depth.into(),
            };
        }
        self.top = *self.chunk_entry(self.left);
        self.depth += 1;
        if !self.state.has(State::NAME_SETTLED) {
            self.state = Feed::name(self.binding, self.state, self.top.name()?).run()?;
        }
        if !last || self.directory {
            self.state = table.step(self.state, b'/')?;
        }
        if self.climbed == 0 {
            self.cursor = self.file;
            self.phase = CLIMB;
        }
        Some(last.then_some(Place::at(self.state)))
    }

    /// Returns whether to go on.
    #[inline(always)]
    fn step(&mut self, table: BoundTable) -> bool {
        let result = match self.phase {
            START => self.start(table),
            CLIMB => self.climb(),
            _ => self.descend(table),
        };
        let Some(place) = result.unwrap_or(Some(Place::lost(Reason::Internal))) else {
            return true;
        };
        self.phase = START;
        // Names read on both sides of a rename can spell a path that never existed.
        if rename_sequence() != Some(self.sequence) {
            self.landmark.directory = Dentry::NONE;
            return true;
        }
        self.place = place;
        false
    }
}

global! {
    guard_walk as fn walk(walk: &mut Walk) -> u64, or Place::lost(Reason::Internal).0, {
        let Some(table) = BoundTable::of(walk.binding) else {
            return Place::lost(Reason::Internal).0;
        };
        walk.phase = START;
        walk.place = Place::lost(Reason::Unsettled);
        repeat(WALK_BUDGET, || walk.step(table));
        walk.place.0
    }
}
