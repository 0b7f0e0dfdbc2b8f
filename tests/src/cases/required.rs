//! `[require]`: programs that start only under an enforced policy.

use crate::support::*;

cases!(a_required_program_starts_only_under_an_enforced_policy);

const EXTENSION: &str =
    "~/.vscode/extensions/anthropic.claude-code-2.1.0-linux-x64/resources/native-binary/claude";
const ADVICE: &str = "start it with `agent-guard run";

fn a_required_program_starts_only_under_an_enforced_policy() {
    let scratch = Scratch::new();
    let program = scratch.executable(EXTENSION, std::fs::read("/usr/bin/touch").unwrap());
    let script = scratch.executable("~/tools/aider", "#!/bin/sh\n: >\"$1\"");
    scratch.symlink("~/link", &program);
    let starts = |program: &str| {
        let ran = shell(DEV, &format!("{program} ~/work/made && echo 0 || echo $?")).ran();
        let has_run = std::fs::remove_file(scratch.path("made")).is_ok();
        assert_eq!(ran.stdout, if has_run { "0\n" } else { "126\n" }, "{}", ran.stderr);
        has_run
    };
    let last_event = || {
        let log = guard(DEV, &["events", "--json", "--agent", "(unguarded)"]).ok().stdout;
        Event::parse(log.lines().last().unwrap())
    };
    let config = "[require]\nprograms = ['claude', '**/aider']";
    let daemon = Daemon::with_config(config);
    assert_eq!([&program, &script, "~/link", "touch"].map(starts), [false, false, false, true]);
    let event = last_event();
    assert_eq!((&*event.verdict, &event.target, event.uid), ("deny", &program, 1000));
    Terminal::start("/", &script).see(ADVICE);

    // The manual's wrapper for an editor.
    assert!(starts(&format!(
        "cd ~/work; agent-guard run --policy claude --agent claude -- {program}"
    )));
    let audited = Agent::new(&scratch).flags(&["--audit"]);
    audited.command(&[&program, "made"]).ran().exits(126).says(ADVICE);
    assert!(!scratch.exists("made"));

    let disk = Mount::new("-t tmpfs later", "/mnt/later");
    sh("cp /usr/bin/touch /mnt/later/aider; cp /usr/bin/touch /mnt/later/other");
    assert!(starts("/mnt/later/other"));
    wait_until("the new filesystem to count", || !starts("/mnt/later/aider"));
    daemon.stop();
    assert!(!starts(&program));

    daemon.write("config.toml", &format!("{config}\nmode = 'audit'"));
    daemon.start();
    assert!(starts(&script));
    assert_eq!((&*last_event().verdict, &last_event().target), ("would_deny", &script));
    daemon.stop();
    daemon.write("config.toml", "");
    daemon.start();
    assert!(starts(&program));
    assert_eq!(last_event().target, script);
    drop(disk);
}
