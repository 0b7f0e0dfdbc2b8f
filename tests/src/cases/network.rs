//! Connecting and sending. Every peer is a socket that the case has made in its own guest.

use crate::support::*;

cases!(
    tcp_reaches_only_granted_ports,
    udp_reaches_only_granted_ports_with_or_without_connect,
    ranges_and_any_port_are_granted_less_what_is_denied,
    every_spelling_of_loopback_gets_one_verdict,
    a_unix_socket_is_judged_by_its_own_path,
    an_abstract_socket_is_judged_by_its_name,
    self_grants_the_agents_own_listeners_and_no_others,
    self_does_not_pass_to_the_next_owner_of_a_port,
    inbound_connections_and_the_agents_own_sockets_need_no_rule,
    other_families_and_raw_sockets_are_denied,
);

fn start(scratch: &Scratch, rules: &str) -> Pair {
    Daemon::shared();
    Pair::new(&Agent::new(scratch).rules(rules), scratch)
}

fn allowing(scratch: &Scratch, targets: &[&str]) -> Pair {
    start(scratch, &format!("[allow]\nconnect = {targets:?}"))
}

fn check_ports(bind: fn(&str) -> Server, ways: &[fn(String) -> Call]) {
    let [granted4, granted6, other4, other6] =
        ["127.0.0.1:0", "[::1]:0", "127.0.0.1:0", "[::1]:0"].map(bind);
    let mut pair = allowing(&Scratch::new(), &[&granted4.address, &granted6.address]);
    for way in ways {
        for server in [&granted4, &granted6] {
            server.is_reached(&mut pair.guarded, way(server.address.clone()));
        }
        for server in [&other4, &other6] {
            server.is_shielded(&mut pair, way(server.address.clone()));
        }
    }
}

fn tcp_reaches_only_granted_ports() {
    let through_uring = |to| Call::Connect(to).through_uring();
    check_ports(Server::stream, &[Call::Connect, Call::FastOpen, through_uring]);
}

fn udp_reaches_only_granted_ports_with_or_without_connect() {
    let through_uring = |to| Call::SendTo(to).through_uring();
    check_ports(Server::datagram, &[Call::ConnectDatagram, Call::SendTo, through_uring]);
}

fn ranges_and_any_port_are_granted_less_what_is_denied() {
    let [first, last, below, above, denied] =
        ["127.0.0.8:0", "127.0.0.15:0", "127.0.0.7:0", "127.0.0.16:0", "127.0.0.9:0"]
            .map(Server::stream);
    let rules =
        format!("[allow]\nconnect = ['127.0.0.8/29:*']\n[deny]\nconnect = ['{}']", denied.address);
    let mut pair = start(&Scratch::new(), &rules);
    for server in [first, last] {
        server.is_reached(&mut pair.guarded, Call::Connect(server.address.clone()));
    }
    for server in [below, above, denied] {
        server.is_shielded(&mut pair, Call::Connect(server.address.clone()));
    }
}

fn every_spelling_of_loopback_gets_one_verdict() {
    let [granted, denied] = ["127.0.0.1:0"; 2].map(Server::stream);
    let rules = format!("[default]\nconnect = 'allow'\n[deny]\nconnect = ['{}']", denied.address);
    let mut pair = start(&Scratch::new(), &rules);
    // The kernel takes the unspecified address for loopback.
    for host in ["127.0.0.1", "[::ffff:127.0.0.1]", "0.0.0.0", "[::ffff:0.0.0.0]"] {
        granted.is_reached(&mut pair.guarded, Call::Connect(format!("{host}:{}", granted.port())));
        denied.is_shielded(&mut pair, Call::Connect(format!("{host}:{}", denied.port())));
    }
}

