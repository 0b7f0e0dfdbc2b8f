//! The resolver. A scope's DNS comes here; the controller judges each name, and admits its
//! addresses in the kernel before the client hears of them.
//!
//! | part | job |
//! |---|---|
//! | `server`, `peer`, `wire` | a scope's sockets, who is asking, and the messages |
//! | `upstream`, `resolv_conf` | the machine's own name servers |
//! | `lookup` | one question, from the controller's verdict to the reply |

mod lookup;
mod peer;
mod resolv_conf;
pub mod server;
#[cfg(test)]
mod tests;
mod upstream;
pub mod wire;

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use guard_protocol::rpc::Channel;
use guard_protocol::services::Assignment;
use guard_sys::watched::Watched;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

use self::lookup::{Lookups, Shared};
pub use self::peer::{Flow, Peers};
use self::resolv_conf::ResolvConf;
use self::server::{Budget, Server};
use self::upstream::Upstream;

/// The next datagram from the broker, and its sockets.
pub fn receive(socket: &UnixDatagram) -> io::Result<(Assignment, Vec<OwnedFd>)> {
    let (mut text, mut space) =
        ([0; 256], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        recvmsg(socket, &mut [IoSliceMut::new(&mut text)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut sockets = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            sockets.extend(descriptors);
        }
    }
    Ok((serde_json::from_slice(&text[..received.bytes])?, sockets))
}

/// `server_port` is that of the name servers in `resolv_conf`, which has no syntax for one.
pub async fn run(
    controller: Channel,
    assignments: OwnedFd,
    resolv_conf: PathBuf,
    server_port: u16,
) -> anyhow::Result<()> {
    let assignments = std::os::unix::net::UnixDatagram::from(assignments);
    assignments.set_nonblocking(true)?;
    let assignments = UnixDatagram::from_std(assignments)?;
    let peers = Peers::open().context(
        "host name rules need a loopback interface and the modules tcp_diag and udp_diag",
    )?;
    let resolv_conf = Watched::new(resolv_conf, move |text| ResolvConf::parse(text, server_port));
    crate::announce(&controller).await?;
    let shared = Arc::new(Shared { controller, peers, resolv_conf, upstream: Upstream::default() });

    // By scope, each with its agent and that agent's budget.
    let mut servers: HashMap<u32, (u32, Budget, Server)> = HashMap::new();
    loop {
        match assignments.async_io(Interest::READABLE, || receive(&assignments)).await? {
            (Assignment::Serve { scope, agent }, sockets) => {
                let kin = servers.values().find(|(other, ..)| *other == agent);
                let budget = kin.map(|(_, budget, _)| budget.clone()).unwrap_or_default();
                let server =
                    Server::start(sockets, Lookups { shared: shared.clone(), scope }, &budget)?;
                servers.insert(scope, (agent, budget, server));
            }
            (Assignment::Stop { scope }, _) => drop(servers.remove(&scope)),
        }
    }
}
