//! Finds the socket at the other end of a loopback flow, through sock_diag(7).

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::lock;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const LOOPBACK_INTERFACE: u32 = 1;
/// `struct nlmsghdr` and `struct inet_diag_req_v2`.
const REQUEST_BYTES: u32 = 16 + 56;
/// Where a reply has `inet_diag_msg.id.idiag_cookie`.
const COOKIE_AT: usize = 16 + 4 + 40;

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
        let socket = lock(&self.0);
        net::send(&*socket, &request(flow), SendFlags::empty())?;
        // The kernel has answered by the time that the request is sent.
        let mut reply = [0; 1024];
        let (length, _) = net::recv(&*socket, &mut reply, RecvFlags::empty())?;
        let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|index| reply[at + index]));
        if reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() || length < COOKIE_AT + 8 {
            return Err(io::Error::from_raw_os_error(word(16).cast_signed().wrapping_neg()));
        }
        Ok(u64::from(word(COOKIE_AT)) | u64::from(word(COOKIE_AT + 4)) << 32)
    }
}

fn request(Flow { tcp, client, server }: Flow) -> Vec<u8> {
    let family = if client.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let protocol = if tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP };
    // For UDP alone, the kernel takes the two ends in the order of a packet on its way in.
    let (source, destination) = if tcp { (client, server) } else { (server, client) };
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(address) => [&address.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let (sequence_and_port, any_state, any_cookie) = ([0; 8], [0xff; 4], [0xff; 8]);
    [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &sequence_and_port,
        &[family as u8, protocol as u8, 0, 0],
        &any_state,
        &source.port().to_be_bytes(),
        &destination.port().to_be_bytes(),
        &octets(source),
        &octets(destination),
        &LOOPBACK_INTERFACE.to_ne_bytes(),
        &any_cookie,
    ]
    .concat()
}