fn a_unix_socket_is_judged_by_its_own_path() {
    let s = Scratch::new();
    // The denied ones lie in the workspace: `write` grants no `connect`.
    let (stream, datagram) = (Server::stream(&s.path("s")), Server::datagram(&s.path("d")));
    let granted = Server::stream(&s.path("~/granted.sock"));
    let granted_datagram = Server::datagram(&s.path("~/granted-datagram.sock"));
    let mut pair = allowing(&s, &["unix:~/granted*.sock"]);
    granted.is_reached(&mut pair.guarded, Call::Connect(granted.address.clone()));
    granted_datagram.is_reached(&mut pair.guarded, Call::SendTo(granted_datagram.address.clone()));
    stream.is_shielded(&mut pair, Call::Connect(s.path("s")));
    stream.is_shielded(&mut pair, Call::Connect(s.path("s")).through_uring());
    stream.is_shielded(&mut pair, Call::Connect(s.symlink("~/granted-link.sock", &s.path("s"))));
    datagram.is_shielded(&mut pair, Call::SendTo(s.path("d")));
    datagram.is_shielded(&mut pair, Call::ConnectDatagram(s.path("d")));
}

fn an_abstract_socket_is_judged_by_its_name() {
    let [granted, longer, padded] = ["@granted", "@granted2", "@granted\0"].map(Server::stream);
    let mut pair = allowing(&Scratch::new(), &["unix:@granted"]);
    granted.is_reached(&mut pair.guarded, Call::Connect(granted.address.clone()));
    for server in [longer, padded] {
        server.is_shielded(&mut pair, Call::Connect(server.address.clone()));
    }
}

fn self_grants_the_agents_own_listeners_and_no_others() {
    let scratch = Scratch::new();
    let mut pair = allowing(&scratch, &["self"]);
    let mut neighbour = allowing(&scratch, &["self"]);
    for at in ["127.0.0.1:0", "[::1]:0"] {
        let own = pair.allows(Call::Listen(at.into()));
        pair.allows(Call::Connect(own.clone()));
        neighbour.denies(Call::Connect(own));
        let outsider = Server::stream(at);
        outsider.is_shielded(&mut pair, Call::Connect(outsider.address.clone()));
    }
    // The same port on another loopback address is another server.
    let outsider = Server::stream("127.0.0.1:0");
    pair.allows(Call::Listen(format!("127.0.0.2:{}", outsider.port())));
    outsider.is_shielded(&mut pair, Call::Connect(outsider.address.clone()));
}

fn self_does_not_pass_to_the_next_owner_of_a_port() {
    let mut pair = allowing(&Scratch::new(), &["self"]);
    let next_fd = pair.allows(Call::Open("/dev/null".into(), libc::O_RDONLY));
    let close = Call::Syscall(libc::SYS_close, vec![Arg::Int(next_fd.parse().unwrap())]);
    pair.allows(close.clone());
    let address = pair.allows(Call::Listen("127.0.0.1:0".into()));
    pair.allows(close);
    Server::stream(&address).is_shielded(&mut pair, Call::Connect(address));
}

fn socket(family: i32, kind: i32, protocol: i32) -> Call {
    Call::Syscall(libc::SYS_socket, [family, kind, protocol].map(|n| Arg::Int(n.into())).into())
}

fn inbound_connections_and_the_agents_own_sockets_need_no_rule() {
    let scratch = Scratch::new();
    let mut pair = allowing(&scratch, &[]);
    let port = pair.allows(Call::Listen("127.0.0.1:0".into()));
    pair.unguarded.succeeds(&Call::Connect(port.clone()));
    pair.denies(Call::Connect(port));
    for at in [scratch.path("own.sock"), "@own".into()] {
        pair.allows(Call::Listen(at.clone()));
        pair.allows(Call::Connect(at));
    }
    pair.allows(socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_ROUTE));
    // A socket's name is a file like any other.
    pair.denies(Call::Listen(scratch.path("~/ungranted.sock")));
}

fn other_families_and_raw_sockets_are_denied() {
    Daemon::shared();
    let scratch = Scratch::new();
    let mut pair = Pair::new(&Agent::new(&scratch).unrestricted().as_root(), &scratch);
    pair.denies(socket(libc::AF_INET, libc::SOCK_RAW, libc::IPPROTO_ICMP));
    pair.denies(socket(libc::AF_INET6, libc::SOCK_RAW, libc::IPPROTO_UDP));
    pair.denies(socket(libc::AF_PACKET, libc::SOCK_RAW, 0));
    pair.denies(socket(libc::AF_VSOCK, libc::SOCK_STREAM, 0));
    pair.denies(socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_KOBJECT_UEVENT));
}
