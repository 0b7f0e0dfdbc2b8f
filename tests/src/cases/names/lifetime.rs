//! Admissions over time: expiry, reloads, restarts and the end of an agent.

use std::io::{BufRead, BufReader, Write};
use std::net::UdpSocket;

use super::*;
use crate::support::daemon::PINS;

cases!(
    admissions_outlive_the_daemon_and_the_next_one_can_withdraw_them,
    a_killed_resolver_comes_back_with_the_same_rules,
    a_reload_withdraws_a_name_but_cuts_no_connection,
    the_kernel_ends_an_admission_by_itself,
    an_override_lets_other_names_resolve,
    an_ended_agent_leaves_no_admission_port_or_file,
    run_answers_dns_without_a_daemon,
);

fn policy(net: &Net, hosts: &[&str]) -> String {
    let connect: Vec<_> = hosts.iter().map(|host| net.target(host)).collect();
    format!("version = 1\nextends = ['system']\n[allow]\nexec = ['/usr/**']\nconnect = {connect:?}")
}

/// An agent under a policy of the administrator's, which `reload` reads again.
fn managed(hosts: &[&str]) -> (Daemon, Net, Agent) {
    let (daemon, net) = (Daemon::own(), Net::start());
    daemon.write("policies/web.toml", &policy(&net, hosts));
    (daemon, net, Agent::new(&Scratch::new()).named_policy("web"))
}

fn admissions_outlive_the_daemon_and_the_next_one_can_withdraw_them() {
    let (daemon, net, agent) = managed(&["app.example.test", "evil.test", "six.example.test"]);
    let mut probe = agent.probe();
    assert_eq!(
        [resolve(&mut probe, "app.example.test"), resolve(&mut probe, "evil.test")],
        [APP, EVIL]
    );
    let port = dns_port();

    daemon.kill();
    probe.fails(&net.connect(APP), &[Errno::CONNREFUSED]);
    assert_eq!(resolve(&mut probe, "six.example.test"), "");
    assert!(!net.was_asked("six"));

    daemon.start();
    assert_eq!(dns_port(), port);
    probe.succeeds(&net.connect(EVIL));
    daemon.write("policies/web.toml", &policy(&net, &["*.example.test"]));
    guard(ROOT, &["reload"]).ok();
    probe.is_denied(&net.connect(EVIL));

    daemon.stop();
    let _occupant = UdpSocket::bind(("127.0.0.1", port)).unwrap();
    daemon.start();
    assert_ne!(dns_port(), port);
    probe.succeeds(&net.connect(APP));
    assert_eq!(resolve(&mut probe, "six.example.test"), SIX);
}

fn a_killed_resolver_comes_back_with_the_same_rules() {
    let (net, _scratch, agent) = setup(ALLOW_EXAMPLE);
    let mut probe = agent.probe();
    assert_eq!(resolve(&mut probe, "app.example.test"), APP);
    let dead = sh("pgrep -x guard-resolver").parse().unwrap();
    signal(dead, Signal::KILL);
    wait_until("the resolver to die", || !daemon::is_alive(dead));

    probe.succeeds(&net.connect(APP));
    probe.is_denied(&net.connect(SIX));
    assert_eq!(resolve(&mut probe, "six.example.test"), SIX);
    probe.succeeds(&net.connect(SIX));
    assert_eq!(resolve(&mut probe, "evil.test"), "");
    assert!(!net.was_asked("evil"));
}

fn a_reload_withdraws_a_name_but_cuts_no_connection() {
    let (daemon, net, agent) = managed(&["app.example.test"]);
    let reload = |hosts: &[&str]| {
        daemon.write("policies/web.toml", &policy(&net, hosts));
        guard(ROOT, &["reload"]).ok();
    };
    let echo = net.fill("exec 3<>/dev/tcp/app.example.test/PORT; cat <&3 >&3");
    let mut client = agent.command(&["bash", "-c", &echo]).spawn().unwrap();
    let (mut connection, _) = net.listener.accept().unwrap();
    let mut probe = agent.probe();
    assert_eq!(resolve(&mut probe, "app.example.test"), APP);

    for hosts in [&["evil.test"][..], &[]] {
        reload(hosts);
        probe.is_denied(&net.connect(APP));
        assert_eq!(resolve(&mut probe, "app.example.test"), "");
    }
    writeln!(connection, "still here").unwrap();
    assert_eq!(BufReader::new(connection).lines().next().unwrap().unwrap(), "still here");
    client.wait().unwrap();

    reload(&["evil.test"]);
    assert_eq!(resolve(&mut probe, "evil.test"), EVIL);
    probe.succeeds(&net.connect(EVIL));
}

