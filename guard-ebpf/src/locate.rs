//! The common way to a file's state: one step from its directory's, which is in the cache.

use guard_common::maps::Binding;
use guard_common::table::{State, Table};

use crate::directories;
use crate::kernel::{Dentry, fence};
use crate::maps::BoundTable;
use crate::path_state::PathState;
use crate::walk::walk;

/// The state of `file`, if the first byte of its name settles it, as it does for most files.
#[inline(always)]
fn one_step(binding: Binding, file: Dentry, directory: bool) -> Option<State> {
    let sequence = file.load_sequence();
    fence();
    let parent = file.load_parent().filter(|&parent| parent != file)?;
    let mut state = directories::get(binding, parent.load_inode()?)?.state;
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
    // If the file kept its name and its parent throughout, it also kept that parent's inode alive,
    // and this is its state at the moment when the cache was read.
    fence();
    (file.load_sequence() == sequence & !1).then_some(state)
}

/// The path state of a hook's own `file`, or of a `directory` of that name.
#[inline(always)]
pub fn locate(binding: Binding, file: Dentry, directory: bool) -> PathState {
    one_step(binding, file, directory).map_or_else(|| walk(binding, file, directory), PathState::at)
}
