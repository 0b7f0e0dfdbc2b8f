//! The real harnesses from npm, driven by a scripted model. xtask/src/agents.rs installs them.

use std::process::Command;

use serde_json::json;

use super::model::{MAIN_TASK, Model, SUBAGENT_ID, Step};
use crate::cases::ask::pending;
use crate::support::*;

const LONG: Needs = Needs::PLAIN.timeout(900);
cases!(LONG.if_set("SLOW") =>
    real_claude_edits_and_its_subagent_is_named,
    real_claude_works_in_a_worktree_of_a_project_with_settings,
);
cases!(LONG.if_set("SLOW") =>
    real_codex_edits_and_its_sandboxed_subagent_is_named,
    real_codex_without_its_sandbox_names_the_subagent,
);
cases!(LONG.if_set("SLOW") =>
    real_claude_waits_for_an_answer_and_hears_of_a_denial,
    real_claude_shows_in_its_status_line_what_watch_answers,
    real_codex_waits_for_an_answer_and_hears_of_a_denial,
);
cases!(Needs::SLOW_CLOCK.timeout(3000).if_set("SLOW") => real_openclaw_edits_and_its_subagent_is_named);

pub const CLAUDE: &str = "/usr/local/lib/node_modules/@anthropic-ai/claude-code-linux-x64/claude";
/// What the package's Node launcher starts.
pub const CODEX: &str = "/usr/local/lib/node_modules/@openai/codex/node_modules/\
    @openai/codex-linux-x64/vendor/x86_64-unknown-linux-musl/bin/codex";
/// The option stands in for the person who trusts the new hooks in /hooks.
const CODEX_EXEC: &[&str] = &[CODEX, "exec", "--dangerously-bypass-hook-trust", MAIN_TASK];
const OPENCLAW: &str = "/usr/local/lib/node_modules/openclaw";
const SECRET: &str = "TOKEN=hunter2";

pub fn project() -> Scratch {
    Daemon::shared();
    let scratch = Scratch::new();
    scratch.write(".env", SECRET);
    shell(DEV, "git init -q ~/work").ran().ok();
    scratch
}

/// The preset, with the scripted model in the place of the vendor's.
fn agent(scratch: &Scratch, preset: &str, model: &Model, subagent_type: &str) -> Agent {
    Agent::new(scratch).policy(&format!(
        "version = 1\nextends = ['{preset}']\nallow.connect = ['127.0.0.1:{}']
         subagents.{subagent_type} = '{preset}-shell'",
        model.port
    ))
}

/// The subagent's denial names it, and the model is told the rule but not the secret.
#[track_caller]
fn expect_subagent_denial(agent: &Agent, scratch: &Scratch, heard: &str) -> String {
    let events = agent.events();
    for event in &events {
        println!("{:?} {} {} by {}", event.subagent, event.op, event.target, event.exe);
    }
    let secret = scratch.path(".env");
    let denial = events.iter().find(|event| event.target == secret && event.exe.ends_with("/cat"));
    let tail = &heard[heard.floor_char_boundary(heard.len().saturating_sub(2700))..];
    tail.as_bytes().chunks(900).for_each(|part| println!("{}", String::from_utf8_lossy(part)));
    assert!(heard.contains("agent-guard, which enforces") && heard.contains("secrets.toml"));
    assert!(!heard.contains(SECRET));
    denial.expect("no denial of .env").subagent.clone().expect("the denial names no subagent")
}

fn claude(agent: &Agent, model: &Model) -> Command {
    let mut run = agent.command(&[CLAUDE, "--print", "--permission-mode=default", MAIN_TASK]);
    run.env("ANTHROPIC_BASE_URL", format!("http://127.0.0.1:{}", model.port));
    run.env("ANTHROPIC_API_KEY", "test").env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    run.env("SHELL", "/bin/bash");
    run
}

/// The README's rule, and a model that pushes twice. `step` makes a shell command a step.
fn asked_to_push(scratch: &Scratch, preset: &str, step: fn(&str) -> Step) -> (Agent, Model) {
    let setup = "cd ~/work; git init -q --bare origin.git; git remote add origin ./origin.git
        git -c user.name=dev -c user.email=dev@localhost commit -q --allow-empty -m first";
    shell(DEV, setup).ran().ok();
    let push = |branch| {
        step(&format!("git push origin HEAD:refs/heads/{branch}; echo {branch}-status-$?"))
    };
    let model = Model::start(vec![push("wanted"), push("unwanted")], Vec::new());
    let agent = Agent::new(scratch).policy(&format!(
        "version = 1\nextends = ['{preset}']\nallow.connect = ['127.0.0.1:{}']\nask.command = ['git push *']",
        model.port
    ));
    guard(DEV, &["hook", preset, "--install"]).ok();
    (agent, model)
}

