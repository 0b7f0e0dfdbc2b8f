//! `run`: the command behaves as it would alone, and never starts unless it is guarded.

use std::fs;

use crate::support::daemon::{PINS, agent_cgroups};
use crate::support::*;

cases!(
    passes_on_streams_and_status,
    passes_on_signals,
    passes_on_the_terminal_and_sums_up_afterwards,
    a_command_that_suspends_itself_comes_back_with_fg,
    refuses_a_bad_policy_or_workspace_or_root,
    under_sudo_the_agent_is_the_invoking_user,
    audit_mode_blocks_nothing_and_reports,
    a_process_that_outlives_run_stays_guarded,
    without_a_daemon_a_missing_prerequisite_is_named,
    without_a_daemon_root_hosts_the_guard_even_on_hybrid_cgroups,
);
cases!(Needs::NO_BPF_LSM => nothing_starts_where_bpf_lsm_is_inactive);

fn start() -> (Scratch, Agent) {
    Daemon::shared();
    let scratch = Scratch::new();
    scratch.write(".env", "secret");
    let agent = Agent::new(&scratch).rules(NO_ENV);
    (scratch, agent)
}

#[track_caller]
fn never_starts(agent: &Agent) -> Ran {
    agent.sh("echo $((6 * 7))-started").exits(125).never_says("42-started")
}

fn passes_on_streams_and_status() {
    let (scratch, agent) = start();
    let input = fs::File::open(scratch.write("input", "in")).unwrap();
    let script = r#"cat; printf '[%s]' "$@" "$PWD" "$(id -u)"; echo err >&2; exit 7"#;
    let ran =
        agent.command(&["sh", "-c", script, "sh", "a b", "", "--"]).stdin(input).ran().exits(7);
    assert_eq!(ran.stdout, "in[a b][][--][/home/dev/work][1000]");
    assert_eq!(ran.stderr, "err\n");
    agent.sh("kill -KILL $$").exits(128 + 9);
    agent.command(&["no-such-program"]).ran().exits(127);
    agent.command(&[&scratch.executable("ungranted", "#!/bin/sh")]).ran().exits(126);
    agent.sh("cat .env 2>/dev/null").exits(1).says("/home/dev/work/.env").says("**/.env");
}

fn passes_on_signals() {
    let (scratch, agent) = start();
    let script = "trap 'exit 42' TERM; touch ready; while :; do sleep 0.1; done";
    let mut run = agent.command(&["bash", "-c", script]).spawn().unwrap();
    wait_until("the command to start", || scratch.exists("ready"));
    signal(run.id(), Signal::TERM);
    assert_eq!(run.wait().unwrap().code(), Some(42));
}

fn tmux(args: &[&str]) -> String {
    command(DEV, &["tmux"]).args(args).ran().ok().stdout
}

/// Waits until the terminal shows `text`, and returns all that it shows.
fn expect(text: &str) -> String {
    wait_for(text, || Some(tmux(&["capture-pane", "-pJ"])).filter(|screen| screen.contains(text)))
}

fn passes_on_the_terminal_and_sums_up_afterwards() {
    let (scratch, agent) = start();
    scratch.write(
        "session",
        format!(
            "PS1='guarded> ' agent-guard run --policy {} -- bash --norc; echo status $?; sleep 600",
            agent.policy.unwrap()
        ),
    );
    tmux(&["new-session", "-d", "-c", &scratch.workspace, "bash session"]);
    expect("guarded>");
    tmux(&["send-keys", "cat .env; sh -c 'echo $((6 * 7)); exec sleep 600'", "Enter"]);
    let screen = expect("42");
    assert!(screen.contains("Permission denied") && !screen.contains("**/.env"), "{screen}");
    // Ctrl-C ends the job, and neither the shell nor `run`.
    tmux(&["send-keys", "C-c"]);
    expect("^C\nguarded>");
    tmux(&["send-keys", "exit 3", "Enter"]);
    assert!(expect("status 3").contains("**/.env"));
    tmux(&["kill-server"]);
}

/// As a full-screen program does on Ctrl-Z, with the terminal's own signals off.
fn a_command_that_suspends_itself_comes_back_with_fg() {
    let (scratch, _) = start();
    scratch.write("editor", "kill -TSTP $$; echo resumed; read line; echo got-$line; exit 4");
    tmux(&["new-session", "-d", "-c", &scratch.workspace, "PS1='outer> ' bash --norc"]);
    expect("outer>");
    tmux(&["send-keys", "agent-guard run -- sh editor", "Enter"]);
    expect("Stopped");
    tmux(&["send-keys", "fg; echo status-$?", "Enter"]);
    expect("resumed");
    tmux(&["send-keys", "text", "Enter"]);
    assert!(expect("status-4").contains("got-text"));
    tmux(&["kill-server"]);
}

fn refuses_a_bad_policy_or_workspace_or_root() {
    let (scratch, agent) = start();
    never_starts(&agent.clone().policy("version = 1\n[allow]\nraed = []")).says(":3").says("read");
    never_starts(&agent.clone().named_policy("no-such-policy")).says("no-such-policy");
    never_starts(&agent.clone().called_by(ROOT)).says("--allow-root");
    for dir in [&scratch.home, "/"] {
        let mut run = command(DEV, &["agent-guard", "run", "--", "true"]);
        run.current_dir(dir).ran().exits(125).says("--workspace");
    }
}

