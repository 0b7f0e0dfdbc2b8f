//! What an approval covers, and for how long.

use super::*;

cases!(
    an_approval_covers_exactly_its_command,
    an_approval_is_for_one_agent_and_workspace,
    a_changed_script_or_program_asks_again,
    once_and_timed_approvals_end,
    an_approval_lifts_no_deny,
    approvals_survive_a_crash_and_yield_to_a_ceiling,
);

fn an_approval_covers_exactly_its_command() {
    let (scratch, agent) = setup(ASK_TOUCH);
    scratch.mkdir("sub");
    Job::sh(&agent, "touch a").answered("allow").ok();
    Job::sh(&agent, "rm a; /usr/bin/touch a; rm a; env touch a").finish_unasked().ok();
    assert!(scratch.exists("a"));
    for other in ["touch b", "touch a b", "cd sub; touch a", "LD_PRELOAD=x.so touch a"] {
        Job::sh(&agent, other).answered("deny").exits(KILLED);
    }
    assert!(!scratch.exists("b") && !scratch.exists("sub/a"));

    guard(DEV, &["approvals", "list"]).ok().says("/usr/bin/touch a").says("until revoked");
    listed(DEV, "approved", &agent)[0].answer("revoke");
    Job::sh(&agent, "touch a").answered("deny").exits(KILLED);
}

fn an_approval_is_for_one_agent_and_workspace() {
    let (scratch, agent) = setup(ASK_TOUCH);
    let script = "cd /; touch --version";
    Job::sh(&agent, script).answered("allow").ok();
    let mut elsewhere = agent.clone();
    elsewhere.workspace = scratch.mkdir("~/elsewhere");
    for other in [elsewhere, Agent::new(&scratch).rules(ASK_TOUCH)] {
        Job::sh(&other, script).answered("deny").exits(KILLED);
    }
}

fn a_changed_script_or_program_asks_again() {
    let rules = "[allow]\nexec = ['${workspace}/**']\n[ask]\ncommand = ['x.sh', 'sh x.sh', 'tool']";
    let (scratch, agent) = setup(rules);
    let install = |version: &str| {
        scratch.executable("x.sh", format!("#!/bin/bash\necho {version}\n"));
        let program = std::fs::read("/usr/bin/true").unwrap();
        scratch.executable("tool", [&program, version.as_bytes()].concat());
    };
    let commands = ["./x.sh", "sh x.sh", "./tool"];
    install("one");
    for command in commands {
        Job::sh(&agent, command).answered("allow").ok();
    }
    Job::sh(&agent, &commands.join(";")).finish_unasked().ok().says("one\none");
    install("two");
    for command in commands {
        Job::sh(&agent, command).answered("deny").exits(KILLED);
    }
}

fn once_and_timed_approvals_end() {
    let (_scratch, agent) = setup(ASK_TOUCH);
    Job::sh(&agent, "touch a").answered("allow --once").ok();
    Job::sh(&agent, "touch a").answered("allow --for 1s").ok();
    wait_until("the approval to expire", || listed(DEV, "approved", &agent).is_empty());
    Job::sh(&agent, "touch a").answered("allow --for 1h").ok();
    Job::sh(&agent, "touch a").finish_unasked().ok();
}

/// Approves `touch made` and reading `~/note`, and returns the script that does both.
fn approve_both(scratch: &Scratch, agent: &Agent) -> &'static str {
    let note = scratch.write("~/note", "the note");
    Job::sh(agent, "touch made; cat ~/note").answered("allow").fails();
    left_request(agent, "read", &note).answer("allow");
    "touch made || echo touch $?; cat ~/note || echo cat $?"
}

const ASK_BOTH: &str = "[ask]\ncommand = ['touch *']\nread = ['~/note']";

fn an_approval_lifts_no_deny() {
    let (scratch, agent) = setup(ASK_BOTH);
    let both = approve_both(&scratch, &agent);
    Job::sh(&agent, both).finish_unasked().says("the note").never_says("touch 137");

    let denying = agent.clone().rules(&ASK_BOTH.replace("ask", "deny"));
    Job::sh(&denying, both).finish_unasked().says("touch 137").says("cat 1");
    // An approved command is still bound by the file rules.
    let confined = agent.rules(&format!("{ASK_BOTH}\n[deny]\nwrite = ['${{workspace}}/made']"));
    Job::sh(&confined, "touch made").finish_unasked().exits(1).says("Permission denied");
}

fn approvals_survive_a_crash_and_yield_to_a_ceiling() {
    let (scratch, agent) = setup(ASK_BOTH);
    let daemon = Daemon::own();
    let both = approve_both(&scratch, &agent);
    daemon.kill();
    daemon.start();
    Job::sh(&agent, both).finish_unasked().says("the note").never_says("touch 137");
    let answers = sh(&format!("grep -F '\"{}\"' /var/lib/agent-guard/answers.jsonl", agent.id));
    assert_eq!(answers.matches(r#""answer":"allow","by":"terminal:1000""#).count(), 2, "{answers}");

    let open = "[default]\nread = 'allow'\nwrite = 'allow'\ndelete = 'allow'\nexec = 'allow'";
    let ceiling = format!("version = 1\n{open}\n{}", ASK_BOTH.replace("ask", "deny"));
    daemon.write("ceiling.toml", &ceiling);
    guard(ROOT, &["reload"]).ok();
    Job::sh(&agent, both).finish_unasked().says("touch 137").says("cat 1");
}
