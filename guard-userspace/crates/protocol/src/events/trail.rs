//! Entries of the trail: events that tell what became of an agent or a request.

use guard_common::verdict::{Op, Verdict};

use super::Event;
use crate::approvals::Answer;

/// The `verdict` of an entry. None is a denial's, so no query for denials finds one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Milestone {
    Started,
    Ended,
    Approved,
    ApprovedOnce,
    Refused,
    Revoked,
}

impl Milestone {
    pub fn name(self) -> &'static str {
        match self {
            Self::Started => "started",
            Self::Ended => "ended",
            Self::Approved => "approved",
            Self::ApprovedOnce => "approved_once",
            Self::Refused => "refused",
            Self::Revoked => "revoked",
        }
    }

    /// An entry of this moment. It counts no operation.
    pub fn event(self, op: &str) -> Event {
        let (verdict, op) = (self.name().to_owned(), op.to_owned());
        Event { verdict, op, count: 0, ..Event::now(Op::Floor, Verdict::Allow) }
    }
}

impl From<Answer> for Milestone {
    fn from(answer: Answer) -> Self {
        match answer {
            Answer::Allow | Answer::For(_) => Self::Approved,
            Answer::Once => Self::ApprovedOnce,
            Answer::Deny => Self::Refused,
            Answer::Revoke => Self::Revoked,
        }
    }
}
