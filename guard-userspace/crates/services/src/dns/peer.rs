//! Finds the socket at the other end of a loopback flow, through sock_diag(7).

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP, SockDiagMessage};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const LOOPBACK_INTERFACE: u32 = 1;

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub tcp: bool,
    pub client: SocketAddr,
    pub server: SocketAddr,
}

pub struct Peers(Mutex<OwnedFd>);

impl Peers {
    /// Fails on a kernel that can't tell, which otherwise looks just like a closed socket.
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let protocol = Some(netlink::SOCK_DIAG);
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        let peers = Self(Mutex::new(socket));

        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let server = listener.local_addr()?;
        let (stream, datagrams) = (TcpStream::connect(server)?, UdpSocket::bind((server.ip(), 0))?);
        peers.cookie(Flow { tcp: true, client: stream.local_addr()?, server })?;
        peers.cookie(Flow { tcp: false, client: datagrams.local_addr()?, server })?;
        Ok(peers)
    }

    /// The kernel's cookie of the client's socket, which is never used for another.
    pub fn cookie(&self, flow: Flow) -> io::Result<u64> {
        let socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        net::send(&*socket, &request(flow), SendFlags::empty())?;
        // The kernel has answered by the time that the request is sent.
        let mut reply = [0; 1024];
        let (length, _) = net::recv(&*socket, &mut reply, RecvFlags::empty())?;
        match NetlinkMessage::deserialize(&reply[..length]).map_err(io::Error::other)?.payload {
            NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) => {
                Ok(u64::from_le_bytes(found.header.socket_id.cookie))
            }
            NetlinkPayload::Error(error) => Err(error.to_io()),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

fn request(Flow { tcp, client, server }: Flow) -> Vec<u8> {
    // For UDP alone, the kernel takes the two ends in the order of a packet on its way in.
    let (source, destination) = if tcp { (client, server) } else { (server, client) };
    let request = InetRequest {
        family: if client.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: if tcp { IPPROTO_TCP } else { IPPROTO_UDP },
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id: SocketId {
            source_port: source.port(),
            destination_port: destination.port(),
            source_address: source.ip(),
            destination_address: destination.ip(),
            interface_id: LOOPBACK_INTERFACE,
            // This stands for any cookie.
            cookie: [0xff; 8],
        },
    };
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    message.header.flags = NLM_F_REQUEST;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}
