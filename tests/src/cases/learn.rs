//! The way to adopt a policy: audit, learn, enforce.

use crate::support::*;

cases!(a_policy_learned_from_a_build_runs_it_without_a_denial);

const BUILD: &str = "git init -q; make -s hello; ./hello; mkdir -p ~/.cache/tool/$$
    cp hello ~/.cache/tool/$$/; cat ~/.toolrc; rm -rf hello .git";

fn a_policy_learned_from_a_build_runs_it_without_a_denial() {
    Daemon::shared();
    let scratch = Scratch::new();
    scratch.write("hello.c", "int puts(const char *);\nint main(void) { puts(\"built\"); }\n");
    scratch.write("~/.toolrc", "");
    let key = scratch.write("~/.ssh/id_ed25519", "key");
    let unused = scratch.write("~/notes", "");
    let log = scratch.path("~/audit.jsonl");

    let audit = ["run", "--audit", "--policy", "system", "--events", &log, "--", "bash", "-ec"];
    let mut run = command(DEV, &["agent-guard"]);
    run.args(audit).arg(format!("{BUILD}; cat {key}")).current_dir(&scratch.workspace);
    run.ran().ok().says("built");

    let learned = guard(DEV, &["learn", &log]).ok().says(&format!("left out: read {key}")).stdout;
    println!("{learned}");
    assert!(learned.lines().count() < 30 && !learned.contains(".ssh"));
    let file = scratch.write("~/learned.toml", &learned);
    let report = guard(DEV, &["check", "--json", "--against", &log, &file]).ok().json();
    let blocked = report[0]["against"]["newly_blocked"].as_array().unwrap();
    assert_eq!(Vec::from_iter(blocked.iter().map(|change| &change["target"])), [&key]);

    sh("rm -r /home/dev/.cache");
    let agent = Agent::new(&scratch).named_policy(&file);
    agent.sh(BUILD).ok().says("built");
    assert!(agent.events().is_empty(), "{:#?}", agent.events());
    for path in [key, unused] {
        agent.sh(&format!("read -r <{path}")).fails().says("Permission denied");
    }
}
