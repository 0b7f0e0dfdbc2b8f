//! The result of a walk.

use guard_common::report::Reason;
use guard_common::table::State;
use guard_common::verdict::Right;

/// The automaton's state after a file's path, or the reason why it has none.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct PathState(pub u64);

impl PathState {
    /// A pipe, a memfd or the like. It has no state, but carries the flags of one.
    pub const ANONYMOUS: Self = Self(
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
