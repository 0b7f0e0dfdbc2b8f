//! Host name rules: the resolver that guarded scopes talk to.
