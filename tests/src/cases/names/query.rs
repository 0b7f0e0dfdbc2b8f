//! A bare DNS client, for the ways of asking that no C library offers on demand.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};

tool!(dns_query);

/// `dns_query TRANSPORT SERVER NAME`
fn dns_query(args: &[String]) -> anyhow::Result<()> {
    println!("{}", ask(&args[0], &args[1], &args[2])?);
    Ok(())
}

pub fn message(name: &str) -> Vec<u8> {
    let mut bytes = vec![0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.') {
        bytes.push(label.len() as u8);
        bytes.extend(label.bytes());
    }
    bytes.extend([0, 0, 1, 0, 1]);
    bytes
}

/// Asks for A records by `udp`, `connected-udp` or `tcp`. Gives `CODE RECORDS from PEER`.
pub fn ask(transport: &str, server: &str, name: &str) -> io::Result<String> {
    let server: SocketAddr = server.parse().map_err(io::Error::other)?;
    let (query, mut reply) = (message(name), [0; 512]);
    let peer = if transport == "tcp" {
        let mut stream = TcpStream::connect(server)?;
        stream.write_all(&[&[0, query.len() as u8], &query[..]].concat())?;
        stream.read_exact(&mut reply[..2])?;
        stream.read_exact(&mut reply[..12])?;
        stream.peer_addr()?
    } else {
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        if transport == "udp" {
            socket.send_to(&query, server)?;
        } else {
            socket.connect(server)?;
            socket.send(&query)?;
        }
        socket.recv_from(&mut reply)?.1
    };
    Ok(format!("{} {} from {peer}", reply[3] & 0xf, reply[7]))
}
