//! The trail of runs, answers and reviews, and its ways off the machine.

mod otlp;

use serde_json::Value;

use super::ask::{Job, setup};
use crate::support::*;

cases!(the_trail_has_each_run_answer_and_review, metrics_tell_audited_agents_from_enforced_ones);

fn entries(user: User, options: &[&str]) -> Vec<Value> {
    let ran = guard(user, &[&["events"], options].concat()).ok();
    ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn headline(entry: &Value) -> String {
    let words = ["verdict", "op", "mode", "by"].map(|field| entry[field].as_str());
    Vec::from_iter(words.into_iter().flatten()).join(" ")
}

fn the_trail_has_each_run_answer_and_review() {
    let (scratch, agent) =
        setup("ask.command = ['touch *']\nreview.write = ['${workspace}/.envrc']");
    let mut job = Job::sh(&agent, "touch made; echo ls >.envrc");
    let request = job.request();
    request.answer("allow --for 1h");
    job.finish().ok().says("set aside").never_says("the trail lacks");
    request.answer("revoke");
    shell(DEV, "cd ~/work; agent-guard review --accept").ran().ok().never_says("the trail lacks");
    agent.clone().flags(&["--audit"]).sh("true").ok();

    let own = entries(DEV, &["--all", "--json", "--agent", &agent.id]);
    let expected = [
        "started run enforce terminal:1000",
        "ask command",
        "approved command terminal:1000",
        "ended run enforce",
        "revoked command terminal:1000",
        "started run audit terminal:1000",
        "ended run audit",
    ];
    assert_eq!(Vec::from_iter(own.iter().map(headline)), expected);
    assert_eq!([&own[0]["target"], &own[0]["policy"]], [&own[3]["target"], &own[1]["policy"]]);
    assert!(own[2]["request"] == own[1]["request"] && own[2]["expires"].is_string());

    let all = entries(DEV, &["--all", "--json", "--since", own[0]["time"].as_str().unwrap()]);
    let reviews = all.iter().filter(|it| it["target"] == *scratch.path(".envrc")).map(headline);
    assert_eq!(Vec::from_iter(reviews), ["refused review", "approved_once review terminal:1000"]);

    // Those who read denials get nothing else, and other users nothing at all.
    assert_eq!(agent.logged().len(), 1);
    assert_eq!(entries(DEV, &["--json", "--agent", &agent.id]).len(), 1);
    assert!(entries(OTHER, &["--all", "--json", "--agent", &agent.id]).is_empty());
    let ocsf = entries(ROOT, &["--format", "ocsf", "--agent", &agent.id]);
    assert_eq!(
        Vec::from_iter(ocsf.iter().map(|it| it["type_uid"].as_u64().unwrap())),
        [600203, 100701, 300401, 600204, 300404, 600203, 600204]
    );
}

fn metrics_tell_audited_agents_from_enforced_ones() {
    let (scratch, agent) = setup("");
    let _running = [agent.probe(), Agent::new(&scratch).rules("").flags(&["--audit"]).probe()];
    let modes = || {
        let metrics = Metrics::scrape();
        ["enforce", "audit", "override"].map(|it| metrics.get("agents_by_mode", &[("mode", it)]))
    };
    assert_eq!(modes(), [1, 1, 0].map(Some));
    guard(DEV, &["override", &agent.id, "--for", "1h", "--reason", "test"]).ok();
    assert_eq!(modes(), [0, 1, 1].map(Some));
}
