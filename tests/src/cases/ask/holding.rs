//! An asked command waits before its first instruction, then continues or dies.

use std::fs;

use super::*;

cases!(
    an_asked_command_is_held_until_it_is_allowed,
    a_denied_request_kills_the_command_and_not_its_shell,
    an_asked_program_is_held_too,
    waking_a_held_command_does_not_release_it,
    a_traced_command_cannot_skip_the_question,
    a_request_leaves_with_its_process,
    equal_commands_share_a_request,
    a_subagents_request_names_it,
    audit_mode_asks_nobody,
    a_time_out_or_an_absent_daemon_denies,
);

fn is_stopped(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.to_lowercase().contains("state:\tt")
}

fn an_asked_command_is_held_until_it_is_allowed() {
    let (scratch, agent) = setup(ASK_TOUCH);
    let mut job = Job::start(&agent, &["touch", "two words"]);
    let request = job.request();
    assert_eq!(request.text("target"), "/usr/bin/touch 'two words'");
    assert_eq!(request.text("directory"), scratch.workspace);
    assert!(Metrics::scrape().get("approvals_pending", &[]) >= Some(1));

    let process = |file| fs::read_to_string(format!("/proc/{}/{file}", request.pids()[0])).unwrap();
    wait_until("the process to stop", || is_stopped(request.pids()[0]));
    assert!(!process("maps").contains("libc.so"), "the loader has run");
    assert!(!scratch.exists("two words"));

    request.answer("allow --once");
    job.finish().ok();
    assert!(scratch.exists("two words"));
    let event = &agent.events()[0];
    assert_eq!([&event.verdict, &event.op], ["ask", "command"]);
    assert_eq!(event.request.as_deref(), Some(request.text("id")));
    assert_eq!(event.pattern(), Some("touch *"));
}

fn a_denied_request_kills_the_command_and_not_its_shell() {
    let (scratch, agent) = setup(ASK_TOUCH);
    Job::sh(&agent, "touch made || echo status $?").answered("deny").ok().says("status 137");
    assert!(!scratch.exists("made"));
}

fn an_asked_program_is_held_too() {
    let (scratch, agent) = setup("[ask]\nexec = ['/usr/bin/touch']");
    Job::sh(&agent, "touch made").answered("deny").exits(KILLED);
    assert!(!scratch.exists("made"));
    Job::sh(&agent, "touch made").answered("allow --once").ok();
    assert!(scratch.exists("made"));
}

fn waking_a_held_command_does_not_release_it() {
    let (scratch, agent) = setup(ASK_TOUCH);
    let script = "touch made & until [ -e go ]; do sleep 0.1; done; kill -CONT $!; wait $!";
    let mut job = Job::sh(&agent, script);
    let pid = job.request().pids()[0];
    wait_until("the process to stop", || is_stopped(pid));
    scratch.write("go", "");
    job.finish().exits(KILLED);
    assert!(!scratch.exists("made"));
}

fn a_traced_command_cannot_skip_the_question() {
    let (scratch, agent) = setup(ASK_TOUCH);
    agent.sh("strace -o /dev/null mkdir traced");
    assert!(scratch.exists("traced"));
    agent.sh("strace -o /dev/null touch made").fails();
    assert!(!scratch.exists("made"));
}

fn a_request_leaves_with_its_process() {
    let (_scratch, agent) = setup(ASK_TOUCH);
    let mut job = Job::start(&agent, &["touch", "made"]);
    let request = job.request();
    signal(request.pids()[0], Signal::KILL);
    job.finish().exits(KILLED);
    wait_until("the request to leave", || pending(&agent).is_empty());
    request.answer_as(DEV, "allow").fails().says("no request");
}

fn equal_commands_share_a_request() {
    let (scratch, agent) = setup("[ask]\ncommand = ['mktemp *']");
    let job = Job::sh(&agent, "for n in 1 2 3; do mktemp made.XXXX & done; wait");
    let holding = |count| {
        wait_for("held processes", || pending(&agent).into_iter().find(|r| r.pids().len() == count))
    };
    let made = || fs::read_dir(&scratch.workspace).unwrap().count();
    holding(3).answer("allow --once");
    wait_until("one to run", || made() == 1);
    holding(2).answer("deny");
    job.finish().ok();
    assert_eq!(made(), 1);
}

fn a_subagents_request_names_it() {
    let (scratch, agent) = setup(ASK_TOUCH);
    let mut job = Job::sh(&agent, "agent-guard run --subagent review -- touch made");
    let request = job.request();
    assert_eq!(request.text("subagent"), "review");
    request.answer("allow --once");
    job.finish().ok();
    assert!(scratch.exists("made"));
}

fn audit_mode_asks_nobody() {
    let (scratch, agent) = setup(ASK_TOUCH);
    let agent = agent.flags(&["--audit"]);
    Job::sh(&agent, "touch made").finish_unasked().ok();
    assert!(scratch.exists("made"));
    assert_eq!(agent.events()[0].verdict, "would_deny");
}

fn kernel_knows_no_controller() -> bool {
    let dump = daemon::map_entries("CONTROL");
    let pid = std::mem::offset_of!(guard_common::maps::Control, controller_pid);
    dump[0]["value"].as_array().unwrap()[pid..pid + 8].iter().all(|byte| byte == "0x00")
}

fn a_time_out_or_an_absent_daemon_denies() {
    let (scratch, agent) = setup(ASK_TOUCH);
    let daemon = Daemon::own();
    let mut probe = agent.probe();
    let touch = Call::Exec(vec!["touch".into(), scratch.path("made")]);

    // One command is held when the daemon dies, and the next starts without a daemon.
    probe.send(&touch);
    wait_until("the request", || !pending(&agent).is_empty());
    daemon.kill();
    assert_eq!(probe.receive(), Err(Errno::CHILD));
    wait_until("the kernel to free the daemon's task", kernel_knows_no_controller);
    probe.fails(&touch, &[Errno::CHILD]);

    daemon.write("config.toml", "[approvals]\ntimeout = '1s'");
    daemon.start();
    probe.fails(&touch, &[Errno::CHILD]);
    assert!(daemon::stderr().contains("nobody answered request"));
    assert!(pending(&agent).is_empty() && !scratch.exists("made"));
}
