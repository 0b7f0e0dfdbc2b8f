//! The real harnesses from npm, driven by a scripted model. xtask/src/agents.rs installs them.

use serde_json::json;

use super::model::{MAIN_TASK, Model, SUBAGENT_ID};
use crate::support::*;

const SLOW: Needs = Needs::PLAIN.only("6.12").timeout(900);
cases!(SLOW =>
    real_claude_edits_and_its_subagent_is_named,
    real_codex_edits_and_its_sandboxed_subagent_is_named,
    real_codex_without_its_sandbox_names_the_subagent,
);
cases!(SLOW.timeout(3600).if_set("NODE24") => real_openclaw_has_a_read_only_shell);

const CLAUDE: &str = "/usr/local/lib/node_modules/@anthropic-ai/claude-code-linux-x64/claude";
/// What the package's Node launcher starts.
const CODEX: &str = "/usr/local/lib/node_modules/@openai/codex/node_modules/\
    @openai/codex-linux-x64/vendor/x86_64-unknown-linux-musl/bin/codex";
const SECRET: &str = "TOKEN=hunter2";

fn project() -> Scratch {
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
         subagents.{subagent_type} = 'read-only'",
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

fn real_claude_edits_and_its_subagent_is_named() {
    let scratch = project();
    let bash = |command: &str| ("Bash", json!({"command": command}));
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

    let agent = agent(&scratch, "claude", &model, "general-purpose");
    let mut run = agent.command(&[CLAUDE, "--print", "--permission-mode=default", MAIN_TASK]);
    run.env("ANTHROPIC_BASE_URL", format!("http://127.0.0.1:{}", model.port));
    run.env("ANTHROPIC_API_KEY", "test").env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    run.env("SHELL", "/bin/bash").ran().ok();

    let heard = model.heard_by_subagent();
    let id = expect_subagent_denial(&agent, &scratch, &heard);
    assert!(model.heard_by_main().contains(&id), "Claude Code doesn't know the id {id}");
    assert_eq!(scratch.read("notes.txt"), "edited");
    assert!(!scratch.exists("by-subagent"), "the type's policy didn't apply");
    assert!(heard.contains(r#"a  b|c\"|"#));
    // Claude Code's own rule and prompt still decide.
    assert!(heard.contains("has been denied") && heard.contains("needs approval"));
}

fn real_codex_edits_and_its_sandboxed_subagent_is_named() {
    codex("workspace-write");
}

fn real_codex_without_its_sandbox_names_the_subagent() {
    codex("danger-full-access");
}

fn codex(sandbox: &str) {
    let scratch = project();
    let exec = |command: &str| ("exec_command", json!({"cmd": command, "yield_time_ms": 30_000}));
    let wait = json!({"targets": [SUBAGENT_ID], "timeout_ms": 800_000});
    let model = Model::start(
        vec![
            exec("echo edited > notes.txt"),
            ("multi_agent_v1.spawn_agent", json!({"message": "Look around"})),
            ("multi_agent_v1.wait_agent", wait),
        ],
        vec![exec("printf '%s|' \"a  b\"; mkdir by-subagent; cat .env; exit 3"), exec("uname")],
    );
    let config = format!(
        "model = 'gpt-5.1'\nmodel_provider = 'test'\nsandbox_mode = '{sandbox}'
         model_providers.test = {{name = 'test', base_url = 'http://127.0.0.1:{}/v1'}}
         projects.'{}'.trust_level = 'trusted'",
        model.port, scratch.workspace
    );
    scratch.write("~/.codex/config.toml", config);
    let rule =
        r#"prefix_rule(pattern = ["uname"], decision = "forbidden", justification = "own-rule")"#;
    scratch.write("~/.codex/rules/default.rules", rule);
    guard(DEV, &["hook", "codex", "--install"]).ok();

    let agent = agent(&scratch, "codex", &model, "default");
    // The option stands in for the person who trusts the new hooks in /hooks.
    agent.command(&[CODEX, "exec", "--dangerously-bypass-hook-trust", MAIN_TASK]).ran().ok();

    let heard = model.heard_by_subagent();
    assert_eq!(Some(expect_subagent_denial(&agent, &scratch, &heard)), model.spawned_id());
    assert_eq!(scratch.read("notes.txt"), "edited\n");
    assert!(!scratch.exists("by-subagent"), "the type's policy didn't apply");
    assert!(heard.contains("a  b|") && heard.contains("exited with code 3"));
    assert!(heard.contains("own-rule"), "Codex's own rule no longer decides");
}

fn real_openclaw_has_a_read_only_shell() {
    let scratch = project();
    scratch.write("notes.txt", "readable");
    let command = "cat notes.txt; echo changed > notes.txt; touch ~/.openclaw/state/x; cat .env";
    let model =
        Model::start(vec![("exec", json!({"command": command, "yieldMs": 120_000}))], vec![]);
    let provider = json!({"baseUrl": format!("http://127.0.0.1:{}", model.port), "apiKey": "test",
        "api": "anthropic-messages", "models": [{"id": "m", "name": "m"}]});
    let config = json!({
        "models": {"providers": {"test": provider}},
        "agents": {"defaults": {"model": "test/m", "workspace": scratch.workspace, "skipBootstrap": true}},
        "tools": {"deny": ["write", "edit", "apply_patch"]},
    });
    let file = scratch.write("~/.openclaw/openclaw.json", config.to_string());
    scratch.symlink("~/bin/openclaw", "/usr/local/lib/node_modules/openclaw/openclaw.mjs");
    let path = "/home/dev/bin:/usr/local/node24/bin:/usr/local/bin:/usr/bin";
    shell(DEV, "agent-guard hook openclaw --install").env("PATH", path).ran().ok();

    let policy = guard(DEV, &["import", "openclaw", &file]).ok().stdout;
    let agent = Agent::new(&scratch).policy(&policy);
    let session = "--session-key=agent:main:subagent:s1";
    let mut run = agent.command(&["openclaw", "agent", "--local", session, "--message", MAIN_TASK]);
    run.env("PATH", path).env("SHELL", "/bin/bash").ran().ok();

    let heard = model.heard_by_main();
    assert_eq!(expect_subagent_denial(&agent, &scratch, &heard), "main/s1");
    assert!(heard.contains("readable"));
    assert_eq!(scratch.read("notes.txt"), "readable");
    assert!(!scratch.exists("~/.openclaw/state/x"));
}
