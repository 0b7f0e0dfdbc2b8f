//! Writes a decided request into a ring buffer: that of the records if it is allowed.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_CONS_POS, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated as helper;
use guard_common::limits::{
    CROWDED_RING_QUOTA, LARGE_PAYLOAD, RECORD_RING_BYTES, RING_BYTES, SMALL_PAYLOAD, WALK_BUDGET,
};
use guard_common::report::{Report, Stamp, change, flag};
use guard_common::verdict::{Op, Verdict};

use crate::filesystem::{export_of, key_of};
use crate::kernel::{Binprm, Dentry, Task, global, now, opaque, rename_sequence, repeat};
use crate::maps::{CONTROL, RECORD_TALLIES, RECORDS, REPORTS, TALLIES, Word, Writer, word};
use crate::pids;
use crate::request::{AccessRequest, options};
use crate::scope::ScopeRef;

/// The most that one copy adds: a name and its NUL.
const PIECE: usize = 256;

/// The ring has no records of a size chosen at run time, so there are two sizes.
#[repr(C)]
struct Record<const N: usize> {
    head: Report,
    payload: [u8; N],
    /// Lets the verifier see that a piece which starts in the payload fits.
    slack: [u8; PIECE],
    /// What is being copied. It lies here, where the verifier doesn't follow its values.
    source: u64,
    strings: u64,
    /// The file whose path is being copied, where that starts in the payload, and the rename
    /// sequence when this attempt began.
    file: Dentry,
    start: u32,
    sequence: u32,
    /// As in the request.
    text: u64,
    text_length: u8,
}

impl<const N: usize> Record<N> {
    /// Where the next piece goes.
    #[inline(always)]
    fn room(&mut self) -> Option<*mut c_void> {
        let end = opaque(self.head.text_end.into()) as usize;
        if end >= N {
            self.head.flags |= flag::TRUNCATED;
            return None;
        }
        Some(self.payload.as_mut_ptr().wrapping_add(end).cast())
    }

    /// Appends one piece of the current string. Returns whether there are more.
    #[inline(always)]
    fn push_piece(&mut self, user: bool) -> Option<bool> {
        let (to, from) = (self.room()?, self.source as *const c_void);
        // SAFETY: the helpers check the source, and `slack` follows the payload.
        let copied = unsafe {
            if user {
                helper::bpf_probe_read_user_str(to, PIECE as u32, from)
            } else {
                helper::bpf_probe_read_kernel_str(to, PIECE as u32, from)
            }
        };
        if copied <= 0 {
            self.head.flags |= flag::TRUNCATED;
            return None;
        }
        // A full piece may have been cut, so its NUL is the helper's and the next piece replaces it.
        let whole = copied < PIECE as i64;
        let length = if whole { copied } else { copied - 1 };
        self.head.text_end += length as u32;
        self.source += length as u64;
        self.strings -= u64::from(whole);
        Some(self.strings != 0)
    }

    #[inline(always)]
    fn push_strings<const USER: bool>(&mut self, address: u64, count: u32) {
        self.source = address;
        self.strings = count.into();
        repeat(N as u32 + 1, || self.push_piece(USER) == Some(true));
    }

    #[inline(always)]
    fn restart_path(&mut self) -> Option<()> {
        self.source = self.file.0;
        self.head.text_end = self.start;
        // It is odd during a rename, and then this matches no later reading.
        self.sequence = rename_sequence()? & !1;
        Some(())
    }

    /// Appends the name of the dentry in `source` and moves up. Returns whether there are more.
    #[inline(always)]
    fn push_name(&mut self) -> Option<bool> {
        let dentry = Dentry(self.source);
        let parent = dentry.parent()?;
        let at_root = parent == dentry;
        if let Some(name) = if at_root { export_of(dentry) } else { Some(dentry.name()?) } {
            let (to, from) = (self.room()?, name as *const c_void);
            // SAFETY: as in `push_piece`.
            let copied = unsafe { helper::bpf_probe_read_kernel_str(to, PIECE as u32, from) };
            self.head.text_end += copied.max(0) as u32;
        }
        // As in the walk, names from both sides of a rename can spell a path that never existed.
        if at_root && rename_sequence()? != self.sequence {
            return self.restart_path().map(|()| true);
        }
        self.source = if at_root { Dentry::NONE.0 } else { parent.0 };
        Some(!at_root)
    }

    /// Appends a file's names. Returns its device.
    #[inline(always)]
    fn push_path(&mut self, file: Dentry) -> Option<u32> {
        self.file = file;
        self.start = self.head.text_end;
        self.restart_path()?;
        repeat(WALK_BUDGET, || self.push_name() == Some(true));
        if self.source != Dentry::NONE.0 {
            self.head.flags |= flag::TRUNCATED;
        }
        file.super_block()?.device()
    }

