//! Agent harnesses: imported policies, presets, hooks, and the real programs.

mod hooks;
mod imports;
mod model;
mod real;
mod real_work;
