//! Finds a file's automaton state from its dentry alone.
//!
//! The walk climbs to a cached directory or to the root, keeping only the topmost few names. It
//! feeds those, and climbs again for the next few. That needs no path buffer, which a preemptible
//! program would have nowhere to keep, and it never looks at mounts, which an agent can rearrange.

use guard_common::limits::{MAX_PATH_DEPTH, WALK_BUDGET};
use guard_common::maps::Binding;
use guard_common::report::Reason;
use guard_common::table::{State, Table, tag};

use crate::directories::{self, Cached};
use crate::filesystem::tree_at;
use crate::kernel::{Dentry, Inode, global, opaque, peek, read, rename_sequence, repeat};
use crate::maps::BoundTable;
use crate::path_state::PathState;

const CHUNK: u16 = 8;

/// Begins an attempt.
const START: u8 = 0;
/// The first climb, which looks for the top.
const SEARCH: u8 = 1;
/// The search has come to a dentry without a parent.
const ROOT: u8 = 2;
/// Reads the export that an NFS root is, `HOST:/PATH`: its host, a run of slashes, or a name.
const HOST: u8 = 3;
const SLASHES: u8 = 4;
const EXPORT_NAME: u8 = 5;
/// A later climb, for the next chunk.
const CLIMB: u8 = 6;
/// Begins to feed the next name.
const DESCEND: u8 = 7;
/// Feeds more of a long name.
const NAME: u8 = 8;

/// It fills 128 bytes, and Linux 6.1 rounds a stack frame up to a multiple of 32.
#[repr(C)]
struct Walk {
    binding: Binding,
    file: Dentry,
    /// The dentry that a climb has reached, or the address of the next bytes to feed.
    cursor: u64,
    /// The inode of the file's directory, as long as it may be cached, and its generation.
    parent: Inode,
    generation: u64,
    state: State,
    parent_state: State,
    sequence: u32,
    /// Names climbed in this pass, names not yet fed, and names above those.
    climbed: u16,
    left: u16,
    depth: u16,
    phase: u8,
    directory: bool,
    /// With `state`, the resulting path state.
    reason: u32,
    chunk: [Dentry; CHUNK as usize],
}

/// What a step gives: `None` if memory couldn't be read, and a path state once the attempt is over.
type Step = Option<Option<PathState>>;

impl Walk {
    #[inline(always)]
    fn start(&mut self) -> Step {
        self.sequence = rename_sequence()?;
        if self.sequence & 1 == 0 {
            (self.cursor, self.parent) = (self.file.0, Inode::NONE);
            (self.climbed, self.phase) = (0, SEARCH);
        }
        Some(None)
    }

    #[inline(always)]
    fn chunk_entry(&mut self, number: u16) -> &mut Dentry {
        &mut self.chunk[opaque(number.into()) as usize % CHUNK as usize]
    }

    #[inline(always)]
    fn move_up(&mut self, parent: Dentry) {
        *self.chunk_entry(self.climbed) = Dentry(self.cursor);
        self.cursor = parent.0;
        self.climbed += 1;
    }

    /// Ends a climb. From here on `climbed` counts what is left of the chunk.
    #[inline(always)]
    fn turn(&mut self) -> Step {
        if u32::from(self.depth) + u32::from(self.climbed) > MAX_PATH_DEPTH {
            return Some(Some(PathState::lost(Reason::TooDeep)));
        }
        self.left = self.climbed;
        self.climbed = self.climbed.min(CHUNK);
        self.phase = DESCEND;
        Some((self.left == 0).then_some(PathState::at(self.state)))
    }

    #[inline(always)]
    fn search(&mut self) -> Step {
        let parent = Dentry(self.cursor).parent()?;
        if parent.0 == self.cursor {
            self.phase = ROOT;
            return Some(None);
        }
        if u32::from(self.climbed) == MAX_PATH_DEPTH {
            return Some(Some(PathState::lost(Reason::TooDeep)));
        }
        self.move_up(parent);
        let inode = parent.inode()?;
        if self.climbed > 1 && inode.is_write_locked() != Some(false) {
            // A directory on the path may be about to move: see `directories`.
            self.parent = Inode::NONE;
        }
        if let Some(Cached { state, depth, .. }) = directories::get(self.binding, inode) {
            (self.state, self.depth) = (state, depth);
            return self.turn();
        }
        if self.climbed == 1 {
            (self.parent, self.generation) = (inode, directories::generation(self.binding, inode)?);
        }
        directories::mark(self.binding, inode)?;
        Some(None)
    }

    #[inline(always)]
    fn enter_root(&mut self, table: BoundTable) -> Step {
        let tree = match tree_at(Dentry(self.cursor))? {
            Ok(tree) => tree,
            Err(path_state) => return Some(Some(path_state)),
        };
        if !tree.stable {
            self.parent = Inode::NONE;
        }
        self.state = table.step(State::ROOT, tag::FILE)?;
        for shift in [0, 8, 16, 24] {
            self.state = table.step(self.state, (tree.key >> shift) as u8)?;
        }
        self.depth = 0;
        if tree.export == 0 {
            return self.turn();
        }
        (self.cursor, self.phase) = (tree.export, HOST);
        Some(None)
    }

