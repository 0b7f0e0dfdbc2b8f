//! What agent-guard's processes say to each other and to people: requests, events and settings,
//! and the client of the controller's sockets.
#![forbid(unsafe_code)]

pub mod approvals;
mod call;
pub mod calls;
mod client;
pub mod config;
pub mod dns_limits;
pub mod events;
#[cfg(test)]
#[path = "../../seeded.rs"]
mod fuzz;
pub mod gateway;
pub mod jobs;
pub mod journal;
pub mod otlp;
pub mod requests;
pub mod require;
pub mod review;
pub mod rpc;
pub mod services;

pub use guard_sys::paths;

pub use self::call::{Call, Encoded, Refused};
pub use self::client::Client;

/// Inside a guard: the recent denials of the caller's scope and those below it, oldest first.
pub fn own_denials() -> anyhow::Result<Vec<events::Event>> {
    Client::connect_as_agent()?.call(calls::Denials)
}

/// Inside a guard: adds a step to the caller's run, and returns its number.
pub fn take_step(label: &str) -> anyhow::Result<usize> {
    let label = label.chars().take(requests::MAX_LABEL_CHARS).collect();
    Client::connect_as_agent()?.call(calls::Step { label })
}

/// Makes one call on control.sock.
pub fn ask<C: Call<Request = calls::Request>>(call: C) -> anyhow::Result<C::Reply> {
    Client::connect()?.call(call)
}
