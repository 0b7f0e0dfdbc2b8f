//! Sockets and messages.

use guard_common::maps::Endpoint;

use super::{follow, load, offset, read};

pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;
pub const IPPROTO_TCP: u16 = 6;
pub const IPPROTO_UDP: u16 = 17;
pub const IPPROTO_MPTCP: u16 = 262;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Sock(pub u64);

impl Sock {
    /// The `struct sock` of a `struct socket`.
    #[inline(always)]
    pub fn of_socket(socket: u64) -> Option<Self> {
        follow(socket + offset!(socket_sock)).map(Self)
    }

    #[inline(always)]
    pub fn family(self) -> Option<u16> {
        read(self.0 + offset!(sock_family))
    }

    #[inline(always)]
    pub fn protocol(self) -> Option<u16> {
        read(self.0 + offset!(sock_protocol))
    }

    /// Its `struct net`.
    #[inline(always)]
    pub fn network(self) -> Option<u64> {
        follow(self.0 + offset!(sock_net))
    }

    /// The cgroup in which the socket was made.
    #[inline(always)]
    pub fn cgroup(self) -> Option<u64> {
        follow(self.0 + offset!(sock_cgroup))
    }

    #[inline(always)]
    pub fn local(self) -> Option<Endpoint> {
        let port = read::<u16>(self.0 + offset!(sock_port))?.to_be();
        match self.family()? {
            AF_INET => Some(Endpoint::v4(read(self.0 + offset!(sock_address4))?, port)),
            AF_INET6 => Some(Endpoint::v6(read(self.0 + offset!(sock_address6))?, port)),
            _ => None,
        }
    }
}

/// A `struct msghdr`, with its name already copied into the kernel.
#[derive(Clone, Copy)]
pub struct Message(pub u64);

impl Message {
    #[inline(always)]
    pub fn load_has_name(self) -> bool {
        load::<u64>(self.0 + offset!(msghdr_name)) != 0
    }

    #[inline(always)]
    pub fn flags(self) -> Option<u32> {
        read(self.0 + offset!(msghdr_flags))
    }

    /// The address of the `sockaddr`, and its length.
    #[inline(always)]
    pub fn name(self) -> Option<(u64, u32)> {
        Some((follow(self.0 + offset!(msghdr_name))?, read(self.0 + offset!(msghdr_name_length))?))
    }
}
