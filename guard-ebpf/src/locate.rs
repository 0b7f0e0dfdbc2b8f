//! The common way to a file's state: one step from its directory's, which is remembered.
//!
//! A directory's state is kept with its inode, and so dies with it. It is valid while the table
//! and `rename_lock` are as they were: any rename on the machine voids every entry.

use guard_common::limits::MAX_PATH_DEPTH;
use guard_common::maps::Binding;
use guard_common::table::{State, Table};

use crate::kernel::{Dentry, rename_sequence};
use crate::maps::{BoundTable, DIRECTORIES, word};
use crate::place::Place;
use crate::walk::{Landmark, Walk};

/// Agents with different tables share directories such as /usr/lib, so an inode has a few entries.
const WAYS: usize = 4;

#[repr(C)]
pub struct DirectoryCache([Entry; WAYS]);

/// Written without a lock. Each word names the table and the sequence that it belongs to, so
/// words from different writers don't pass for an entry.
#[repr(C)]
struct Entry {
    /// The table's stamp, and the rename sequence in the low half.
    validity: u64,
    /// The check value, and the state in the low half.
    state: u64,
    /// The check value, and the depth in the low half.
    depth: u64,
}

#[inline(always)]
fn check_value(binding: Binding, sequence: u32) -> u64 {
    u64::from(binding.stamp() ^ sequence)
}

#[inline(always)]
fn entry(cache: *mut DirectoryCache, binding: Binding) -> Option<*mut Entry> {
    (!cache.is_null()).then(|| cache.cast::<Entry>().wrapping_add(binding.table() as usize % WAYS))
}

/// What is remembered of `directory`. The caller must still compare the sequence.
#[inline(always)]
fn recall(binding: Binding, directory: Dentry) -> Option<Landmark> {
    // SAFETY: the verifier checks that this is an inode.
    let cache = unsafe { DIRECTORIES.get_ptr_mut(directory.load_inode()? as *mut _) };
    let entry = entry(cache, binding)?;
    let validity = word!(entry, validity).get();
    let (state, depth) = (word!(entry, state).get(), word!(entry, depth).get());
    let sequence = validity as u32;
    let check = check_value(binding, sequence);
    (validity >> 32 == u64::from(binding.stamp()) && state >> 32 == check && depth >> 32 == check)
        .then_some(Landmark {
            directory,
            state: State(state as u32),
            sequence,
            depth: u64::from(depth as u32),
        })
}

#[inline(always)]
fn remember(binding: Binding, directory: Dentry, landmark: &Landmark) -> Option<()> {
    // The files of a directory at the limit are beyond it, and must not take the short way.
    if landmark.directory != directory || landmark.depth >= MAX_PATH_DEPTH.into() {
        return None;
    }
    // SAFETY: the verifier checks that this is an inode.
    let cache =
        unsafe { DIRECTORIES.get_or_insert_ptr_mut(directory.load_inode()? as *mut _, None) };
    let entry = entry(cache, binding)?;
    let check = check_value(binding, landmark.sequence) << 32;
    word!(entry, state).set(check | u64::from(landmark.state.0));
    word!(entry, depth).set(check | landmark.depth);
    word!(entry, validity).set(u64::from(binding.stamp()) << 32 | u64::from(landmark.sequence));
    Some(())
}

/// The state of `file`, if its first byte settles it, as it does for most files.
#[inline(always)]
fn one_step(binding: Binding, parent: &Landmark, file: Dentry, directory: bool) -> Option<State> {
    let mut state = parent.state;
    if !state.has(State::FINAL) {
        let table = BoundTable::of(binding)?;
        state = table.step(state, file.load_initial()?)?;
        if !state.has(State::NAME_SETTLED) {
            return None;
        }
        if directory {
            state = table.step(state, b'/')?;
        }
    }
    // The entry was read before the name and this second look at the parent. If nothing was
    // renamed since the entry was made, all three describe one moment.
    (file.load_parent()? == parent.directory && rename_sequence()? == parent.sequence)
        .then_some(state)
}

/// The place of a hook's own `file`, or of a `directory` of that name.
#[inline(always)]
pub fn locate(binding: Binding, file: Dentry, directory: bool) -> Place {
    let Some(parent) = file.load_parent().filter(|&parent| parent != file) else {
        return Walk::new(binding, Landmark::NONE).to(file, directory);
    };
    let known = recall(binding, parent);
    if let Some(known) = &known
        && let Some(state) = one_step(binding, known, file, directory)
    {
        return Place::at(state);
    }
    // A tree is mostly visited from the top, so a new directory's parent is often known.
    let landmark = known.or_else(|| recall(binding, parent.load_parent()?));
    let mut walk = Walk::new(binding, landmark.unwrap_or(Landmark::NONE));
    let place = walk.to(file, directory);
    if place.state().is_some() {
        remember(binding, parent, &walk.landmark);
    }
    place
}
