//! The kernel's verdicts against those of `explain`.
