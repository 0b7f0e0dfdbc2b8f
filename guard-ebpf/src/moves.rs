//! Renames and links: a file must not gain rights by getting another name.

use guard_common::maps::Binding;
use guard_common::report::Reason;
use guard_common::table::{State, Table, record};
use guard_common::verdict::{Layers, Op, Right, Ruling};

use crate::decide::{enforcing, is_exempt};
use crate::kernel::{Dentry, global, repeat};
use crate::locate::locate;
use crate::maps::BoundTable;
use crate::path_state::PathState;
use crate::request::{AccessRequest, Outcome, right};
use crate::scope::ScopeRef;

#[repr(C)]
pub struct Move {
    binding: Binding,
    from: Dentry,
    to: Dentry,
    source: PathState,
    target: PathState,
    slot: u32,
    directory: bool,
    /// The old name stays.
    link: bool,
    /// The new name is in use.
    replaces: bool,
    /// Twice the right being compared, plus 1 for the agent's own process.
    cell: u8,
}

#[inline(always)]
fn ruling(table: BoundTable, state: State, right: u32, is_own: bool) -> Option<Ruling> {
    let differs = is_own && table.field(state, record::FLAGS)? & record::PRIVATE != 0;
    table.field(state, right + if differs { record::OWN } else { 0 }).map(Ruling::from_cell)
}

impl Move {
    #[inline(always)]
    pub fn rename(scope: ScopeRef, from: Dentry, to: Dentry) -> Self {
        let (binding, directory) = (scope.binding(), from.load_is_directory());
        Self {
            binding,
            from,
            to,
            source: locate(binding, from, directory),
            target: locate(binding, to, directory),
            slot: scope.slot,
            directory,
            link: false,
            replaces: to.load_inode().is_some(),
            cell: 0,
        }
    }

    #[inline(always)]
    pub fn link(scope: ScopeRef, from: Dentry, to: Dentry) -> Self {
        Self { link: true, ..Self::rename(scope, from, to) }
    }

    #[inline(always)]
    pub fn judge(mut self) -> Outcome {
        Outcome(judge_move(&mut self))
    }

    #[inline(always)]
    fn require(
        &self,
        scope: ScopeRef,
        file: Dentry,
        path_state: PathState,
        rights: u32,
    ) -> Outcome {
        if path_state.is_clear(rights) {
            return Outcome::ALLOW;
        }
        AccessRequest::new(scope, self.binding, Op::Write, Reason::Internal)
            .on_file(file, self.directory)
            .consult(path_state, rights)
            .decide()
    }

    /// Whether an enforcing layer is milder on the next right under the new name. It is judged by
    /// layer, since a subagent's move must not widen what its parent may do either.
    #[inline(always)]
    fn gains_right(&self, from: State, to: State, layers: Layers) -> Option<bool> {
        let table = BoundTable::of(self.binding)?;
        let (is_own, right) = (self.cell & 1 == 1, u32::from(self.cell >> 1));
        let old = ruling(table, from, right, is_own)?;
        let new = ruling(table, to, right, is_own)?;
        Some((old.deny & !new.deny | old.ask & !new.objectors()) & layers != 0)
    }

    #[inline(always)]
    fn changes_rights(&mut self, layers: Layers) -> Option<bool> {
        let (Some(from), Some(to)) = (self.source.state(), self.target.state()) else {
            let anonymous = Reason::Anonymous as u8;
            return Some(self.source.reason() != anonymous || self.target.reason() != anonymous);
        };
        if from == to {
            return Some(false);
        }
        if self.directory {
            let table = BoundTable::of(self.binding)?;
            let class = |state| table.field(state, record::MOVE_CLASS);
            return Some(class(from)? != class(to)?);
        }
        repeat(2 * Right::ALL.len() as u32, || {
            let same = self.gains_right(from, to, layers) == Some(false);
            self.cell += u8::from(same);
            same
        });
        Some(usize::from(self.cell) != 2 * Right::ALL.len())
    }
}

global! {
    guard_judge_move as fn judge_move(step: &mut Move) -> i64, or Outcome::EACCES.0, {
        let Some(scope) = ScopeRef::at(step.slot) else { return Outcome::EACCES.0 };
        let on_source = if step.link { 0 } else { right(Right::Delete) };
        let on_target = right(Right::Write) | if step.replaces { right(Right::Delete) } else { 0 };
        let outcome = step
            .require(scope, step.from, step.source, on_source)
            .and_then(|| step.require(scope, step.to, step.target, on_target));
        let layers = enforcing(scope, step.binding);
        if outcome != Outcome::ALLOW || layers == 0 {
            return outcome.0;
        }
        if step.changes_rights(layers) == Some(false) || is_exempt() {
            return Outcome::ALLOW.0;
        }
        // EXDEV makes `mv` and `git clone` copy, and each file is then judged. That is ordinary
        // work and no event, unless the link was a way to a file that can't be read.
        if step.link {
            step.require(scope, step.from, step.source, right(Right::Read));
        }
        Outcome::EXDEV.0
    }
}
