//! Root does little, and does it for the broker only. The broker does the rest without privileges.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use guard_common::maps::Binding;
use guard_enforcer::requests::{
    self as enforcer, CgroupAction, Fd, FileChange, NewScope, Open, Paths, Phase, ProcessAction,
    ProcessFile, ScopeChange,
};
use guard_enforcer::roles::Role;
use guard_sys::cgroup::Cgroup;
use guard_sys::process::Process;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::support::daemon::{CONFIG_DIR, is_alive};
use crate::support::*;

cases!(
    a_broker_that_is_taken_over_does_not_become_root,
    settings_and_logs_that_only_root_can_reach_work,
    agents_run_where_proc_hides_other_users,
);
cases!(Needs::PARALLEL => killing_either_process_lets_nothing_through_and_loses_no_count);

fn pidfd(pid: u32) -> Fd {
    Fd::of(Process::open(pid).unwrap()).unwrap()
}

#[track_caller]
fn is_refused<T: std::fmt::Debug>(result: std::io::Result<T>, why: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(why), "{error}");
}

/// The case takes the broker's place, by its very connection to the enforcer.
fn a_broker_that_is_taken_over_does_not_become_root() {
    let _daemon = Daemon::own();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).rules(NO_ENV);
    let (mut probe, mut outsider) = (agent.probe(), Probe::unguarded(OTHER));
    let broker = Process::open(Daemon::broker()).unwrap();
    enforcer::connect(pidfd_getfd(&broker, 1, PidfdGetfdFlags::empty()).unwrap().into());
    assert!(enforcer::health().unwrap().is_active && enforcer::options().is_ok());

    sh(
        "mkdir -p /var/lib/agent-guard; cp /etc/shadow /etc/shadow.kept; ln -sf /etc/shadow /tmp/shadow.toml",
    );
    let held = "/var/lib/agent-guard/held.json";
    for path in ["/etc/shadow", "/var/lib/agent-guard/../../../etc/shadow", "/tmp/shadow.toml"] {
        is_refused(enforcer::open(path.into(), Open::Read), "only root can read it");
    }
    for path in ["/etc/shadow", "/etc/agent-guard/ceiling.toml", "/run/agent-guard/lock", held] {
        is_refused(enforcer::open(path.into(), Open::Truncate), "isn't the broker's");
        is_refused(enforcer::change_file(path.into(), FileChange::Remove), "isn't the broker's");
        let own = "/var/lib/agent-guard/draft";
        enforcer::open(own.into(), Open::Truncate).unwrap();
        is_refused(enforcer::change_file(own.into(), FileChange::Rename(path.into())), "isn't");
    }
    let logs = ["/etc/shadow", "/etc/passwd"].map(Into::into);
    is_refused(
        enforcer::configure(Paths { logs: logs.into(), settings: Vec::new() }),
        "set already",
    );
    sh("cmp /etc/shadow /etc/shadow.kept; rm /etc/shadow.kept /tmp/shadow.toml");

    // Nothing of a process that isn't held can be read, and it can't be killed.
    for pid in [1, outsider.pid, probe.pid] {
        is_refused(enforcer::image(pidfd(pid)), "isn't held");
        is_refused(enforcer::hash(pidfd(pid), ProcessFile::Script("/etc/shadow".into())), "held");
        assert!(!enforcer::process(pidfd(pid), ProcessAction::Refuse).unwrap());
        is_refused(enforcer::end(pid), "no such child");
    }
    is_refused(enforcer::tell(0, "\x1b]52;c;\x07".into()), "control character");
    is_refused(enforcer::announce(Phase::Ready), "already");
    is_refused(enforcer::spawn(Role::Broker, pidfd(1), None), "already");

    // Neither init nor the daemon can be guarded, and no process leaves its cgroup.
    let other = Cgroup::create("/sys/fs/cgroup/other".into()).unwrap();
    let (slot, serial, _) = enforcer::reserve(0, None).unwrap();
    let guard_as = |cgroup: Cgroup| {
        let (binding, parent, mount_namespace, family, is_new) = <(Binding, _, _, _, _)>::default();
        enforcer::guard(NewScope {
            slot,
            serial,
            cgroup,
            parent,
            binding,
            mount_namespace,
            family,
            is_new,
        })
    };
    is_refused(guard_as(Cgroup::open("/sys/fs/cgroup".as_ref()).unwrap()), "is outside");
    is_refused(enforcer::reserve(0, Some("/sys/fs/cgroup/../../../etc/x".into())), "is outside");
    guard_as(Cgroup { id: 1, ..other.clone() }).unwrap();
    assert_eq!(enforcer::scope(slot, ScopeChange::None).unwrap().cgroup_id, 0);
    for action in [CgroupAction::Kill, CgroupAction::Freeze(true), CgroupAction::Remove] {
        is_refused(enforcer::cgroup(other.clone(), action), "isn't guarded");
    }
    guard_as(other.clone()).unwrap();
    for pid in [1, Daemon::enforcer(), probe.pid] {
        is_refused(
            enforcer::cgroup(other.clone(), CgroupAction::Admit(pidfd(pid))),
            "only further",
        );
    }
    enforcer::cgroup(other, CgroupAction::Remove).unwrap();
    enforcer::scope(slot, ScopeChange::Remove).unwrap();

    // What is out of bounds is an error, and the enforcer lives on.
    is_refused(enforcer::scope(u32::MAX, ScopeChange::Remove), "no slot");
    is_refused(enforcer::scope(1, ScopeChange::Count(u8::MAX)), "no such counter");
    let mut cells = tempfile::tempfile().unwrap();
    cells.write_all(&[0; 9]).unwrap();
    is_refused(enforcer::add_table(Fd::of(&cells).unwrap()), "malformed");
    cells.set_len(1 << 40).unwrap();
    is_refused(enforcer::add_table(Fd::of(&cells).unwrap()), "malformed");

    // The worker that it can have for root is no root either.
    let (input, _jobs) = std::io::pipe().unwrap();
    let worker = enforcer::spawn(Role::Resolve(0), Fd(input.into()), None).unwrap();
    wait_until("the worker to give up root", || {
        let status = fs::read_to_string(format!("/proc/{worker}/status")).unwrap();
        status.contains("Uid:\t65534\t65534\t65534") && status.contains("CapPrm:\t0000000000000004")
    });
    probe.is_denied(&Call::Read(scratch.write(".env", "")));
    outsider.succeeds(&Call::Read("/etc/passwd".into()));
    agent.sh("true").ok();
}

