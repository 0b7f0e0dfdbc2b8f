//! Layers, rights and how they combine into a verdict.

/// A set of policy layers, a bit each. An operation must pass every layer.
pub type Layers = u16;

/// Bit number of the rules that hold whatever the policy.
pub const FLOOR_LAYER: usize = 0;
/// Bit number of the administrator's ceiling.
pub const CEILING_LAYER: usize = 1;
/// Bit number of the agent's policy. A subagent at depth `d` is `AGENT_LAYER + d`.
pub const AGENT_LAYER: usize = 2;
/// The set that holds only the floor.
pub const FLOOR: Layers = 1 << FLOOR_LAYER;
/// The set that holds only the ceiling.
pub const CEILING: Layers = 1 << CEILING_LAYER;

const _: () = assert!(AGENT_LAYER + crate::limits::MAX_SUBAGENT_DEPTH < Layers::BITS as usize);

/// What a table entry rules on. The value is the index of its [`Ruling`] in a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Right {
    Read = 0,
    Write = 1,
    Delete = 2,
    /// Run a file; for a command key, run that command.
    Exec = 3,
    Connect = 4,
    /// Map a file executable. Only an explicit `deny.exec` takes it away.
    Map = 5,
}

impl Right {
    pub const ALL: [Self; 6] =
        [Self::Read, Self::Write, Self::Delete, Self::Exec, Self::Connect, Self::Map];
}

/// The `op` of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(u8)]
pub enum Op {
    Read = 0,
    Write = 1,
    Delete = 2,
    Exec = 3,
    Connect = 4,
    Command = 5,
    Floor = 6,
    Listen = 7,
    /// This and the next are the gateway's. No program judges them.
    Request = 8,
    Push = 9,
}

impl Op {
    pub const ALL: [Self; 10] = [
        Self::Read,
        Self::Write,
        Self::Delete,
        Self::Exec,
        Self::Connect,
        Self::Command,
        Self::Floor,
        Self::Listen,
        Self::Request,
        Self::Push,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Delete => "delete",
            Self::Exec => "exec",
            Self::Connect => "connect",
            Self::Command => "command",
            Self::Floor => "floor",
            Self::Listen => "listen",
            Self::Request => "request",
            Self::Push => "push",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(u8)]
pub enum Verdict {
    Deny = 0,
    Ask = 1,
    /// Only layers in audit mode object: the operation goes ahead and is reported.
    WouldDeny = 2,
    Allow = 3,
}

impl Verdict {
    /// The verdicts that are counted and reported, in the order of their values.
    pub const REPORTED: [Self; 3] = [Self::Deny, Self::Ask, Self::WouldDeny];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Deny => "deny",
            Self::Ask => "ask",
            Self::WouldDeny => "would_deny",
            Self::Allow => "allow",
        }
    }
}

/// What every layer says about one right on one target. A layer in neither set allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Ruling {
    pub deny: Layers,
    pub ask: Layers,
    /// The layers of `deny` and `ask` whose objection is a default that a rule outside this entry
    /// may settle: for `Exec`, a default of "ask"; for `Connect`, either default.
    /// For a command key, the layers that record it. For `Read`, those of `settles` that also
    /// allow a file which every user may read; for `Write`, a new name in anybody's directory.
    pub soft: Layers,
    /// For a command key, the layers whose `allow.command` matches. For `Connect`, the layers
    /// that grant `self`, which count if the same agent listens there. For `Read`, `Write` and
    /// `Delete`, the layers that don't object if the file is the agent's own.
    pub settles: Layers,
}

impl Ruling {
    pub const FLOOR: Self = Self { deny: FLOOR, ask: 0, soft: 0, settles: 0 };

    pub const fn from_cell(cell: u64) -> Self {
        Self {
            deny: cell as u16,
            ask: (cell >> 16) as u16,
            soft: (cell >> 32) as u16,
            settles: (cell >> 48) as u16,
        }
    }

    pub const fn to_cell(self) -> u64 {
        self.deny as u64
            | (self.ask as u64) << 16
            | (self.soft as u64) << 32
            | (self.settles as u64) << 48
    }

    /// Withdraws the soft objections of `layers`.
    #[must_use]
    pub const fn settled_by(self, layers: Layers) -> Self {
        self.without(self.soft & layers)
    }

    /// Withdraws all objections of `layers`.
    #[must_use]
    pub const fn without(self, layers: Layers) -> Self {
        Self { deny: self.deny & !layers, ask: self.ask & !layers, ..self }
    }

    /// Withdraws the questions that a person's approval answers.
    #[must_use]
    pub const fn approved(self) -> Self {
        Self { ask: self.ask & !APPROVABLE, ..self }
    }

    /// The layers that don't allow.
    pub const fn objectors(self) -> Layers {
        self.deny | self.ask
    }

    /// The verdict, given the layers that aren't in audit mode, and the layers that caused it.
    pub const fn verdict(self, enforcing: Layers) -> (Verdict, Layers) {
        if self.deny & enforcing != 0 {
            (Verdict::Deny, self.deny & enforcing)
        } else if self.ask & enforcing != 0 {
            (Verdict::Ask, self.ask & enforcing)
        } else if self.objectors() != 0 {
            (Verdict::WouldDeny, self.objectors())
        } else {
            (Verdict::Allow, 0)
        }
    }
}

/// The layers whose questions a person may answer.
pub const APPROVABLE: Layers = !FLOOR;

/// Adds the floor to the enforcing policy layers: it holds unless all of them are in audit mode.
pub const fn with_floor(enforcing: Layers) -> Layers {
    if enforcing & !FLOOR == 0 { 0 } else { enforcing | FLOOR }
}

/// What still enforces during an `override`: the ceiling, and the floor with it.
pub const fn overridden(enforcing: Layers) -> Layers {
    with_floor(enforcing & CEILING)
}
