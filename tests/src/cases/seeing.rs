//! What a person and an administrator are told.

use super::ask::{deny_earlier_requests, held, setup};
use crate::support::*;

cases!(
    a_full_screen_program_hides_no_request,
    the_closing_summary_names_the_preset_and_what_was_allowed,
    settings_are_offered_with_a_warning_of_their_token,
    a_variable_names_the_models_server,
    an_audit_refuses_no_workspace_and_needs_none,
    explain_agrees_with_the_ceiling_about_a_harness,
    a_log_that_cannot_be_written_is_told_of,
    a_summary_of_activity_folds_the_state_of_tools,
);

fn a_full_screen_program_hides_no_request() {
    let (scratch, agent) = setup("ask.command = ['touch *']");
    deny_earlier_requests();
    let script = "stty -icanon; touch made & until /usr/local/bin/agent-guard status --line | grep WAITING; do :; done; wait";
    let run =
        format!("agent-guard run --agent {} --policy {}", agent.id, agent.policy.as_ref().unwrap());
    scratch.write("script", script);
    let terminal = Terminal::start(&scratch.workspace, &format!("read; {run} -- bash script"));
    let output = scratch.write("~/output", "");
    terminal.copy_output(&output);
    terminal.press(&["Enter"]);
    let request = held(&agent);
    terminal.see("agent-guard: enforce, denials");
    guard(DEV, &["status", "--line"]).ok().says("WAITING 1");
    let notification = format!("\x1b]9;agent-guard: {} asks: command touch made; ", agent.id);
    wait_until("the notification", || scratch.read(&output).contains(&notification));
    request.answer("allow --once");
    assert!(!terminal.see("ended with 0").contains("asks:"));
    guard(DEV, &["status", "--line"]).ok().never_says("WAITING");
}

fn the_closing_summary_names_the_preset_and_what_was_allowed() {
    Daemon::shared();
    let scratch = Scratch::new();
    for name in [".ssh/config", ".ssh/known_hosts", ".ssh/id_ed25519", "notes", "plans"] {
        scratch.write(&format!("~/{name}"), "");
    }
    let script = "cat ~/.ssh/{config,known_hosts,id_ed25519} ~/notes ~/plans; echo tried; read";
    scratch.write("script", script);
    let agent = Agent::new(&scratch);
    let run = format!("agent-guard run --agent {} --no-checkpoint -- bash script", agent.id);
    let terminal = Terminal::start(&scratch.workspace, &run);
    terminal.see("tried");
    guard(DEV, &["allow", "--agent", &agent.id, "read", "/home/dev/notes"]).ok();
    terminal.press(&["Enter"]);
    let screen = terminal.see("ended with 0");
    assert_eq!(screen.matches("--with ssh-agent").count(), 1);
    assert!(screen.contains("/home/dev/notes has been allowed since"));
    let offers = Vec::from_iter(screen.lines().filter(|it| it.contains("to allow it:")));
    assert!(matches!(offers[..], [offer] if offer.ends_with("/plans")), "{offers:?}");
}

fn settings_are_offered_with_a_warning_of_their_token() {
    Daemon::shared();
    let scratch = Scratch::new();
    scratch.write("~/.npmrc", "fund=false\n//registry.npmjs.org/:_authToken=npm_hunter2\n");
    scratch.write("~/.config/new/settings", "token = hunter2");
    Agent::new(&scratch)
        .sh("cat ~/.npmrc ~/.config/new/settings")
        .says("it may hold credentials")
        .says("with any token there: agent-guard allow --everywhere");
}

fn a_variable_names_the_models_server() {
    Daemon::shared();
    let (scratch, server) = (Scratch::new(), Server::stream("127.0.0.1:0"));
    let agent = Agent::new(&scratch).named_policy("claude");
    let connect = format!(": </dev/tcp/127.0.0.1/{}", server.port());
    agent.sh(&connect).fails();
    let agent = agent.env("ANTHROPIC_BASE_URL", &format!("http://{}/v1", server.address));
    agent
        .sh(&format!("{connect}; echo own; bash -c '{connect}' || echo refused"))
        .says("own\nrefused");
    agent
        .env("ANTHROPIC_BASE_URL", "llm test")
        .sh("true")
        .ok()
        .says("ANTHROPIC_BASE_URL is no URL");
}

