//! Names hold on a shared address, and other protocols pass.

use std::io::{Read, Write};
use std::net::TcpListener;

use super::*;

cases!(
    an_allowed_host_opens_no_other_site_on_its_address,
    a_private_host_closes_no_other_site_on_its_address,
    other_protocols_pass_whichever_side_speaks_first,
    a_dead_gateway_closes_the_network_and_is_restarted,
);

fn an_allowed_host_opens_no_other_site_on_its_address() {
    let (web, scratch, agent) = setup("allow.connect = ['a.test:{80,443,7443}']");
    // The server has no IPv6, and the client's connect to the gateway can't tell.
    sh("echo ::1 a.test >>/etc/hosts");
    let script =
        format!("{CURL} -v https://a.test/1 http://a.test/2; {CURL} -6 https://a.test:7443/3");
    agent.sh(&script).ok().says("the tests' CA");
    assert_eq!((web.served().len(), told(&agent).len()), (3, 0));

    let others = [
        "https://evil.test/",
        "https://evil.test:7443/",
        "-k https://127.0.0.1/ -H 'Host: evil.test'",
        "http://a.test/ -H 'Host: evil.test'",
        "--http2-prior-knowledge http://evil.test:7443/",
        "http://a.test:7443/ --request-target http://evil.test/ -H 'Host: evil.test'",
        // On the connection that the first has opened.
        "http://a.test/ --next -f http://a.test/ -H 'Host: evil.test'",
    ];
    agent
        .sh(&others.map(|it| format!("if {CURL} {it}; then exit 1; fi")).join("\n"))
        .ok()
        .says("agent-guard: deny connect evil.test:80");
    assert_eq!(web.served(), ["GET a.test /"]);
    let events = told(&agent);
    assert!(
        events.len() == others.len() && events[0] == "deny connect evil.test:443",
        "{events:?}"
    );
    unguarded(&scratch, &others.map(|it| format!("{CURL} {it}")).join("\n"));
    assert_eq!(web.served().iter().filter(|it| it.contains("evil.test")).count(), others.len());

    let (quic, other) = (Server::datagram("127.0.0.1:443"), Server::datagram("127.0.0.1:7443"));
    let mut probe = agent.probe();
    probe.fails(&Call::SendTo(quic.address.clone()), &[Errno::CONNREFUSED]);
    other.is_reached(&mut probe, Call::SendTo(other.address.clone()));
    quic.is_reached(&mut Probe::unguarded(DEV), Call::SendTo(quic.address.clone()));
}

fn a_private_host_closes_no_other_site_on_its_address() {
    let rules = "allow.connect = ['{a,b}.test:{443,7443}']\nprivate.connect = ['a.test:*']";
    let (web, _scratch, agent) = setup(rules);
    let script = format!(
        "{CURL} https://b.test/child; if {CURL} https://a.test/child; then exit 1; fi
        bash -c 'exec 3<>/dev/tcp/b.test/7443; echo nameless >&3; cat <&3' || true"
    );
    agent.sh(&script).ok().says("deny connect a.test:443").says("a private host has this address");
    agent.command(&["curl", "-fsS", "https://a.test/own"]).ran().ok();
    assert_eq!(web.served(), ["GET b.test /child", "GET a.test /own"]);
}

fn other_protocols_pass_whichever_side_speaks_first() {
    let (_web, _scratch, agent) = setup("allow.connect = ['a.test:{2222,6379,8443,8080}']");
    for (port, greeting) in
        [(2222, "SSH-2.0-test\n"), (8443, "SSH-2.0-test\n"), (6379, ""), (8080, "")]
    {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut line = [0; 6];
                let _ = stream.write_all(greeting.as_bytes()).and(stream.read_exact(&mut line));
                let _ = stream.write_all(&[&b"heard "[..], &line].concat());
            }
        });
    }
    let talk = |port: u16, first: &str| {
        agent
            .sh(&format!("exec 3<>/dev/tcp/a.test/{port}; {first}; printf '*ping\\n' >&3; cat <&3"))
    };
    talk(2222, "read -r line <&3; echo $line").ok().says("SSH-2.0-test\nheard *ping");
    talk(6379, ":").ok().says("heard *ping");
    talk(6379, "sleep 1").ok().says("heard *ping");
    talk(8443, ":").ok().says("SSH-2.0-test\nheard *ping");
    assert_eq!(told(&agent), [""; 0]);
    // A web server might make a request of what the gateway can't read.
    talk(8080, ":").never_says("heard").says("must name its host");
}

fn a_dead_gateway_closes_the_network_and_is_restarted() {
    let (web, scratch, agent) =
        setup("allow.request = ['GET https://a.test/**']\ncredentials.KEY.hosts = ['a.test']");
    let daemon = Daemon::own();
    wait_until("earlier gateways to end", || gateways().is_empty());
    let by_address = Agent::new(&scratch).rules("allow.connect = ['127.0.0.1:80']");
    by_address
        .sh(&format!("{CURL} http://127.0.0.1/; ! grep -x guard-gateway /proc/[0-9]*/comm"))
        .ok();
    web.take();

    let get = format!("get() {{ {CURL} -H \"x-api-key: $KEY\" https://a.test/$1; }}; {WAIT}");
    let script =
        format!("{get}\nget 1; at killed; get 2; at down; get 3 || touch refused; at up; get 4");
    let job = Job::sh(&agent.env("KEY", "hunter2hunter2"), &script);
    wait_until("the first request", || scratch.exists("killed.reached"));
    let [first] = gateways()[..] else { panic!("there isn't one gateway") };
    let limits = sh(&format!("cat /proc/{first}/limits /proc/{first}/status | tr -s ' \\t' ' '"));
    assert!(
        limits.contains("core file size 0 0")
            && limits.contains("CapPrm: 0000000000000000")
            && !limits.contains("Uid: 0"),
        "{limits}"
    );
    signal(first, Signal::KILL);
    wait_until("it to die", || !daemon::is_alive(first));
    step(&scratch, "killed", "down.reached");
    daemon.kill();
    step(&scratch, "down", "up.reached");
    daemon.start();
    scratch.write("up", "");
    job.finish().ok();
    let seen = Vec::from_iter(
        web.take().iter().map(|it| format!("{} {}", it.uri().path(), header(it, "x-api-key"))),
    );
    assert_eq!(seen, ["/1", "/2", "/4"].map(|it| format!("{it} hunter2hunter2")));
    assert!(scratch.exists("refused"));
    let left = "find /run/agent-guard/gateways /run/agent-guard/trust -type f";
    wait_until("its files and its process to go", || sh(left).is_empty() && gateways().is_empty());
}
