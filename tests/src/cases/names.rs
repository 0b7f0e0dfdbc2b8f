//! Network rules by host name.
