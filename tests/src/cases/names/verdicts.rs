//! Which names resolve, what they open, and for whom.

use std::net::UdpSocket;

use super::*;

cases!(
    a_name_opens_its_address_on_its_port_for_its_agent,
    other_names_never_leave_and_give_one_event,
    every_transport_reaches_the_guard_and_looks_like_the_server,
    aliases_case_dots_and_idns_work,
    search_domains_work_and_add_no_events,
    names_in_the_hosts_file_follow_the_same_rules,
    a_deny_by_address_or_by_name_wins,
    a_range_of_ports_is_exact,
    a_private_name_opens_its_address_only_to_the_agents_own_process,
    audit_mode_resolves_and_reports_names,
    a_subagent_gets_only_the_names_that_all_layers_allow,
    a_scopes_port_serves_nobody_else,
    a_connection_is_recorded_by_its_host_name,
);

fn a_connection_is_recorded_by_its_host_name() {
    let rules = "allow.connect = ['*.example.test:PORT']\nrecord.connect = ['app.example.test:*']";
    let (net, _scratch, agent) = setup(rules);
    let mut probe = agent.probe();
    for name in ["db.example.test", "app.example.test"] {
        let address = resolve(&mut probe, name);
        probe.succeeds(&net.connect(&address));
    }
    let targets = Vec::from_iter(agent.activity().into_iter().map(|it| it.target));
    assert_eq!(targets, [net.target("app.example.test")]);
}

fn a_name_opens_its_address_on_its_port_for_its_agent() {
    let (net, scratch, agent) = setup(ALLOW_EXAMPLE);
    let second = TcpListener::bind((APP, 0)).unwrap();
    let other_port = second.local_addr().unwrap().port();
    let mut neighbour = Agent::new(&scratch).rules(&net.fill(ALLOW_EXAMPLE)).probe();
    let mut pair = Pair::new(&agent, &scratch);

    pair.denies(net.connect(APP));
    assert_eq!(resolve(&mut pair.guarded, "app.example.test"), APP);
    pair.allows(net.connect(APP));
    pair.allows(net.connect(&format!("::ffff:{APP}")));
    pair.allows(Call::SendTo(net.target(APP)));
    pair.allows(Call::ConnectDatagram(format!("{APP}:0")));
    pair.denies(Call::Connect(format!("{APP}:{other_port}")));
    pair.denies(net.connect(EVIL));
    neighbour.is_denied(&net.connect(APP));

    pair.denies(net.connect(SIX));
    assert_eq!(resolve(&mut pair.guarded, "six.example.test"), SIX);
    pair.allows(net.connect(SIX));
    assert!(
        agent.expect_event("connect", &format!("app.example.test:{other_port}")).rule.is_none()
    );
}

fn other_names_never_leave_and_give_one_event() {
    let (net, _scratch, agent) = setup(ALLOW_EXAMPLE);
    let mut probe = agent.probe();
    let pid = probe.pid;
    for name in ["evil.test", "badexample.test", "example.test"] {
        assert_eq!(resolve(&mut probe, name), "");
        assert!(!net.was_asked(&format!(" {name}")), "{name} left");
    }
    let labels = [("agent", &*agent.id), ("op", "connect"), ("verdict", "deny")];
    assert_eq!(Metrics::scrape().get("denials_total", &labels), Some(3));
    probe.finish();

    assert_eq!(
        connects(&agent),
        ["deny evil.test:*", "deny badexample.test:*", "deny example.test:*"]
    );
    let event = agent.expect_event("connect", "evil.test:*");
    assert_eq!((event.pid, event.uid, &*event.exe, event.count), (pid, DEV.uid, RUNNER, 1));
    assert_eq!(resolve(&mut Probe::unguarded(DEV), "evil.test"), EVIL);
    assert!(net.was_asked(" evil.test"));
}

fn every_transport_reaches_the_guard_and_looks_like_the_server() {
    let (net, _scratch, agent) = setup(ALLOW_EXAMPLE);
    let mut probe = agent.probe();
    // Nothing listens on port 53 of any but the first.
    for server in [NAME_SERVER, "127.0.0.1", &format!("[{SIX}]"), &format!("[::ffff:{APP}]")] {
        for transport in ["udp", "connected-udp", "tcp"] {
            let server = format!("{server}:53");
            for (name, reply) in [("app.example.test", "0 1"), ("evil.test", "3 0")] {
                let query = Call::exec(&[RUNNER, "tool", "dns_query", transport, &server, name]);
                assert_eq!(
                    probe.succeeds(&query).trim(),
                    format!("{reply} from {server}"),
                    "{transport}"
                );
            }
        }
    }
    assert!(!net.was_asked("evil.test"));
}

