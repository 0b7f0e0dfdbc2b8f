//! Looks at the machine on behalf of `guard-policy`, which does no I/O of its own.

mod context;
mod deadline;
mod exposed;
mod personal;
mod recent;
mod system;
#[cfg(test)]
mod tests;

pub use context::{caller_context, find_context};
pub use deadline::{has_given_up, last_path, looking_at, within};
pub use exposed::{Exposed, record_name};
pub use personal::{Files, Personal};
pub use recent::Recent;
pub use system::{OsSystem, absolute_spec, load_with, real_path};
