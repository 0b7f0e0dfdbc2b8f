//! Holds the files that an agent changes under a `[review]` rule, and keeps others from using them.
//!
//! A hold is on the inode, and starts in the hook, before the change. Two races matter:
//!
//! - A reader may have passed its hook just before. It raised the inode's count of readers before it
//!   looked for a hold, and the writer looks at that count after making one, so one sees the other.
//! - A change may be under way while the file is being reviewed. From before its hook until it is
//!   over, a change keeps the file [busy](is_busy), and its hook voids any earlier look. So a file
//!   that was idle after the look, and again at the release, has the content that was looked at.

use aya_ebpf::bindings::{BPF_EXIST, BPF_NOEXIST};
use guard_common::limits::{MAX_HELD_FILES, USER_HELD_FILES};
use guard_common::maps::Binding;
use guard_common::report::{Reason, flag};
use guard_common::review::{Answer, HeldFile, HeldKey, READERS, account, notice, request};
use guard_common::table::{State, Table, record};
use guard_common::verdict::{Op, Right};

use crate::containers::user;
use crate::filesystem::numbering;
use crate::kernel::{Dentry, File, Inode, S_IFMT, S_IFREG, Task, full_fence, global, offset, read};
use crate::maps::{BoundTable, CONTROL, HELD_COUNTS, HELD_FILES, HELD_FILTER, Word, lookup, word};
use crate::marks::is_own;
use crate::notes;
use crate::path_state::PathState;
use crate::report::report;
use crate::request::{AccessRequest, Outcome, options, right};
use crate::scope::{Membership, ScopeRef};

/// As [`HeldFile::look`], while the hold is being removed.
const RELEASING: u64 = 1;
/// Room for the files whose making was allowed, and that have no inode to hold yet.
const RESERVE: u64 = 1024;

/// A file under one of its names. Linux 6.1 takes a map's key only from the stack, so `key` is copied.
#[repr(C)]
pub struct Use {
    name: Dentry,
    inode: Inode,
    key: HeldKey,
    /// For an ioctl: the address of the open file.
    detail: u64,
}

impl Use {
    #[inline(always)]
    pub fn new(name: Dentry, inode: Inode, detail: u64) -> Self {
        Self { name, inode, key: HeldKey::default(), detail }
    }

    #[inline(always)]
    fn identify(&mut self) -> Option<()> {
        let filesystem = self.inode.filesystem()?;
        numbering(filesystem.magic()?)?;
        self.key.inode = self.inode.number()?;
        self.key.generation = self.inode.generation()?;
        self.key.filesystem = filesystem.identity()?;
        Some(())
    }
}

/// Whether the file may be held. This is all that most opens pay.
#[inline(always)]
pub fn may_be_held(inode: Inode) -> bool {
    let count = HELD_FILTER.get_ptr_mut(HeldKey::filter_index(inode.load_number()));
    count.is_none_or(|count| Word(count).get() != 0)
}

/// Whether files on the filesystem of this one can be held.
#[inline(always)]
pub fn is_possible(file: Dentry) -> bool {
    file.super_block().and_then(|it| numbering(it.magic()?)).is_some() && Inode::has_lock()
}

/// Whether a change to a file of this name is held.
#[inline(always)]
pub fn is_reviewed(binding: Binding, name: PathState, is_regular: bool) -> bool {
    let flags = name.state().and_then(|it| BoundTable::of(binding)?.field(it, record::FLAGS));
    flags.is_some_and(|flags| flags & record::review(is_regular) != 0)
}

#[inline(always)]
fn count(key: &HeldKey, uid: u32, change: i64) -> Option<()> {
    Word(HELD_FILTER.get_ptr_mut(HeldKey::filter_index(key.inode))?).add(change);
    Word(HELD_COUNTS.get_ptr_mut(account(uid))?).add(change);
    Word(HELD_COUNTS.get_ptr_mut(0)?).add(change);
    Some(())
}

