//! Agent harnesses: imported policies, presets, hooks, and the real programs.

mod hooks;
mod imports;
pub mod model;
pub mod real;
mod real_work;
