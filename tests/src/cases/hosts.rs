//! Machines on which the guard can't simply load: what it does there, and what it says.

use std::fs;

use super::ask::Job;
use crate::support::daemon::CONTROL_SOCKET;
use crate::support::*;

cases!(
    a_refused_optimisation_changes_no_verdict,
    a_refused_program_gives_one_line_and_a_log,
    the_guard_works_in_a_pid_namespace,
);
cases!(Needs::LOCKDOWN => lockdown_is_named_as_the_cause);
cases!(Needs::NO_BPF_LSM =>
    fix_shows_the_change_asks_and_updates_grub,
    fix_uses_grubby_where_there_is_one,
    fix_prints_the_setting_for_wsl,
);

const VERIFIER_LOG: &str = "/var/log/agent-guard/verifier.log";

/// Covers a file with other content until it is dropped.
fn cover(path: &str, content: impl AsRef<[u8]>) -> Mount {
    let copy = format!("{STATE_DIR}/cover");
    let _ = fs::remove_file(&copy);
    fs::write(&copy, content).unwrap();
    Mount::over(&copy, path)
}

/// Shows the loader BTF in which `real` is missing and `impostor` has its name. The verifier goes by
/// the kernel's own BTF, and so refuses what was linked to that function.
fn confuse(real: &str, impostor: &str) -> Mount {
    let mut btf = fs::read("/sys/kernel/btf/vmlinux").unwrap();
    for (old, new) in [(real, &*real.to_uppercase()), (impostor, real)] {
        let [old, new] = [old, new].map(|name| format!("\0{name}\0").into_bytes());
        if let Some(at) = btf.windows(old.len()).position(|bytes| bytes == old) {
            btf[at..at + old.len()].copy_from_slice(&new);
        }
    }
    cover("/sys/kernel/btf/vmlinux", btf)
}

fn a_refused_optimisation_changes_no_verdict() {
    let daemon = Daemon::unloaded();
    let btf = confuse("bpf_rdonly_cast", "ksys_mmap_pgoff");
    daemon.start();
    guard(DEV, &["doctor"]).ok().says("slower, with the same verdicts").says(VERIFIER_LOG);
    assert!(fs::read_to_string(VERIFIER_LOG).unwrap().contains("ksys_mmap_pgoff"));
    let scratch = Scratch::new();
    let mut pair = Pair::new(&Agent::new(&scratch).rules(NO_ENV), &scratch);
    pair.allows(Call::Read(scratch.write("a/b/file", "")));
    pair.denies(Call::Read(scratch.write("a/b/.env", "")));
    drop(btf);
    guard(ROOT, &["unload", "--force"]).ok();
}

fn a_refused_program_gives_one_line_and_a_log() {
    let _daemon = Daemon::unloaded();
    let _btf = confuse("bpf_lsm_file_open", "__x64_sys_setpgid");
    let daemon = guard(ROOT, &["daemon"]).fails().says("verifier refuses").says(VERIFIER_LOG);
    assert_eq!(daemon.stderr.lines().count(), 1, "{}", daemon.stderr);
    assert!(fs::read_to_string(VERIFIER_LOG).unwrap().contains("attach_btf_id"));
    assert_eq!(guard(ROOT, &["doctor", "--json"]).fails().json()["status"], "unsupported");
    assert!(!fs::exists(daemon::PINS).unwrap());
}

fn lockdown_is_named_as_the_cause() {
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).called_by(ROOT).flags(&["--user", "dev"]);
    let run = agent.sh("touch started").exits(125).says("lockdown=integrity");
    assert_eq!(run.stderr.lines().count(), 1, "{}", run.stderr);
    assert!(!scratch.exists("started"));
    guard(DEV, &["doctor"]).fails().says("lockdown=confidentiality");
}

tool!(in_pid_namespace);