/// Without a controller no hold would be journalled, and a restart of the machine would end it.
#[inline(always)]
fn has_room() -> Option<bool> {
    Some(
        word!(CONTROL.get_ptr_mut(0)?, controller_pid).get() != 0
            && Word(HELD_COUNTS.get_ptr_mut(account(user()))?).get() < USER_HELD_FILES
            && Word(HELD_COUNTS.get_ptr_mut(0)?).get() < u64::from(MAX_HELD_FILES) - RESERVE,
    )
}

/// Bits of [`Use::detail`] for [`hold`]. Its upper half is the user, whom `hold` has no stack to find.
const BY_CHILD: u64 = 1;
const IS_READER: u64 = 2;
/// What [`hold`] gives.
const FAILED: u32 = 0;
const HAS_READERS: u32 = 1;
const EXCLUSIVE: u32 = 2;

#[inline(always)]
fn try_hold(file: &mut Use) -> Option<u32> {
    file.identify()?;
    let mut held =
        HeldFile { uid: (file.detail >> 32) as u32, by_child: 0, is_exclusive: 0, look: 0 };
    let mut is_new = true;
    if let Some(old) = HELD_FILES.get_ptr(file.key) {
        // SAFETY: the entry stays allocated while this program runs.
        (held, is_new) = (unsafe { *old }, false);
    }
    (core::mem::take(&mut held.look) != RELEASING).then_some(())?;
    held.by_child |= (file.detail & BY_CHILD) as u16;
    if is_new {
        count(&file.key, held.uid, 1)?;
        if HELD_FILES.insert(file.key, held, BPF_NOEXIST.into()).is_err() {
            // Another writer may have been first.
            count(&file.key, held.uid, -1)?;
        }
    }
    full_fence();
    held.is_exclusive |=
        u16::from(file.inode.readers()? <= i32::from(file.detail & IS_READER != 0));
    HELD_FILES.insert(file.key, held, BPF_EXIST.into()).ok()?;
    Some(if held.is_exclusive != 0 { EXCLUSIVE } else { HAS_READERS })
}

global! {
    guard_hold as fn hold(file: &mut Use) -> u32, or FAILED, { try_hold(file).unwrap_or(FAILED) }
}

global! {
    /// Holds `request.file`, whose inode is in `request.text` if the name has yet to get it.
    guard_hold_target as fn hold_target(request: &mut AccessRequest) -> u32, or FAILED, {
        let inode = request.file.inode().unwrap_or(Inode(request.text));
        let is_reader = request.options & options::OPEN != 0 && inode.writers() == 0;
        // O_RDONLY | O_TRUNC empties the file without keeping it busy.
        if is_reader && request.options & options::CREATED != options::CREATED {
            return HAS_READERS;
        }
        let detail = if is_own(request.slot) { 0 } else { BY_CHILD } | if is_reader { IS_READER } else { 0 };
        hold(&mut Use::new(request.file, inode, detail | u64::from(user()) << 32))
    }
}

/// Tells the controller of the request's file. Returns whether it will hear.
#[inline(always)]
pub fn notify(request: &mut AccessRequest, op: Op) -> bool {
    (request.op, request.verdict, request.flags) = (op as u8, 0, flag::REVIEW);
    report(request) != 0
}

/// Holds a file that is about to be changed under a reviewed name, or says why the change is refused.
#[inline(always)]
pub fn before_change(request: &mut AccessRequest) -> Option<Reason> {
    if request.flags & flag::DIRECTORY != 0 || !is_possible(request.file) {
        return None;
    }
    if request.rights == right(Right::Delete) {
        return (!notify(request, Op::Delete)).then_some(Reason::CannotHold);
    }
    if has_room() != Some(true) {
        return Some(Reason::CannotHold);
    }
    // A new file is held by `d_instantiate`.
    request.file.inode()?;
    let changes_data = request.options & (options::OPEN | options::RESIZES) != 0;
    match hold_target(request) {
        result if !notify(request, Op::Write) || result == FAILED => Some(Reason::CannotHold),
        HAS_READERS if changes_data => Some(Reason::BeingRead),
        _ => None,
    }
}

