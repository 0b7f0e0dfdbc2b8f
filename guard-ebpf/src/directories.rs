//! The directory cache: the automaton state of a directory under one table, by its inode's address.
//!
//! An entry holds as long as the directory has the same path, and the address the same inode. So
//! it carries the sum of two counters that only grow: the renames that concern its table, and the
//! directory inodes freed at addresses with its hash. Renaming a file changes neither.
//!
//! A walk marks each directory that it passes with its table. A rename counts only for the tables
//! whose marks it finds, and takes those off. Directories share marks by their hash, so a table's
//! entries are neither used nor stored while one of its marks is being taken off.
//!
//! No hook runs after a rename, so the first counter rises before the path changes. A walk in
//! between would store the old path's state under the new count. But a rename holds the write lock
//! of the directory's parent from before its hook until the path has changed, and a walk that meets
//! a locked ancestor stores nothing. If the walk reads the count, leaves its mark and then sees the parent
//! unlocked, any rename out of that parent is either over, or has yet to find the mark.
//!
//! The maps aren't pinned: they are right only while the hooks that count have been attached.

use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use guard_common::maps::Binding;
use guard_common::table::{Shortcut, State};

use crate::kernel::{Inode, fence, full_fence, global, low_half, repeat};
use crate::maps::{Word, word};

/// Entries are spread by inode and table together, so tables that share a directory don't compete.
const ENTRY_BITS: u32 = 15;
const FREES_BITS: u32 = 14;
const MARKS_BITS: u32 = 16;
/// A mark is a bit, so tables whose indexes are equal modulo this share one.
const GROUPS: u32 = u64::BITS;
/// The low bits of `Entry::validity`, which hold the directory's depth.
const DEPTH_BITS: u32 = 16;
/// In a count of renames while a mark is taken off. No entry has room for it, so none matches.
const UNMARKING: i64 = 1 << (u64::BITS - DEPTH_BITS);

#[btf_map]
static DIRECTORY_CACHE: Array<Entry, { 1 << ENTRY_BITS }> = Array::new();
#[btf_map]
static DIRECTORY_FREES: Array<u64, { 1 << FREES_BITS }> = Array::new();
#[btf_map]
static DIRECTORY_MARKS: Array<u64, { 1 << MARKS_BITS }> = Array::new();
#[unsafe(no_mangle)]
static mut DIRECTORY_RENAMES: [u64; GROUPS as usize] = [0; _];
/// Set for good once a directory is renamed without the lock on which the cache relies.
#[unsafe(no_mangle)]
static mut UNLOCKED_RENAME: u64 = 0;

#[repr(C)]
struct Entry {
    /// A sequence count: odd while the entry is being written.
    version: u64,
    inode: u64,
    validity: u64,
    /// The table's stamp, and the state in the low half.
    answer: u64,
    shortcut: u64,
}

/// What the cache knows of a directory.
#[derive(Clone, Copy)]
pub struct Cached {
    pub state: State,
    /// Names between it and the root.
    pub depth: u16,
    pub shortcut: Shortcut,
}

#[inline(always)]
fn hash(directory: Inode) -> u64 {
    low_half(directory.0).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[inline(always)]
fn frees(directory: Inode) -> Option<Word> {
    DIRECTORY_FREES.get_ptr_mut((hash(directory) >> (64 - FREES_BITS)) as u32).map(Word)
}

#[inline(always)]
fn marks(directory: Inode) -> Option<Word> {
    DIRECTORY_MARKS.get_ptr_mut((hash(directory) >> (64 - MARKS_BITS)) as u32).map(Word)
}

#[inline(always)]
fn renames(table: u32) -> Word {
    Word((&raw mut DIRECTORY_RENAMES).cast::<u64>().wrapping_add((table % GROUPS) as usize))
}

#[inline(always)]
fn entry(binding: Binding, directory: Inode) -> Option<*mut Entry> {
    let table = u64::from(binding.stamp()).wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
    DIRECTORY_CACHE.get_ptr_mut((hash(directory).wrapping_add(table) >> (64 - ENTRY_BITS)) as u32)
}

/// The sum of the counters. The caller must show later that the inode was alive at this moment.
#[inline(always)]
pub fn generation(binding: Binding, directory: Inode) -> Option<u64> {
    Some(renames(binding.table()).get() + frees(directory)?.get())
}

/// Notes that what the table is about to store depends on this directory's place.
#[inline(always)]
pub fn mark(binding: Binding, directory: Inode) -> Option<()> {
    let (marks, own) = (marks(directory)?, 1 << (binding.table() % GROUPS));
    fence();
    if marks.get() & own == 0 {
        marks.set_bits(own);
        full_fence();
    }
    fence();
    Some(())
}

#[inline(always)]
pub fn get(binding: Binding, directory: Inode) -> Option<Cached> {
    let entry = entry(binding, directory)?;
    let version = word!(entry, version).get();
    fence();
    if version & 1 == 1 || word!(entry, inode).get() != directory.0 {
        return None;
    }
    let (validity, answer) = (word!(entry, validity).get(), word!(entry, answer).get());
    if answer >> 32 != binding.stamp().into()
        || validity >> DEPTH_BITS != generation(binding, directory)?
    {
        return None;
    }
    let shortcut = Shortcut(word!(entry, shortcut).get());
    fence();
    (word!(entry, version).get() == version).then_some(Cached {
        state: State(answer as u32),
        depth: validity as u16,
        shortcut,
    })
}

/// `generation` is from before the walk that found `cached` looked at any lock.
#[inline(always)]
pub fn put(binding: Binding, directory: Inode, generation: u64, cached: Cached) -> Option<()> {
    let entry = entry(binding, directory)?;
    let version = word!(entry, version).get() & !1;
    if Word(&raw mut UNLOCKED_RENAME).get() != 0
        || !word!(entry, version).replace(version, version + 1)
    {
        return None;
    }
    word!(entry, inode).set(directory.0);
    word!(entry, validity).set(generation << DEPTH_BITS | u64::from(cached.depth));
    word!(entry, answer).set(u64::from(binding.stamp()) << 32 | u64::from(cached.state.0));
    word!(entry, shortcut).set(cached.shortcut.0);
    fence();
    word!(entry, version).set(version + 2);
    Some(())
}

global! {
    guard_unmark as fn unmark(directory: &mut u64) -> u32, or 0, {
        let Some(marks) = marks(Inode(*directory)) else { return 0 };
        // The argument now counts the groups.
        *directory = 0;
        repeat(GROUPS, || {
            let group = *directory as u32 % GROUPS;
            *directory += 1;
            let left = marks.get() >> group;
            if left & 1 == 1 {
                renames(group).add(UNMARKING + 1);
                fence();
                marks.clear_bits(1 << group);
                fence();
                renames(group).add(1 - UNMARKING);
            }
            left > 1
        });
        1
    }
}

/// A directory is about to be renamed out of `parent`.
#[inline(always)]
pub fn note_rename(parent: Inode, directory: Option<Inode>) {
    if parent.is_write_locked() != Some(true) {
        Word(&raw mut UNLOCKED_RENAME).set(1);
    }
    // The fences keep the count after the taking of the lock, and before the path's change.
    full_fence();
    if directory.is_none_or(|it| unmark(&mut { it.0 }) == 0) {
        void_all();
    }
    fence();
}

#[inline(always)]
fn void_all() {
    (0..GROUPS).for_each(|group| renames(group).increment());
}

/// A directory's inode is about to be freed, after which another may get its address.
#[inline(always)]
pub fn note_free(directory: Inode) {
    frees(directory).map_or_else(void_all, Word::increment);
}
