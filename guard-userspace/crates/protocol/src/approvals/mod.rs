//! The ask tier's settings, limits and messages.

mod answer;
mod config;
pub mod limits;
mod listing;
#[cfg(test)]
mod tests;

pub use self::answer::{Answer, Call, Outcome};
pub use self::config::{Config, Telegram};
pub use self::listing::{Approved, Listing, Pending, Summary};