/// Waiting out the grace would take minutes, so this checks the time in the map, then moves it.
fn the_kernel_ends_an_admission_by_itself() {
    let (net, _scratch, agent) = setup(ALLOW_EXAMPLE);
    let mut probe = agent.probe();
    wait_until("earlier agents to be forgotten", || daemon::map_entries("ADMISSIONS").is_empty());
    let uptime = || rustix::time::clock_gettime(rustix::time::ClockId::Boottime).tv_sec as u64;
    let before = uptime();
    resolve(&mut probe, "app.example.test");
    let all = daemon::map_entries("ADMISSIONS");
    let entry = all.iter().find(|entry| entry["formatted"]["key"]["port"] == net.port).unwrap();
    let bytes =
        |part: &str| -> Vec<String> { serde_json::from_value(entry[part].clone()).unwrap() };
    let time: String = bytes("value")[..8].iter().rev().map(|byte| &byte[2..]).collect();
    let expires = u64::from_str_radix(&time, 16).unwrap() / 1_000_000_000;
    let (ttl, grace) = (60, 300);
    assert!((before..=uptime()).contains(&(expires - ttl - grace)));

    probe.succeeds(&net.connect(APP));
    let (key, marks) = (bytes("key").join(" "), bytes("value")[8..].join(" "));
    let map = format!("{PINS}/v*/maps/ADMISSIONS");
    sh(&format!("bpftool map update pinned {map} key {key} value 1 0 0 0 0 0 0 0 {marks}"));
    probe.is_denied(&net.connect(APP));
    resolve(&mut probe, "app.example.test");
    probe.succeeds(&net.connect(APP));
}

fn an_override_lets_other_names_resolve() {
    let (net, _scratch, agent) = setup(ALLOW_EXAMPLE);
    let mut probe = agent.probe();
    guard(ROOT, &["override", &agent.id, "--for", "10m", "--reason", "test"]).ok();
    assert_eq!(resolve(&mut probe, "evil.test"), EVIL);
    probe.succeeds(&net.connect(EVIL));
    assert_eq!(agent.expect_event("connect", "evil.test:*").verdict, "would_deny");
}

fn an_ended_agent_leaves_no_admission_port_or_file() {
    let (_net, _scratch, agent) = setup(ALLOW_EXAMPLE);
    let mut probe = agent.probe();
    resolve(&mut probe, "app.example.test");
    let port = dns_port();
    let is_reserved =
        || daemon::map_entries("RESERVED_PORTS").iter().any(|e| e["formatted"]["key"] == port);
    let files = || fs::read_dir("/run/agent-guard/names").unwrap().count();
    assert!(is_reserved() && !daemon::map_entries("ADMISSIONS").is_empty() && files() == 1);

    probe.finish();
    wait_until("the clean-up", || {
        !is_reserved() && daemon::map_entries("ADMISSIONS").is_empty() && files() == 0
    });
    wait_until("the port to be free", || UdpSocket::bind(("127.0.0.1", port)).is_ok());
}

fn run_answers_dns_without_a_daemon() {
    let (_daemon, net) = (Daemon::stopped(), Net::start());
    let agent = Agent::new(&Scratch::new()).rules(&net.fill(ALLOW_EXAMPLE));
    let agent = agent.called_by(ROOT).flags(&["--user", "dev"]);
    let script = ": <>/dev/tcp/app.example.test/PORT; echo reached; : <>/dev/tcp/evil.test/PORT";
    agent.sh(&net.fill(script)).fails().says("reached");
    assert_eq!(connects(&agent), ["deny evil.test:*"]);
    wait_until("its controller to exit", || {
        std::os::unix::net::UnixStream::connect(daemon::CONTROL_SOCKET).is_err()
    });
}
