//! The directory cache never gives a verdict that a walk wouldn't.

use std::fs;

use crate::support::*;

cases!(a_new_directory_inherits_nothing_from_a_freed_one, many_tables_share_a_directory);
cases!(Needs::PARALLEL.timeout(3000) => a_finished_rename_is_never_judged_by_the_old_path);

const RULES: &str = "[deny]\nread = ['${workspace}/closed/**']";

/// The allocator soon gives a freed inode's address to the next one.
fn a_new_directory_inherits_nothing_from_a_freed_one() {
    Daemon::shared();
    let scratch = Scratch::new();
    let mut probe = Agent::new(&scratch).rules(RULES).probe();
    for _ in 0..10 {
        for (parent, allowed) in [("open", true), ("closed", false)] {
            for number in 0..32 {
                let read = Call::Read(scratch.write(&format!("{parent}/{number}/file"), ""));
                assert_eq!(probe.call(&read.times(2)), Ok(if allowed { "2" } else { "0" }.into()));
            }
            fs::remove_dir_all(scratch.path(parent)).unwrap();
            // Inodes are freed after an RCU grace period, which this waits for.
            sh("mount --bind /mnt /mnt; umount /mnt");
        }
    }
}

fn many_tables_share_a_directory() {
    Daemon::shared();
    let scratch = Scratch::new();
    let files: Vec<_> = (0..8).map(|it| scratch.write(&format!("shared/{it}/file"), "")).collect();
    let rules = |own| format!("[deny]\nread = ['${{workspace}}/shared/{own}']");
    let mut probes: Vec<_> =
        (0..8).map(|own| Agent::new(&scratch).rules(&rules(own)).probe()).collect();
    for _ in 0..2 {
        for (number, file) in files.iter().enumerate() {
            for (own, probe) in probes.iter_mut().enumerate() {
                assert_eq!(probe.call(&Call::Read(file.clone())).is_ok(), own != number);
            }
        }
    }
}

tool!(reopen);

/// Opens `file` in the current directory, wherever that moves, until it is killed.
fn reopen(_args: &[String]) -> anyhow::Result<()> {
    loop {
        let _ = fs::File::open("file");
    }
}

/// Another process of the agent keeps filling the cache, also between a rename's hook and its effect.
fn a_finished_rename_is_never_judged_by_the_old_path() {
    Daemon::shared();
    let scratch = Scratch::new();
    scratch.write("open/moved/deep/file", "");
    let (open, closed) = (scratch.path("open/moved"), format!("{}/moved", scratch.mkdir("closed")));
    let agent = Agent::new(&scratch).rules(RULES);
    let script =
        format!("(cd open/moved/deep; exec {RUNNER} tool reopen) & exec {}", Probe::ARGV.join(" "));
    let mut run = agent.command(&["sh", "-c", &script]);
    run.stderr(std::process::Stdio::null());
    let mut probe = Probe::start(run);
    for _ in 0..size("RACE_OPENS", 20_000) / 20 {
        fs::rename(&open, &closed).unwrap();
        probe.is_denied(&Call::Read(format!("{closed}/deep/file")));
        fs::rename(&closed, &open).unwrap();
        probe.succeeds(&Call::Read(format!("{open}/deep/file")));
    }
    assert_eq!(agent.status().unwrap()["processes"], 2);
}