fn killing_either_process_lets_nothing_through_and_loses_no_count() {
    let daemon = Daemon::own();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).rules(NO_ENV);
    let lost = || Metrics::scrape().get("events_lost_total", &[]).unwrap();
    let (mut probe, lost_before) = (agent.probe(), lost());
    let read = Box::new(Call::Read(scratch.write(".env", "")));
    probe.send(&Call::RepeatUntil(scratch.path("stop"), read));
    for victim in [Daemon::broker, Daemon::enforcer] {
        let logged = agent.logged().len();
        wait_until("more events", || agent.logged().len() > logged + 1);
        let both = [Daemon::broker(), Daemon::enforcer()];
        signal(victim(), Signal::KILL);
        wait_until("the other to end too", || !both.into_iter().any(is_alive));
        daemon.start();
    }
    scratch.write("stop", "");
    let counts = Vec::from_iter(probe.receive().unwrap().split(' ').flat_map(str::parse::<u64>));
    let counted = Metrics::scrape().get("denials_total", &[("agent", &agent.id)]);
    assert_eq!((counts[0], counted), (0, Some(counts[1])));
    // What was logged at the very moment of a kill may count as lost too.
    let logged = || agent.logged().iter().map(|event| event.count).sum::<u64>();
    wait_until("every denial to be logged or counted as lost", || {
        logged() + lost() - lost_before >= counts[1]
    });
    println!("{} denials, {} logged, {} lost", counts[1], logged(), lost() - lost_before);
}

/// As an administrator with a umask of 077 leaves them.
fn settings_and_logs_that_only_root_can_reach_work() {
    let daemon = Daemon::stopped();
    let (scratch, private) = (Scratch::new(), tempfile::tempdir_in("/root").unwrap());
    let (log, base) = (private.path().join("denied"), private.path().join("base.toml"));
    let deny = |name| format!("version = 1\nextends = ['workspace']\n[deny]\nread = ['**/{name}']");
    fs::write(&base, deny("one")).unwrap();
    daemon.write("config.toml", &format!("[log]\npath = {log:?}\nmax_bytes = 1"));
    daemon.write("policies/team.toml", &format!("version = 1\nextends = [{base:?}]"));
    daemon.write("ceiling.toml", &deny("top"));
    sh(&format!("chmod -R go= {CONFIG_DIR} {}", private.path().display()));
    daemon.start();
    let mut probe = Agent::new(&scratch).named_policy("team").probe();
    let [one, two, top] = ["one", "two", "top"].map(|name| Call::Read(scratch.write(name, "")));
    probe.is_denied(&one);
    probe.is_denied(&top);
    fs::write(&base, deny("two")).unwrap();
    guard(ROOT, &["reload"]).ok();
    probe.succeeds(&one);
    probe.is_denied(&two);
    guard(DEV, &["events"]).ok().says("/one").says("/top").says("/two");
    let rotated = File::open(log.with_extension("1")).unwrap().metadata().unwrap();
    assert_eq!((rotated.uid(), rotated.mode() & 0o777), (0, 0o640));
}

fn agents_run_where_proc_hides_other_users() {
    let daemon = Daemon::stopped();
    sh("mount -o remount,hidepid=invisible /proc");
    daemon.start();
    let scratch = Scratch::new();
    scratch.write(".env", "");
    let ran = Agent::new(&scratch).rules(NO_ENV).sh("agent-guard run --subagent a -- cat .env");
    sh("mount -o remount,hidepid=off /proc");
    ran.exits(1).says("deny read");
}
