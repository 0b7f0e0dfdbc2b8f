//! Subagents: each gets the intersection of its layers, and is named in events and status.

use std::collections::BTreeSet;

use guard_common::limits::MAX_SUBAGENT_DEPTH;

use crate::support::*;

cases!(
    a_subagent_gets_only_what_every_layer_allows,
    a_subagent_cannot_widen,
    a_subagent_cannot_reach_its_parent_or_siblings,
    subagents_nest_to_the_limit_and_no_further,
    a_type_selects_its_policy_at_any_depth,
    status_shows_the_tree,
    a_command_keeps_its_meaning,
    many_commands_share_one_scope,
    a_bad_request_starts_nothing,
);

const ANYTHING: &str =
    "default = {read = 'allow', write = 'allow', exec = 'allow', connect = 'allow'}";

fn scratch() -> Scratch {
    Daemon::shared();
    Scratch::new()
}

/// Writes a policy that has only these lines.
fn policy(scratch: &Scratch, name: &str, lines: &str) -> String {
    scratch.write(&format!("{name}.toml"), format!("version = 1\n{lines}\n"))
}

/// A probe inside subagents, each given by the flags that follow `--subagent`.
fn probe(agent: &Agent, subagents: &[&[&str]]) -> Probe {
    let mut argv = Vec::new();
    for flags in subagents {
        argv.extend([&["agent-guard", "run", "--subagent"], *flags, &["--"]].concat());
    }
    argv.extend(Probe::ARGV);
    Probe::start(agent.command(&argv))
}

fn a_subagent_gets_only_what_every_layer_allows() {
    let scratch = scratch();
    let [open, by_agent, by_outer, by_inner] =
        ["open", "agent", "outer", "inner"].map(|name| scratch.write(name, "text"));
    let denying = |name| policy(&scratch, name, &format!("{ANYTHING}\ndeny.read = ['**/{name}']"));
    let (outer, inner) = (denying("outer"), denying("inner"));
    let agent = Agent::new(&scratch).rules("[deny]\nread = ['**/agent']");

    let mut nested = probe(&agent, &[&["a", "--policy", &outer], &["b", "--policy", &inner]]);
    nested.succeeds(&Call::Read(open));
    for (path, pattern) in
        [(by_agent, "**/agent"), (by_outer.clone(), "**/outer"), (by_inner.clone(), "**/inner")]
    {
        nested.is_denied(&Call::Read(path.clone()));
        let event = agent.expect_event("read", &path);
        assert_eq!((event.subagent.as_deref(), event.pattern()), (Some("a/b"), Some(pattern)));
    }
    let counted = [("agent", &*agent.id), ("role", "subagent"), ("op", "read")];
    assert!(Metrics::scrape().get("denials_total", &counted) >= Some(3));
    // A layer binds nobody above it.
    probe(&agent, &[&["a", "--policy", &outer]]).succeeds(&Call::Read(by_inner));
    agent.probe().succeeds(&Call::Read(by_outer));
}

fn a_subagent_cannot_widen() {
    let scratch = scratch();
    let outside = scratch.write("~/outside", "kept");
    let inside = scratch.write("inside", "kept");
    let anything = policy(&scratch, "anything", ANYTHING);
    let audit = policy(&scratch, "audit", "mode = 'audit'");
    let agent = Agent::new(&scratch).rules("[subagents]\nreader = 'read-only'");
    let reader: &[&str] = &["r", "--type", "reader"];

    for wider in [&anything, &audit] {
        probe(&agent, &[&["w", "--policy", wider]]).is_denied(&Call::Append(outside.clone()));
        for subagents in [
            &[reader, &["w", "--policy", wider]][..],
            &[&["r", "--type", "reader", "--policy", wider]],
        ] {
            probe(&agent, subagents).is_denied(&Call::Append(inside.clone()));
        }
    }
    // Neither its own id again nor a new agent leads out.
    probe(&agent, &[reader, &["r"]]).is_denied(&Call::Append(inside.clone()));
    let script = format!("agent-guard run --policy {anything} -- sh -c 'echo x > {outside}'");
    agent.sh(&format!("agent-guard run --subagent r -- {script}")).fails();
    assert_eq!(scratch.read(&outside) + &scratch.read(&inside), "keptkept");
    agent.probe().succeeds(&Call::Append(inside));
}

fn a_subagent_cannot_reach_its_parent_or_siblings() {
    let scratch = scratch();
    let script = r#"
        agent-guard run --subagent sibling -- sh -c 'touch up; exec sleep 600' &
        sibling=$!
        until [ -e up ]; do sleep 0.1; done
        reach='for pid; do
            kill -0 $pid && echo signal; head -c1 /proc/$pid/environ > /dev/null && echo environ
            (: < /proc/$pid/mem) && echo memory
        done 2> /dev/null | xargs echo reached:'
        agent-guard run --subagent curious -- sh -c "$reach" - $$ $sibling
        sh -c "$reach" - $sibling
        cgroup=$(findmnt -nt cgroup2 -o target)$(sed -n 's/^0:://p' /proc/$$/cgroup)
        agent-guard run --subagent curious -- sh -c "echo 0 > $cgroup/cgroup.procs" || echo stayed
        kill $sibling"#;
    let ran = Agent::new(&scratch).policy(&format!("version = 1\n{ANYTHING}")).sh(script).ok();
    assert_eq!(ran.stdout, "reached:\nreached: signal environ memory\nstayed\n");
}

