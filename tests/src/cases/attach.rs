//! Guarding a cgroup that exists already.

use std::fs;

use crate::support::*;

cases!(
    guards_running_processes_at_any_depth_until_detached,
    refuses_overlapping_cgroups,
    the_oldest_process_is_the_agents_own_and_stays_the_only_one,
    a_removed_cgroup_is_forgotten,
    a_setuid_program_gains_nothing_there,
);

/// A cgroup, which goes away with everything in it.
struct Cgroup(String);

impl Cgroup {
    fn new(name: &str) -> Self {
        let dir = format!("/sys/fs/cgroup/{name}");
        fs::create_dir_all(&dir).unwrap();
        Self(dir)
    }

    fn take(&self, probe: &Probe) {
        fs::write(format!("{}/cgroup.procs", self.0), probe.pid.to_string()).unwrap();
    }

    fn attach(&self, agent: &Agent) -> Ran {
        let policy = agent.policy.as_ref().unwrap();
        let mut attach = command(ROOT, &["agent-guard", "attach", "--cgroup", &self.0]);
        attach.args(["--agent", &agent.id, "--policy", policy]);
        attach.args(["--workspace", &agent.workspace, "--user", "dev"]).ran()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fs::write(format!("{}/cgroup.kill", self.0), "1").unwrap();
        wait_until("a cgroup to empty", || fs::remove_dir(&self.0).is_ok());
    }
}

fn start() -> (Scratch, Agent, Call) {
    Daemon::shared();
    let scratch = Scratch::new();
    let read_secret = Call::Read(scratch.write(".env", ""));
    let agent = Agent::new(&scratch).rules(NO_ENV);
    (scratch, agent, read_secret)
}

fn guards_running_processes_at_any_depth_until_detached() {
    let (scratch, agent, read_secret) = start();
    let (service, sibling) = (Cgroup::new("service"), Cgroup::new("sibling"));
    let mut probe = Probe::unguarded(DEV);
    service.take(&probe);
    probe.succeeds(&read_secret);

    service.attach(&agent).ok();
    probe.is_denied(&read_secret);
    probe.succeeds(&Call::Create(scratch.path("file")));
    assert_eq!(agent.status().unwrap()["processes"], 1);

    let mut nested = Vec::new();
    for depth in 1..=40 {
        nested.insert(0, Cgroup::new(&format!("service{}", "/n".repeat(depth))));
        nested[0].take(&probe);
        probe.is_denied(&read_secret);
    }
    let outside = scratch.write("~/outside", "");
    probe.is_denied(&Call::Unlink(outside.clone()));
    assert_eq!(agent.expect_event("delete", &outside).subagent, None);

    sibling.take(&probe);
    probe.succeeds(&read_secret);
    nested[0].take(&probe);
    guard(ROOT, &["detach", &agent.id]).ok();
    probe.succeeds(&read_secret);
    assert!(agent.status().is_none());
    guard(ROOT, &["detach", &agent.id]).fails().says(&agent.id);
}

fn refuses_overlapping_cgroups() {
    let (scratch, agent, _) = start();
    let outer = Cgroup::new("outer");
    let middle = Cgroup::new("outer/middle");
    let inner = Cgroup::new("outer/middle/inner");
    middle.attach(&agent).ok();
    let second = Agent::new(&scratch).unrestricted();
    for cgroup in [&outer, &middle, &inner] {
        cgroup.attach(&second).fails().says(&agent.id);
    }
    for dir in ["/sys/fs/cgroup", "/sys/fs/cgroup/absent", "/tmp"] {
        guard(ROOT, &["attach", "--cgroup", dir, "--agent", "x", "--policy", "system"]).fails();
    }
    assert!(second.status().is_none());
}

fn a_removed_cgroup_is_forgotten() {
    let (_scratch, agent, read_secret) = start();
    let service = Cgroup::new("service");
    service.attach(&agent).ok();
    // Being empty isn't the end: a service may start later.
    let mut probe = Probe::unguarded(DEV);
    service.take(&probe);
    probe.is_denied(&read_secret);
    drop(service);
    wait_until("the agent to be forgotten", || agent.status().is_none());
}

/// Unlike `run`, `attach` can't set no_new_privs.
fn a_setuid_program_gains_nothing_there() {
    let (scratch, agent, _) = start();
    let id = scratch.path("id");
    sh(&format!("install -m 4755 /usr/bin/id {id}"));
    let (service, mut probe) = (Cgroup::new("service"), Probe::unguarded(DEV));
    service.take(&probe);
    assert_eq!(probe.succeeds(&Call::exec(&[&id, "-u"])), "0");
    service.attach(&agent.unrestricted()).ok();
    assert_ne!(probe.call(&Call::exec(&[&id, "-u"])), Ok("0".into()));
}

fn the_oldest_process_is_the_agents_own_and_stays_the_only_one() {
    let (scratch, _, read) = start();
    let agent = Agent::new(&scratch).rules("[private]\nread = ['**/.env']");
    let (cgroup, mut first, mut second) =
        (Cgroup::new("own"), Probe::unguarded(DEV), Probe::unguarded(DEV));
    [&first, &second].into_iter().for_each(|probe| cgroup.take(probe));
    cgroup.attach(&agent).ok();
    first.succeeds(&read);
    second.is_denied(&read);
    first.finish();
    cgroup.attach(&agent).ok();
    second.is_denied(&read);
}