    #[inline(always)]
    fn push_command(&mut self, exec: Binprm) -> Option<()> {
        self.push_strings::<false>(exec.filename()?, 1);
        self.push_strings::<false>(exec.interpreter()?, 1);
        self.push_strings::<true>(exec.arguments()?, exec.argc()?);
        Some(())
    }

    #[inline(always)]
    fn begin(&mut self, request: &AccessRequest, serial: u32) {
        self.head = Report {
            time: now(),
            detail: request.detail.into(),
            scope: serial,
            layers: request.ruling.deny,
            flags: request.flags,
            op: request.op,
            verdict: request.verdict,
            reason: request.reason,
            change: change_of(request),
            ..Report::default()
        };
        (self.file, self.text, self.text_length) =
            (request.file, request.text, request.text_length);
    }

    /// Puts the target's stamp after the text.
    #[inline(always)]
    fn push_stamp(&mut self) -> Option<()> {
        // SAFETY: `slack` follows the payload, and BPF may store to any address in the ring.
        let stamp = unsafe { &mut *self.room()?.cast::<Stamp>() };
        *stamp = Stamp::default();
        stamp.directory = self.file.parent()?.inode_number();
        if self.text != 0 {
            stamp.source = Dentry(self.text).inode_number();
        }
        self.file.inode().map_or(Some(()), |inode| inode.stamp(stamp))
    }

    /// Adds the process and the texts to what `begin` wrote.
    #[inline(always)]
    fn fill(&mut self) -> Option<()> {
        if self.head.op == Op::Listen as u8 {
            return Some(());
        }
        self.head.pid = pids::current();
        self.head.uid = crate::containers::user();
        let target = self.file;
        if target != Dentry::NONE {
            self.head.target_device = self.push_path(target)?;
            let filesystem = self.file.super_block()?;
            self.head.target_filesystem = key_of(filesystem, filesystem.magic()?)?;
        }
        self.head.target_end = self.head.text_end;
        if let Some(program) = Task::current().program() {
            self.head.exe_device = self.push_path(program).unwrap_or(0);
        }
        self.head.exe_end = self.head.text_end;
        let length = self.text_length;
        if self.head.change != 0 {
            self.file = target;
            self.push_stamp()?;
        } else if self.head.flags & flag::COMMAND != 0 {
            self.push_command(Binprm(self.text))?;
        } else if length != 0 {
            let (to, from) = (self.room()?, self.text as *const c_void);
            // SAFETY: as in `push_piece`.
            unsafe { helper::bpf_probe_read_kernel(to, length.into(), from) };
            self.head.text_end += u32::from(length);
        }
        Some(())
    }
}

// From Linux 7.1 on, the verifier goes through a function again for each chain of calls that hands
// it a pointer into the stack. These two end hundreds of chains, so they get only the record.
global! {
    guard_fill_small as fn fill_small(record: &mut Record<SMALL_PAYLOAD>) -> u32, or 0, {
        u32::from(record.fill().is_some())
    }
}

global! {
    guard_fill_large as fn fill_large(record: &mut Record<LARGE_PAYLOAD>) -> u32, or 0, {
        u32::from(record.fill().is_some())
    }
}

const NO_ROOM: u32 = 0;
const SENT: u32 = 1;
const TOO_SMALL: u32 = 2;

#[inline(always)]
fn is_record(request: &AccessRequest) -> bool {
    request.verdict == Verdict::Allow as u8
}

#[inline(always)]
fn change_of(request: &AccessRequest) -> u8 {
    if !is_record(request) || (request.op != Op::Write as u8 && request.op != Op::Delete as u8) {
        0
    } else if request.options & options::CREATED == options::CREATED {
        change::CREATED
    } else if request.options & options::OPEN != 0 {
        change::OPENED
    } else if request.options & options::RESIZES != 0 {
        change::RESIZED
    } else {
        change::OTHER
    }
}

#[inline(always)]
fn send<const N: usize>(
    request: &AccessRequest,
    serial: u32,
    fill: impl Fn(&mut Record<N>) -> u32,
) -> u32 {
    let entry = match is_record(request) {
        true => RECORDS.reserve_untyped::<Record<N>>(0),
        false => REPORTS.reserve_untyped::<Record<N>>(0),
    };
    let Some(mut entry) = entry else { return NO_ROOM };
    // SAFETY: the ring's memory is initialised, and any bytes are a valid record.
    let record = unsafe { entry.assume_init_mut() };
    record.begin(request, serial);
    if fill(record) == 0 {
        record.head.flags |= flag::TRUNCATED;
    }
    if N < LARGE_PAYLOAD && record.head.flags & flag::TRUNCATED != 0 {
        entry.discard(BPF_RB_NO_WAKEUP.into());
        return TOO_SMALL;
    }
    // A discarded record before this one hides that the reader has caught up, so wake it anyway.
    entry.submit(if N < LARGE_PAYLOAD {
        0
    } else {
        aya_ebpf::bindings::BPF_RB_FORCE_WAKEUP.into()
    });
    SENT
}