fn subagents_nest_to_the_limit_and_no_further() {
    let scratch = scratch();
    let secret = scratch.write("secret", "text");
    let last = policy(&scratch, "last", &format!("{ANYTHING}\ndeny.read = ['**/secret']"));
    let agent = Agent::new(&scratch).rules("");
    let nest = |depth: usize, command: &str| {
        let run = |n| format!("agent-guard run --subagent s{n} ");
        let runs: Vec<_> = (1..=depth).map(run).collect();
        agent.sh(&format!("{}--policy {last} -- {command}", runs.join("-- ")))
    };

    assert_eq!(MAX_SUBAGENT_DEPTH, 8);
    nest(8, "cat secret").exits(1);
    let event = agent.expect_event("read", &secret);
    assert_eq!(event.subagent.as_deref(), Some("s1/s2/s3/s4/s5/s6/s7/s8"));
    nest(9, "touch started").exits(125).says("8");
    assert!(!scratch.exists("started"));
}

fn a_type_selects_its_policy_at_any_depth() {
    let scratch = scratch();
    let agent = Agent::new(&scratch).rules("[subagents]\nreader = 'read-only'");
    let create = |name| Call::Create(scratch.path(name));

    probe(&agent, &[&["a", "--type", "reader"]]).is_denied(&create("no"));
    probe(&agent, &[&["a"], &["b", "--type", "reader"]]).is_denied(&create("no"));
    assert_eq!(agent.expect_event("write", &scratch.path("no")).policy, "read-only");
    assert!(!scratch.exists("no"));
    probe(&agent, &[&["a", "--type", "unlisted"]]).succeeds(&create("yes"));

    // The scope of an earlier command with this id must not be taken for this one's.
    let script = "agent-guard run --subagent a -- touch first
        agent-guard run --subagent a --type reader -- touch second";
    agent.sh(script).fails();
    assert!(scratch.exists("first") && !scratch.exists("second"));
}

fn status_shows_the_tree() {
    let scratch = scratch();
    let agent = Agent::new(&scratch).rules("[subagents]\nreader = 'read-only'");
    let mut running = probe(&agent, &[&["review", "--type", "reader"], &["lint"]]);
    running.succeeds(&Call::List(scratch.path("")));

    let review = &agent.status().unwrap()["subagents"][0];
    assert_eq!(
        [&review["id"], &review["type"], &review["policy"]],
        ["review", "reader", "read-only"]
    );
    let lint = &review["subagents"][0];
    assert_eq!((lint["id"].as_str(), lint["processes"].as_u64()), (Some("lint"), Some(1)));
    guard(DEV, &["status"]).ok().says("review").says("lint");
    running.finish();
    wait_until("the agent to be forgotten", || agent.status().is_none());
}

fn a_command_keeps_its_meaning() {
    let scratch = scratch();
    scratch.mkdir("sub");
    let script = r#"cd sub; echo input | KEPT=1 agent-guard run --subagent s -- \
        sh -c 'echo "$(cat)|$PWD|$KEPT|$1|$AGENT_GUARD_SUBAGENT"; exit 9' - '--a  "b"'"#;
    let ran = Agent::new(&scratch).rules("").sh(script).exits(9);
    assert_eq!(ran.stdout, "input|/home/dev/work/sub|1|--a  \"b\"|s\n");
}

fn many_commands_share_one_scope() {
    let scratch = scratch();
    let agent = Agent::new(&scratch).rules("[subagents]\nreader = 'read-only'");
    let count = size("SUBAGENT_COMMANDS", 30);
    let script = format!(
        "for i in $(seq {count}); do
             agent-guard run --subagent s$((i % 2)) --type reader -- grep ^0:: /proc/self/cgroup
         done"
    );
    let cgroups = agent.sh(&script).ok().stdout;
    assert_eq!(cgroups.lines().count() as u64, count);
    assert_eq!(cgroups.lines().collect::<BTreeSet<_>>().len(), 2, "{cgroups}");
    wait_until("the scopes to be removed", || {
        !daemon::agent_cgroups().iter().any(|cgroup| cgroup.contains(&agent.id))
    });
}

fn a_bad_request_starts_nothing() {
    let scratch = scratch();
    let agent = Agent::new(&scratch).rules("");
    let broken = policy(&scratch, "broken", "[allow]\nraed = []");
    let long = "x".repeat(5000);
    for flags in
        ["''", "../up", "$'a\\nb'", &long, "a --policy absent", &format!("a --policy {broken}")]
    {
        agent.sh(&format!("agent-guard run --subagent {flags} -- touch started")).exits(125);
    }
    shell(DEV, "cd ~/work; agent-guard run --subagent a -- touch started").ran().exits(125);
    assert!(!scratch.exists("started"));
}
