//! Sockets.

use guard_common::maps::Endpoint;
use guard_common::report::Reason;
use guard_common::verdict::Op;

use super::{guarded, hook};
use crate::address::{Connection, judge_unix};
use crate::containers::is_own_network;
use crate::kernel::{
    AF_INET, AF_INET6, IPPROTO_MPTCP, IPPROTO_TCP, IPPROTO_UDP, Message, Sock, Task, offset, read,
};
use crate::listeners::{self, is_listening};
use crate::request::{AccessRequest, Outcome};
use crate::scope::{Membership, ScopeRef};

const AF_UNSPEC: u16 = 0;
const AF_UNIX: u16 = 1;
const AF_NETLINK: u16 = 16;
const AF_PACKET: u16 = 17;
const SOCK_STREAM: u16 = 1;
const SOCK_DGRAM: u16 = 2;
const EINVAL: Outcome = Outcome(-22);

/// Reads a `sockaddr`. It is `None` if it is too short or of another family.
#[inline(always)]
fn endpoint(family: u16, address: u64, length: u32) -> Option<Endpoint> {
    match family {
        AF_INET if length >= 16 => Some(Endpoint::v4(read(address + 4)?, read(address + 2)?)),
        AF_INET6 if length >= 24 => Some(Endpoint::v6(read(address + 8)?, read(address + 2)?)),
        _ => None,
    }
}

/// Judges the address of a connect or, if `sending`, of a send.
#[inline(always)]
fn reach(
    scope: ScopeRef,
    socket: u64,
    address: u64,
    length: u32,
    sending: bool,
) -> Option<Outcome> {
    let sock = Sock::of_socket(socket)?;
    let own = sock.family()?;
    if !matches!(own, AF_INET | AF_INET6) {
        // Unix peers are judged once they are found, and other families when the socket is made.
        return Some(Outcome::ALLOW);
    }
    if is_own_network(scope, || sock.network()) {
        return Some(Outcome::ALLOW);
    }
    if length < 2 {
        return Some(EINVAL);
    }
    let family = match read::<u16>(address)? {
        // A send over IPv4 takes this for AF_INET. Otherwise it means "no address".
        AF_UNSPEC if sending && own == AF_INET => AF_INET,
        AF_UNSPEC => return Some(Outcome::ALLOW),
        family => family,
    };
    let Some(endpoint) = endpoint(family, address, length) else { return Some(EINVAL) };
    Some(Connection::new(scope, sock, endpoint, sending).judge())
}

hook! {
    fn socket_create(arguments) {
        const ICMP: u16 = 1;
        const ICMPV6: u16 = 58;
        const NETLINK_ROUTE: u16 = 0;
        const NETLINK_SOCK_DIAG: u16 = 4;
        const NETLINK_AUDIT: u16 = 9;
        const NETLINK_KOBJECT_UEVENT: u16 = 15;
        guarded(|scope| {
            let (family, kind) = (arguments.get(0) as u16, arguments.get(1) as u16);
            let (protocol, by_kernel) = (arguments.get(2) as u16, arguments.get(3) as u32 != 0);
            let judged = match (family, kind) {
                (AF_UNIX, _) => true,
                (AF_NETLINK, _) => matches!(protocol, NETLINK_ROUTE | NETLINK_SOCK_DIAG),
                (AF_INET | AF_INET6, SOCK_STREAM) => matches!(protocol, 0 | IPPROTO_TCP | IPPROTO_MPTCP),
                (AF_INET | AF_INET6, SOCK_DGRAM) => matches!(protocol, 0 | IPPROTO_UDP | ICMP | ICMPV6),
                _ => false,
            };
            // Other families, such as vsock, reach beyond their namespace.
            let is_confined = || {
                matches!(family, AF_INET | AF_INET6 | AF_NETLINK | AF_PACKET)
                    && is_own_network(scope, || Task::current().network())
            };
            if judged || by_kernel || is_confined() {
                return Some(Outcome::ALLOW);
            }
            let mut request = AccessRequest::new(scope, scope.binding(), Op::Connect, Reason::Family);
            request.detail = u32::from(family) << 16 | u32::from(kind);
            // libaudit, and so PAM and shadow's tools, carry on only if the kernel lacks auditing.
            const EPROTONOSUPPORT: Outcome = Outcome(-93);
            let audit = family == AF_NETLINK && protocol == NETLINK_AUDIT;
            // libudev listens for new devices, and does without.
            let mut request = request.quiet_if(family == AF_NETLINK && protocol == NETLINK_KOBJECT_UEVENT);
            Some(request.decide().as_error(if audit { EPROTONOSUPPORT } else { Outcome::EACCES }))
        })
    }
}

