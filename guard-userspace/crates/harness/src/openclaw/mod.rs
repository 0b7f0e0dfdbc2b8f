//! OpenClaw's configuration: what it means, and where its shell gets round it.

mod approvals;
pub mod audit;
mod config;
mod include;
mod interpreters;
mod scope;
mod tools;

pub use approvals::{AllowlistEntry, Approvals};
pub use config::{Ask, Config, ExecHost, SandboxMode, Security, WorkspaceAccess};
pub use scope::Scope;
pub use tools::{Session, Toolset, WRITE_TOOLS};
