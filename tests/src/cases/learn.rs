//! From audit events to a policy.