/// As on WSL2, everything runs in one PID namespace: the daemon, the person and the agent.
fn in_pid_namespace(_args: &[String]) -> anyhow::Result<()> {
    let mut daemon = command(ROOT, &["agent-guard", "daemon"]).spawn()?;
    wait_until("the daemon", || std::os::unix::net::UnixStream::connect(CONTROL_SOCKET).is_ok());
    guard(DEV, &["doctor"]).ok();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).rules(&format!("{NO_ENV}\n[ask]\ncommand = ['touch *']"));
    Job::sh(&agent, "touch allowed").answered("allow --once").ok();
    Job::sh(&agent, "touch denied").answered("deny").fails();
    assert!(scratch.exists("allowed") && !scratch.exists("denied"));
    wait_until("the held processes to be forgotten", || daemon::map_entries("HELD").is_empty());

    let mut probe = agent.probe();
    let secret = scratch.write(".env", "");
    probe.is_denied(&Call::Read(secret.clone()));
    assert_eq!(agent.expect_event("read", &secret).pid, probe.pid);

    // With nobody to answer, an asked command must die rather than stay stopped.
    daemon.kill()?;
    daemon.wait()?;
    wait_until("the daemon's death to be noticed", || {
        daemon::map_entries("CONTROL")[0]["formatted"]["value"]["controller_pid"] == 0
    });
    probe.fails(&Call::exec(&["touch", "unanswered"]), &[Errno::CHILD]);
    Ok(())
}

fn the_guard_works_in_a_pid_namespace() {
    let _daemon = Daemon::unloaded();
    // The shell stays as the namespace's init, and reaps orphans.
    let script = format!("{RUNNER} tool in_pid_namespace; exit $?");
    let ran =
        command(ROOT, &["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", &script]).ran();
    guard(ROOT, &["unload", "--force"]).ok();
    ran.ok();
}

const GRUB_FILE: &str = "/etc/default/grub.d/zz-agent-guard.cfg";

fn fix_shows_the_change_asks_and_updates_grub() {
    let modules = fs::read_to_string("/sys/kernel/security/lsm").unwrap();
    let argument = format!("lsm={},bpf", modules.trim());
    sh("mkdir -p /boot/grub /etc/default/grub.d; echo kernel >/boot/vmlinuz-1.0
        echo 'GRUB_CMDLINE_LINUX_DEFAULT=console=ttyS0' >/etc/default/grub.d/50-cloudimg.cfg");
    guard(DEV, &["doctor", "--fix"]).fails().says(&argument).says("sudo");
    guard(ROOT, &["doctor", "--fix"]).fails().says("--yes");
    shell(ROOT, "echo n | agent-guard doctor --fix").ran().fails().says(GRUB_FILE);
    assert!(!fs::exists(GRUB_FILE).unwrap());

    shell(ROOT, "echo y | agent-guard doctor --fix").ran().ok().says("Reboot");
    let menu = fs::read_to_string("/boot/grub/grub.cfg").unwrap();
    let entries: Vec<_> = menu.lines().filter(|line| line.trim().starts_with("linux")).collect();
    assert!(entries[0].contains("console=ttyS0"), "{entries:?}");
    assert!(entries.iter().all(|entry| entry.trim().ends_with(&argument)), "{entries:?}");
    guard(ROOT, &["doctor", "--fix"]).ok().says("already");
    fs::remove_file(GRUB_FILE).unwrap();
}

/// Debian has no grubby, so a script notes what it would be told.
fn fix_uses_grubby_where_there_is_one() {
    let scratch = Scratch::new();
    let log = scratch.path("grubby.log");
    scratch.executable("/usr/sbin/grubby", format!("#!/bin/sh\necho \"$@\" >>{log}\n"));
    let ran = guard(ROOT, &["doctor", "--fix", "--yes"]);
    fs::remove_file("/usr/sbin/grubby").unwrap();
    ran.ok().says("--remove-args=lsm");
    let modules = fs::read_to_string("/sys/kernel/security/lsm").unwrap();
    let call = format!("--update-kernel=ALL --args=lsm={},bpf\n", modules.trim());
    assert!(scratch.read("grubby.log").ends_with(&call));
    assert!(!fs::exists(GRUB_FILE).unwrap());
}

fn fix_prints_the_setting_for_wsl() {
    let _release = cover("/proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2\n");
    let modules = fs::read_to_string("/sys/kernel/security/lsm").unwrap();
    let setting = format!("[wsl2]\n    kernelCommandLine = lsm={},bpf\n", modules.trim());
    guard(DEV, &["doctor", "--fix"]).fails().says(".wslconfig").says(&setting);
}
