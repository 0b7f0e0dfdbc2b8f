//! Turns audit events into a policy.
