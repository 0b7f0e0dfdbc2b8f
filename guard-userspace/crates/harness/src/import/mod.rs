//! Turns a harness's permission settings into a policy.
//!
//! Where a rule has no exact translation, the policy is stricter or the rule is listed as left
//! out. A grant is never rounded up.

mod claude;
mod codex;
mod draft;
mod openclaw;
mod pattern;

pub use claude::claude;
pub use codex::codex;
pub use draft::{Draft, Note};
pub use openclaw::openclaw;