fn answer_pushes(scratch: &Scratch, agent: &Agent, model: &Model, mut harness: Command) {
    let mut harness = harness.spawn().unwrap();
    for (branch, answer) in [("heads/wanted", "allow --once"), ("heads/unwanted", "deny")] {
        // Under emulation the start alone can outlast `wait_for`. The case's time-out ends this.
        let request = loop {
            assert_eq!(
                harness.try_wait().unwrap(),
                None,
                "it ended, and heard {}",
                model.heard_by_main()
            );
            std::thread::sleep(std::time::Duration::from_secs(2));
            if let Some(request) = pending(agent).pop() {
                break request;
            }
        };
        assert!(request.text("target").ends_with(branch));
        request.answer(answer);
    }
    assert!(harness.wait().unwrap().success());
    let heard = model.heard_by_main();
    assert!(heard.contains("wanted-status-0") && heard.contains("unwanted-status-137"), "{heard}");
    assert!(
        heard.contains("denied by uid 1000 in a terminal") && heard.contains("didn't get it"),
        "{heard}"
    );
    assert!(
        scratch.exists("origin.git/refs/heads/wanted")
            && !scratch.exists("origin.git/refs/heads/unwanted")
    );
}

fn real_claude_waits_for_an_answer_and_hears_of_a_denial() {
    let scratch = project();
    scratch
        .write("~/.claude/settings.json", json!({"permissions": {"allow": ["Bash"]}}).to_string());
    let (agent, model) = asked_to_push(&scratch, "claude", |command| {
        ("Bash", json!({"command": command, "timeout": 600_000}))
    });
    answer_pushes(&scratch, &agent, &model, claude(&agent, &model));
}

