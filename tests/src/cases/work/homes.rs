//! Homes that aren't as the defaults have them, and what an agent can't make of that.

use serde_json::json;

use super::*;

cases!(
    toolchains_on_path_run_and_their_neighbours_stay_closed,
    grants_and_denies_follow_a_variable,
    what_settings_include_or_link_to_is_read_and_never_changed,
    the_scripts_that_claudes_settings_name_run_and_stay_as_they_are,
    a_planted_link_gains_nothing_in_a_later_run,
    no_agent_starts_in_a_workspace_that_cannot_be_recorded,
    a_user_without_a_home_runs_quietly_and_gains_nothing_by_a_link,
    a_dead_mount_on_path_or_in_the_workspace_stops_no_run,
    gh_gets_its_settings_and_a_placeholder_only_on_request,
);

const TOOL: &str = "#!/bin/sh\ncat \"$(dirname \"$(readlink -f \"$0\")\")/../$1\"\n";

fn toolchains_on_path_run_and_their_neighbours_stay_closed() {
    let (scratch, agent) = developer();
    for (tool, data) in [
        ("~/sdk é/bin/one", "~/sdk é/lib64/data"),
        ("~/brew/Cellar/two/1.0/bin/two", "~/brew/Cellar/two/1.0/share/data"),
        ("~/node/v24/bin/three", "~/node/v24/include/data"),
        ("~/apps/four/bin/four", "~/apps/four/libexec/data"),
    ] {
        scratch.executable(tool, TOOL);
        scratch.write(data, "ran ");
    }
    scratch.symlink("~/brew/bin/two", "../Cellar/two/1.0/bin/two");
    scratch.symlink("~/.local/bin/four", "../../apps/four/bin/four");
    scratch.symlink("/run/user/1000/fnm_multishells/77_1", &scratch.path("~/node/v24"));
    scratch.mkdir("~/bin");
    let closed = ["~/library/a", "~/share/a", "~/.local/share/a", "~/apps/a", "~/notes"]
        .map(|it| scratch.write(it, ""));
    let home = &scratch.home;
    let path = format!(
        "{home}/sdk é/bin/:{home}/brew/bin:/run/user/1000/fnm_multishells/77_1/bin:{home}/.local/bin:{home}/bin:{home}:/:.::{SYSTEM_PATH}"
    );
    let agent = agent.env("PATH", &path);
    let script = "one lib64/data; two share/data; three include/data; four libexec/data";
    works(&agent, script).says("ran ran ran ran");
    works(&agent, &format!("agent-guard run --subagent s --policy read-only -- sh -ec '{script}'"))
        .says("ran ran ran ran");
    let mut pair = Pair::new(&agent, &scratch);
    closed.into_iter().for_each(|file| pair.denies(Call::Read(file)));
    pair.denies(Call::Append(scratch.path("~/sdk é/bin/one")));
    sh("rm -r /run/user/1000");

    let mut explain =
        command(DEV, &["agent-guard", "explain", "exec", &scratch.path("~/sdk é/bin/one")]);
    explain
        .env("PATH", path)
        .current_dir(&scratch.workspace)
        .ran()
        .ok()
        .says("(PATH has /home/dev/sdk é/bin)");
}

fn grants_and_denies_follow_a_variable() {
    let (scratch, agent) = developer();
    let secrets = [
        "/opt/moved/cargo/credentials.toml",
        "/opt/moved/config/rclone/rclone.conf",
        "/opt/moved/b.yaml",
        "/opt/moved/claude/.credentials.json",
        "~/.cargo/credentials.toml",
    ];
    let secrets = secrets.map(|it| scratch.write(it, ""));
    scratch.write("/opt/moved/config/git/config", "[alias]\nhello = !echo moved\n");
    let moved = agent
        .clone()
        .env("CARGO_HOME", "/opt/moved/cargo/")
        .env("XDG_CONFIG_HOME", "/opt/moved/config")
        .env("XDG_CACHE_HOME", "/opt/moved/cache")
        .env("KUBECONFIG", "/opt/moved/a.yaml:/opt/moved/b.yaml")
        .env("CLAUDE_CONFIG_DIR", "/opt/moved/claude")
        .env("AWS_CONFIG_FILE", "/dev/null");
    scratch.mkdir("/opt/moved/cache");
    works(&moved, "mkdir $CARGO_HOME/registry $XDG_CACHE_HOME/new; git hello 2>/dev/null")
        .says("moved");
    let mut pair = Pair::new(&moved, &scratch);
    secrets.iter().for_each(|file| pair.denies(Call::Read(file.clone())));
    pair.denies(Call::Append("/opt/moved/config/git/config".into()));
    let mut claude = moved.named_policy("claude").probe();
    claude.succeeds(&Call::Read(secrets[3].clone()));
    claude.succeeds(&Call::Mkdir("/opt/moved/claude/projects".into()));
    claude.is_denied(&Call::Create("/opt/moved/claude/settings.json".into()));
    sh("rm -r /opt/moved");

    let files = ["~/notes", "~/.ssh/id", ".env", "~/.local/bin/ls"].map(|it| scratch.write(it, ""));
    scratch.symlink("~/alias", ".");
    for value in ["/home/dev/alias", "/home/dev/.ssh", "/home/dev/work", "/home/dev/.local"] {
        let agent = agent.clone().env("npm_config_cache", value).env("TMPDIR", value);
        let mut probe = agent.probe();
        files[..3].iter().for_each(|file| probe.is_denied(&Call::Read(file.clone())));
        probe.is_denied(&Call::Append(files[3].clone()));
    }
}

