//! Runs on real directories. The journal, which the kernel would give, is made by comparing trees.

mod crashes;
pub mod faults;
mod random;
mod scenarios;
mod storage;
mod world;
