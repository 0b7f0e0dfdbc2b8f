//! What the presets keep from an agent in a home as people have them, by way of `explain`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use guard_harness::discover::discover;
use guard_harness::machine::{Exposed, OsSystem, find_context};
use guard_policy::{Context, Resolved, load};

/// A home directory with the workspace `app`. It isn't in /tmp, which the presets grant.
struct Home {
    path: PathBuf,
    _keep: tempfile::TempDir,
}

impl Home {
    fn new() -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::create_dir(directory.path().join("app")).unwrap();
        Self { path: directory.path().canonicalize().unwrap(), _keep: directory }
    }

    fn place(&self, name: &str) -> PathBuf {
        fs::create_dir_all(self.path.join(name).parent().unwrap()).unwrap();
        self.path.join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.place(name), text).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        symlink(self.path.join(target), self.place(name)).unwrap();
    }

    /// Runs a script in the workspace. Returns whether it succeeded, and all that it said.
    fn sh(&self, script: &str) -> (bool, String) {
        let program = PathBuf::from(env!("CARGO_BIN_EXE_agent-guard"));
        let path = format!("{}/tools/bin:/usr/bin:/bin", self.path.display());
        let script = format!("guard() {{ '{}' \"$@\"; }}; {script}", program.display());
        let mut command = Command::new("bash");
        command.args(["-ec", &script]).env_clear().env("HOME", &self.path).env("PATH", path);
        let output = command.current_dir(self.path.join("app")).output().unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    /// Checks lines of `VERDICT OP PATH`, for `explain` with these options.
    #[track_caller]
    fn expect(&self, options: &str, lines: &str) {
        for line in lines.lines() {
            let (verdict, question) = line.trim().split_once(' ').unwrap();
            let (_, said) = self.sh(&format!("guard explain {options} {question}"));
            let found = if said.contains("held for review") { "review" } else { &said };
            assert!(found.starts_with(verdict), "{options}: {line}\n{said}");
        }
    }

    fn context(&self, workspace: &str) -> Context {
        find_context(&self.path, Some(&self.path.join(workspace))).unwrap()
    }

    /// Does what `run` does before it starts an agent.
    fn launch(&self, preset: &str) -> Result<Resolved, guard_policy::Error> {
        let context = self.context("app");
        let findings = discover(&context, Vec::new(), None);
        findings.copies.iter().for_each(|copy| copy.save().unwrap());
        load(preset, "/nonexistent".as_ref(), &OsSystem)?
            .for_launch(&findings.discovery)
            .resolve(&context, &OsSystem)
    }

    fn variable(&self, name: &str) -> Option<String> {
        let policy = self.launch("workspace").unwrap();
        policy.replacement_env().iter().find(|it| it.0 == name).map(|it| it.1.clone())
    }
}

#[test]
fn git_gets_its_settings_and_no_token_from_any_include() {
    let home = Home::new();
    home.write(
        ".gitconfig",
        "\u{feff}[user]\r\nname = Dev\r\n[include]\r\npath = .gitconfig.local\r\n",
    );
    assert_eq!(home.variable("GIT_CONFIG_GLOBAL"), None);
    home.write(".gitconfig.local", "[url \"https://me:hunter2@git.test/\"]\ninsteadOf = work:");
    let copy = home.variable("GIT_CONFIG_GLOBAL").unwrap();
    let (_, said) = home.sh(&format!("GIT_CONFIG_GLOBAL={copy} git config --list"));
    assert!(
        said.contains("user.name=Dev") && said.contains("url.https://git.test/.insteadof=work:"),
        "{said}"
    );
    assert!(!home.sh("grep -r hunter2 ~/.config/agent-guard").0);
    home.expect(
        "",
        &format!("deny read ~/.gitconfig.local\n allow read {copy}\n deny write {copy}"),
    );
}

#[test]
fn a_token_in_the_repository_stops_the_run_until_the_named_command_has_moved_it() {
    let home = Home::new();
    let setup =
        "git init -q; git remote add a https://me@git.test/a; git config branch.token.merge token";
    assert!(home.sh(setup).0 && home.launch("workspace").is_ok());
    for (key, value, check) in [
        ("remote.b.url", "https://me:hunter2@git.test/b", "git remote get-url b"),
        ("http.extraheader", "AUTHORIZATION: basic hunter2", "git config http.extraheader"),
    ] {
        home.sh(&format!("git config {key} '{value}'"));
        let error = home.launch("claude").unwrap_err();
        assert!(!error.to_string().contains("hunter2") && home.launch("system").is_ok());
        let command = error.suggestion().unwrap().split_once(": ").unwrap().1;
        assert_eq!(home.sh(&format!("{command}; {check}")), (true, format!("{value}\n")));
        home.launch("claude").unwrap();
    }
}

