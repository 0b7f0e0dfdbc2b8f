//! Guest network cards. Each ends at a port on the host's loopback interface.

use std::net::{TcpListener, UdpSocket};

use anyhow::Result;

#[derive(Clone, Copy)]
pub enum Nic {
    /// Forwards a port of the host's 127.0.0.1 to the guest's port 22, and lets nothing out.
    Ssh { host_port: u16 },
    /// One end of a cable between two guests. This end's address is 192.0.2.`number`.
    Cable { number: u8, port: u16, peer_port: u16 },
}

impl Nic {
    /// A card for ssh, and the host's port for it.
    pub fn ssh() -> Result<(Self, u16)> {
        let host_port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        Ok((Self::Ssh { host_port }, host_port))
    }

    /// The ends of a cable: 192.0.2.1 and 192.0.2.2.
    pub fn cable() -> Result<[Self; 2]> {
        let sockets = [UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?];
        let (one, two) = (sockets[0].local_addr()?.port(), sockets[1].local_addr()?.port());
        Ok([
            Self::Cable { number: 1, port: one, peer_port: two },
            Self::Cable { number: 2, port: two, peer_port: one },
        ])
    }

    pub(super) fn qemu_args(self, index: usize) -> [String; 4] {
        let (backend, number) = match self {
            Self::Ssh { host_port } => {
                (format!("user,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{host_port}-:22"), 0)
            }
            Self::Cable { number, port, peer_port } => {
                (format!("socket,udp=127.0.0.1:{peer_port},localaddr=127.0.0.1:{port}"), number)
            }
        };
        let mac = format!("52:54:00:00:{index:02x}:{number:02x}");
        let device = format!("virtio-net-pci,netdev=net{index},mac={mac},romfile=");
        ["-netdev".into(), format!("{backend},id=net{index}"), "-device".into(), device]
    }

    fn address(self) -> String {
        match self {
            // Where QEMU's user networking expects its guest.
            Self::Ssh { .. } => "10.0.2.15/24".into(),
            Self::Cable { number, .. } => format!("192.0.2.{number}/24"),
        }
    }
}

/// The script that configures the cards inside the guest.
pub(super) fn guest_script(nics: &[Nic]) -> String {
    let mut script = String::from("#!/bin/sh -e\n");
    for (index, nic) in nics.iter().enumerate() {
        let address = nic.address();
        // Later kernels have virtio_pci built in, and their modules don't say so.
        script += "modprobe -q virtio_pci || true\n";
        script += &format!(
            "modprobe virtio_net\nip address add {address} dev eth{index}\nip link set eth{index} up\n"
        );
    }
    script
}
