//! An agent's gateway. The kernel sends it the connections that a host's name has admitted. It has
//! no privileges and keeps nothing: the broker says where each goes, and which secrets a request gets.
//!
//! | part | job |
//! |---|---|
//! | `connection`, `greeting` | one connection, from its first bytes to a tunnel or to HTTP |
//! | `session`, `refusal` | its requests, one by one |
//! | `inspect`, `git`, `graphql` | what a request does, in the policy's terms |
//! | `secrets`, `body` | placeholders to secrets, and back |
//! | `upstream`, `verify` | the way to the real server, and its certificate |
//! | [`authority`], [`trust`] | a run's CA, and the files by which tools trust it |
#![forbid(unsafe_code)]

pub mod authority;
mod body;
mod connection;
#[cfg(test)]
#[path = "../../seeded.rs"]
mod fuzz;
pub mod git;
pub mod graphql;
pub mod greeting;
mod inspect;
mod limits;
mod refusal;
mod secrets;
mod session;
#[cfg(test)]
mod tests;
pub mod trust;
mod upstream;
mod verify;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use guard_protocol::rpc::Channel;
use guard_services::dns::{Peers, receive};
use tokio::net::{TcpListener, UnixDatagram};
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::JoinSet;

/// What all of an agent's connections have in common.
struct Gateway {
    broker: Channel,
    peers: Peers,
    places: Semaphore,
    certificates: authority::Certificates,
    /// Made for the first server that is verified.
    tls: OnceCell<rustls::ClientConfig>,
}

async fn listen(gateway: Arc<Gateway>, listener: TcpListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(connection::serve(gateway.clone(), stream))),
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Serves until it fails. `assignments` has its listeners.
pub async fn run(broker: Channel, assignments: OwnedFd) -> anyhow::Result<()> {
    let assignments = std::os::unix::net::UnixDatagram::from(assignments);
    assignments.set_nonblocking(true)?;
    let (_, listeners) = receive(&UnixDatagram::from_std(assignments)?)?;
    let gateway = Arc::new(Gateway {
        broker,
        peers: Peers::open()?,
        places: Semaphore::new(limits::CONNECTIONS),
        certificates: Default::default(),
        tls: OnceCell::new(),
    });
    let mut tasks = JoinSet::new();
    for listener in listeners {
        tasks.spawn(listen(gateway.clone(), TcpListener::from_std(listener.into())?));
    }
    Ok(tasks.join_next().await.unwrap_or(Ok(()))?)
}