/// Whether an agent with these words of its tally may use a ring. A flooding one gets half of it.
#[inline(always)]
fn has_turn(ring: *const c_void, size: u32, crowded: Word, window: Word) -> bool {
    let query = |what: u32| {
        // SAFETY: the first argument is a ring buffer.
        unsafe { helper::bpf_ringbuf_query(ring.cast_mut(), what.into()) }
    };
    if query(BPF_RB_AVAIL_DATA) < u64::from(size / 2) {
        return true;
    }
    let reader = query(BPF_RB_CONS_POS) / u64::from(size / 8);
    if window.get() != reader {
        window.set(reader);
        crowded.set(0);
    }
    crowded.increment();
    crowded.get() <= CROWDED_RING_QUOTA
}

#[inline(always)]
fn may_send(request: &AccessRequest, agent_slot: u32) -> Option<bool> {
    Some(if is_record(request) {
        let (tally, ring) = (RECORD_TALLIES.get_ptr_mut(agent_slot)?, (&raw const RECORDS).cast());
        has_turn(ring, RECORD_RING_BYTES, word!(tally, crowded), word!(tally, window))
    } else {
        let (tally, ring) = (TALLIES.get_ptr_mut(agent_slot)?, (&raw const REPORTS).cast());
        has_turn(ring, RING_BYTES, word!(tally, crowded), word!(tally, window))
    })
}

#[inline(always)]
fn send_in_either_size(request: &AccessRequest, serial: u32) -> bool {
    match send(request, serial, fill_small) {
        TOO_SMALL => send(request, serial, fill_large) == SENT,
        result => result == SENT,
    }
}

#[inline(always)]
fn count(request: &AccessRequest, agent_slot: u32, is_sent: bool) -> Option<()> {
    match (is_record(request), is_sent) {
        (true, true) => word!(RECORD_TALLIES.get_ptr_mut(agent_slot)?, sent).increment(),
        (true, false) => {
            word!(RECORD_TALLIES.get_ptr_mut(agent_slot)?, lost).increment();
            word!(RECORD_TALLIES.get_ptr_mut(0)?, lost).increment();
        }
        (false, true) => {}
        (false, false) => word!(CONTROL.get_ptr_mut(0)?, lost).increment(),
    }
    Some(())
}

global! {
    /// Returns 0 if the report was lost.
    guard_report as pub fn report(request: &mut AccessRequest) -> u32, or NO_ROOM, {
        let (agent_slot, serial) = ScopeRef::at(request.slot)
            .map_or((0, 0), |scope| (scope.fixed().agent_slot, scope.fixed().serial));
        let is_sent =
            may_send(request, agent_slot) == Some(true) && send_in_either_size(request, serial);
        count(request, agent_slot, is_sent);
        u32::from(is_sent)
    }
}

#[repr(C)]
struct Closing {
    head: Report,
    stamp: Stamp,
}

/// No rule is asked whether the file is recorded: the controller drops what no journal needs.
#[inline(always)]
fn send_closing(&Writer { inode, agent }: &Writer) -> Option<()> {
    let scope = ScopeRef::at(agent as u32).filter(|it| it.is_agent((agent >> 32) as u32))?;
    let tally = RECORD_TALLIES.get_ptr_mut(scope.slot).filter(|_| inode.links() != Some(0))?;
    let (device, ring) = (inode.filesystem()?.device()?, (&raw const RECORDS).cast());
    if has_turn(ring, RECORD_RING_BYTES, word!(tally, crowded), word!(tally, window))
        && let Some(mut entry) = RECORDS.reserve_untyped::<Closing>(0)
    {
        // SAFETY: the ring's memory is initialised, and any bytes are a valid record.
        let record = unsafe { entry.assume_init_mut() };
        record.head = Report {
            time: now(),
            scope: scope.fixed().serial,
            target_device: device,
            op: Op::Write as u8,
            verdict: Verdict::Allow as u8,
            change: change::CLOSED,
            ..Report::default()
        };
        record.stamp = Stamp::default();
        inode.stamp(&mut record.stamp);
        entry.submit(0);
        word!(tally, sent).increment();
    } else {
        word!(tally, lost).increment();
        word!(RECORD_TALLIES.get_ptr_mut(0)?, lost).increment();
    }
    Some(())
}

global! {
    /// Records the state in which an agent has left a file that it opened for writing.
    guard_record_close as pub fn record_close(writer: &mut Writer) -> u32, or 0, {
        u32::from(send_closing(writer).is_some())
    }
}
