//! Typed views of the kernel's structures, and the means to read them.
//!
//! A view made from a hook's argument may use `load`, a plain load that the verifier checks against
//! BTF. Any view may use `read`, which costs a helper call and so stays off the common path, or
//! `peek` for memory that is known to be there.

mod fs;
mod net;
mod task;

use core::ffi::c_void;
use core::mem::MaybeUninit;

use aya_ebpf::Global;
use aya_ebpf::helpers::generated as helper;
use guard_common::offsets::{CAST_PLACEHOLDER, Offsets};

pub use self::fs::*;
pub use self::net::*;
pub use self::task::*;

#[unsafe(no_mangle)]
pub static OFFSETS: Offsets = Offsets::UNSET;
/// The address of `rename_lock`, whose first word counts renames and is odd during one.
#[unsafe(no_mangle)]
static RENAME_LOCK: Global<u64> = Global::new(0);
/// The BTF id of a structure that starts with a word, or 0 if the kernel can't cast to it.
#[unsafe(no_mangle)]
static WORD_TYPE: Global<u32> = Global::new(0);

/// The running kernel's offset of a member.
macro_rules! offset {
    ($field:ident) => {
        $crate::kernel::constant(&$crate::kernel::OFFSETS.$field)
    };
}
pub(crate) use offset;

/// Reads a value that the loader sets, which the compiler must not fold.
#[inline(always)]
pub fn constant(value: &'static u32) -> u64 {
    // SAFETY: a reference is valid to read.
    u64::from(unsafe { core::ptr::read_volatile(value) })
}

/// Hides what the compiler knows about `value`, so that it keeps a check that the verifier needs.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: the instruction changes nothing. An empty one would give the kernel bad line info.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nostack)) };
    value
}

/// Copies plain data from any kernel address.
#[inline(always)]
pub fn read<T: Copy>(address: u64) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the source and fills `value`; callers name only integer types.
    unsafe {
        let (to, from) = (value.as_mut_ptr().cast(), address as *const c_void);
        (helper::bpf_probe_read_kernel(to, size_of::<T>() as u32, from) == 0)
            .then(|| value.assume_init())
    }
}

/// As [`read`], and from Linux 6.2 a plain load. There a bad address reads as 0, so this is only
/// for objects that RCU or a reference keeps alive.
#[inline(always)]
pub fn peek<T: Copy>(address: u64) -> Option<T> {
    let word_type = WORD_TYPE.load();
    if word_type == 0 {
        return read(address);
    }
    // SAFETY: the loader links this to `bpf_rdonly_cast`, which has this signature.
    let cast: extern "C" fn(u64, u32) -> u64 =
        unsafe { core::mem::transmute(CAST_PLACEHOLDER as usize) };
    Some(load(cast(address, word_type)))
}

#[inline(always)]
fn peek_pointer(address: u64) -> Option<u64> {
    peek(address).filter(|&pointer| pointer != 0)
}

/// Reads a pointer that must not be null.
#[inline(always)]
pub fn follow(address: u64) -> Option<u64> {
    read(address).filter(|&pointer| pointer != 0)
}

#[inline(always)]
fn load<T: Copy>(address: u64) -> T {
    // SAFETY: the verifier accepts this only through a typed pointer, and the JIT handles faults.
    unsafe { (address as *const T).read_volatile() }
}

#[inline(always)]
fn load_pointer(address: u64) -> Option<u64> {
    Some(load(address)).filter(|&pointer| pointer != 0)
}

/// Calls `step` until it returns false, at most `limit` times. The verifier looks at one call.
#[inline(always)]
pub fn repeat<F: FnMut() -> bool>(limit: u32, mut step: F) {
    extern "C" fn callback<F: FnMut() -> bool>(_index: u32, step: *mut F) -> u64 {
        // SAFETY: `repeat` passes its own closure, which outlives the loop.
        u64::from(!unsafe { (*step)() })
    }
    // SAFETY: the callback has the signature that the helper expects.
    unsafe { helper::bpf_loop(limit, callback::<F> as *mut c_void, (&raw mut step).cast(), 0) };
}

/// Defines a function that the verifier checks on its own. It gets its state by one pointer.
macro_rules! global {
    ($(#[$doc:meta])* $symbol:ident as $visibility:vis fn $name:ident($state:ident: &mut $type:ty)
        -> $result:ty, or $failed:expr, $body:block) => {
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $symbol(state: *mut $type) -> $result {
            // SAFETY: the only caller is below, and passes a reference.
            let Some($state) = (unsafe { state.as_mut() }) else { return $failed };
            $body
        }

        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name(state: &mut $type) -> $result {
            $symbol(state)
        }
    };
}
pub(crate) use global;

#[inline(always)]
pub fn rename_sequence() -> Option<u32> {
    peek(RENAME_LOCK.load())
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helper::bpf_ktime_get_boot_ns() }
}

#[inline(always)]
pub fn current_pid() -> u32 {
    (aya_ebpf::helpers::bpf_get_current_pid_tgid() >> 32) as u32
}

/// Signals the current process. Returns whether the signal was sent.
#[inline(always)]
pub fn signal(number: u32) -> bool {
    // SAFETY: the helper has no preconditions.
    unsafe { helper::bpf_send_signal(number) == 0 }
}

/// Whether the eight bytes at `address` are `text`.
#[inline(always)]
pub fn is_named(address: u64, text: &[u8; 8]) -> Option<bool> {
    Some(read::<u64>(address)? == u64::from_le_bytes(*text))
}