hook! {
    fn socket_connect(arguments) {
        guarded(|scope| {
            reach(scope, arguments.get(0), arguments.get(1), arguments.get(2) as u32, false)
        })
    }
}

hook! {
    fn socket_sendmsg(arguments) {
        const MSG_FASTOPEN: u32 = 0x2000_0000;
        let message = Message(arguments.get(1));
        // A send on a connected socket names nobody, and costs no more than this.
        if !message.load_has_name() {
            Outcome::ALLOW
        } else {
            guarded(|scope| {
                let socket = arguments.get(0);
                let stream = read::<u16>(socket + offset!(socket_type))? == SOCK_STREAM;
                if stream && message.flags()? & MSG_FASTOPEN == 0 {
                    return Some(Outcome::ALLOW);
                }
                let (address, length) = message.name()?;
                reach(scope, socket, address, length, true)
            })
        }
    }
}

hook! {
    fn unix_stream_connect(arguments) {
        guarded(|scope| judge_unix(scope, Sock(arguments.get(1))))
    }
}

hook! {
    fn unix_may_send(arguments) {
        guarded(|scope| judge_unix(scope, Sock::of_socket(arguments.get(1))?))
    }
}

hook! {
    /// A TCP handshake has come for a listening socket. A refusal drops it, and the peer tries again.
    fn inet_conn_request(arguments) {
        const LOOPBACK: u32 = 1;
        // Whatever this machine sends to itself comes through that interface, at any address.
        if read(arguments.get(1) + offset!(skb_interface)) == Some(LOOPBACK) {
            Outcome::ALLOW
        } else {
            let sock = Sock(arguments.get(0));
            match (Membership::of_socket(sock), read(sock.0 + offset!(sock_port))) {
                (Membership::Unguarded, _) => Outcome::ALLOW,
                (Membership::Guarded(scope), _) if is_own_network(scope, || sock.network()) => Outcome::ALLOW,
                (Membership::Guarded(scope), Some(port)) => AccessRequest::on_port(scope, port).decide(),
                _ => Outcome::EACCES,
            }
        }
    }
}

/// Notes a possible listener. Failing to only means that `self` won't cover it.
#[inline(always)]
fn note_listener(socket: u64, bound: impl FnOnce(Sock) -> Option<Endpoint>) -> Outcome {
    guarded(
        #[inline(always)]
        |scope| {
            if let Some(sock) = Sock::of_socket(socket)
                && let Some(endpoint) = bound(sock)
            {
                listeners::note(scope, sock, endpoint);
            }
            Some(Outcome::ALLOW)
        },
    )
}

hook! {
    fn socket_bind(arguments) {
        note_listener(arguments.get(0), |sock| {
            let address = arguments.get(1);
            (sock.protocol()? == IPPROTO_UDP)
                .then(|| endpoint(read(address)?, address, arguments.get(2) as u32))?
        })
    }
}

hook! { fn socket_listen(arguments) { note_listener(arguments.get(0), Sock::local) } }

hook! {
    /// A port that the kernel chose is unknown to the hooks above, and to everybody until this call.
    fn socket_getsockname(arguments) {
        note_listener(arguments.get(0), |sock| is_listening(sock)?.then(|| sock.local())?)
    }
}
