//! What `docker run` costs under the guard, beside the same rootless engine outside it. Each figure is the time of the whole machine.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::tree::{Tree, WORKSPACE, succeed};

/// Prints the mean time of 10 containers, after two that warm every cache.
const WORK: &str = "until docker import box.tar box >/dev/null 2>&1; do sleep 1; done
    run() { for _ in $(seq $1); do docker run --rm box /busybox true; done; }
    run 2; start=$(date +%s%N); run 10; echo $((($(date +%s%N) - start) / 10))";

/// Sets up what the guard's engine has, but for the way out of its network, which no container here uses.
const ENGINE: &str = "mount -t tmpfs none /run; mount -t tmpfs none /sys/kernel/security; mount -o remount,bind,ro /sys/fs/cgroup
    mount -t tmpfs none /opt; ip link set lo up; export XDG_RUNTIME_DIR=/run DOCKER_HOST=unix:///run/docker.sock
    dockerd --rootless --host $DOCKER_HOST --data-root $PWD/data --storage-driver fuse-overlayfs --log-level warn >dockerd.log 2>&1 &";

fn figure(tree: &Tree, wrapper: &str, script: &str) -> Result<f64> {
    let mut command = Command::new("runuser");
    command.args(["-u", &tree.user, "--"]).args(wrapper.split(' ')).args(["bash", "-ec", script]);
    let output = command.current_dir(format!("{WORKSPACE}/containers")).output()?;
    ensure!(output.status.success(), "{wrapper}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}

pub fn report(tree: &Tree) -> Result<()> {
    if !fs::exists("/usr/sbin/dockerd")? {
        println!("\nContainers aren't measured, since this system has no Docker.");
        return Ok(());
    }
    succeed(
        Command::new("sh")
            .args(["-ec", "modprobe -qa tun fuse || true; chmod 666 /dev/fuse /dev/net/tun"]),
    )?;
    tree.shell("mkdir containers; tar -C /usr/bin -cf containers/box.tar busybox")?;
    let unshare =
        "unshare --map-auto --map-root-user --net --ipc --uts --pid --mount-proc --kill-child";
    let bare = figure(tree, unshare, &format!("{ENGINE}\n{WORK}"))?;
    println!("\n| | no guard | agent-guard | with a checkpoint |\n|---|--:|--:|--:|");
    let share = |option| {
        let guarded =
            figure(tree, &format!("agent-guard run {option} --with containers --"), WORK)?;
        anyhow::Ok(100.0 * (guarded / bare - 1.0))
    };
    let [plain, saved] = [share("--no-checkpoint")?, share("--checkpoint")?];
    println!(
        "| `docker run --rm` of BusyBox's `true` | {:.0}M | {plain:+.1}% | {saved:+.1}% |",
        bare / 1e6
    );
    Ok(())
}