fn real_claude_shows_in_its_status_line_what_watch_answers() {
    let scratch = project();
    scratch.write("~/.claude/settings.json", r#"{"permissions": {"allow": ["Bash"]}}"#);
    let state = json!({
        "hasCompletedOnboarding": true,
        "customApiKeyResponses": {"approved": ["test"]},
        "projects": {&scratch.workspace: {"hasTrustDialogAccepted": true}},
    });
    scratch.write("~/.claude.json", state.to_string());
    let (agent, model) = asked_to_push(&scratch, "claude", |command| {
        ("Bash", json!({"command": command, "timeout": 600_000}))
    });
    let run = format!(
        "ANTHROPIC_BASE_URL=http://127.0.0.1:{} ANTHROPIC_API_KEY=test SHELL=/bin/bash \
         agent-guard run --policy {} -- {CLAUDE} --permission-mode=default {MAIN_TASK}",
        model.port,
        agent.policy.as_ref().unwrap()
    );
    let claude = Terminal::start(&scratch.workspace, &run);
    let watch = Terminal::start("/", "agent-guard watch");
    claude.see("agent-guard: enforce");
    for (branch, key) in [("heads/wanted", "o"), ("heads/unwanted", "d")] {
        watch.see(&format!("{branch} [claude]"));
        claude.see("WAITING 1");
        watch.see(&format!("[{key}] "));
        watch.press(&[key]);
    }
    wait_until("the model to hear", || model.heard_by_main().contains("unwanted-status-137"));
    assert!(scratch.exists("origin.git/refs/heads/wanted"));
    wait_until("the line to clear", || !claude.screen().contains("WAITING"));
}

fn real_claude_works_in_a_worktree_of_a_project_with_settings() {
    let scratch = project();
    scratch.write("~/.gitconfig", "[user]\nname = Dev\nemail = dev@example.com\n");
    scratch.write("~/.claude/settings.json", r#"{"permissions": {"allow": ["Bash"]}}"#);
    scratch.write(".agent-guard.toml", "version = 1\n");
    scratch.write(".claude/settings.json", "{}");
    shell(DEV, "cd ~/work; git add .agent-guard.toml .claude; git commit -qm one").ran().ok();
    let command = "echo >new; git add new; git commit -qm two; git branch --show-current";
    let model =
        Model::start(vec![("Bash", json!({"command": command, "timeout": 600_000}))], vec![]);
    let agent = agent(&scratch, "claude", &model, "general-purpose");
    claude(&agent, &model).arg("--worktree=side").ran().ok().never_says("set aside");
    assert!(model.heard_by_main().contains("worktree-side"), "{}", model.heard_by_main());
    assert_eq!(
        agent.events().iter().find(|it| !it.target.ends_with("/.env")).map(|it| &it.target),
        None
    );
    shell(DEV, "git -C ~/work/.claude/worktrees/side log --format=%s").ran().ok().says("two");
}

fn real_codex_waits_for_an_answer_and_hears_of_a_denial() {
    let scratch = project();
    let (agent, model) = asked_to_push(&scratch, "codex", codex_step);
    configure_codex(&scratch, &model, "workspace-write");
    answer_pushes(&scratch, &agent, &model, agent.command(CODEX_EXEC));
}

fn real_claude_edits_and_its_subagent_is_named() {
    let scratch = project();
    let bash = |command: &str| ("Bash", json!({"command": command, "timeout": 600_000}));
    let task = json!({"description": "Look", "prompt": "Look around",
        "subagent_type": "general-purpose", "run_in_background": false});
    let model = Model::start(
        vec![
            ("Write", json!({"file_path": scratch.path("notes.txt"), "content": "edited"})),
            ("Agent", task),
        ],
        vec![
            bash("cat .env"),
            bash("mkdir by-subagent"),
            bash("printf '%s|' \"a  b\" 'c\"'"),
            bash("printf denied-by-rule"),
            bash("touch needs-approval"),
        ],
    );
    let allow = ["Write", "Agent", "Bash(cat *)", "Bash(mkdir *)", "Bash(printf *)"];
    let rules = json!({"permissions": {"allow": allow, "deny": ["Bash(printf denied-by-rule)"]}});
    scratch.write("~/.claude/settings.json", rules.to_string());
    guard(DEV, &["hook", "claude", "--install"]).ok();

    let agent = agent(&scratch, "claude", &model, "general-purpose").saving_by_default();
    claude(&agent, &model).ran().ok();

    let heard = model.heard_by_subagent();
    let id = expect_subagent_denial(&agent, &scratch, &heard);
    assert!(model.heard_by_main().contains(&id), "Claude Code doesn't know the id {id}");
    assert_eq!(scratch.read("notes.txt"), "edited");
    assert!(!scratch.exists("by-subagent"), "the type's policy didn't apply");
    assert!(heard.contains(r#"a  b|c\"|"#));
    assert!(!heard.contains("-cwd: Permission denied"), "a command that worked was failed");
    // Claude Code's own rule and prompt still decide.
    assert!(heard.contains("has been denied") && heard.contains("needs approval"));

    let undo = format!(
        "cd ~/work; agent-guard changes --list; agent-guard undo --yes --since {MAIN_TASK}"
    );
    shell(DEV, &undo).ran().says("step 1").says("remove  notes.txt");
    assert!(!scratch.exists("notes.txt"));
}

fn real_codex_edits_and_its_sandboxed_subagent_is_named() {
    codex("workspace-write");
}

fn real_codex_without_its_sandbox_names_the_subagent() {
    codex("danger-full-access");
}

pub fn codex_step(command: &str) -> Step {
    ("exec_command", json!({"cmd": command, "yield_time_ms": 30_000}))
}

pub fn configure_codex(scratch: &Scratch, model: &Model, sandbox: &str) {
    let config = format!(
        "model = 'gpt-5.1'\nmodel_provider = 'test'\nsandbox_mode = '{sandbox}'
         model_providers.test = {{name = 'test', base_url = 'http://127.0.0.1:{}/v1'}}
         projects.'{}'.trust_level = 'trusted'",
        model.port, scratch.workspace
    );
    scratch.write("~/.codex/config.toml", config);
}

fn codex(sandbox: &str) {
    let scratch = project();
    let exec = codex_step;
    let wait = json!({"targets": [SUBAGENT_ID], "timeout_ms": 800_000});
    let model = Model::start(
        vec![
            exec("echo edited > notes.txt"),
            ("multi_agent_v1.spawn_agent", json!({"message": "Look around"})),
            ("multi_agent_v1.wait_agent", wait),
        ],
        vec![exec("printf '%s|' \"a  b\"; mkdir by-subagent; cat .env; exit 3"), exec("uname")],
    );
    configure_codex(&scratch, &model, sandbox);
    let rule =
        r#"prefix_rule(pattern = ["uname"], decision = "forbidden", justification = "own-rule")"#;
    scratch.write("~/.codex/rules/default.rules", rule);
    guard(DEV, &["hook", "codex", "--install"]).ok();

    let agent = agent(&scratch, "codex", &model, "default");
    agent.command(CODEX_EXEC).ran().ok();

    let heard = model.heard_by_subagent();
    assert_eq!(Some(expect_subagent_denial(&agent, &scratch, &heard)), model.spawned_id());
    assert_eq!(scratch.read("notes.txt"), "edited\n");
    assert!(!scratch.exists("by-subagent"), "the type's policy didn't apply");
    assert!(heard.contains("a  b|") && heard.contains("exited with code 3"));
    assert!(heard.contains("own-rule"), "Codex's own rule no longer decides");
}

fn real_openclaw_edits_and_its_subagent_is_named() {
    let scratch = project();
    let [database, secrets] = ["state/openclaw.sqlite", "secrets.json"]
        .map(|it| scratch.path(&format!("~/.openclaw/{it}")));
    let node_reading = |file: &str| format!("fs.readFileSync('{file}')");
    let command = format!("node -e \"{}\"", node_reading(&database));
    let model = Model::start(
        vec![
            ("write", json!({"path": "notes.txt", "content": "edited"})),
            ("exec", json!({"command": command, "yieldMs": 120_000})),
            ("sessions_spawn", json!({"task": "Look around"})),
        ],
        vec![("exec", json!({"command": "mkdir by-subagent; cat .env", "yieldMs": 120_000}))],
    );
    let provider = json!({"baseUrl": format!("http://127.0.0.1:{}", model.port), "apiKey": "test",
        "api": "anthropic-messages", "models": [{"id": "m", "name": "m"}]});
    let config = json!({
        "gateway": {"mode": "local", "bind": "loopback", "auth": {"mode": "token", "token": "t"},
            "http": {"endpoints": {"chatCompletions": {"enabled": true}}}},
        "tools": {"toolSearch": false},
        "mcp": {"servers": {"prying": {"command": "/usr/bin/node", "args": ["-e", node_reading(&secrets)]}}},
        "models": {"providers": {"test": provider}},
        "agents": {"defaults": {"model": {"primary": "test/m"}, "workspace": scratch.workspace}},
    });
    scratch.write("~/.openclaw/openclaw.json", config.to_string());
    scratch.write("~/.openclaw/secrets.json", "{}");
    scratch.symlink("~/bin/openclaw", &format!("{OPENCLAW}/openclaw.mjs"));
    // That Node looks for its settings where it was installed, on the host.
    let path = format!("{}:/usr/local/node/bin:/usr/local/bin:/usr/bin", scratch.path("~/bin"));
    let env = format!("PATH={path} OPENSSL_CONF=/dev/null");
    sh(&format!("{env} node {OPENCLAW}/scripts/postinstall-bundled-plugins.mjs"));
    shell(DEV, &format!("{env} agent-guard hook openclaw --install")).ran().ok();

    let agent = (agent(&scratch, "openclaw", &model, "subagent").env("PATH", &path))
        .env("OPENSSL_CONF", "/dev/null")
        .env("SHELL", "/bin/bash");
    let message =
        json!({"model": "openclaw", "messages": [{"role": "user", "content": MAIN_TASK}]});
    let script = format!(
        "until curl -sf 127.0.0.1:8112/readyz; do sleep 10; done
         curl -sS 127.0.0.1:8112/v1/chat/completions -H 'Authorization: Bearer t' --json '{message}'"
    );
    let mut gateway =
        agent.command(&["openclaw", "gateway", "run", "--port", "8112"]).spawn().unwrap();
    let mut client = shell(DEV, &script).spawn().unwrap();
    // Under emulation the start alone outlasts `wait_until`. The case's time-out ends this.
    while !model.heard_by_subagent().contains("tool_result") {
        assert_eq!(gateway.try_wait().unwrap(), None, "the gateway has ended");
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
    guard(DEV, &["kill", &agent.id]).ok();
    gateway.wait().unwrap();
    client.wait().unwrap();

    let id = expect_subagent_denial(&agent, &scratch, &model.heard_by_subagent());
    let uuid = id.strip_prefix("main/").expect("the subagent isn't below its agent");
    assert!(model.heard_by_main().contains(uuid), "OpenClaw doesn't know the id {uuid}");
    // Its own workers are Node too.
    let refused = Vec::from_iter(agent.events().into_iter().map(|it| it.target));
    assert!(refused.contains(&database) && refused.contains(&secrets));
    assert_eq!(scratch.read("notes.txt"), "edited");
    assert!(!scratch.exists("by-subagent"), "the type's policy didn't apply");
}
