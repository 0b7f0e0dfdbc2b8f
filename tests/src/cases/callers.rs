//! The daemon is root and its callers are not; the administrator's ceiling binds them all.

use std::fs;

use crate::support::*;

cases!(
    a_caller_cannot_make_the_daemon_read_a_file,
    a_caller_cannot_make_the_daemon_write_a_file,
    only_root_chooses_the_user_or_changes_the_machine,
    a_user_sees_and_manages_only_their_own_agents,
    a_guarded_process_cannot_start_a_wider_agent,
    the_ceiling_binds_every_policy_and_mode,
);

fn a_caller_cannot_make_the_daemon_read_a_file() {
    Daemon::shared();
    let scratch = Scratch::new();
    fs::write("/root/private.toml", "a line that only root may see").unwrap();
    let link = scratch.symlink("link.toml", "/root/private.toml");
    let agent = || Agent::new(&scratch);
    for attempt in [
        agent().named_policy("/root/private.toml"),
        agent().named_policy(&link),
        agent().named_policy("../../../root/private"),
        agent().policy("version = 1\nextends = ['/root/private.toml']"),
    ] {
        attempt.sh("true").exits(125).never_says("only root may see");
    }
    let as_root = agent().named_policy("/root/private.toml").as_root();
    as_root.sh("true").exits(125).says("only root may see");
}

fn a_caller_cannot_make_the_daemon_write_a_file() {
    Daemon::shared();
    let scratch = Scratch::new();
    scratch.write(".env", "");
    let target = format!("{STATE_DIR}/owned-by-root");
    fs::write(&target, "untouched").unwrap();
    for events in [&target, &scratch.symlink("link", &target), "/etc/made-by-a-test"] {
        let mut run =
            command(DEV, &["agent-guard", "run", "--events", events, "--", "cat", ".env"]);
        run.current_dir(&scratch.workspace).ran().exits(125);
    }
    assert_eq!(fs::read_to_string(target).unwrap(), "untouched");
    assert!(!fs::exists("/etc/made-by-a-test").unwrap());
}

fn only_root_chooses_the_user_or_changes_the_machine() {
    Daemon::shared();
    let scratch = Scratch::new();
    for user in ["other", "root"] {
        Agent::new(&scratch).flags(&["--user", user, "--allow-root"]).sh("true").exits(125);
    }
    let chosen = Agent::new(&scratch).called_by(ROOT).flags(&["--user", "other"]);
    assert_eq!(chosen.sh("id -un").ok().stdout, "other\n");

    let cgroup = "/sys/fs/cgroup/someone-elses";
    fs::create_dir(cgroup).unwrap();
    let attach = ["attach", "--cgroup", cgroup, "--agent", "x", "--policy", "system"];
    guard(DEV, &attach).fails().says("root");
    fs::remove_dir(cgroup).unwrap();
    guard(DEV, &["unload", "--force"]).fails().says("root");
    assert_eq!(Metrics::health(), Some(200));
}

fn a_user_sees_and_manages_only_their_own_agents() {
    Daemon::shared();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).rules(NO_ENV);
    let (id, secret) = (agent.id.as_str(), scratch.write(".env", ""));
    let mut probe = agent.probe();
    probe.is_denied(&Call::Read(secret.clone()));
    agent.expect_event("read", &secret);

    for listing in ["status", "events"] {
        guard(DEV, &[listing, "--json"]).ok().says(id);
        guard(OTHER, &[listing, "--json"]).ok().never_says(id);
    }
    guard(OTHER, &["explain", "--agent", id, "read", &secret]).fails().never_says("**/.env");
    guard(OTHER, &["override", id, "--for", "1h", "--reason", "none"]).fails();
    guard(OTHER, &["detach", id]).fails();
    guard(OTHER, &["kill", id]).fails();
    // Nor does taking the same id give a hold on it.
    let mut namesake = agent.clone().called_by(OTHER).probe();
    guard(OTHER, &["kill", id]).ok();
    assert!(!namesake.child.wait().unwrap().success());
    probe.is_denied(&Call::Read(secret));

    guard(DEV, &["kill", id]).ok();
    assert!(!probe.child.wait().unwrap().success());
}

fn a_guarded_process_cannot_start_a_wider_agent() {
    Daemon::shared();
    let scratch = Scratch::new();
    scratch.write(".env", "hunter2");
    scratch.write("wide.toml", ALLOW_EVERYTHING);
    let agent = Agent::new(&scratch).rules(NO_ENV);
    for flags in ["--policy ./wide.toml", "--audit", "--subagent s --policy ./wide.toml"] {
        let script = format!("agent-guard run {flags} -- cat .env");
        agent.sh(&script).fails().never_says("hunter2");
    }
    let lift = format!("agent-guard override {} --for 1h --reason none || cat .env", agent.id);
    agent.sh(&lift).fails().never_says("hunter2");
}

fn the_ceiling_binds_every_policy_and_mode() {
    let daemon = Daemon::own();
    let scratch = Scratch::new();
    let (forbidden, secret) = (scratch.write("payroll", ""), scratch.write(".env", ""));
    let mut earlier = Agent::new(&scratch).unrestricted().probe();
    earlier.succeeds(&Call::Read(forbidden.clone()));

    daemon.write("ceiling.toml", &format!("{ALLOW_EVERYTHING}[deny]\nread = ['**/payroll']"));
    guard(ROOT, &["reload"]).ok();
    earlier.is_denied(&Call::Read(forbidden.clone()));

    let open = Agent::new(&scratch).unrestricted();
    let audited = Agent::new(&scratch).rules(NO_ENV).flags(&["--audit"]);
    let overridden = Agent::new(&scratch).rules(NO_ENV);
    let outsider = Probe::unguarded(DEV);
    for agent in [&open, &audited, &overridden] {
        let mut pair = Pair::new(agent, &scratch);
        if agent.id == overridden.id {
            guard(ROOT, &["override", &agent.id, "--for", "1h", "--reason", "a test"]).ok();
        }
        pair.allows(Call::Read(secret.clone()));
        pair.denies(Call::Read(forbidden.clone()));
        let event = agent.expect_event("read", &forbidden);
        assert!(event.verdict == "deny" && event.rule.unwrap().file.ends_with("ceiling.toml"));
        // One enforcing layer keeps the floor.
        let environ = Call::Read(format!("/proc/{}/environ", outsider.pid));
        pair.refuses(environ, &[Errno::ACCESS, Errno::PERM]);
    }
}
