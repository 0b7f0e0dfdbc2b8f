use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::{Value, json};

use super::*;

fn read(home: &Home, name: &str) -> Value {
    serde_json::from_slice(&fs::read(home.path(name)).unwrap()).unwrap()
}

#[test]
fn installing_twice_and_uninstalling_keeps_the_users_settings() {
    let theirs = json!({"matcher": "Bash", "hooks": [{"type": "command", "command": "lint"}]});
    let settings = json!({
        "z": 1,
        "hooks": {"PreToolUse": [theirs], "Stop": []},
        "env": {"CLAUDE_CODE_SHELL_PREFIX": "log"},
        "a": {},
    });
    for (harness, file) in [("claude", ".claude/settings.json"), ("codex", ".codex/hooks.json")] {
        let home = Home::new();
        let real = home.write("dotfiles/settings", settings.to_string());
        fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
        fs::create_dir(home.path(file).parent().unwrap()).unwrap();
        symlink(&real, home.path(file)).unwrap();

        home.guard(&format!("hook {harness} --install")).unwrap();
        let installed = read(&home, "dotfiles/settings");
        assert_eq!(installed["hooks"]["PreToolUse"][0], theirs);
        assert_eq!(installed["hooks"]["PreToolUse"].as_array().unwrap().len(), 2);
        home.guard(&format!("hook {harness} --install")).unwrap();
        assert_eq!(read(&home, file), installed);

        home.guard(&format!("hook {harness} --uninstall")).unwrap();
        assert_eq!(read(&home, file).to_string(), settings.to_string());
        assert_eq!(fs::metadata(&real).unwrap().permissions().mode() & 0o777, 0o640);
        assert!(!home.path(&format!(".{harness}/agent-guard")).exists());
    }
}

#[test]
fn settings_that_cannot_be_understood_are_left_alone() {
    for content in ["{\n\"a\": 1,\n}", "[]", r#"{"hooks": []}"#, r#"{"env": 1}"#] {
        let home = Home::new();
        let path = home.write(".claude/settings.json", content);
        assert!(home.guard("hook claude --install").unwrap_err().contains("settings.json: "));
        assert_eq!(fs::read_to_string(path).unwrap(), content);
        assert!(!home.path(".claude/agent-guard").exists());
    }
}

#[test]
fn outside_a_guard_the_shims_run_a_command_as_it_is() {
    let home = Home::new();
    home.guard("hook claude --install --dir it's").unwrap();
    home.guard("hook codex --install").unwrap();
    let script = "printf '%s|' \"a  b\" 'c\"' $((6 * 7)) \"${PWD##*/}\"; exit 3";
    let mut claude = home.command(home.path("it's/agent-guard/shell"));
    claude.arg(format!("{script}\n# agent-guard-subagent a1/Explore/"));
    let mut codex = home.command("bash");
    codex.args(["-c", script]).env("BASH_ENV", home.path(".codex/agent-guard/bash-env"));
    codex.env("CODEX_THREAD_ID", "child").env("CODEX_SESSION_ID", "parent");
    for mut command in [claude, codex] {
        let output = command.current_dir(home.path("work")).output().unwrap();
        let streams = (&output.stdout[..], &output.stderr[..]);
        assert_eq!(streams, (&b"a  b|c\"|42|work|"[..], &b""[..]), "{output:?}");
        assert_eq!(output.status.code(), Some(3));
    }
}

#[test]
fn an_earlier_shell_prefix_still_wraps_each_command() {
    let home = Home::new();
    home.write(".claude/settings.json", r#"{"env": {"CLAUDE_CODE_SHELL_PREFIX": "echo -n"}}"#);
    home.guard("hook claude --install").unwrap();
    let env = read(&home, ".claude/settings.json")["env"].as_object().unwrap().clone();
    let mut shell = home.command(env["CLAUDE_CODE_SHELL_PREFIX"].as_str().unwrap());
    shell.envs(env.iter().map(|(name, value)| (name, value.as_str().unwrap())));
    assert_eq!(shell.arg("ls  -l").output().unwrap().stdout, b"ls  -l");
}

#[test]
fn the_status_line_is_added_only_where_there_is_none() {
    let home = Home::new();
    home.guard("hook claude --install").unwrap();
    let line = read(&home, ".claude/settings.json")["statusLine"]["command"].take();
    let output = home.command("sh").args(["-c", line.as_str().unwrap()]).output().unwrap();
    assert!(output.stdout.starts_with(b"agent-guard: "), "{output:?}");

    let theirs = json!({"type": "command", "command": "date"});
    home.write(".claude/settings.json", json!({"statusLine": theirs}).to_string());
    for action in ["install", "uninstall"] {
        home.guard(&format!("hook claude --{action}")).unwrap();
        assert_eq!(read(&home, ".claude/settings.json")["statusLine"], theirs);
    }
}
