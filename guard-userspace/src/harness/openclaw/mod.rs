//! OpenClaw's configuration: what it means, and where its shell gets round it.

mod approvals;
pub mod audit;
mod config;
mod include;
mod interpreters;
mod tools;

pub use approvals::{AllowlistEntry, Approvals};
pub use config::{Ask, Config, ExecHost, SandboxMode, Scope, Security, WorkspaceAccess};
pub use tools::{Session, Toolset, WRITE_TOOLS};
