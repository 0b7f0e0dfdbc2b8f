//! Tests what people install: the package, under its hardened unit, in a guest with
//! systemd and real logins. The checks are functions in deploy/test/guest.

use anyhow::Result;

use super::suite::Extent;
use super::{Args, Job, Tally};
use crate::kernel::{Arch, Kernel};
use crate::package::Tree;
use crate::payload::Payload;
use crate::vm::Vm;
use crate::{host, released};

/// It installs the package over the last release.
const UPGRADE: &str = "the_released_builds_agents_survive_the_upgrade";

/// It needs the image of `GUARD_TEST_SLOW`.
const SLOW: &str = "containers_work_from_a_login";

/// They run in this order. The last removes the package.
const CHECKS: [&str; 19] = [
    UPGRADE,
    "installing_starts_the_service",
    "the_unit_is_hardened",
    "only_the_enforcer_is_root",
    "host_name_rules_work_under_the_unit",
    "telegram_releases_a_held_command_under_the_unit",
    "a_login_is_guarded",
    "a_logins_token_is_sent_but_never_seen",
    SLOW,
    "a_shim_inside_a_logins_agent_starts_no_second_guard",
    "the_limits_of_a_unit_hold",
    "stopping_a_unit_ends_its_agents",
    "ending_a_login_ends_its_agents",
    "a_service_with_credentials_starts_guarded",
    "only_the_real_service_manager_is_exempt",
    "the_tutorial_works_as_written",
    "the_readme_and_the_recipes_work_as_written",
    "the_administrators_tutorial_works_as_written",
    "the_rpm_installs_upgrades_and_goes",
];

pub fn job(args: &Args, kernel: Kernel, extent: Extent) -> Job<'_> {
    Box::new(move || {
        let wanted = CHECKS.into_iter().filter(|name| args.matches(&format!("shipped::{name}")));
        let has_docker = Vm::new(kernel).is_slow && kernel.suite() == "trixie";
        let (checks, ignored): (Vec<_>, Vec<_>) =
            wanted.partition(|it| extent >= Extent::Whole && (has_docker || *it != SLOW));
        let mut tally =
            if checks.is_empty() { Tally::default() } else { run(args, kernel, &checks)? };
        tally.ignored += ignored.len();
        Ok(tally)
    })
}

fn run(args: &Args, kernel: Kernel, checks: &[&str]) -> Result<Tally> {
    let tree = if args.all { Tree::of_release(Arch::Amd64)? } else { Tree::of_development()? };
    let packages = tempfile::tempdir()?;
    tree.deb(1, &packages.path().join("package.deb"))?;
    tree.rpm(1, &packages.path().join("package.rpm"))?;
    tree.rpm(2, &packages.path().join("upgrade.rpm"))?;

    let deploy = host::root().join("deploy/test");
    let mut payload = Payload::empty()?;
    payload.copy(packages.path(), "share")?;
    if checks.contains(&UPGRADE) {
        payload.copy(&released::package()?, "share/released.deb")?;
    }
    payload.copy(&deploy.join("guest"), "share/checks")?;
    for name in ["fleet.toml", "manual.py", "telegram.py"] {
        payload.copy(&deploy.join(name), &format!("share/{name}"))?;
    }
    payload.copy(&host::root().join("docs/admin-tutorial.md"), "share/admin-tutorial.md")?;

    let place = format!("[{kernel} shipped]");
    eprintln!("==> {place} Booting a guest for {} tests", checks.len());
    let script = format!("/usr/local/share/checks/run-shipped {}", checks.join(" "));
    let mut tally = Tally::default();
    let outcome = Vm { systemd: true, ..Vm::new(kernel) }.run(payload, &script, |line| {
        println!("{place} {line}");
        tally.read(&place, line);
    });
    tally.conclude(&place, outcome, checks.len());
    Ok(tally)
}