    /// Feeds an export's path as a key has it, each name followed by one slash, a byte at a time.
    #[inline(always)]
    fn read_export(&mut self, table: BoundTable) -> Step {
        let byte: u8 = read(self.cursor)?;
        self.cursor += 1;
        let separates = matches!(byte, 0 | b'/');
        if self.phase == EXPORT_NAME || (self.phase == SLASHES && !separates) {
            self.state = table.step(self.state, if separates { b'/' } else { byte })?;
        }
        if separates || self.phase != HOST {
            self.phase = if separates { SLASHES } else { EXPORT_NAME };
        }
        if byte == 0 { self.turn() } else { Some(None) }
    }

    #[inline(always)]
    fn climb(&mut self) -> Step {
        if self.climbed == self.left {
            return self.turn();
        }
        self.move_up(Dentry(self.cursor).parent()?);
        Some(None)
    }

    /// Feeds up to eight bytes of a name, which settles most. Returns whether that was all of it.
    #[inline(always)]
    fn feed_word(&mut self, table: BoundTable) -> Option<bool> {
        // The kernel aligns names, to compare them by words.
        let mut word: u64 = peek(self.cursor).filter(|_| self.cursor & 7 == 0)?;
        self.cursor += 8;
        for _ in 0..8 {
            if word as u8 == 0 || self.state.has(State::NAME_SETTLED) {
                return Some(true);
            }
            self.state = table.step(self.state, word as u8)?;
            word >>= 8;
        }
        Some(false)
    }

    #[inline(always)]
    fn descend(&mut self, table: BoundTable) -> Step {
        if self.phase == DESCEND {
            self.left -= 1;
            self.climbed -= 1;
            self.depth += 1;
            self.parent_state = self.state;
        }
        if !self.state.has(State::NAME_SETTLED) {
            if self.phase == DESCEND {
                self.cursor = self.chunk_entry(self.left).name()?;
            }
            if !self.feed_word(table)? {
                self.phase = NAME;
                return Some(None);
            }
        }
        let last = self.left == 0;
        if !last || self.directory {
            self.state = table.step(self.state, b'/')?;
        }
        self.cursor = self.file.0;
        self.phase = if self.climbed == 0 { CLIMB } else { DESCEND };
        Some(last.then_some(PathState::at(self.state)))
    }

    /// Returns whether to go on.
    #[inline(always)]
    fn step(&mut self, table: BoundTable) -> bool {
        let result = match self.phase {
            START => self.start(),
            SEARCH => self.search(),
            ROOT => self.enter_root(table),
            HOST..=EXPORT_NAME => self.read_export(table),
            CLIMB => self.climb(),
            _ => self.descend(table),
        };
        let Some(path_state) = result.unwrap_or(Some(PathState::lost(Reason::Internal))) else {
            return true;
        };
        self.phase = START;
        // Names read on both sides of a rename can spell a path that never existed.
        if rename_sequence() != Some(self.sequence) {
            return true;
        }
        (self.state, self.reason) = (State(path_state.0 as u32), path_state.reason().into());
        false
    }
}

global! {
    guard_walk as fn run(walk: &mut Walk) -> u64, or PathState::lost(Reason::Internal).0, {
        let Some(table) = BoundTable::of(walk.binding) else {
            return PathState::lost(Reason::Internal).0;
        };
        repeat(WALK_BUDGET, || walk.step(table));
        if walk.reason == Reason::Unsettled as u32 {
            return PathState::lost(Reason::Unsettled).0;
        }
        if walk.reason == Reason::Policy as u32
            && walk.parent != Inode::NONE
            && let Some(shortcut) = table.shortcut(walk.parent_state)
        {
            let cached = Cached { state: walk.parent_state, depth: walk.depth - 1, shortcut };
            directories::put(walk.binding, walk.parent, walk.generation, cached);
        }
        u64::from(walk.reason) << 32 | u64::from(walk.state.0)
    }
}

/// Holds the walk's state in a frame of its own, which is gone before a verdict is reported.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn guard_begin_walk(binding: u64, file: *const u64, directory: u32) -> u64 {
    // SAFETY: the only caller is below, and passes a reference.
    let Some(&file) = (unsafe { file.as_ref() }) else {
        return PathState::lost(Reason::Internal).0;
    };
    run(&mut Walk {
        binding: Binding(binding),
        file: Dentry(file),
        cursor: 0,
        parent: Inode::NONE,
        generation: 0,
        state: State::ROOT,
        parent_state: State::ROOT,
        sequence: 0,
        climbed: 0,
        left: 0,
        depth: 0,
        phase: START,
        directory: directory != 0,
        reason: Reason::Unsettled as u32,
        chunk: [Dentry::NONE; CHUNK as usize],
    })
}

/// The path state of `file`, or of a `directory` of that name.
#[inline(always)]
pub fn walk(binding: Binding, file: Dentry, directory: bool) -> PathState {
    // A global function takes no typed pointer, so the dentry goes by way of the stack.
    PathState(guard_begin_walk(binding.0, &raw const file.0, directory.into()))
}
