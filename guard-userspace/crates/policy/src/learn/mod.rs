//! Judges recorded events by a policy: to compare the two, or to propose what the policy lacks.

mod compare;
mod generalise;
mod history;
mod propose;
#[cfg(test)]
mod tests;

pub use compare::{Change, Comparison, compare};
pub use history::{Attempt, History};
pub use propose::{Proposal, propose};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't read {file}: {source}")]
    Read { file: String, source: std::io::Error },
    #[error("{file}:{line}: {problem}")]
    Line { file: String, line: usize, problem: String },
    #[error(transparent)]
    Policy(#[from] crate::Error),
}
