//! The parts of agent-guard that speak DNS, HTTP and TLS. Each is a process without privileges,
//! which gets its sockets from the controller and asks it everything through a [`Channel`].
#![forbid(unsafe_code)]

pub mod dns;
mod listener;
pub mod metrics;
mod otlp;
pub mod page;
pub mod telegram;

use std::os::fd::OwnedFd;

use guard_protocol::rpc::Channel;
use guard_protocol::services::{Service, Started};

/// Serves until it fails. `socket` is a listener, or for the resolver the source of its assignments.
pub async fn run(service: Service, controller: Channel, socket: OwnedFd) -> anyhow::Result<()> {
    let result = match service {
        Service::Metrics => metrics::run(controller.clone(), socket.into()).await,
        Service::Otlp => otlp::run(controller.clone()).await,
        Service::Page => page::run(controller.clone(), socket.into()).await,
        Service::Resolver => {
            dns::run(controller.clone(), socket, "/etc/resolv.conf".into(), 53).await
        }
        Service::Telegram => telegram::run(controller.clone()).await,
    };
    match result {
        Err(error) => controller.call(Started { fault: Some(format!("{error:#}")) }).await,
        Ok(()) => Ok(()),
    }
}

async fn announce(controller: &Channel) -> anyhow::Result<()> {
    controller.call(Started { fault: None }).await
}