fn an_audit_refuses_no_workspace_and_needs_none() {
    let daemon = Daemon::own();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).unrestricted();
    let mut running = agent.probe();
    daemon.write(
        "ceiling.toml",
        "version = 1\nextends = ['workspace']\nmode = 'audit'\nworkspaces = ['/srv/**']",
    );
    guard(ROOT, &["reload"]).ok().never_says("frozen");
    running.succeeds(&Call::Create("made".into()));
    agent.sh("true").ok();
    assert!(daemon::stderr().contains("the ceiling would refuse an agent of uid 1000"));

    let at_home =
        |flags| shell(DEV, &format!("cd; agent-guard run --policy claude {flags} -- true")).ran();
    at_home("--audit").ok();
    at_home("").exits(125).says("Change to a project's directory.");
}

fn explain_agrees_with_the_ceiling_about_a_harness() {
    let daemon = Daemon::own();
    let scratch = Scratch::new();
    let program = std::fs::read("/usr/bin/true").unwrap();
    let native = scratch.executable("~/.local/share/claude/versions/2.1.0", program);
    let agent = Agent::new(&scratch).named_policy("claude");
    let explain =
        format!("cd {}; agent-guard explain --policy claude exec {native}", agent.workspace);
    // The second is the manual's example.
    for (presets, is_allowed) in [("'workspace'", false), ("'claude', 'codex', 'registries'", true)]
    {
        daemon.write(
            "ceiling.toml",
            &format!("version = 1\nextends = [{presets}]\nworkspaces = ['~/work']"),
        );
        guard(ROOT, &["reload"]).ok();
        shell(DEV, &explain).ran().exits(i32::from(!is_allowed)).says("ceiling policy");
        agent.command(&[&native]).ran().exits(if is_allowed { 0 } else { 126 });
    }
    let elsewhere = format!("{explain} --workspace {}", scratch.mkdir("~/other"));
    shell(DEV, &elsewhere).ran().exits(1).says("the workspace can't be /home/dev/other");
    daemon.write("ceiling.toml", "version = 1\nextnds = []");
    shell(DEV, &explain).ran().says("the ceiling is left out").says("ceiling.toml:2");
}

fn a_log_that_cannot_be_written_is_told_of() {
    let disk = Mount::new("-t tmpfs -o size=64k log", "/mnt/log");
    let daemon = Daemon::with_config("[log]\npath = '/mnt/log/events.jsonl'");
    let scratch = Scratch::new();
    scratch.write(".env", "");
    let agent = Agent::new(&scratch).rules(NO_ENV);
    sh("cat /dev/zero >/mnt/log/filler || true");
    agent.sh("cat .env").fails();
    guard(DEV, &["events"]).ok().says("the log lacks 1 events");
    assert_eq!(Metrics::health(), Some(503));

    sh("rm /mnt/log/filler");
    agent.sh("cat .env").fails();
    guard(DEV, &["events"]).ok().says(".env");
    assert_eq!(Metrics::health(), Some(200));
    daemon.stop();
    drop(disk);
}

fn a_summary_of_activity_folds_the_state_of_tools() {
    let (scratch, agent) = setup("allow.write = ['~/.tool/']\nrecord.write = ['/home/**']");
    scratch.mkdir(".git");
    agent.sh("mkdir ~/.tool; for n in {1..12}; do : >~/.tool/$n >.git/$n.lock; done; : >edit").ok();
    let summary = guard(DEV, &["activity", "--summary", "--agent", &agent.id]).ok();
    summary
        .says("work/edit\n")
        .says("changed /home/dev/.tool/ x12\n")
        .says("work/.git/ x12\n")
        .never_says(".lock");
}
