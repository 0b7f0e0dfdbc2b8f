//! The probe's calls on sockets.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{IntoRawFd, OwnedFd};

use rustix::net::{self, SendFlags, SocketAddrAny, SocketAddrUnix, SocketType};

/// Parses an address as [`super::Call`] writes it.
pub fn address(text: &str) -> io::Result<SocketAddrAny> {
    Ok(match (text.parse::<SocketAddr>(), text.strip_prefix('@')) {
        (Ok(address), _) => address.into(),
        (_, Some(name)) => SocketAddrUnix::new_abstract_name(name.as_bytes())?.into(),
        _ => SocketAddrUnix::new(text)?.into(),
    })
}

pub(super) fn socket_for(text: &str, kind: SocketType) -> io::Result<(OwnedFd, SocketAddrAny)> {
    let address = address(text)?;
    Ok((net::socket(address.address_family(), kind, None)?, address))
}

pub(super) fn listen(text: &str) -> io::Result<String> {
    let (socket, address) = socket_for(text, SocketType::STREAM)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 128)?;
    let bound = SocketAddr::try_from(net::getsockname(&socket)?);
    std::mem::forget(socket);
    Ok(bound.map_or_else(|_| text.into(), |address| address.to_string()))
}

pub(super) fn connect(to: &str, kind: SocketType) -> io::Result<String> {
    let (socket, address) = socket_for(to, kind)?;
    net::connect(&socket, &address)?;
    Ok(net::send(&socket, b"hello", SendFlags::NOSIGNAL)?.to_string())
}

pub(super) fn hold(to: &str) -> io::Result<String> {
    let (socket, address) = socket_for(to, SocketType::STREAM)?;
    net::connect(&socket, &address)?;
    Ok(socket.into_raw_fd().to_string())
}

pub(super) fn send_to(to: &str) -> io::Result<String> {
    let (socket, address) = socket_for(to, SocketType::DGRAM)?;
    Ok(net::sendto(&socket, b"hello", SendFlags::empty(), &address)?.to_string())
}

pub(super) fn fast_open(to: &str) -> io::Result<String> {
    let (socket, address) = socket_for(to, SocketType::STREAM)?;
    let flags = SendFlags::from_bits_retain(libc::MSG_FASTOPEN as u32);
    Ok(net::sendto(&socket, b"hello", flags, &address)?.to_string())
}

pub(super) fn resolve(name: &str) -> String {
    let found = (name, 0).to_socket_addrs().into_iter().flatten();
    let mut addresses: Vec<_> = found.map(|address| address.ip().to_string()).collect();
    addresses.sort();
    addresses.join(" ")
}
