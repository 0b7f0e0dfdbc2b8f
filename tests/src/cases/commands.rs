//! Command rules.
