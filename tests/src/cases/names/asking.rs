//! The ask tier, for names.

use super::*;

cases!(
    an_asked_name_stays_home_until_approved_and_closes_when_revoked,
    an_asked_port_of_an_allowed_name_is_requested_by_name,
    a_name_approved_once_serves_one_program,
    allow_and_patterns_open_a_name_at_once,
);

/// Answers the request that the event for `target` names, and returns its id.
#[track_caller]
fn approve(agent: &Agent, target: &str, flags: &[&str]) -> String {
    let event = agent.expect_event("connect", target);
    assert_eq!(event.verdict, "ask");
    let id = event.request.expect("the event names no request");
    guard(DEV, &[&["approvals", "allow", &id], flags].concat()).ok();
    id
}

fn an_asked_name_stays_home_until_approved_and_closes_when_revoked() {
    let (net, scratch, _) = setup("");
    for (rule, name, address) in [("evil.test", "evil.test", EVIL), ("*", "app.example.test", APP)]
    {
        let agent =
            Agent::new(&scratch).rules(&format!("[ask]\nconnect = ['{}']", net.target(rule)));
        let mut probe = agent.probe();
        assert_eq!(resolve(&mut probe, name), "");
        assert!(!net.was_asked(name));

        let id = approve(&agent, &net.target(name), &[]);
        for probe in [&mut probe, &mut agent.probe()] {
            assert_eq!(resolve(probe, name), address);
            probe.succeeds(&net.connect(address));
        }
        guard(DEV, &["approvals", "revoke", &id]).ok();
        probe.is_denied(&net.connect(address));
        assert_eq!(resolve(&mut probe, name), "");
    }
}

fn an_asked_port_of_an_allowed_name_is_requested_by_name() {
    let rules = "[allow]\nconnect = ['app.example.test:443']\n[ask]\nconnect = ['*.test:PORT']";
    let (net, _scratch, agent) = setup(rules);
    let mut probe = agent.probe();
    assert_eq!(resolve(&mut probe, "app.example.test"), APP);
    probe.is_denied(&net.connect(APP));
    let id = approve(&agent, &net.target("app.example.test"), &["--for", "1h"]);
    probe.succeeds(&net.connect(APP));
    guard(DEV, &["approvals", "revoke", &id]).ok();
}

fn a_name_approved_once_serves_one_program() {
    let (net, _scratch, agent) = setup("[ask]\nconnect = ['evil.test:PORT']");
    let mut probe = agent.probe();
    let visit = Call::exec(&["bash", "-c", &net.fill("exec 3<>/dev/tcp/evil.test/PORT")]);
    probe.fails(&visit, &[Errno::CHILD]);
    approve(&agent, &net.target("evil.test"), &["--once"]);
    probe.succeeds(&visit);
    probe.fails(&visit, &[Errno::CHILD]);
    assert_eq!(resolve(&mut agent.probe(), "evil.test"), "");
}

fn allow_and_patterns_open_a_name_at_once() {
    let (net, scratch, _) = setup("");
    let (name, target) = ("app.example.test", net.target("app.example.test"));
    for (rules, by_answer) in [
        ("", false),
        ("[deny]\nconnect = ['*.test:*']", false),
        ("[ask]\nconnect = ['*.test:PORT']", true),
        ("[ask]\nconnect = ['*:PORT']", true),
    ] {
        let agent = Agent::new(&scratch).rules(&net.fill(rules));
        let mut probe = agent.probe();
        assert_eq!(resolve(&mut probe, name), "", "{rules}");
        if by_answer {
            approve(&agent, &target, &["--pattern", &net.target("*.example.test")]);
        } else {
            guard(DEV, &["allow", "--agent", &agent.id, "connect", &target]).ok();
        }
        assert_eq!(resolve(&mut probe, name), APP, "{rules}");
        probe.succeeds(&net.connect(APP));
        assert_eq!(resolve(&mut probe, "evil.test"), "", "{rules}");
        if !by_answer {
            assert_eq!(
                agent.expect_event("connect", "evil.test:*").allow.as_deref(),
                Some("evil.test:*")
            );
        }

        let listing = guard(DEV, &["approvals", "list", "--json"]).json();
        let approval =
            listing["approved"].as_array().unwrap().iter().find(|it| it["agent"] == *agent.id);
        guard(DEV, &["approvals", "revoke", approval.unwrap()["id"].as_str().unwrap()]).ok();
        probe.is_denied(&net.connect(APP));
    }
}
