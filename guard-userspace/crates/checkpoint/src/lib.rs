//! Checkpoints, `changes` and `undo`. All of it runs as the user.
//!
//! A run has two [snapshots](snapshot), from before and after. They say what changed, and the run's
//! journal, which comes from the kernel, says who changed it. An undo is stored as a run too.
//!
//! An agent has written what is read here, and another may still be at work. So nothing follows a
//! symlink, and nothing is run.
#![forbid(unsafe_code)]

mod apply;
mod authors;
mod diff;
mod disk;
mod history;
mod ignore;
mod later;
mod plan;
mod progress;
mod prune;
mod review;
mod roots;
mod rows;
mod run;
mod save;
mod scan;
mod snapshot;
mod store;
#[cfg(test)]
mod tests;

pub use self::later::TEXT as RUN_LATER;
pub use self::plan::{Left, Plan, Selection};
pub use self::review::Review;
pub use self::roots::Roots;
pub use self::run::{Run, new_id};
pub use self::store::Store;