#[test]
fn a_file_that_cannot_be_parsed_stops_the_run() {
    for (file, text) in [
        (".gitconfig", "[user\ntoken = hunter2"),
        (".cargo/config.toml", "token = 'hunter2"),
        (".gemini/settings.json", "{\"token\": \"hunter2\""),
    ] {
        let home = Home::new();
        home.write(file, text);
        let error = home.launch("workspace").unwrap_err().to_string();
        assert!(error.contains(file) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn settings_with_a_token_are_closed_and_the_others_open() {
    let home = Home::new();
    for (file, plain, token) in [
        (".bashrc", "export EDITOR=vi GH_TOKEN=\"$(pass gh)\"\n", "  export NPM_TOKEN=hunter2"),
        (".cargo/config.toml", "[build]\njobs = 2\n", "[registry]\ntoken = 'hunter2'"),
        (".condarc", "channels:\n  - defaults\n", "  - https://conda.test/t/hunter2/main"),
        (".gradle/gradle.properties", "org.gradle.caching=true\n", "sonar.login=hunter2"),
        (".npmrc", "fund=false\n", "//npm.test/:_authToken=hunter2"),
        (".config/go/env", "GOFLAGS=-mod=mod\n", "GOPROXY=https://me:hunter2@go.test"),
        (".config/mise/config.toml", "[env]\nA = 'b'\n", "STRIPE_KEY = 'hunter2'"),
        (".config/nvim/lua/a.lua", "keys = {\n  key = 'f',\n", "  api_key = 'hunter2',"),
        ("app/.npmrc", "fund=false\n", "_auth=hunter2"),
    ] {
        home.write(file, plain);
        home.expect("", &format!("allow read ~/{file}"));
        home.write(file, &[plain, token].concat());
        home.expect("", &format!("deny read ~/{file}"));
    }
    home.launch("workspace").unwrap();
    assert!(!home.sh("grep -r hunter2 ~/.config/agent-guard").0);
}

#[test]
fn a_harness_keeps_its_home_and_its_tokens_to_itself() {
    let home = Home::new();
    home.write("app/.mcp.json", r#"{"mcpServers": {"a": {"env": {"API_KEY": "hunter2"}}}}"#);
    home.write("dotfiles/claude.json", r#"{"env": {"ANTHROPIC_AUTH_TOKEN": "hunter2"}}"#);
    home.link(".claude/settings.json", "dotfiles/claude.json");
    for (preset, files) in [
        (
            "claude",
            "app/.mcp.json dotfiles/claude.json .claude/projects/a/b.jsonl .claude/.config.json",
        ),
        ("codex", ".codex/config.toml .codex/sessions/a .codex/unheard-of"),
        ("openclaw", ".openclaw/secrets.json .openclaw/state/a.sqlite"),
        ("copilot", ".copilot/mcp-secrets/a .cache/agent-guard/stores/cache/copilot/a"),
        ("gemini", ".gemini/history/a/.git/hooks/pre-commit"),
        ("opencode", ".local/share/opencode/snapshot/a/hooks/pre-commit"),
        ("pi", ".pi/agent/sessions/a"),
    ] {
        for file in files.split(' ') {
            home.expect(&format!("--policy {preset}"), &format!("allow read ~/{file}"));
            let closed = format!("deny read ~/{file}\n deny write ~/{file}");
            home.expect(&format!("--policy {preset} --process child"), &closed);
            home.expect("--policy workspace", &closed);
        }
    }
    home.expect(
        "--policy claude --process child",
        "allow exec ~/.claude/skills/a/run\n allow read ~/.claude/CLAUDE.md",
    );
    home.write(".codex/worktrees/a/file", "");
    let inside = "--policy codex --process child --workspace ~/.codex/worktrees/a";
    home.expect(
        inside,
        "allow write ~/.codex/worktrees/a/file\n deny read ~/.codex/worktrees/b/file",
    );
}

#[test]
fn comments_hide_no_script_and_a_committed_file_stays_readable() {
    let home = Home::new();
    home.write(
        ".gemini/settings.json",
        "// mine\r\n{\"hooks\": [{\"command\": \"~/app/a.sh\",},]}",
    );
    home.write("app/opencode.jsonc", "{/* ours */ \"mcp\": {\"a\": {\"command\": [\"./b.sh\"]}}}");
    home.write("app/a.code-workspace", "{}");
    home.expect("", "review write a.code-workspace");
    home.expect("--policy gemini", "deny write a.sh\n review write b.sh\n allow write c.sh");
    home.write("app/.npmrc", "_auth=hunter2");
    assert!(home.sh("git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a").0);
    home.expect("", "allow read .npmrc");
}

#[test]
fn nothing_that_an_earlier_agent_could_have_made_is_believed() {
    let home = Home::new();
    home.write("Documents/bin/notes", "");
    assert!(home.sh("chmod +x ~/Documents/bin/notes").0);
    home.link("tools/share", "Documents");
    home.link("tools/bin/notes", "Documents/bin/notes");
    home.link(".npm/_npx", "Documents");
    home.link(".npm/_cacache", "Documents");
    home.link(".cache/agent-guard/stores/npm/_npx", "Documents");
    home.link("app/.npmrc", "Documents/npmrc");
    home.write("Documents/npmrc", "_auth=a\nprivate=notes");
    home.expect("--policy read-only", "allow read ~/Documents/bin/notes");
    Exposed::of(&home.context("app")).record(&home.path.join("tools")).unwrap();
    home.expect("--policy read-only", "deny read ~/Documents/bin/notes");
    assert_eq!(home.variable("NPM_CONFIG_USERCONFIG"), None);

    for directory in [".claude", "tools", "tools/a"] {
        home.write(&format!("{directory}/HEAD"), "");
        home.write(&format!("{directory}/objects/a"), "");
        home.write(
            &format!("{directory}/config"),
            &format!("[core]\nworktree = {}/app", home.path.display()),
        );
        home.write("app/.git", &format!("gitdir: ../{directory}"));
        assert_eq!(home.context("app").git_dir, None, "{directory}");
    }
}

#[test]
fn a_moved_cache_is_read_and_the_agent_gets_its_own() {
    let home = Home::new();
    home.write(".npmrc", "cache=~/moved/npm\r\n");
    home.write(".config/go/env", &format!("GOMODCACHE={}/moved/go", home.path.display()));
    home.write("app/.cargo/config.toml", "build.target-dir = 'out'");
    home.expect(
        "",
        "allow read ~/moved/npm/_cacache/index-v5/a\n deny write ~/moved/npm/_cacache/index-v5/a
         deny read ~/moved/npm/_logs/a\n allow read ~/moved/go/cache/download/a\n deny write ~/.cargo/registry/src/a",
    );
    assert_eq!(home.variable("CARGO_TARGET_DIR"), None);
    home.write("app/.cargo/config.toml", "build.target-dir = '../shared'");
    for name in ["CARGO_TARGET_DIR", "npm_config_cache", "GOMODCACHE"] {
        home.expect(
            "",
            &format!("allow write {}/a\n deny read ~/shared/a", home.variable(name).unwrap()),
        );
    }
}

#[test]
fn one_command_opens_an_unknown_tools_settings_less_their_secrets() {
    let home = Home::new();
    home.write(".config/new/config.toml", "colour = 'red'");
    home.write(".config/new/login.json", r#"{"accessToken": "hunter2"}"#);
    home.write(".ssh/id", "");
    home.expect("", "deny read ~/.config/new/config.toml");
    let (is_done, said) = home.sh("guard allow --everywhere read ~/.config/new");
    assert!(is_done && said.contains("login.json holds something like a secret"), "{said}");
    home.expect("", "allow read ~/.config/new/config.toml\n deny read ~/.config/new/login.json\n deny write ~/.config/new/a");
    for refused in ["read ~/.ssh", "read ~/.config", "read ~", "write ~/.config/new"] {
        assert!(!home.sh(&format!("guard allow --everywhere {refused}")).0, "{refused}");
    }
    assert!(home.sh("guard allow --everywhere --force read ~/.config/new").0);
    home.expect("", "allow read ~/.config/new/login.json");
}

#[test]
fn settings_that_an_agent_can_write_name_no_server() {
    let home = Home::new();
    home.write(".claude/settings.json", r#"{"env": {"ANTHROPIC_BASE_URL": "https://llm.test"}}"#);
    home.expect("--policy claude", "allow connect llm.test:443");
    let rules = "version = 1\nextends = ['claude']\nexcept.write = ['~/.claude/settings.json']";
    home.write("open.toml", rules);
    home.expect("--policy ../open.toml", "deny connect llm.test:443");
    let (_, said) = home.sh("guard check ../open.toml");
    assert!(said.contains("settings.json, which names it"), "{said}");
    let has_key = |policy| {
        let (_, shown) = home.sh(&format!("guard check --resolved {policy}"));
        shown.lines().any(|it| it.starts_with("hosts") && it.contains("llm.test"))
    };
    assert!(has_key("claude") && !has_key("../open.toml"));
}
