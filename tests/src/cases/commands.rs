//! Command rules, judged in the kernel on each exec.

mod assistant;

use super::ask::{Job, KILLED, setup};
use crate::support::*;

cases!(
    every_way_to_start_a_command_meets_the_same_rule,
    a_program_is_known_by_its_real_names_and_not_by_argv0,
    a_script_is_known_by_its_own_name,
    patterns_match_whole_commands,
    deny_beats_ask_and_ask_beats_allow,
    allow_command_settles_only_a_default_of_ask,
    long_arguments_do_not_slip_past_a_deny,
);

const DENY_RM: &str = "[allow]\nexec = ['${workspace}/**']\n[deny]\ncommand = ['rm -rf data']";

/// Runs each line in one guarded shell, and requires the status that goes with it.
#[track_caller]
fn expect_statuses(agent: &Agent, lines: &[(&str, i32)]) {
    let script: String = (lines.iter())
        .map(|(line, _)| format!("status=0; ({line}) >&2 || status=$?; echo $status\n"))
        .collect();
    let ran = Job::sh(agent, &script).finish_unasked().ok();
    let statuses = ran.stdout.lines().map(|status| status.parse().unwrap());
    let seen: Vec<(&str, i32)> = lines.iter().map(|line| line.0).zip(statuses).collect();
    let wrong: Vec<_> = seen.iter().filter(|line| !lines.contains(line)).collect();
    assert!(
        wrong.is_empty() && seen.len() == lines.len(),
        "{}\nunexpected: {wrong:#?}",
        ran.stderr
    );
}

fn every_way_to_start_a_command_meets_the_same_rule() {
    let (scratch, agent) = setup(DENY_RM);
    scratch.write("data/file", "");
    scratch.executable("clean.sh", "#!/bin/sh\nrm -rf data\n");
    let python = "import os, subprocess as s; assert s.call(['rm', '-rf', 'data']) == -9; \
                  os.execve(os.open('/bin/rm', 0), ['x', '-rf', 'data'], {})";
    expect_statuses(
        &agent,
        &[
            ("echo hello && rm -rf data", KILLED),
            (r#"r''m "-rf" $(echo data)"#, KILLED),
            ("./clean.sh", KILLED),
            ("env -i A=b nice /bin/rm -rf data", KILLED),
            ("echo data | xargs rm -rf", 125),
            ("find data -maxdepth 0 -exec rm -rf {} +", 1),
            (&format!("python3 -c \"{python}\""), KILLED),
        ],
    );
    assert!(scratch.exists("data/file"));
    let events = agent.events();
    assert_eq!(events.iter().map(|event| event.count).sum::<u64>(), 8, "{events:#?}");
    for event in events {
        assert_eq!([&event.verdict, &event.op], ["deny", "command"]);
        assert_eq!(event.target, "rm -rf data");
        assert_eq!(event.pattern(), Some("rm -rf data"), "{event:?}");
    }
    shell(DEV, "cd ~/work; ./clean.sh").ran().ok();
    assert!(!scratch.exists("data"));
}

fn a_program_is_known_by_its_real_names_and_not_by_argv0() {
    let (scratch, agent) = setup(DENY_RM);
    scratch.write("data/file", "");
    scratch.symlink("tidy", "/usr/bin/rm");
    scratch.symlink("rm", "/usr/bin/echo");
    expect_statuses(
        &agent,
        &[
            ("./tidy -rf data", KILLED),
            ("./rm -rf data", KILLED),
            ("exec -a ls rm -rf data", KILLED),
            ("exec -a rm /usr/bin/echo -rf data", 0),
        ],
    );
    assert!(scratch.exists("data/file"));
}

fn a_script_is_known_by_its_own_name() {
    let rules = "[allow]\nexec = ['${workspace}/**']\n[deny]\ncommand = ['deploy prod']";
    let (scratch, agent) = setup(rules);
    for (dir, interpreter) in [("a", "/bin/sh"), ("b", "/bin/sh -eu"), ("c", "/usr/bin/env sh")] {
        scratch.executable(&format!("{dir}/deploy"), format!("#!{interpreter}\n: > $1\n"));
    }
    scratch.symlink("ship", "a/deploy");
    let denied = ["a/deploy prod", "b/deploy prod", "c/deploy prod", "./ship prod"];
    let mut lines = denied.map(|line| (line, KILLED)).to_vec();
    lines.push(("b/deploy test", 0));
    expect_statuses(&agent, &lines);
    assert!(scratch.exists("test") && !scratch.exists("prod"));
}

fn patterns_match_whole_commands() {
    let (_scratch, agent) = setup("[deny]\ncommand = ['true push *', 'true if=*', 'true exact']");
    expect_statuses(
        &agent,
        &[
            ("env true push", KILLED),
            ("env true push origin main", KILLED),
            ("env true pushes", 0),
            ("env true x push", 0),
            ("env true if=/a/b of=c", KILLED),
            (r"env true if=$'\n\xff'", KILLED),
            ("env true exact", KILLED),
            ("env true exact more", 0),
            ("env true", 0),
        ],
    );
}

fn deny_beats_ask_and_ask_beats_allow() {
    let (scratch, agent) = setup(
        "[allow]\ncommand = ['touch *']\n[ask]\ncommand = ['touch a*']\n[deny]\ncommand = ['touch ab']",
    );
    expect_statuses(&agent, &[("touch x", 0), ("touch ab", KILLED)]);
    Job::sh(&agent, "touch a").answered("allow --once").ok();
    assert_eq!(["x", "a", "ab"].map(|name| scratch.exists(name)), [true, true, false]);
}

fn allow_command_settles_only_a_default_of_ask() {
    let (scratch, agent) = setup("");
    let policy = |default: &str| {
        agent.clone().policy(&format!(
            "version = 1\nextends = ['system']\n[default]\nexec = '{default}'
             [allow]\nexec = ['/usr/bin/bash', '/usr/lib/**']\ncommand = ['uname -s', 'id', 'touch *']
             [deny]\nexec = ['/usr/bin/id']"
        ))
    };
    let asking = policy("ask");
    expect_statuses(&asking, &[("uname -s", 0), ("id", 126), ("touch made", 1)]);
    assert!(!scratch.exists("made"));
    Job::sh(&asking, "uname -a").answered("deny").exits(KILLED);
    expect_statuses(&policy("deny"), &[("uname -s", 126)]);
}

fn long_arguments_do_not_slip_past_a_deny() {
    let (_scratch, agent) = setup("[deny]\ncommand = ['true * --force']");
    // Nearly the 2 MiB that execve(2) takes with the default stack limit.
    let long = "printf -v a %0120000d 0; /bin/true $a $a $a $a $a $a $a $a $a $a $a $a $a $a $a $a";
    expect_statuses(
        &agent,
        &[
            (&format!("{long} --force"), KILLED),
            (&format!("{long} --gently"), 0),
            ("/bin/true {1..20000} --force", KILLED),
            ("printf -v a %0120000d 0; A=$a B=$a /bin/true x --force", KILLED),
        ],
    );
}
