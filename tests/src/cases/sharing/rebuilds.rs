//! Running agents get new tables when they need them, and stand still if they can't.

use super::*;

cases!(
    only_a_mount_that_changes_a_verdict_recompiles,
    a_mount_point_may_have_any_name,
    reload_freezes_an_agent_that_it_cannot_rebuild_until_it_can,
    a_step_of_the_clock_ends_an_approval_in_the_kernel_too,
);

fn compiled() -> u64 {
    Metrics::scrape().get("tables_compiled_total", &[]).unwrap()
}

fn only_a_mount_that_changes_a_verdict_recompiles() {
    Daemon::shared();
    let scratch = Scratch::new();
    let mut probe = Agent::new(&scratch).rules(&wildcards(3)).probe();
    let before = compiled();
    let _elsewhere = Mount::tmpfs("/mnt/elsewhere");
    let _inside = {
        // By then the daemon has seen the first mount.
        wait_until("the mount to be seen", || guard(ROOT, &["status"]).status == 0);
        Mount::tmpfs(&scratch.mkdir("cache"))
    };
    wait_until("the new table", || compiled() > before);
    wait_until("the mount to be usable", || {
        probe.call(&Call::Create(scratch.path("cache/file"))).is_ok()
    });
    let after = compiled();
    assert_eq!(after, before + 1);

    drop(Mount::tmpfs("/mnt/other"));
    let _kept = Mount::tmpfs("/mnt/kept");
    fs::write("/mnt/kept/file", "").unwrap();
    guard(ROOT, &["status"]).ok();
    assert_eq!(compiled(), after);
    probe.is_denied(&Call::Read("/mnt/kept/file".into()));
}

/// Every table is compiled with every mount, and a user can name one.
fn a_mount_point_may_have_any_name() {
    Daemon::shared();
    sh(
        "point=/tmp/$'\\xff\\n'; mkdir -p \"$point\"; mount -t tmpfs tmpfs \"$point\"; echo text >\"$point/file\"",
    );
    let read =
        Agent::new(&Scratch::new()).named_policy("workspace").sh("cat /tmp/$'\\xff\\n'/file");
    sh("umount /tmp/$'\\xff\\n'");
    read.ok().says("text");
}

fn is_frozen(agent: &Agent) -> bool {
    let status = agent.status().unwrap();
    let events =
        fs::read_to_string(format!("{}/cgroup.events", status["cgroup"].as_str().unwrap()));
    status["frozen"].is_string() && events.unwrap().contains("frozen 1")
}

fn reload_freezes_an_agent_that_it_cannot_rebuild_until_it_can() {
    let daemon = Daemon::own();
    let scratch = Scratch::new();
    let install = |denied: &str| {
        let text = "version = 1\nextends = ['system']\nallow.exec = ['/usr/**']\nallow.read = ['${workspace}/**']";
        daemon.write(
            "policies/team.toml",
            &format!("{text}\ndeny.read = ['~/keys/id', '**/{denied}']"),
        );
        guard(ROOT, &["reload"]).ok()
    };
    install("nothing");
    let (own, other) =
        (Agent::new(&scratch).named_policy("team"), neighbour().named_policy("team"));
    let (mut stuck, mut switched) = (own.probe(), other.probe());
    let reads = [scratch.write(".env", ""), format!("{}/.env", other.workspace)].map(Call::Read);
    stuck.succeeds(&reads[0]);

    // Behind this directory the rule's path may be a link, and the user could open it again.
    let keys = scratch.mkdir("~/keys");
    sh(&format!("chmod 0 {keys}"));
    install(".env").says(&format!("agent {} is frozen", own.id)).says(&keys).never_says(&other.id);
    switched.is_denied(&reads[1]);
    wait_until("the agent to stand still", || is_frozen(&own));
    assert_eq!(
        (Metrics::scrape().get("frozen_agents", &[]), Metrics::health()),
        (Some(1), Some(503))
    );
    guard(DEV, &["status"]).ok().says("frozen");
    stuck.send(&reads[0]);

    daemon.kill();
    daemon.start();
    assert!(is_frozen(&own));
    sh(&format!("chmod 700 {keys}"));
    assert_eq!(stuck.receive(), Err(Errno::ACCESS), "it goes on only under the new policy");
    wait_until("the guard to be healthy", || Metrics::health() == Some(200));
}

fn a_step_of_the_clock_ends_an_approval_in_the_kernel_too() {
    let _daemon = Daemon::own();
    let scratch = Scratch::new();
    let (agent, file) =
        (Agent::new(&scratch).rules("[ask]\nread = ['**/asked']"), scratch.write("asked", ""));
    let (mut probe, read) = (agent.probe(), Call::Read(file.clone()));
    probe.is_denied(&read);
    let request = agent.expect_event("read", &file).request.unwrap();
    guard(DEV, &["approvals", "allow", &request, "--for", "1h"]).ok();
    probe.succeeds(&read);

    sh("date --set '+2 hours'");
    wait_until("the approval to end", || probe.call(&read).is_err());
    guard(DEV, &["approvals", "list"]).ok().never_says(&request);
    sh("date --set '-2 hours'");
}