fn aliases_case_dots_and_idns_work() {
    let rules = "[allow]\nconnect = ['{www,APP}.example.test.:PORT', 'bücher.test:PORT']";
    let (net, _scratch, agent) = setup(rules);
    let mut probe = agent.probe();
    for (name, address) in [
        ("www.example.test", "198.51.100.4"),
        ("aPP.Example.TEST.", APP),
        ("xn--bcher-kva.test", "198.51.100.5"),
    ] {
        assert_eq!(resolve(&mut probe, name), address);
        probe.succeeds(&net.connect(address));
    }
    assert_eq!(resolve(&mut probe, "edge.cdn.test"), "");
    assert!(!net.was_asked("aPP"));
}

fn search_domains_work_and_add_no_events() {
    let (net, _scratch, agent) =
        setup("[allow]\nconnect = ['*.example.test:PORT', 'wiki.corp.test:*']");
    for (round, options) in ["", "options ndots:5"].into_iter().enumerate() {
        net.resolv_conf(&format!("search corp.test lab.test\n{options}"));
        let mut probe = agent.probe();
        assert_eq!(resolve(&mut probe, "wiki"), "198.51.100.6");
        assert_eq!(resolve(&mut probe, "app.example.test"), APP);
        assert_eq!(resolve(&mut probe, "absent.example.test"), "");
        assert_eq!(resolve(&mut probe, "evil.test"), "");
        probe.finish();
        assert_eq!(connects(&agent), vec!["deny evil.test:*"; round + 1]);
    }
    assert!(!net.was_asked("evil") && !net.was_asked("lab.test"));
}

fn names_in_the_hosts_file_follow_the_same_rules() {
    let (net, scratch, agent) = setup(ALLOW_EXAMPLE);
    net.hosts("198.51.100.7 nas nas.example.test\n198.51.100.8 printer.test\n");
    let mut pair = Pair::new(&agent, &scratch);
    assert_eq!(resolve(&mut pair.guarded, "nas.example.test"), "198.51.100.7");
    pair.allows(net.connect("198.51.100.7"));
    pair.denies(net.connect("198.51.100.8"));

    net.hosts("198.51.100.9 nas.example.test\n");
    wait_until("the new address", || pair.guarded.call(&net.connect("198.51.100.9")).is_ok());
    pair.denies(net.connect("198.51.100.7"));
}

fn a_deny_by_address_or_by_name_wins() {
    let denials = "[deny]\nconnect = ['198.51.100.1:*', 'db.example.test:PORT', '*.cdn.test:*', 'evil.test:*']";
    let (net, scratch, agent) =
        setup(&format!("[allow]\nconnect = ['*.example.test:*']\n{denials}"));
    let open =
        Agent::new(&scratch).rules(&net.fill(&format!("[default]\nconnect = 'allow'\n{denials}")));
    for agent in [agent, open] {
        let mut pair = Pair::new(&agent, &scratch);
        for (name, blamed, rule) in [
            ("app.example.test", APP, "198.51.100.1:*"),
            ("db.example.test", "db.example.test", "db.example.test:PORT"),
            ("www.example.test", "edge.cdn.test", "*.cdn.test:*"),
        ] {
            let address = resolve(&mut pair.guarded, name);
            pair.denies(net.connect(&address));
            let event = agent.expect_event("connect", &net.target(blamed));
            assert_eq!(event.pattern(), Some(&*net.fill(rule)));
        }
        assert_eq!(resolve(&mut pair.guarded, "evil.test"), "");
        assert_eq!(agent.expect_event("connect", "evil.test:*").pattern(), Some("evil.test:*"));
        let address = resolve(&mut pair.guarded, "six.example.test");
        pair.allows(net.connect(&address));
    }
}

