//! The sockets of a scope's resolver or an agent's gateway, on one port of 127.0.0.1 and ::1.
//!
//! The controller binds them and never reads them. While their server restarts, clients queue, and
//! no other user can take the port.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use guard_protocol::services::Assignment;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

/// How often to try for a port that is free for all four sockets.
const BIND_ATTEMPTS: usize = 32;

pub struct Sockets {
    pub port: u16,
    /// For each address, one for UDP if that is wanted, and then one for TCP.
    pub all: Vec<OwnedFd>,
}

fn lacks_ipv6(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT))
}

impl Sockets {
    /// Takes `preferred` if that is free and not 0, and else any port.
    pub fn bind(preferred: u16, has_udp: bool) -> io::Result<Self> {
        (1..BIND_ATTEMPTS).fold(Self::at(preferred, has_udp), |bound, _| match bound {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Self::at(0, has_udp),
            settled => settled,
        })
    }

    fn at(port: u16, has_udp: bool) -> io::Result<Self> {
        let mut sockets = Self { port, all: Vec::new() };
        for address in [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)] {
            let tcp = match TcpListener::bind((address, sockets.port)) {
                Err(error) if address.is_ipv6() && lacks_ipv6(&error) => break,
                bound => bound?,
            };
            sockets.port = tcp.local_addr()?.port();
            if has_udp {
                let udp = UdpSocket::bind((address, sockets.port))?;
                udp.set_nonblocking(true)?;
                sockets.all.push(udp.into());
            }
            // Package managers open hundreds of connections at once.
            rustix::net::listen(&tcp, 1024)?;
            tcp.set_nonblocking(true)?;
            sockets.all.push(tcp.into());
        }
        Ok(sockets)
    }
}

pub async fn assign(
    server: &UnixDatagram,
    what: Assignment,
    sockets: &[OwnedFd],
) -> io::Result<()> {
    let (text, sockets) =
        (serde_json::to_vec(&what)?, Vec::from_iter(sockets.iter().map(AsFd::as_fd)));
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&sockets));
        Ok(sendmsg(server, &[IoSlice::new(&text)], &mut control, SendFlags::NOSIGNAL)?)
    };
    server.async_io(Interest::WRITABLE, send).await.map(drop)
}
