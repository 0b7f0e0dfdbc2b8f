//! The two sockets: control.sock for people, agent.sock for guarded processes.

mod client;
mod connection;
pub mod protocol;
mod server;

pub use self::client::{Client, Refused};
use self::protocol::{AgentRequest, Request};
pub use self::server::{Door, Server};
use crate::events::Event;
use crate::policy::{Filesystem, Stack};

/// Inside a guard: the recent denials of the caller's scope and those below it, oldest first.
pub fn own_denials() -> anyhow::Result<Vec<Event>> {
    Client::connect_as_agent()?.call(&AgentRequest::Denials)
}

/// What a running agent's table was compiled from.
pub fn agent_stack(id: &str) -> anyhow::Result<(Stack, Vec<Filesystem>)> {
    Client::connect()?.call(&Request::Stack { id: id.to_owned() })
}

pub fn approvals(call: crate::approvals::Call) -> anyhow::Result<serde_json::Value> {
    Client::connect()?.call(&Request::Approvals(call))
}
