//! An unguarded socket that counts who reaches it.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::net::{self, RecvFlags, SocketFlags, SocketType};

use super::{Call, Pair, Probe, wait_until};
use crate::probe::address;

pub struct Server {
    /// As [`Call`] writes it, with the port that the kernel chose.
    pub address: String,
    socket: OwnedFd,
    kind: SocketType,
}

impl Server {
    pub fn stream(at: &str) -> Self {
        let server = Self::bind(at, SocketType::STREAM);
        net::listen(&server.socket, 128).unwrap();
        server
    }

    pub fn datagram(at: &str) -> Self {
        Self::bind(at, SocketType::DGRAM)
    }

    fn bind(at: &str, kind: SocketType) -> Self {
        let wanted = address(at).unwrap();
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(wanted.address_family(), kind, flags, None).unwrap();
        net::bind(&socket, &wanted).unwrap();
        if at.starts_with('/') {
            rustix::fs::chmod(at, 0o666.into()).unwrap();
        }
        let bound = SocketAddr::try_from(net::getsockname(&socket).unwrap());
        Self { address: bound.map_or_else(|_| at.into(), |bound| bound.to_string()), socket, kind }
    }

    pub fn port(&self) -> u16 {
        self.address.parse::<SocketAddr>().unwrap().port()
    }

    fn take_one(&self) -> bool {
        match self.kind {
            SocketType::STREAM => net::accept(&self.socket).is_ok(),
            _ => net::recv(&self.socket, &mut [0; 64], RecvFlags::empty()).is_ok(),
        }
    }

    /// Requires that the call succeeds, and that it alone has arrived.
    #[track_caller]
    pub fn is_reached(&self, probe: &mut Probe, call: Call) {
        probe.succeeds(&call);
        wait_until("the server to be reached", || self.take_one());
        assert!(!self.take_one(), "something arrived before {call:?}");
    }

    /// Requires that the call is denied and nothing arrives, though it works unguarded.
    #[track_caller]
    pub fn is_shielded(&self, pair: &mut Pair, call: Call) {
        pair.guarded.is_denied(&call);
        assert!(!self.take_one(), "{call:?} arrived");
        self.is_reached(&mut pair.unguarded, call);
    }
}
