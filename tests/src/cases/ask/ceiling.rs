//! A ceiling that asks.

use super::*;

cases!(the_ceiling_asks_whatever_the_policy_and_no_answer_lifts_its_denies);

fn the_ceiling_asks_whatever_the_policy_and_no_answer_lifts_its_denies() {
    let daemon = Daemon::own();
    let scratch = Scratch::new();
    let [once, more, denied, unnamed] = ["once.md", "more.md", "secret.md", "other"]
        .map(|name| scratch.write(&format!("~/notes/{name}"), ""));
    let rules = "version = 1\nextends = ['system']\ndeny.read = ['~/notes/secret.md']
        allow = { exec = ['/usr/**'], write = ['~/work/**'] }
        ask = { command = ['touch *'], read = ['~/notes/*.md'] }";
    daemon.write("ceiling.toml", rules);
    guard(ROOT, &["reload"]).ok();
    let agent = Agent::new(&scratch).unrestricted();

    Job::sh(&agent.clone().flags(&["--audit"]), "touch made").answered("deny").exits(KILLED);
    assert!(!scratch.exists("made"));
    // With job control, a shell would see the stop if no listener hid it.
    Job::sh(&agent, "set -m; touch made").answered("allow --once").ok();
    assert!(scratch.exists("made"));

    let mut probe = agent.probe();
    let mut reads = |file: &String| probe.call(&Call::Read(file.clone())).is_ok();
    assert!(!reads(&once));
    left_request(&agent, "read", &once).answer("allow --once");
    assert_eq!([&once, &once, &more].map(&mut reads), [true, false, false]);
    left_request(&agent, "read", &more).answer("allow --force --pattern /home/dev/notes/*.md");
    assert!(reads(&more));
    let wide = ["allow", "--agent", &agent.id, "--force", "read", "/home/dev/notes/{more.md,*}"];
    guard(DEV, &wide).ok();
    assert_eq!([&more, &denied, &unnamed].map(reads), [true, false, false]);
}
