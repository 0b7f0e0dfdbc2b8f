//! Policy text to rules to table. This crate does no I/O: it asks a [`System`] about the machine.
//!
//! | stage | type | depends on |
//! |---|---|---|
//! | [`load`] | [`Parsed`] | the policy's files |
//! | [`Parsed::resolve`] | [`Resolved`] | the user, the workspace and the symlinks of the moment |
//! | [`compile`] | the table's cells | a [`Stack`] of layers and the mounts |
//!
//! [`Resolved::decide`] gives the same verdicts as the table by plain matching, and names the rule.
//!
//! Each module uses only those above it.
#![forbid(unsafe_code)]

// Plain data and helpers.
mod context;
mod digest;
mod keys;
pub mod limits;
pub mod personal;
pub mod raw_paths;
mod secret;
pub mod text;
pub mod tools;

// Patterns, and what they are matched against.
mod error;
mod filesystem;
mod pattern;
mod presets;
mod quota;
mod spelling;
mod system;
mod target;

// The inputs: what a launch found, and the text of a file.
mod discovery;
mod source;

// A policy at each stage.
mod credentials;
mod document;
mod env;
mod parsed;
mod rules;
mod substitute;
mod validate;

// Loading and matching.
mod credential_text;
mod decide;
mod expand;
mod load;
mod sample;
mod stack;

// What people and runs add to a policy.
mod addition;
mod ceiling;
mod containers;
mod gateway;
mod lift;
mod recording;
mod review;
mod typed;

// What a launch may add, and what the person must hear.
mod boundary;
mod launch;
mod vetting;

// Resolving, and reports on the result.
mod listing;
mod notices;
mod resolve;
mod warnings;

// The table, and proposals from events.
mod compile;
pub mod learn;

#[cfg(test)]
mod tests;

pub use addition::Addition;
pub use boundary::Boundary;
pub use compile::compile;
pub use context::{CONTAINERS, Context};
pub use credentials::{Credential, SecretSource};
pub use decide::{Decision, HostRule};
pub use digest::digest;
pub use discovery::{Blocker, Discovery, Found, Replacement};
pub use env::EnvRules;
pub use error::Error;
pub use filesystem::{Filesystem, Mount, locate};
pub use keys::{Key, Process, Tier};
pub use lift::Lift;
pub use listing::ListedRule;
pub use load::{is_name, load, load_text};
pub use notices::SHELL_BUILTINS;
pub use parsed::Parsed;
pub use pattern::{
    HttpRequest, ListVariable, Origin, Push, Site, escape_path, escape_word, fixed_addresses,
    normalise_host, url_host,
};
pub use personal::{SHARED, STORES};
pub use presets::{preset_for_command, preset_names, preset_text};
pub use review::{Cursor, Reviewed};
pub use rules::{Resolved, RuleRef, Warning};
pub use secret::{find_tokens, is_named_secret, is_secret_argument, looks_secret, without_secret};
pub use source::SavedFile;
pub use stack::{Explanation, Floor, Grant, GrantTarget, LayerDecision, Stack};
pub use system::{EmptySystem, Entry, Symlinks, System};
pub use target::Target;
