//! The tables and the keys of a policy file.

use guard_common::verdict::{Op, Verdict};
use serde::{Deserialize, Serialize};

/// A table of rules, or a default. The order is that of strictness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    Allow,
    Ask,
    Deny,
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Allow, Self::Ask, Self::Deny];

    pub const fn verdict(self) -> Verdict {
        match self {
            Self::Allow => Verdict::Allow,
            Self::Ask => Verdict::Ask,
            Self::Deny => Verdict::Deny,
        }
    }

    pub const fn name(self) -> &'static str {
        self.verdict().name()
    }
}

/// What a list of rules is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Key {
    Read,
    Write,
    Delete,
    Exec,
    Connect,
    Command,
    Listen,
    Request,
    Push,
}

impl Key {
    pub const ALL: [Self; 9] = [
        Self::Read,
        Self::Write,
        Self::Delete,
        Self::Exec,
        Self::Connect,
        Self::Command,
        Self::Listen,
        Self::Request,
        Self::Push,
    ];
    pub const WITH_DEFAULT: [Self; 5] =
        [Self::Read, Self::Write, Self::Delete, Self::Exec, Self::Connect];

    pub const fn op(self) -> Op {
        match self {
            Self::Read => Op::Read,
            Self::Write => Op::Write,
            Self::Delete => Op::Delete,
            Self::Exec => Op::Exec,
            Self::Connect => Op::Connect,
            Self::Command => Op::Command,
            Self::Listen => Op::Listen,
            Self::Request => Op::Request,
            Self::Push => Op::Push,
        }
    }

    /// Whether its patterns are paths.
    pub const fn is_for_files(self) -> bool {
        matches!(self, Self::Read | Self::Write | Self::Delete | Self::Exec)
    }

    /// Whether the gateway judges it, and not the kernel.
    pub const fn is_for_gateway(self) -> bool {
        matches!(self, Self::Request | Self::Push)
    }

    pub const fn name(self) -> &'static str {
        self.op().name()
    }

    pub fn of(op: Op) -> Option<Self> {
        Self::ALL.into_iter().find(|key| key.op() == op)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|key| key.name() == name)
    }
}

/// What a list does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    /// What its tier says, for every process.
    #[default]
    Rule,
    /// A list of `[private]` is two: an allow list for the agent, and a deny list for its children.
    Private,
    /// `private.program`.
    Program,
    Quiet,
    /// `[record]`. Its patterns reach as far as those of a deny list.
    Record,
    /// `[review]`. The same goes for its patterns.
    Review,
    /// An ask list that grants nothing: it asks only where the policy would allow.
    Caution,
}

impl Role {
    pub fn is_rule(&self) -> bool {
        *self == Self::Rule
    }
}

/// The kinds of process that `[private]` tells apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Process {
    /// The launched process, and those of its forks that have run no other program.
    #[default]
    Agent,
    Child,
}

impl Process {
    pub const ALL: [Self; 2] = [Self::Agent, Self::Child];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Agent => "agent",
            Self::Child => "child",
        }
    }
}