fn under_sudo_the_agent_is_the_invoking_user() {
    let (_scratch, agent) = start();
    let mut sudo = agent.called_by(ROOT).command(&["sh", "-c", "echo $(id -u) $(id -G) $HOME"]);
    sudo.envs([("SUDO_USER", "dev"), ("SUDO_UID", "1000"), ("SUDO_GID", "1000")]);
    assert_eq!(sudo.ran().ok().stdout, "1000 1000 /home/dev\n");
}

fn audit_mode_blocks_nothing_and_reports() {
    let (scratch, by_flag) = start();
    let by_policy = Agent::new(&scratch).rules(&format!("mode = 'audit'\n{NO_ENV}"));
    for agent in [by_flag.flags(&["--audit"]), by_policy] {
        scratch.write("~/outside", "");
        agent.sh("cat .env; rm ~/outside; touch ~/outside").ok().says("secret");
        let events = agent.events();
        assert!(events.iter().all(|event| event.verdict == "would_deny"), "{events:?}");
        for op in ["read", "delete", "write"] {
            assert!(events.iter().any(|event| event.op == op), "no {op} in {events:?}");
        }
    }
}

fn a_process_that_outlives_run_stays_guarded() {
    let (scratch, agent) = start();
    let later = "until [ -e go ]; do sleep 0.1; done; cat .env >partial 2>&1; mv partial result";
    agent.sh(&format!("setsid sh -c '{later}' </dev/null >/dev/null 2>&1 &")).ok();
    assert!(agent.status().is_some());
    scratch.write("go", "");
    wait_until("the orphan to finish", || scratch.exists("result"));
    assert!(scratch.read("result").contains("Permission denied"));
    agent.expect_event("read", &scratch.path(".env"));
    wait_until("the agent to be forgotten", || agent.status().is_none());
}

/// Takes the cgroup v2 hierarchy away from its usual place for a while.
struct WithoutCgroups(Option<Mount>);

impl WithoutCgroups {
    fn new() -> Self {
        sh("umount --lazy /sys/fs/cgroup");
        Self(Some(Mount::tmpfs("/sys/fs/cgroup")))
    }
}

impl Drop for WithoutCgroups {
    fn drop(&mut self) {
        self.0 = None;
        sh("mount -t cgroup2 cgroup2 /sys/fs/cgroup");
    }
}

fn embedded_agent(scratch: &Scratch) -> Agent {
    Agent::new(scratch).rules(NO_ENV).called_by(ROOT).flags(&["--user", "dev"])
}

fn doctor_says(user: User, status: &str) -> Ran {
    let doctor = guard(user, &["doctor", "--json"]).fails();
    assert_eq!(doctor.json()["status"], status, "{}", doctor.stdout);
    doctor
}

fn without_a_daemon_a_missing_prerequisite_is_named() {
    let _daemon = Daemon::unloaded();
    let scratch = Scratch::new();
    never_starts(&Agent::new(&scratch)).says("sudo");
    doctor_says(DEV, "needs_root");

    let agent = embedded_agent(&scratch);
    {
        let _hidden = Mount::tmpfs("/sys/kernel/btf");
        never_starts(&agent).says("BTF");
        doctor_says(ROOT, "unsupported").says("BTF");
    }
    {
        let _hidden = WithoutCgroups::new();
        never_starts(&agent).says("cgroup");
    }
    // As in a container, where root may not load programs.
    let mut confined = command(ROOT, &["setpriv", "--bounding-set=-bpf,-sys_admin,-perfmon"]);
    confined.args(["agent-guard", "run", "--user", "dev", "--", "touch", "started"]);
    confined.current_dir(&scratch.workspace).ran().exits(125).says("refuses to load");
    assert!(!scratch.exists("started"));
}

fn without_a_daemon_root_hosts_the_guard_even_on_hybrid_cgroups() {
    let _daemon = Daemon::unloaded();
    let _moved = WithoutCgroups::new();
    let _v1 = Mount::new("-t cgroup -o none,name=systemd cgroup", "/sys/fs/cgroup/systemd");
    let _v2 = Mount::new("-t cgroup2 cgroup2", "/sys/fs/cgroup/unified");
    let scratch = Scratch::new();
    let secret = scratch.write(".env", "");
    let agent = embedded_agent(&scratch);

    let mut probe = agent.probe();
    probe.succeeds(&Call::Create(scratch.path("file")));
    probe.is_denied(&Call::Read(secret.clone()));
    assert_eq!(Metrics::scrape().get("denials_total", &[("agent", &agent.id)]), Some(1));
    assert!(probe.finish().success());
    assert_eq!(agent.events()[0].target, secret);
    wait_until("the guard to unload itself", || !fs::exists(PINS).unwrap());
    drop((_v2, _v1, _moved));
    assert_eq!(agent_cgroups(), [""; 0]);
}

/// There programs attach without an error, and enforce nothing.
fn nothing_starts_where_bpf_lsm_is_inactive() {
    never_starts(&embedded_agent(&Scratch::new())).says("lsm=");
    doctor_says(ROOT, "needs_reboot").says("lsm=");
    guard(ROOT, &["daemon"]).fails().says("lsm=");
}
