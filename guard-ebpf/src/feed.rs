//! Feeds bytes from kernel or user memory to a scope's automaton.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_probe_read_user};
use guard_common::limits::MAX_COMMAND_BYTES;
use guard_common::maps::Binding;
use guard_common::table::{State, Table};

use crate::kernel::{global, repeat};
use crate::maps::BoundTable;

const RUNNING: u8 = 0;
const DONE: u8 = 1;
const FAILED: u8 = 2;

#[repr(C)]
pub struct Feed {
    /// The next byte.
    address: u64,
    /// The aligned word that holds it. Reading whole words never crosses into another page.
    word: u64,
    state: State,
    /// Strings to pass over. The NUL that ends the last of them is fed.
    skip: u32,
    /// Strings left, skipped ones included. The NUL that ends the last of them isn't fed.
    strings: u32,
    /// How many bytes to feed if there are no strings to count.
    length: u32,
    user: bool,
    loaded: bool,
    status: u8,
    zero: [u8; 5],
    binding: Binding,
}

impl Feed {
    /// A C string in kernel memory.
    #[inline(always)]
    pub fn string(binding: Binding, state: State, address: u64) -> Self {
        Self {
            address,
            word: 0,
            state,
            skip: 0,
            strings: 1,
            length: 0,
            user: false,
            loaded: false,
            status: RUNNING,
            zero: [0; 5],
            binding,
        }
    }

    /// `length` bytes of kernel memory.
    #[inline(always)]
    pub fn bytes(binding: Binding, state: State, address: u64, length: u32) -> Self {
        Self { strings: 0, length, ..Self::string(binding, state, address) }
    }

    /// The arguments from number `first` on, of `count` that lie in user memory.
    #[inline(always)]
    pub fn arguments(binding: Binding, state: State, address: u64, first: u32, count: u32) -> Self {
        Self { skip: first, strings: count, user: true, ..Self::string(binding, state, address) }
    }

    /// The state reached, or `None` if any byte couldn't be read or judged.
    #[inline(always)]
    pub fn run(mut self) -> Option<State> {
        (feed(&mut self) == DONE.into()).then_some(self.state)
    }

    #[inline(always)]
    fn next_byte(&mut self) -> Option<u8> {
        let within = self.address & 7;
        if within == 0 || !self.loaded {
            let (to, from) = ((&raw mut self.word).cast(), (self.address & !7) as *const c_void);
            // SAFETY: the helpers check the source, and `to` has room for 8 bytes.
            let error = unsafe {
                if self.user {
                    bpf_probe_read_user(to, 8, from)
                } else {
                    bpf_probe_read_kernel(to, 8, from)
                }
            };
            if error != 0 {
                return None;
            }
            self.loaded = true;
        }
        self.address += 1;
        Some((self.word >> (8 * within)) as u8)
    }

    #[inline(always)]
    fn step(&mut self, table: BoundTable) -> Option<u8> {
        if self.state.has(State::FINAL) {
            return Some(DONE);
        }
        if self.strings == 0 {
            if self.length == 0 {
                return Some(DONE);
            }
            self.length -= 1;
        }
        let byte = self.next_byte()?;
        if byte == 0 && self.strings != 0 {
            self.strings -= 1;
            if self.strings == 0 {
                return Some(DONE);
            }
            self.skip = self.skip.saturating_sub(1);
        }
        if self.skip == 0 {
            self.state = table.step(self.state, byte)?;
        }
        Some(RUNNING)
    }
}

global! {
    guard_feed as fn feed(feed: &mut Feed) -> u32, or FAILED.into(), {
        let Some(table) = BoundTable::of(feed.binding) else { return FAILED.into() };
        repeat(MAX_COMMAND_BYTES, || {
            feed.status = feed.step(table).unwrap_or(FAILED);
            feed.status == RUNNING
        });
        feed.status.into()
    }
}
