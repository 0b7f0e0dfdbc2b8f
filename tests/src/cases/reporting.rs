//! Events, metrics and listings.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::support::daemon::EVENT_LOG;
use crate::support::*;

cases!(
    an_event_says_who_tried_what_and_which_rule_refused,
    every_operation_is_reported_and_counted,
    hostile_names_stay_text,
    events_can_be_listed_summed_up_and_followed,
    status_and_explain_describe_a_running_agent,
    doctor_passes_on_a_working_machine,
);

fn start() -> (Scratch, Agent) {
    Daemon::shared();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).rules(NO_ENV);
    (scratch, agent)
}

fn an_event_says_who_tried_what_and_which_rule_refused() {
    let (scratch, agent) = start();
    let secret = scratch.write(".env", "");
    let pid = agent.sh("echo $$; exec cat .env").fails().stdout;
    let policy = agent.policy.as_ref().unwrap();

    let [recorded] = agent.events().try_into().unwrap();
    for event in [recorded, agent.expect_event("read", &secret)] {
        assert_eq!((event.version, event.count, event.uid), (1, 1, DEV.uid));
        assert_eq!(
            (event.pid.to_string().as_str(), event.exe.as_str()),
            (pid.trim(), "/usr/bin/cat")
        );
        assert_eq!((&event.agent, &event.subagent), (&agent.id, &None));
        assert_eq!(
            [&event.host, &event.verdict, &event.op, &event.target],
            ["guest", "deny", "read", &secret]
        );
        assert!(policy.contains(&event.policy) && !event.policy_hash.is_empty(), "{event:?}");
        let age = sh(&format!("echo $(($(date +%s) - $(date +%s -d {})))", event.time));
        assert!(event.time.ends_with('Z') && age.parse::<i64>().unwrap().abs() < 600, "{event:?}");
        let rule = event.rule.unwrap();
        assert_eq!((rule.tier.as_str(), rule.pattern.as_str(), rule.line), ("deny", "**/.env", 4));
        assert!(policy.ends_with(&rule.file), "{rule:?}");
    }
}

fn every_operation_is_reported_and_counted() {
    let (scratch, agent) = start();
    let (file, dir) = (scratch.write("~/file", ""), scratch.mkdir("~/dir"));
    let program = scratch.executable("program", "#!/bin/sh");
    let servers = ["127.0.0.1:0", "[::1]:0", &scratch.path("sock"), "@name"].map(Server::stream);
    let mut attempts = vec![
        (Call::Read(file.clone()), "read", file.clone()),
        (Call::List(dir.clone()), "read", format!("{dir}/")),
        (Call::Chmod(file.clone()), "write", file.clone()),
        (Call::Create(format!("{dir}/new")), "write", format!("{dir}/new")),
        (Call::Unlink(file.clone()), "delete", file),
        (Call::exec(&[&program]), "exec", program),
    ];
    for (Server { address, .. }, prefix) in servers.iter().zip(["", "", "unix:", "unix:"]) {
        attempts.push((Call::Connect(address.clone()), "connect", format!("{prefix}{address}")));
    }

    let mut probe = agent.probe();
    for (call, op, target) in &attempts {
        probe.is_denied(call);
        assert!(agent.expect_event(op, target).rule.is_none(), "a default has no rule");
    }
    let metrics = Metrics::scrape();
    for (op, count) in [("read", 2), ("write", 2), ("delete", 1), ("exec", 1), ("connect", 4)] {
        let labels = [("agent", &*agent.id), ("op", op), ("verdict", "deny"), ("role", "agent")];
        assert_eq!(metrics.get("denials_total", &labels), Some(count), "{op} in {}", metrics.0);
    }
    assert_eq!(metrics.get("enforcing", &[]), Some(1));
    assert_eq!(metrics.get("build_info", &[]), Some(1));
    assert!(metrics.get("agents", &[]) >= Some(1));
    assert!(!metrics.0.contains(&scratch.home), "a path is a label");
}

fn hostile_names_stay_text() {
    let (scratch, agent) = start();
    let name = scratch.write("\u{1b}[2J\n{\"agent\":\"forged\"}\u{202e}/.env", "");
    sh(r"mkdir /home/dev/work/$'\xff'; touch /home/dev/work/$'\xff'/.env");
    let run = agent.sh("cat */.env 2>/dev/null").fails();
    assert_eq!(agent.events().len(), 2);
    agent.expect_event("read", &name);
    assert!(read_events(EVENT_LOG).iter().all(|event| event.agent != "forged"));
    let list =
        |flags: &[&str]| guard(DEV, &[&["events", "--agent", &agent.id], flags].concat()).ok();
    for shown in [run, list(&[]), list(&["--summary"])] {
        shown.says("[2J").never_says("\u{1b}[2J").never_says("\n{").never_says("\u{202e}");
    }
}

fn events_can_be_listed_summed_up_and_followed() {
    let (scratch, agent) = start();
    let (early, late) = (scratch.write("early/.env", ""), scratch.write("late/.env", ""));
    let mut probe = agent.probe();
    probe.succeeds(&Call::Read(early.clone()).times(37));
    wait_until("all events", || agent.logged().iter().map(|event| event.count).sum::<u64>() == 37);

    let list =
        |flags: &[&str]| guard(DEV, &[&["events", "--agent", &agent.id], flags].concat()).ok();
    let listed = list(&["--json", "--since", "1h"]).stdout;
    assert_eq!(listed.lines().map(|line| Event::parse(line).count).sum::<u64>(), 37);
    list(&["--summary"]).says("37").says(&early);
    list(&["--since", "1ms"]).never_says(&early);
    guard(DEV, &["events", "--agent", "nobody"]).ok().never_says(&early);

    let mut follow =
        command(DEV, &["agent-guard", "events", "--follow", "--json", "--agent", &agent.id]);
    let mut follower = follow.stdout(Stdio::piped()).spawn().unwrap();
    let stop = scratch.path("stop");
    probe.send(&Call::RepeatUntil(stop.clone(), Box::new(Call::Read(late.clone()))));
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| Event::parse(&line.unwrap()).target == late));
    scratch.write(&stop, "");
    follower.kill().unwrap();
    follower.wait().unwrap();
}

fn status_and_explain_describe_a_running_agent() {
    let (scratch, agent) = start();
    let probe = agent.probe();
    let status = agent.status().unwrap();
    assert_eq!(
        [&status["user"], &status["workspace"], &status["mode"]],
        ["dev", &scratch.workspace, "enforce"]
    );
    assert_eq!([&status["uid"], &status["processes"]], [1000, 1]);
    guard(DEV, &["status"]).ok().says(&agent.id);

    let explain =
        |name| guard(DEV, &["explain", "--agent", &agent.id, "read", &scratch.path(name)]);
    assert!(explain(".env").exits(1).says("**/.env").stdout.starts_with("deny"));
    assert!(explain("file").ok().stdout.starts_with("allow"));
    probe.finish();
    wait_until("the agent to be forgotten", || agent.status().is_none());
}

fn doctor_passes_on_a_working_machine() {
    Daemon::shared();
    for user in [ROOT, DEV] {
        assert_eq!(guard(user, &["doctor", "--json"]).ok().json()["status"], "ok");
    }
}
