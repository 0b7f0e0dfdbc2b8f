//! An operation that needs more than a glance at its state's flags.

use guard_common::maps::Binding;
use guard_common::report::{Reason, flag};
use guard_common::table::{State, Table, record};
use guard_common::verdict::{FLOOR, Op, Right, Ruling};

use crate::decide::{decide, enforcing};
use crate::kernel::{Dentry, global};
use crate::maps::BoundTable;
use crate::place::Place;
use crate::scope::Subject;

/// A hook's result: 0, or a negative errno.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Outcome(pub i64);

impl Outcome {
    pub const ALLOW: Self = Self(0);
    pub const EPERM: Self = Self(-1);
    pub const EACCES: Self = Self(-13);
    pub const EXDEV: Self = Self(-18);

    #[inline(always)]
    pub fn and_then(self, next: impl FnOnce() -> Self) -> Self {
        if self == Self::ALLOW { next() } else { self }
    }

    /// The same verdict with another errno.
    #[inline(always)]
    pub fn as_error(self, error: Self) -> Self {
        if self == Self::ALLOW { self } else { error }
    }
}

/// Bits of [`Case::manner`].
pub mod manner {
    /// Refuse without an event: programs probe this in the course of ordinary work.
    pub const QUIET: u16 = 1;
    /// Another hook will judge the same call, so this one doesn't use up a once-only approval.
    pub const FIRST_OF_TWO: u16 = 2;
    /// Leave `ask` to `bprm_committed_creds`, which can hold the process.
    pub const ASK_LATER: u16 = 4;
    /// The file is being opened to be run, so a refusal is one of `exec`.
    pub const FOR_EXEC: u16 = 8;
}

#[repr(C)]
pub struct Case {
    pub binding: Binding,
    pub ruling: Ruling,
    /// The target, if it is a file.
    pub file: Dentry,
    pub place: Place,
    /// The address of the report's text; for a command, of its `linux_binprm`.
    pub text: u64,
    pub detail: u32,
    pub slot: u32,
    /// The clear flags of the rights wanted on `place`.
    pub rights: u32,
    /// The target's number among the approved ones, or 0.
    pub grant: u32,
    pub flags: u16,
    pub manner: u16,
    pub text_length: u8,
    pub op: u8,
    pub reason: u8,
    /// The verdict, once decided.
    pub verdict: u8,
}

/// The clear flag of `right`, as [`Case::rights`] takes it.
pub const fn right(right: Right) -> u32 {
    State::clear_flag(right)
}

impl Case {
    /// A case that the floor denies, until more is known.
    #[inline(always)]
    pub fn new(subject: Subject, binding: Binding, op: Op, reason: Reason) -> Self {
        Self {
            binding,
            ruling: Ruling::FLOOR,
            file: Dentry::NONE,
            place: Place::lost(reason),
            text: 0,
            detail: 0,
            slot: subject.slot,
            rights: 0,
            grant: 0,
            flags: 0,
            manner: 0,
            text_length: 0,
            op: op as u8,
            reason: reason as u8,
            verdict: 0,
        }
    }

    #[inline(always)]
    pub fn floor(subject: Subject, reason: Reason, detail: u32) -> Self {
        Self { detail, ..Self::new(subject, subject.binding(), Op::Floor, reason) }
    }

    #[inline(always)]
    pub fn on_file(mut self, file: Dentry, directory: bool) -> Self {
        self.file = file;
        self.flags = if directory { flag::DIRECTORY } else { 0 };
        self
    }

    #[inline(always)]
    pub fn quiet_if(mut self, quiet: bool) -> Self {
        self.manner |= if quiet { manner::QUIET } else { 0 };
        self
    }

    /// Denies by the floor, unless every layer is in audit mode.
    #[inline(always)]
    pub fn refuse(mut self) -> Outcome {
        self.decide().as_error(Outcome::EPERM)
    }

    #[inline(always)]
    pub fn decide(&mut self) -> Outcome {
        Outcome(decide(self))
    }

    /// Takes from the table the ruling for `rights` on `place`.
    #[inline(always)]
    pub fn consult(&mut self, place: Place, rights: u32) -> &mut Self {
        self.place = place;
        self.rights = rights;
        consult(self);
        self
    }

    #[inline(always)]
    fn read_ruling(&mut self, state: State) -> Option<Reason> {
        let table = BoundTable::of(self.binding)?;
        let flags = table.field(state, record::FLAGS)?;
        if flags & record::UNKNOWN_FILESYSTEM != 0 {
            return Some(Reason::UnknownFilesystem);
        }
        let first = self.op;
        self.ruling = Ruling::from_cell(table.field(state, self.first_right() as u32)?);
        // A second right is wanted only with `write`: `read` by an open, `delete` by a rename.
        if first == Op::Write as u8 && self.rights != right(Right::Write) {
            let (second, op) = if self.rights & right(Right::Read) != 0 {
                (Right::Read, Op::Read)
            } else {
                (Right::Delete, Op::Delete)
            };
            let other = Ruling::from_cell(table.field(state, second as u32)?);
            let enforcing = enforcing(Subject::at(self.slot)?, self.binding);
            if other.verdict(enforcing).0 < self.ruling.verdict(enforcing).0 {
                self.ruling = other;
                self.op = op as u8;
            }
        }
        if first == Op::Connect as u8 && flags & record::QUIET != 0 {
            self.manner |= manner::QUIET;
        }
        self.grant = table.field(state, record::GRANT)? as u32;
        Some(Reason::Policy)
    }

    #[inline(always)]
    fn first_right(&self) -> Right {
        let wants = |wanted| self.rights & right(wanted) != 0;
        if wants(Right::Write) {
            Right::Write
        } else if wants(Right::Read) {
            Right::Read
        } else if wants(Right::Delete) {
            Right::Delete
        } else if wants(Right::Exec) {
            Right::Exec
        } else if wants(Right::Connect) {
            Right::Connect
        } else {
            Right::Map
        }
    }
}

global! {
    guard_consult as fn consult(case: &mut Case) -> u32, or 0, {
        case.op = match case.first_right() {
            Right::Map => Op::Exec as u8,
            other => other as u8,
        };
        case.reason = match case.place.state() {
            Some(state) => case.read_ruling(state).unwrap_or(Reason::Internal) as u8,
            None => case.place.reason(),
        };
        if case.reason != Reason::Policy as u8 {
            case.ruling = Ruling::FLOOR;
            case.grant = 0;
        } else if case.ruling.deny & FLOOR != 0 {
            case.detail = case.op.into();
            case.op = Op::Floor as u8;
        }
        0
    }
}
