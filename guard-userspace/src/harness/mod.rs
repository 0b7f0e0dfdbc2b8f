//! The formats of agent harnesses: their hooks, settings and audits.
