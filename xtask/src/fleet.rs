//! Tests the package and the deployment files on systemd guests, as an administrator uses them.
//!
//! The guests keep their state from check to check, so a failure ends the checks that follow it.
//! Those that run inside a guest are the functions in deploy/test/guest.

mod panels;
mod role;

use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::kernel::Kernel;
use crate::lab::{Host, Lab};
use crate::test::Tally;
use crate::vm::{Nic, Vm};

#[derive(clap::Args, Default)]
pub struct Args {
    /// Run only these parts [default: all]
    parts: Vec<Part>,
    /// Run every part, and each on both kernels
    #[arg(long, conflicts_with = "parts")]
    all: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The Ansible role, the dashboards' queries and shims, on two guests
    Rollout,
    /// The unit, upgrading and removing
    Daemon,
    /// The drop-in for agent services, with a reboot
    DropIn,
    /// The watchdog, an unmounted bpffs and settings that the daemon refuses
    Recovery,
    /// The role on a kernel that lacks bpf in lsm=
    Lsm,
    /// The Ansible commands of the administrator's tutorial
    Tutorial,
}

impl Args {
    fn wants(&self, part: Part) -> bool {
        self.parts.is_empty() || self.parts.contains(&part)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let Tally { passed, failed, .. } = run_parts(args)?;
    println!("{passed} passed, {} failed", failed.len());
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

fn run_parts(args: &Args) -> Result<Tally> {
    let lab = Lab::prepare()?;
    let report = Report::default();
    let mut outcome = Ok(());
    if [Part::Rollout, Part::Daemon, Part::DropIn, Part::Recovery].iter().any(|p| args.wants(*p)) {
        let [one, two] = Nic::cable()?;
        let vm = |kernel, nic| Vm { nics: vec![nic], ..Vm::new(kernel) };
        let mut hosts = [lab.boot(vm(Kernel::OLDEST, one))?, lab.boot(vm(Kernel::NEWEST, two))?];
        hosts.iter_mut().try_for_each(Host::wait_for_boot)?;
        outcome = on_a_pair(args, &lab, &mut hosts, &report);
    }
    if args.wants(Part::Lsm) {
        let kernel_args = vec!["lsm=landlock,yama".to_owned()];
        let mut host = lab.boot(Vm { kernel_args, ..Vm::new(Kernel::NEWEST) })?;
        host.wait_for_boot()?;
        outcome = outcome.and(report.check("the_role_adds_bpf_to_lsm_and_reboots_if_told", || {
            role::adds_bpf_to_lsm(&lab, &host)
        }));
    }
    if args.wants(Part::Tutorial) {
        let mut host = lab.boot(Vm::new(Kernel::NEWEST))?;
        host.wait_for_boot()?;
        let follow = || role::follows_the_tutorial(&lab, &host);
        outcome = outcome.and(report.check("the_tutorials_rollout_works_as_written", follow));
    }
    let tally = report.0.into_inner().expect("no check panics");
    // An error that no check reported came from setting one up.
    if tally.failed.is_empty() { outcome.map(|()| tally) } else { Ok(tally) }
}

fn on_a_pair(args: &Args, lab: &Lab, hosts: &mut [Host; 2], report: &Report) -> Result<()> {
    if args.wants(Part::Rollout) {
        rollout(lab, hosts, report)?;
    } else {
        in_parallel(hosts, |_, host| host.check("install_without_ansible"))?;
    }
    if args.wants(Part::Recovery) {
        report.check("the_role_restores_settings_that_the_daemon_refuses", || {
            role::restores_refused_settings(lab, &hosts[0])
        })?;
    }
    in_parallel(hosts, |index, host| {
        report.in_guest(host, &["installing_starts_the_service"])?;
        if args.wants(Part::Recovery) {
            let checks =
                ["the_watchdog_replaces_a_hung_daemon", "reloading_repairs_an_unmounted_bpffs"];
            report.in_guest(host, &checks)?;
        }
        // These two take about as long as each other.
        if args.wants(Part::DropIn) && (args.all || index == 1) {
            drop_in(host, report)?;
        }
        if args.wants(Part::Daemon) && (args.all || index == 0) {
            daemon(host, report)?;
        }
        Ok(())
    })
}

fn rollout(lab: &Lab, hosts: &mut [Host; 2], report: &Report) -> Result<()> {
    report.check("the_role_sets_up_two_hosts", || role::sets_up(lab, hosts))?;
    hosts[0].check("start_prometheus")?;
    report.check("a_second_run_changes_nothing", || role::is_idempotent(lab, hosts))?;
    in_parallel(hosts, |index, host| {
        host.check(&format!("produce_denials {}", [3, 4][index]))?;
        if index == 0 {
            host.check("fail_a_reload")?;
            report
                .check("the_role_installs_no_bad_policy", || role::refuses_a_bad_policy(lab, host))
        } else {
            host.check("start_an_unguarded_agent")?;
            report.check("the_role_changes_a_policy", || role::changes_a_policy(lab, host))
        }
    })?;
    report.check("every_panel_shows_what_happened", || panels::check(&hosts[0]))?;
    in_parallel(hosts, |index, host| {
        host.check("stop_monitoring")?;
        if index == 0 {
            let checks = [
                "shims_guard_a_typed_agent_but_not_the_shell",
                "only_unguarded_agents_are_counted",
            ];
            report.in_guest(host, &checks)
        } else {
            report.check("the_role_rolls_back", || role::rolls_back(lab, host))?;
            report.check("the_role_requires_the_guard", || role::requires_the_guard(lab, host))
        }
    })
}

fn daemon(host: &Host, report: &Report) -> Result<()> {
    let checks = [
        "the_unit_is_hardened",
        "host_name_rules_work_under_the_unit",
        "telegram_releases_a_held_command_under_the_unit",
        "denials_reach_the_journal_as_fields",
        "reloading_a_bad_policy_fails_and_keeps_the_old_one",
        "stopping_neither_kills_nor_frees_an_agent",
        "upgrading_never_unloads",
        "removing_names_live_agents_and_cleans_up",
    ];
    report.in_guest(host, &checks)
}

fn drop_in(host: &mut Host, report: &Report) -> Result<()> {
    let checks = [
        "the_drop_in_guards_every_start",
        "the_services_environment_cannot_skip_the_drop_in",
        "a_service_that_cannot_be_guarded_does_not_start",
    ];
    report.in_guest(host, &checks)?;
    host.reboot()?;
    report.in_guest(host, &["the_drop_in_guards_after_a_reboot"])
}

fn in_parallel(
    [one, two]: &mut [Host; 2],
    work: impl Fn(usize, &mut Host) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let second = scope.spawn(|| work(1, two));
        work(0, one).and(second.join().expect("no check panics"))
    })
}

#[derive(Default)]
struct Report(Mutex<Tally>);

impl Report {
    fn check(&self, name: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
        let start = Instant::now();
        let result = check();
        let mut tally = self.0.lock().expect("no check panics");
        match &result {
            Ok(()) => {
                println!("fleet: {name} ({} s) ... ok", start.elapsed().as_secs());
                tally.passed += 1;
            }
            Err(error) => {
                println!("fleet: {name} ... FAILED\n{error:#}");
                tally.failed.push(format!("fleet {name}"));
            }
        }
        result
    }

    fn in_guest(&self, host: &Host, functions: &[&str]) -> Result<()> {
        (functions.iter()).try_for_each(|name| {
            self.check(&format!("{} {name}", host.kernel), || host.check(name))
        })
    }
}
