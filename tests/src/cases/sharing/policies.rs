//! The administrator's policies hold, whatever a user passes and wherever their files lie.

use super::*;

cases!(
    a_caller_cannot_widen_the_ceiling_through_the_workspace,
    a_link_on_a_users_fuse_mount_is_followed,
    a_missing_policy_directory_changes_nothing,
    check_and_run_agree_on_what_is_too_large,
);

fn a_caller_cannot_widen_the_ceiling_through_the_workspace() {
    let daemon = Daemon::own();
    let scratch = Scratch::new();
    let tool = scratch.write("~/.local/bin/git", "");
    let write_from = |workspace: &str| {
        let mut agent = Agent::new(&scratch).unrestricted();
        agent.workspace = workspace.into();
        agent.sh(&format!("echo planted >{tool}"))
    };
    daemon.write("ceiling.toml", "version = 1\nextends = ['workspace']");
    guard(ROOT, &["reload"]).ok().says("workspaces = [");
    guard(DEV, &["check", "--config"]).ok().says("workspaces = [");
    for workspace in [DEV.home, "/home", "/", &scratch.symlink("up", "..")] {
        write_from(workspace).exits(125).says("the workspace can't be");
    }

    daemon.write(
        "ceiling.toml",
        "version = 1\nextends = ['workspace']\nworkspaces = ['~/work/**', '~/work']",
    );
    guard(ROOT, &["reload"]).ok().never_says("workspaces");
    for workspace in [&scratch.path("~/.local"), &scratch.symlink("bin", "../.local/bin")] {
        write_from(workspace).exits(125).says("~/work/**");
    }
    write_from(&scratch.mkdir("app")).exits(1);
    assert_eq!(scratch.read(&tool), "");
    Agent::new(&scratch).unrestricted().sh("echo fine >file").ok();
}

fn a_link_on_a_users_fuse_mount_is_followed() {
    let daemon = Daemon::own();
    let scratch = Scratch::new();
    scratch.write("~/remote/conf/prod", "secret");
    scratch.symlink("~/remote/.env", "conf/prod");
    let mount = sshfs(&scratch.path("~/remote"), &scratch.path("~/mounted"));
    let flags = ["--workspace", &mount.dir];
    let cat = |caller, policy: &[&str]| {
        let script = format!("cat {}/.env", mount.dir);
        guard(caller, &[&["run"], &flags[..], policy, &["--", "sh", "-c", &script]].concat())
    };
    shell(DEV, &format!("cat {}/.env", mount.dir)).ran().ok().says("secret");
    let file = scratch.write("own.toml", "version = 1\nextends = ['workspace']");
    for policy in ["workspace", &file] {
        cat(DEV, &["--policy", policy]).exits(1).says("deny read").never_says("secret\n");
    }
    daemon.write("ceiling.toml", "version = 1\nextends = ['workspace']");
    guard(ROOT, &["reload"]).ok();
    let everything = scratch.write("all.toml", ALLOW_EVERYTHING);
    cat(DEV, &["--policy", &everything]).exits(1).says("deny read");
}

fn a_missing_policy_directory_changes_nothing() {
    let daemon = Daemon::own();
    let scratch = Scratch::new();
    let read = Call::Read(scratch.write("plans", ""));
    let text = "version = 1\nextends = ['system']\nallow.exec = ['/usr/**']\nallow.read = ['${workspace}/**']";
    daemon.write("policies/workspace.toml", &format!("{text}\ndeny.read = ['**/plans']"));
    guard(ROOT, &["reload"]).ok();
    let agent = Agent::new(&scratch).named_policy("workspace");
    let mut running = agent.probe();

    daemon.write("config.toml", "policy_dir = 'polices'");
    guard(ROOT, &["reload"]).exits(1).says("/etc/agent-guard/polices");
    guard(DEV, &["check", "--config"]).exits(1).says("/etc/agent-guard/polices");
    daemon.write("config.toml", "");
    fs::rename("/etc/agent-guard/policies", "/etc/agent-guard/moved").unwrap();
    guard(ROOT, &["reload"]).exits(1).says("/etc/agent-guard/policies");
    running.is_denied(&read);
    // The preset of the same name would allow it.
    agent.probe().is_denied(&read);
}

/// The floor's paths and the mounts multiply with a policy's wildcards.
fn check_and_run_agree_on_what_is_too_large() {
    Daemon::shared();
    let scratch = Scratch::new();
    for (count, fits) in [(20, true), (200, false)] {
        let rules = Vec::from_iter((0..count).map(|n| format!("**/*a{n}*/**/*b{n}*")));
        let rules = if fits { wildcards(count) } else { format!("[deny]\nread = {rules:?}") };
        let policy = scratch
            .write("/tmp/many.toml", format!("version = 1\nextends = ['workspace']\n{rules}"));
        let checked = guard(DEV, &["check", "--workspace", &scratch.workspace, &policy]);
        let ran = Agent::new(&scratch).named_policy(&policy).sh("true");
        assert_eq!(
            [checked.status == 0, ran.status == 0],
            [fits; 2],
            "{}{}",
            checked.stderr,
            ran.stderr
        );
    }
}