/// Holds a new file before it gets its reviewed name. This hook can't refuse, so [`before_change`] has
/// seen to it that there is room. If the hold fails all the same, an open is refused by its own hook,
/// and anything else is set aside by the monitor. A lost notice leaves the file held, and is counted.
#[inline(always)]
pub fn at_birth(request: &mut AccessRequest) {
    let is_held = hold_target(request) != FAILED;
    if !Task::current().is_opening() {
        request.detail = if is_held { notice::CHANGED } else { notice::UNHELD };
        notify(request, Op::Write);
    }
}

/// Returns whether the file was held.
#[inline(always)]
fn remove(key: HeldKey) -> bool {
    let Some(held) = lookup(&HELD_FILES, &key) else { return false };
    HELD_FILES.remove(key).is_ok() && count(&key, held.uid, -1).is_some()
}

global! {
    /// The file is gone for good.
    guard_forget_held as pub fn forget(file: &mut Use) -> u32, or 0, {
        u32::from(file.identify().is_some() && remove(file.key))
    }
}

/// Whether the current thread is one of the guard's own, which read a held file as data.
#[inline(always)]
fn is_reader() -> bool {
    let name = read::<[u8; 8]>(Task::current().0 + offset!(task_name)).map(u64::from_ne_bytes);
    let start =
        |name: &core::ffi::CStr| name.to_bytes().first_chunk().map(|it| u64::from_ne_bytes(*it));
    name.is_some() && (name == start(READERS[0]) || name == start(READERS[1]))
}

/// What [`restriction`] gives.
const FREE: u32 = 0;
const BY_AGENT: u32 = 1;
const BY_A_CHILD: u32 = 2;

global! {
    guard_restriction as fn restriction(file: &mut Use) -> u32, or BY_A_CHILD, {
        match file.identify().and_then(|()| HELD_FILES.get_ptr(file.key)) {
            None => FREE,
            // SAFETY: the entry stays allocated while this program runs.
            Some(held) => if unsafe { (*held).by_child } == 0 { BY_AGENT } else { BY_A_CHILD },
        }
    }
}

/// Whether the current process is a harness, with rights that its children lack.
#[inline(always)]
fn is_harness(scope: ScopeRef) -> bool {
    let flags = BoundTable::of(scope.binding()).and_then(|it| it.field(State::ROOT, record::FLAGS));
    flags.is_none_or(|flags| flags & record::SHIELDED != 0) && is_own(scope.slot)
}

global! {
    /// Reports that the process, in the scope at the slot or at 0 in none, is refused the file.
    guard_refuse_held as fn refuse(access: &mut [u64; 2]) -> i64, or Outcome::EPERM.0, {
        let Some(scope) = ScopeRef::at(access[0] as u32) else { return Outcome::EPERM.0 };
        let mut request = AccessRequest::floor(scope, Reason::Held, 0).on_file(Dentry(access[1]), false);
        if scope.slot != 0 {
            return request.refuse().0;
        }
        request.detail = Task::current().terminal().map_or(0, Dentry::inode_number) as u32;
        notify(&mut request, Op::Read);
        Outcome::EPERM.0
    }
}

global! {
    /// The slot for [`refuse`] plus 1, or 0 if the file can be used.
    guard_objection as fn objection(file: &mut Use) -> u32, or 1, {
        match (restriction(file), Membership::current()) {
            (FREE, _) => 0,
            (by, Membership::Guarded(scope)) => {
                if by == BY_A_CHILD && is_harness(scope) { scope.slot + 1 } else { 0 }
            }
            _ => 1,
        }
    }
}

