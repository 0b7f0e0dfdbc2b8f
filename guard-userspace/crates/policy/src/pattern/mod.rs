//! The patterns of rules: their syntax, and what each one matches.

mod braces;
mod matcher;
mod network;
mod path;
mod pieces;
mod respell;
mod url;
mod variables;
mod web;
mod words;

pub use braces::expand as expand_braces;
pub use matcher::Matcher;
pub use network::{Addresses, Ports, address_key, normalise_host};
pub use path::{End, Name, PathGlob, escape_path, names_of};
pub use pieces::{ByteSet, Piece};
pub use respell::{ambiguous_names, windows_aliases};
pub use url::{HttpRequest, Origin, Push, fixed_addresses, url_host};
pub use variables::{ListVariable, Variables};
pub use web::Site;
pub use words::{Words, escape_word};