fn a_range_of_ports_is_exact() {
    let (_net, _scratch, agent) = setup("[allow]\nconnect = ['*.test:1000-20000', '!*.test:8192']");
    let mut probe = agent.probe();
    resolve(&mut probe, "app.example.test");
    for port in [999, 1000, 1008, 1024, 4096, 8191, 8192, 8193, 19_999, 20_000, 20_001] {
        let _server = UdpSocket::bind((APP, port)).unwrap();
        let allowed = (1000..=20_000).contains(&port) && port != 8192;
        let result = probe.call(&Call::SendTo(format!("{APP}:{port}")));
        assert_eq!(result.err(), (!allowed).then_some(Errno::ACCESS), "port {port}");
    }
}

fn audit_mode_resolves_and_reports_names() {
    let (net, _scratch, agent) = setup(ALLOW_EXAMPLE);
    let agent = agent.flags(&["--audit"]);
    let mut probe = agent.probe();
    for name in ["app.example.test", "evil.test"] {
        let address = resolve(&mut probe, name);
        probe.succeeds(&net.connect(&address));
    }
    probe.finish();
    assert_eq!(
        connects(&agent),
        ["would_deny evil.test:*", &net.fill("would_deny evil.test:PORT")]
    );
}

fn a_subagent_gets_only_the_names_that_all_layers_allow() {
    let (net, scratch, agent) = setup(ALLOW_EXAMPLE);
    let subagent = |id: &str, rules: &str| {
        let text =
            format!("version = 1\nextends = ['system']\n[allow]\nexec = ['/usr/**']\n{rules}");
        let policy = scratch.write(&format!("{id}.toml"), net.fill(&text));
        let run = ["agent-guard", "run", "--subagent", id, "--policy", &policy, "--"];
        Probe::start(agent.command(&[&run, Probe::ARGV].concat()))
    };
    let mut narrow = subagent("narrow", "connect = ['app.example.test:*', 'evil.test:*']");
    assert_eq!(resolve(&mut narrow, "app.example.test"), APP);
    narrow.succeeds(&net.connect(APP));
    assert_eq!(resolve(&mut narrow, "db.example.test") + &resolve(&mut narrow, "evil.test"), "");
    assert_eq!(agent.expect_event("connect", "db.example.test:*").subagent.unwrap(), "narrow");

    assert_eq!(resolve(&mut subagent("offline", ""), "six.example.test"), "");
    assert!(["db.example", "evil", "six"].iter().all(|name| !net.was_asked(name)));
}

fn a_scopes_port_serves_nobody_else() {
    let (net, scratch, agent) = setup(ALLOW_EXAMPLE);
    let mut probe = agent.probe();
    let listener = format!("127.0.0.1:{}", dns_port());
    let mut neighbour = Agent::new(&scratch).rules("[allow]\nconnect = ['*:*']").probe();
    for call in [Call::Connect(listener.clone()), Call::SendTo(listener.clone())] {
        neighbour.fails(&call, &[Errno::ACCESS, Errno::PERM]);
    }

    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    for name in ["app.example.test", "evil.test"] {
        assert!(query::ask("tcp", &listener, name).is_err());
        stranger.send_to(&query::message(name), &listener).unwrap();
    }
    // This queues behind the stranger's queries.
    assert_eq!(resolve(&mut probe, "six.example.test"), SIX);
    stranger.set_nonblocking(true).unwrap();
    assert!(stranger.recv(&mut [0; 512]).is_err() && !net.was_asked("app.example"));
    probe.is_denied(&net.connect(APP));
    probe.finish();
    assert_eq!(connects(&agent), [format!("deny {}", net.target(APP))]);
}

fn a_private_name_opens_its_address_only_to_the_agents_own_process() {
    // Even where every address is open to children.
    for rest in ["", "[allow]\nconnect = ['*:PORT']"] {
        let (net, _scratch, agent) =
            setup(&format!("[private]\nconnect = ['app.example.test:PORT']\n{rest}"));
        let mut own = agent.probe();
        assert_eq!(resolve(&mut own, "app.example.test"), APP);
        own.succeeds(&net.connect(APP));
        own.fails(
            &Call::exec(&["bash", "-c", &format!("exec 3<>/dev/tcp/{APP}/{}", net.port)]),
            &[Errno::CHILD],
        );
        let event = agent.expect_event("connect", &net.target("app.example.test"));
        assert_eq!(
            (event.process.as_deref(), &*event.rule.unwrap().tier),
            (Some("child"), "private")
        );
    }
}
