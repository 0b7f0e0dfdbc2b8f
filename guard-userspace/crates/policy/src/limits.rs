//! The limits of the policy language. Those of the table are in `guard_common::limits`.

/// Bytes in one policy file.
pub const MAX_FILE_BYTES: usize = 2 << 20;
/// Files that one policy may load through `extends` and `[subagents]`.
pub const MAX_FILES: usize = 256;
/// Bytes in one pattern.
pub const MAX_PATTERN_BYTES: usize = 4096;
/// Patterns that the braces of one pattern may stand for.
pub const MAX_ALTERNATIVES: usize = 1024;
/// Patterns in one policy and its subagent types, after braces and symlinks are expanded.
pub const MAX_PATTERNS: usize = 100_000;
/// Bytes of those patterns together.
pub const MAX_EXPANDED_BYTES: usize = 4 << 20;
/// Bytes in the name of a policy or of a subagent type.
pub const MAX_NAME_BYTES: usize = 64;
/// States of the automaton, at any stage of its construction.
pub const MAX_STATES: usize = 1 << 20;
