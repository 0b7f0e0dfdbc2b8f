//! Reads from the table which layers object to a request.

use guard_common::report::{Reason, flag};
use guard_common::table::{State, Table, record};
use guard_common::verdict::{AGENT_LAYER, FLOOR, Op, Right, Ruling};

use crate::containers;
use crate::decide::enforcing;
use crate::held_files;
use crate::kernel::{Dentry, global};
use crate::maps::BoundTable;
use crate::marks::is_own;
use crate::path_state::PathState;
use crate::request::{AccessRequest, options, right};
use crate::scope::ScopeRef;
use crate::standing;

impl AccessRequest {
    /// Takes from the table the ruling for `rights` on `path_state`.
    #[inline(always)]
    pub fn consult(&mut self, path_state: PathState, rights: u32) -> &mut Self {
        self.path_state = path_state;
        self.rights = rights;
        consult(self);
        self
    }

    /// As [`Self::consult`], where it may matter who made the request's file.
    #[inline(always)]
    pub fn consult_on_file(&mut self, path_state: PathState, rights: u32) -> &mut Self {
        self.path_state = path_state;
        standing::find(self);
        self.consult(path_state, rights)
    }

    #[inline(always)]
    fn is_creation(&self) -> bool {
        self.op == Op::Write as u8 && self.file != Dentry::NONE && self.file.inode().is_none()
    }

    /// A ruling on `right`, less the objections that don't hold for a file of this standing.
    #[inline(always)]
    fn for_this_file(&self, right: Right, cell: u64) -> Ruling {
        let (ruling, has) = (Ruling::from_cell(cell), |bits| self.options & bits == bits);
        let partly = if right == Right::Read { options::PUBLIC } else { options::NEW };
        if right as u8 > Right::Delete as u8 || has(options::SECRET | options::IRREGULAR) {
            ruling
        } else if has(options::OWN) {
            ruling.without(ruling.settles)
        } else {
            ruling.without(if has(partly) { ruling.soft } else { 0 })
        }
    }

    #[inline(always)]
    fn read_ruling(&mut self, state: State) -> Option<Reason> {
        let table = BoundTable::of(self.binding)?;
        let flags = table.field(state, record::FLAGS)?;
        if flags & record::UNKNOWN_FILESYSTEM != 0 {
            return Some(Reason::UnknownFilesystem);
        }
        let first = self.op;
        // Without flags the process doesn't matter, and its mark isn't read.
        let is_own = flags != 0 && is_own(self.slot);
        let rulings = if is_own && flags & record::PRIVATE != 0 { record::OWN } else { 0 };
        self.options |= if flags & record::SECRET != 0 { options::SECRET } else { 0 };
        let cell = table.field(state, rulings + self.first_right() as u32)?;
        self.ruling = self.for_this_file(self.first_right(), cell);
        // A second right is wanted only with `write`: `read` by an open, `delete` by a rename.
        if first == Op::Write as u8 && self.rights != right(Right::Write) {
            let (second, op) = if self.rights & right(Right::Read) != 0 {
                (Right::Read, Op::Read)
            } else {
                (Right::Delete, Op::Delete)
            };
            let other = self.for_this_file(second, table.field(state, rulings + second as u32)?);
            let enforcing = enforcing(ScopeRef::at(self.slot)?, self.binding);
            if other.verdict(enforcing).0 < self.ruling.verdict(enforcing).0 {
                self.ruling = other;
                self.op = op as u8;
            }
        }
        if self.options & options::SHARED != 0
            && flags & record::ANY_LINKS == 0
            && self.ruling.objectors() & 1 << AGENT_LAYER == 0
        {
            self.ruling.deny |= 1 << AGENT_LAYER;
            self.flags |= flag::SHARED;
        }
        if flags & record::review(self.options & options::IRREGULAR == 0) != 0
            && (first == Op::Write as u8 || first == Op::Delete as u8)
        {
            self.options |= options::REVIEW;
            if self.flags & flag::DIRECTORY == 0 && !held_files::is_possible(self.file) {
                self.ruling.ask |= (flags >> record::REVIEWERS) as u16;
            }
        }
        if (first == Op::Connect as u8 && flags & record::QUIET != 0)
            || (flags & record::QUIET_IF_NEW != 0 && self.is_creation())
            // `ps` tries the arguments of every process, and does without.
            || (first == Op::Read as u8 && self.options & options::IN_PROC != 0)
            || (is_own && flags & record::quiet_for_agent(self.op) != 0)
        {
            self.options |= options::QUIET;
        }
        if flags & record::recorded(first) != 0 {
            self.options |= options::RECORDED;
        }
        self.grant = table.field(state, record::GRANT)? as u32;
        Some(Reason::Policy)
    }

    #[inline(always)]
    pub fn first_right(&self) -> Right {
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
    guard_consult as fn consult(request: &mut AccessRequest) -> u32, or 0, {
        request.op = match request.first_right() {
            Right::Map => Op::Exec as u8,
            other => other as u8,
        };
        request.reason = match request.path_state.state() {
            Some(state) => request.read_ruling(state).unwrap_or(Reason::Internal) as u8,
            None => request.path_state.reason(),
        };
        if request.reason != Reason::Policy as u8 {
            request.ruling = if containers::is_own_file(request) { Ruling::default() } else { Ruling::FLOOR };
            request.grant = 0;
        } else if request.ruling.deny & FLOOR != 0 {
            request.detail = request.op.into();
            request.op = Op::Floor as u8;
        }
        0
    }
}
