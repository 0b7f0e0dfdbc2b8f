//! The ask tier: pending requests, remembered answers and the ways to give them.
