//! Finds a file's automaton state from its dentry alone.
//!
//! The walk climbs to the filesystem's root, keeping only the topmost few names, feeds those, and
//! climbs again for the next few. That needs no path buffer, which a preemptible program would
//! have nowhere to keep, and it never looks at mounts, which an agent can rearrange.

use guard_common::limits::{MAX_PATH_DEPTH, WALK_BUDGET};
use guard_common::maps::Binding;
use guard_common::report::Reason;
use guard_common::table::{State, Table, fs_key, tag};

use crate::feed::Feed;
use crate::filesystem::{always_folds_case, has_stable_names, key_of, unlisted};
use crate::kernel::{Dentry, global, opaque, rename_sequence, repeat};
use crate::maps::BoundTable;
use crate::place::Place;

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
        if always_folds_case(magic) {
            return Some(Some(Place::lost(Reason::CaseFolding)));
        }
        self.may_fold = filesystem.may_fold_case()?;
        self.stable = !self.may_fold && has_stable_names(magic);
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
            self.state = Feed::name(self.binding, table, self.state, self.top.name()?)?;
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
