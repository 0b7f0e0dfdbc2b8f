//! How a harness is started so that it keeps its keys from its commands. `harness::real_work` has
//! the real ones.

use crate::support::*;

cases!(
    each_harness_is_told_which_keys_to_withhold,
    a_harness_whose_key_cannot_be_withheld_does_not_start,
);

/// A script under a harness's name, which selects its preset.
fn harness(scratch: &Scratch, name: &str, script: &str) -> String {
    scratch.executable(name, format!("#!/bin/bash\n{script}"))
}

fn each_harness_is_told_which_keys_to_withhold() {
    Daemon::shared();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch)
        .env("ANTHROPIC_UNHEARD_OF_TOKEN", "one")
        .env("CLAUDE_ENV_FILE", &scratch.write("mine.sh", "MINE=set"))
        .env("OPENAI_API_KEY", "two")
        .env("OPENAI_BASE_URL", "http://127.0.0.1:9")
        .env("GH_TOKEN", "three");
    let says = |agent: &Agent, name: &str, script: &str| {
        agent.command(&[&harness(&scratch, name, script), "task"]).ran().ok().stdout
    };
    let token = "echo $ANTHROPIC_UNHEARD_OF_TOKEN-$MINE";
    assert_eq!(
        says(&agent, "claude", &format!("{token}; . $CLAUDE_ENV_FILE; {token}")),
        "one-\n-set\n"
    );
    // The gateway has the key.
    assert_eq!(
        says(&agent, "codex", "echo $* ${OPENAI_API_KEY:0:10} $GH_TOKEN"),
        "--config=shell_environment_policy.set.OPENAI_API_KEY=\"\" --config=features.shell_snapshot=false task agentguard\n"
    );
    assert_eq!(says(&agent, "copilot", "echo $*"), "--secret-env-vars=GH_TOKEN task\n");
    let with_gh = agent.flags(&["--with", "gh"]);
    assert_eq!(says(&with_gh, "copilot", "echo $* ${GH_TOKEN:0:10}"), "task agentguard\n");
}

fn a_harness_whose_key_cannot_be_withheld_does_not_start() {
    Daemon::shared();
    let scratch = Scratch::new();
    let claude = harness(&scratch, "claude", "echo started");
    let run = format!(
        "cd ~/work; ANTHROPIC_AUTH_TOKEN=one agent-guard run --no-checkpoint --agent {} -- {claude}",
        Agent::new(&scratch).id
    );
    shell(DEV, &run).ran().ok().says("started");
    // The script that unsets the key is then too large. A review would fail before it.
    shell(DEV, "cd ~/.local/state/agent-guard; rm -r review; touch review").ran().ok();
    let ran = shell(DEV, &format!("trap '' XFSZ; ulimit -f 0; {run}")).ran();
    assert_eq!(ran.exits(125).says("its key can't be kept").stdout, "");
}
