//! Real agent harnesses.