/// Judges opening or running a file, or reading or following a symlink.
#[inline(always)]
pub fn judge_use(name: Dentry, inode: Inode, follows: bool) -> Outcome {
    match objection(&mut Use::new(name, inode, 0)) {
        0 => Outcome::ALLOW,
        // That is how they tell whether a symlink is held.
        1 if is_reader() => {
            if follows {
                Outcome::EPERM
            } else {
                Outcome::ALLOW
            }
        }
        slot => Outcome(refuse(&mut [u64::from(slot - 1), name.0])),
    }
}

/// Whether a write, a change of attributes or a rename may be under way.
#[inline(always)]
fn is_busy(file: &Use) -> Option<bool> {
    full_fence();
    Some(
        file.inode.writers() > 0
            || file.inode.is_write_locked()?
            || file.name.parent()?.inode()?.is_write_locked()?,
    )
}

#[inline(always)]
fn look_of(file: &Use) -> Option<Word> {
    Some(word!(HELD_FILES.get_ptr_mut(file.key)?, look))
}

#[inline(always)]
fn serve(file: &mut Use, request: u32) -> Option<Answer> {
    if file.identify().is_none() || !Inode::has_lock() {
        return Some(Answer::Impossible);
    }
    let (token, is_owner) = (file.detail, user() == 0 || file.inode.owner()? == user());
    if request == request::HOLD {
        file.detail = BY_CHILD | IS_READER | u64::from(user()) << 32;
        let is_held = is_owner && has_room()? && hold(file) == EXCLUSIVE;
        return Some(if is_held { Answer::Held } else { Answer::Busy });
    }
    let Some(held) = lookup(&HELD_FILES, &{ file.key }) else { return Some(Answer::Free) };
    if !is_owner && held.uid != user() {
        return Some(Answer::Busy);
    }
    if request == request::LOOK {
        let is_idle =
            held.look != RELEASING && look_of(file)?.replace(held.look, token) && !is_busy(file)?;
        let is_shared = file.inode.links()? > 1 || notes::may_get_link(file.name, file.inode);
        return Some(if !is_idle {
            Answer::Busy
        } else if is_shared {
            Answer::Shared
        } else {
            Answer::Held
        });
    }
    if !look_of(file)?.replace(token, RELEASING) {
        return Some(Answer::Busy);
    }
    // A writer that came and went has replaced the entry.
    if is_busy(file) == Some(false) && look_of(file)?.get() == RELEASING && remove(file.key) {
        return Some(Answer::Free);
    }
    look_of(file)?.replace(RELEASING, 0);
    Some(Answer::Busy)
}

global! {
    guard_serve_review as fn serve_file(access: &mut [u64; 2]) -> u32, or Answer::Busy as u32, {
        let open = File(access[0]);
        let Some(name) = open.dentry() else { return Answer::Busy as u32 };
        let Some(inode) = open.inode() else { return Answer::Busy as u32 };
        if inode.mode().is_none_or(|mode| mode & S_IFMT != S_IFREG) {
            return if is_possible(name) { Answer::Free } else { Answer::Impossible } as u32;
        }
        serve(&mut Use::new(name, inode, open.0), access[1] as u32).unwrap_or(Answer::Busy) as u32
    }
}

global! {
    /// Has the controller journal the holds again.
    guard_holds_changed as fn tell_controller(_unused: &mut u64) -> u32, or 0, {
        let Some(nobody) = ScopeRef::at(0) else { return 0 };
        u32::from(notify(&mut AccessRequest::floor(nobody, Reason::Policy, 0), Op::Write))
    }
}

/// Answers one of the ioctls of [`request`], which are for unguarded processes.
#[inline(always)]
pub fn answer(file: File, command: u32) -> Outcome {
    if !matches!(Membership::current(), Membership::Unguarded) {
        return Outcome::EPERM;
    }
    let answer = serve_file(&mut [file.0, command.into()]);
    if command != request::LOOK && answer != Answer::Busy as u32 {
        tell_controller(&mut 0);
    }
    Outcome(-i64::from(answer))
}
