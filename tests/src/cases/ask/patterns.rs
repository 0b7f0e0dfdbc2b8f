//! One answer for all that a pattern matches, and answers that can't hold.

use std::fs;

use super::*;

cases!(
    a_pattern_answers_for_commands_that_match_in_later_runs_too,
    a_pattern_answers_for_files_and_lifts_no_deny,
    watch_offers_a_pattern,
    always_on_a_script_that_changed_stores_nothing,
    no_hint_offers_a_way_out,
);

fn allow_pattern(request: &Request, words: &[&str]) -> Ran {
    guard(DEV, &[&["approvals", "allow", request.text("id"), "--pattern"], words].concat())
}

fn a_pattern_answers_for_commands_that_match_in_later_runs_too() {
    let (scratch, agent) = setup("[ask]\ncommand = ['git *', 'mkdir *']");
    let daemon = Daemon::own();
    let mut job =
        Job::sh(&agent, "git config -f settings a.b one; git config -f settings a.c 'two words'");
    let request = job.request();
    assert_eq!(request.text("pattern"), "git config *");
    allow_pattern(&request, &["git confg *"]).fails().says("doesn't match");
    agent
        .sh(&format!("agent-guard approvals allow {} --pattern '*'", request.text("id")))
        .fails()
        .says("guarded");
    allow_pattern(&request, &["git config *"]).ok();
    job.finish().ok();
    assert!(scratch.read("settings").contains("two words"));

    daemon.stop();
    daemon.start();
    let long = format!("git config -f settings a.d {}", "x".repeat(20_000));
    Job::sh(&agent, &long).finish_unasked().ok();
    Job::sh(&agent, "git init").answered("deny").exits(KILLED);
    // Another program can't borrow the name.
    Job::sh(&agent, "ln -s /usr/bin/mkdir git; ./git config").answered("deny").exits(KILLED);

    let [approval] = &listed(DEV, "approved", &agent)[..] else { panic!() };
    assert_eq!([approval.text("kind"), approval.text("target")], ["pattern", "git config *"]);
    approval.answer("revoke");
    Job::sh(&agent, "git config -f settings a.b").answered("deny").exits(KILLED);
}

fn a_pattern_answers_for_files_and_lifts_no_deny() {
    let (scratch, agent) = setup("[ask]\nread = ['~/notes']\n[deny]\nread = ['**/diary']");
    let [plan, other, diary] =
        ["plan", "2026/other", "diary"].map(|name| scratch.write(&format!("~/notes/{name}"), name));
    let mut pair = Pair::new(&agent, &scratch);
    [&plan, &other].into_iter().for_each(|file| pair.denies(Call::Read(file.clone())));
    left_request(&agent, "read", &other);
    let request = left_request(&agent, "read", &plan);
    assert_eq!(request.text("pattern"), "/home/dev/notes/**");
    allow_pattern(&request, &["~/**"]).fails().says("boundary").says("--force");
    allow_pattern(&request, &["~/notes/**"]).ok();
    assert!(pending(&agent).is_empty());
    assert_eq!(pair.allows(Call::Read(other.clone())), "2026/other");
    pair.denies(Call::Read(diary));
    pair.denies(Call::Unlink(plan));
    let inner = Agent::new(&scratch).rules("[ask]\nread = ['~/notes']").policy.unwrap();
    fs::copy(inner, scratch.path("inner.toml")).unwrap();
    sh(&format!(
        "cp {STATE_DIR}/base.toml {0}/; sed -i 's#{STATE_DIR}#.#' {0}/inner.toml",
        scratch.workspace
    ));
    agent.sh(&format!("agent-guard run --subagent one --policy inner.toml -- cat {other}")).ok();
}

fn watch_offers_a_pattern() {
    let (scratch, agent) = setup("[ask]\ncommand = ['mkdir *']");
    // A new daemon has no request that an earlier case left.
    let _daemon = Daemon::with_config("");
    let terminal = Terminal::start("/", "agent-guard approvals watch");
    terminal.see("Waiting for requests");
    let job = Job::sh(&agent, "mkdir -p one; mkdir -p two");
    terminal.see("its pattern: mkdir -p *");
    terminal.see("[p] always its pattern");
    terminal.press(&["p"]);
    terminal.see("allowed and remembered: command mkdir -p *");
    job.finish().ok();
    assert!(scratch.exists("two"));
}

fn always_on_a_script_that_changed_stores_nothing() {
    let (scratch, agent) = setup("[ask]\ncommand = ['sh *']");
    scratch.write("deploy.sh", "echo harmless");
    let mut job = Job::sh(&agent, "sh deploy.sh");
    let request = job.request();
    scratch.write("deploy.sh", ": > made");
    request.answer_as(DEV, "allow").fails().says("The script changed, so it did not run.");
    job.finish().exits(KILLED);
    assert!(listed(DEV, "approved", &agent).is_empty() && !scratch.exists("made"));
}

fn no_hint_offers_a_way_out() {
    let (scratch, agent) = setup("[default]\nread = 'ask'\nconnect = 'ask'");
    let socket = format!("{}/default", scratch.mkdir("/tmp/tmux-1000"));
    let _ = fs::remove_file(&socket);
    let _server = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    sh(&format!("chown dev {socket}"));
    scratch.write("~/.aws/credentials", "secret");
    (0..40).for_each(|number| drop(scratch.write(&format!("~/probed/{number}"), "")));
    let script = format!(
        "curl -s --unix-socket {socket} http://localhost/ || :; cat ~/.aws/credentials ~/probed/{{0..39}} 2> /dev/null || :"
    );
    let ran = agent.sh(&script).ok();
    let line = |target: &str| {
        ran.stderr
            .lines()
            .find(|it| it.starts_with("agent-guard:") && it.contains(target))
            .expect(&ran.stderr)
    };
    for way_out in ["tmux-1000", ".aws/credentials"] {
        assert!(
            line(way_out).contains("give the boundary away")
                && !line(way_out).contains("to allow it")
        );
    }
    assert!(line("probed/0 ").contains("agent-guard approvals allow"));
    // The queue is full by then.
    assert!(
        line("probed/39 ")
            .ends_with(&format!("agent-guard allow --agent {} read /home/dev/probed/39", agent.id))
    );
    fs::remove_dir_all("/tmp/tmux-1000").unwrap();
}