fn what_settings_include_or_link_to_is_read_and_never_changed() {
    let (scratch, agent) = developer();
    scratch.write("~/dotfiles/gitconfig", "\u{feff}[include]\r\n\tpath = ~/.gitconfig.local\r\n[includeIf \"gitdir:~/work/\"]\r\n\tpath = dotfiles/work\r\n\tpath = ~/dotfiles/later\r\n");
    by_hand(&scratch, "ln -sf dotfiles/gitconfig ~/.gitconfig");
    scratch.write(
        "~/.gitconfig.local",
        "[user]\nname = Local\n[core]\nhooksPath = ~/hooks\nexcludesFile = ~/ignored\n",
    );
    scratch.write("~/dotfiles/work", "[user]\nemail = work@example.com\n");
    scratch.write("~/ignored", "*.o");
    scratch.executable("~/hooks/pre-commit", "#!/bin/sh\necho hook ran");
    scratch.write(
        "~/.bashrc",
        "[ -f ~/dotfiles/aliases ] && . \"$HOME/dotfiles/aliases\"\nsource ~/.api_keys || true",
    );
    scratch.write("~/dotfiles/aliases", "echo aliased");
    scratch.write("~/.api_keys", "");
    works(&agent, &format!("touch a.o; {REPOSITORY}; git log --format='%an %ae' --name-only; bash ~/dotfiles/aliases"))
        .says("hook ran").says("Local work@example.com").says("aliased").never_says("a.o");
    refused(&agent, &["cat ~/.api_keys", "ls ~/dotfiles"]);

    // Even where they are the work at hand.
    let mut in_dotfiles = agent.clone();
    in_dotfiles.workspace = scratch.path("~/dotfiles");
    refused(
        &in_dotfiles,
        &["echo >>gitconfig", "echo >>work", "echo >later", "echo >>aliases", "mv work old"],
    );
    works(&in_dotfiles, "echo >vimrc");

    // A repository that the agent made names what it likes.
    scratch.write("~/notes", "");
    by_hand(&scratch, "git config include.path ~/notes; git config core.excludesFile ~/notes");
    refused(&agent, &["cat ~/notes"]);
}

fn the_scripts_that_claudes_settings_name_run_and_stay_as_they_are() {
    let (scratch, mut agent) = developer();
    let hook =
        |command: &str| json!({"Stop": [{"hooks": [{"type": "command", "command": command}]}]});
    let settings = json!({"statusLine": {"command": "~/.claude/status.sh"}, "hooks": hook("cd /; bash \"$HOME/scripts/on stop.sh\" ~/notes")});
    scratch.write("~/dotfiles/settings.json", settings.to_string());
    scratch.write("~/dotfiles/CLAUDE.md", "See @~/dotfiles/style.md");
    for name in ["settings.json", "CLAUDE.md"] {
        scratch.symlink(&format!("~/.claude/{name}"), &format!("../dotfiles/{name}"));
    }
    scratch.symlink("~/.claude/skills/mine", "../../dotfiles/skill");
    for file in ["~/dotfiles/style.md", "~/dotfiles/skill/SKILL.md", "~/src/CLAUDE.md", "~/notes"] {
        scratch.write(file, "");
    }
    for script in ["~/.claude/status.sh", "~/scripts/on stop.sh", "~/src/app/check.sh"] {
        scratch.executable(script, "#!/bin/sh\nprintf 'ran '");
    }
    scratch.write(
        "~/src/app/.claude/settings.json",
        json!({"hooks": hook("\"$CLAUDE_PROJECT_DIR\"/check.sh; ~/notes")}).to_string(),
    );
    agent.workspace = scratch.path("~/src/app");
    let claude = agent.clone().named_policy("claude");
    works(&claude, "cat ~/.claude/{settings.json,CLAUDE.md,skills/mine/SKILL.md} ~/dotfiles/style.md ../CLAUDE.md
                    ~/.claude/status.sh; ~/scripts/'on stop.sh'; ./check.sh").says("ran ran ran");
    refused(
        &claude,
        &["echo >>~/.claude/status.sh", "ln -sf ~/notes ~/.claude/CLAUDE.md", "cat ~/notes"],
    );
    works(&claude, "echo >>check.sh; touch opencode.json").says("set aside").says("app/check.sh");

    // No other preset lets an agent prepare the next run of this one.
    agent.workspace = scratch.path("~/dotfiles");
    refused(
        &agent,
        &["echo >>settings.json", "echo >>CLAUDE.md", "echo >>style.md", "mv skill old"],
    );
}

fn a_planted_link_gains_nothing_in_a_later_run() {
    let (scratch, agent) = developer();
    by_hand(&scratch, REPOSITORY);
    let private = scratch.executable("~/private/bin/notes", "");
    works(&agent, "mkdir -p .venv /tmp/tools cargo; ln -s ~/private/bin .venv/bin; ln -sfn ~/private/bin /tmp/tools/bin
                   ln -s ~/private cargo/registry; ln -s ~/private/bin/notes CLAUDE.md; ln -s ~/private/bin/notes ca.pem");
    let work = &scratch.workspace;
    let mut later = agent
        .env("PATH", &format!("{work}/.venv/bin:/tmp/tools/bin:{SYSTEM_PATH}"))
        .env("CARGO_HOME", &format!("{work}/cargo"))
        .env("SSL_CERT_FILE", &format!("{work}/ca.pem"));
    refused(
        &later.clone().env("CURL_CA_BUNDLE", &format!("{work}/new.pem")),
        &["ln -s ~/private/bin/notes new.pem"],
    );
    later.workspace = scratch.path("src");
    for preset in ["read-only", "claude"] {
        later.clone().named_policy(preset).probe().is_denied(&Call::Read(private.clone()));
    }
    sh("rm -r /tmp/tools");

    // Nor does one in an earlier workspace, beside a directory of PATH.
    let mut earlier =
        Agent::new(&scratch).env("PATH", &format!("{SYSTEM_PATH}:/home/dev/tools/bin"));
    let here = std::mem::replace(&mut earlier.workspace, scratch.mkdir("~/tools"));
    works(
        &earlier,
        "mkdir bin; ln -s ~/private share; ln -s ~/private/bin/notes bin; ln -s ~ $npm_config_cache/_npx",
    );
    earlier.workspace = here;
    earlier.named_policy("read-only").probe().is_denied(&Call::Read(private));
}

fn no_agent_starts_in_a_workspace_that_cannot_be_recorded() {
    let (scratch, agent) = developer();
    let records = scratch.mkdir("~/.config/agent-guard/workspaces");
    sh(&format!("chmod 500 {records}"));
    agent.sh("touch ran").exits(125).says("can't be recorded").says(&records);
    assert!(!scratch.exists("ran"));
    agent.clone().flags(&["--audit"]).sh("true").ok().says("can't be recorded");
    sh(&format!("chmod 700 {records}"));
    works(&agent, "touch ran");
}

fn a_user_without_a_home_runs_quietly_and_gains_nothing_by_a_link() {
    let (scratch, agent) = developer();
    let private = scratch.write("~/private/notes", "");
    let mut agent = agent
        .env("HOME", "/nonexistent")
        .env("GOCACHE", "/tmp/go-build")
        .env("PATH", &format!("{SYSTEM_PATH}:/home/dev/tools/bin"));
    let here = std::mem::replace(&mut agent.workspace, scratch.mkdir("~/tools"));
    let script = "mkdir bin; cp /usr/bin/true bin/tool; ln -s ../private share; echo $GOCACHE";
    let ran = works(&agent, script);
    assert_eq!([ran.stdout, ran.stderr], ["/tmp/go-build\n", ""]);
    agent.workspace = here;
    works(&agent, "tool; cat /etc/os-release >/dev/null");
    agent.probe().is_denied(&Call::Read(private));
}

fn a_dead_mount_on_path_or_in_the_workspace_stops_no_run() {
    let (scratch, agent) = developer();
    scratch.mkdir("~/remote/bin");
    let _mount = sshfs(&scratch.path("~/remote"), &scratch.path("server"));
    let _tools = sshfs(&scratch.path("~/remote"), &scratch.path("~/tools"));
    sh("pkill -STOP -x sftp-server");
    let quick = agent.sh("echo ran");
    let late = agent
        .env("PATH", &format!("{SYSTEM_PATH}:/home/dev/tools/bin"))
        .command(&["/bin/echo", "ran"])
        .ran();
    sh("pkill -CONT -x sftp-server");
    quick.ok().says("ran").never_says("agent-guard");
    late.ok().says("ran").says("/home/dev/tools/bin gives no answer");
}

fn gh_gets_its_settings_and_a_placeholder_only_on_request() {
    let (scratch, agent) = developer();
    by_hand(&scratch, "gh config set editor my-editor");
    scratch.write(
        "~/.config/gh/hosts.yml",
        "github.com:\n    user: dev\n    oauth_token: hunter2hunter2\n",
    );
    works(&agent, "gh --version; gh config get editor").says("gh version").says("my-editor");
    refused(
        &agent,
        &[
            "cat ~/.config/gh/hosts.yml",
            "grep -r hunter2 $GH_CONFIG_DIR",
            "touch $GH_CONFIG_DIR/config.yml",
        ],
    );
    works(&agent.flags(&["--with", "gh"]), "gh auth token")
        .says("agentguard")
        .never_says("hunter2");
}
