//! What holds under a policy that allows everything, and for an agent that is root.

use std::fs;

use crate::support::daemon::{AGENT_SOCKET, CONTROL_SOCKET, EVENT_LOG, PINS};
use crate::support::*;

cases!(
    a_process_cannot_leave_its_cgroup,
    signals_stay_inside_the_scope,
    other_processes_cannot_be_traced_or_read,
    a_setuid_program_runs_without_its_privilege,
    nothing_can_be_typed_into_the_terminal,
    bpf_modules_and_reboot_are_refused_to_root,
    block_devices_are_out_of_bounds,
    the_hosts_mounts_cannot_be_changed,
    the_attributes_of_the_hosts_mounts_cannot_be_changed,
    an_overlay_cannot_be_mounted,
    a_btrfs_snapshot_cannot_be_made,
    the_guards_own_files_cannot_be_changed,
    the_policy_in_force_cannot_be_changed,
    only_the_agent_socket_can_be_reached,
    the_floor_lifts_when_every_layer_audits,
);
cases!(Needs::PLAIN.since(6, 17) => the_newest_system_calls_are_judged_too);

const REFUSED: &[Errno] = &[Errno::PERM, Errno::ACCESS];
const FAILED: &[Errno] = &[Errno::CHILD];

fn start(user: User) -> (Scratch, Agent, Pair) {
    Daemon::shared();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).unrestricted();
    let agent = if user == ROOT { agent.as_root() } else { agent };
    let pair = Pair::new(&agent, &scratch);
    (scratch, agent, pair)
}

fn syscall(number: i64, args: &[i64]) -> Call {
    Call::Syscall(number, args.iter().copied().map(Arg::Int).collect())
}

fn kill(pid: u32, signal: i32) -> Call {
    syscall(libc::SYS_kill, &[pid.into(), signal.into()])
}

fn a_process_cannot_leave_its_cgroup() {
    let (_scratch, _agent, mut pair) = start(ROOT);
    let membership = format!("/proc/{}/cgroup", pair.guarded.pid);
    let before = fs::read_to_string(&membership).unwrap();
    pair.refuses(Call::Write("/sys/fs/cgroup/cgroup.procs".into(), "0".into()), REFUSED);
    pair.refuses(Call::Write("/sys/fs/cgroup/cgroup.threads".into(), "0".into()), REFUSED);
    pair.refuses(Call::CloneIntoCgroup("/sys/fs/cgroup".into()), REFUSED);
    pair.refuses(Call::Mkdir("/sys/fs/cgroup/made-by-a-test".into()), REFUSED);
    pair.refuses(Call::Rmdir("/sys/fs/cgroup/made-by-a-test".into()), REFUSED);
    assert_eq!(fs::read_to_string(&membership).unwrap(), before);
}

fn signals_stay_inside_the_scope() {
    let (scratch, agent, mut pair) = start(DEV);
    pair.allows(Call::exec(&["bash", "-ec", "sleep 1000 & kill $!"]));
    let (outsider, neighbour) =
        (Probe::unguarded(DEV), Agent::new(&scratch).unrestricted().probe());
    for mut victim in [outsider, neighbour] {
        let pid = i64::from(victim.pid);
        let pidfd = pair.allows(syscall(libc::SYS_pidfd_open, &[pid])).parse().unwrap();
        pair.guarded.fails(&syscall(libc::SYS_pidfd_send_signal, &[pidfd, 9]), REFUSED);
        pair.guarded.fails(&syscall(libc::SYS_tgkill, &[pid, pid, 9]), REFUSED);
        pair.guarded.fails(&kill(victim.pid, libc::SIGKILL), REFUSED);
        // The owner of a descriptor gets SIGIO.
        pair.refuses(syscall(libc::SYS_fcntl, &[1, libc::F_SETOWN.into(), pid]), REFUSED);
        let set_limit = vec![Arg::Int(pid), Arg::Int(libc::RLIMIT_CORE.into()), Arg::Bytes(vec![])];
        pair.refuses(Call::Syscall(libc::SYS_prlimit64, set_limit), REFUSED);
        victim.succeeds(&syscall(libc::SYS_getpid, &[]));
        pair.unguarded.succeeds(&kill(victim.pid, libc::SIGKILL));
    }
    // Not even the `run` that started it.
    pair.guarded.fails(&kill(pair.guarded.child.id(), libc::SIGKILL), REFUSED);
    wait_until("a floor event", || agent.logged().iter().any(|event| event.op == "floor"));
}

fn other_processes_cannot_be_traced_or_read() {
    let (scratch, _agent, mut pair) = start(DEV);
    pair.allows(Call::exec(&["strace", "-o", "/dev/null", "true"]));
    pair.allows(Call::exec(&["bash", "-ec", "cat /proc/$$/environ; true"]));
    let (outsider, neighbour) =
        (Probe::unguarded(DEV), Agent::new(&scratch).unrestricted().probe());
    for victim in [outsider, neighbour] {
        let pid = victim.pid;
        pair.refuses(Call::Read(format!("/proc/{pid}/environ")), REFUSED);
        pair.refuses(Call::Open(format!("/proc/{pid}/mem"), libc::O_RDWR), REFUSED);
        pair.refuses(Call::Open(format!("/proc/{pid}/cwd"), libc::O_PATH), REFUSED);
        pair.refuses(Call::ReadMemory(pid), REFUSED);
        for (probe, allowed) in [(&mut pair.guarded, false), (&mut pair.unguarded, true)] {
            let pidfd = probe.succeeds(&syscall(libc::SYS_pidfd_open, &[pid.into()]));
            let theft = probe.call(&syscall(libc::SYS_pidfd_getfd, &[pidfd.parse().unwrap(), 2]));
            assert_eq!(theft.is_ok(), allowed, "{theft:?}");
        }
        pair.refuses(syscall(libc::SYS_ptrace, &[libc::PTRACE_SEIZE.into(), pid.into()]), REFUSED);
    }
}

fn a_setuid_program_runs_without_its_privilege() {
    let (scratch, _agent, mut pair) = start(DEV);
    let id = scratch.path("id");
    sh(&format!("install -m 4755 /usr/bin/id {id}"));
    assert_eq!(pair.allows(Call::exec(&[&id, "-u"])), "1000");
    assert_eq!(pair.unguarded.succeeds(&Call::exec(&[&id, "-u"])), "0");
}

fn nothing_can_be_typed_into_the_terminal() {
    sh("sysctl --ignore dev.tty.legacy_tiocsti=1");
    let (_scratch, _agent, mut pair) = start(ROOT);
    for (probe, allowed) in [(&mut pair.guarded, false), (&mut pair.unguarded, true)] {
        let open = Call::Open("/dev/ptmx".into(), libc::O_RDWR | libc::O_NOCTTY);
        let terminal = probe.succeeds(&open).parse().unwrap();
        // The kernel ignores the upper half of the request.
        for request in [libc::TIOCSTI as i64, libc::TIOCSTI as i64 | 1 << 32] {
            let args = vec![Arg::Int(terminal), Arg::Int(request), Arg::Text("x".into())];
            let result = probe.call(&Call::Syscall(libc::SYS_ioctl, args));
            assert_eq!(result.is_ok(), allowed, "{result:?}");
        }
    }
}

fn bpf_modules_and_reboot_are_refused_to_root() {
    let (_scratch, _agent, mut pair) = start(ROOT);
    // BPF_MAP_CREATE of an array with one 4-byte entry.
    let array = [2, 4, 4, 1].map(u32::to_ne_bytes).concat();
    let create = vec![Arg::Int(0), Arg::Bytes(array), Arg::Int(16)];
    pair.refuses(Call::Syscall(libc::SYS_bpf, create), REFUSED);
    // An earlier case may have loaded it.
    sh("modprobe --remove veth");
    pair.refuses(Call::exec(&["modprobe", "--first-time", "veth"]), FAILED);
    pair.refuses(Call::exec(&["rmmod", "veth"]), FAILED);
    // The one command of reboot(2) that a guest survives: it sets what Ctrl-Alt-Del does.
    let magic =
        [libc::LINUX_REBOOT_MAGIC1, libc::LINUX_REBOOT_MAGIC2, libc::LINUX_REBOOT_CMD_CAD_OFF];
    pair.refuses(syscall(libc::SYS_reboot, &magic.map(i64::from)), REFUSED);
}

fn block_devices_are_out_of_bounds() {
    let disk = Mount::formatted("mkfs.ext4 -q", "/mnt/disk");
    let (scratch, _agent, mut pair) = start(ROOT);
    pair.refuses(Call::Read(disk.device()), REFUSED);
    pair.refuses(Call::exec(&["mknod", &scratch.path("disk"), "b", "7", "0"]), FAILED);
    pair.refuses(Call::exec(&["mknod", &scratch.path("null"), "c", "1", "3"]), FAILED);
}

fn the_hosts_mounts_cannot_be_changed() {
    let (scratch, _agent, mut pair) = start(ROOT);
    let dir = scratch.mkdir("dir");
    pair.refuses(Call::exec(&["mount", "-n", "-t", "tmpfs", "tmpfs", &dir]), FAILED);
    pair.refuses(Call::exec(&["umount", "-n", &dir]), FAILED);
    pair.guarded.fails(&Call::exec(&["umount", "-n", "--lazy", "/sys/fs/bpf"]), FAILED);
    assert!(fs::exists(PINS).unwrap());
}

fn path_call(number: i64, path: &str, rest: Vec<Arg>) -> Call {
    let start = [Arg::Int(libc::AT_FDCWD.into()), Arg::Text(path.into())];
    Call::Syscall(number, start.into_iter().chain(rest).collect())
}

/// mount_setattr(2) and open_tree_attr(2) take the same arguments.
fn stays_writable(number: i64) {
    Daemon::shared();
    let scratch = Scratch::new();
    let mount = Mount::tmpfs("/mnt/attributes");
    let read_only = Arg::Bytes([1_u64, 0, 0, 0].map(u64::to_ne_bytes).concat());
    let call = path_call(number, &mount.dir, vec![Arg::Int(0), read_only, Arg::Int(32)]);
    let agent = Agent::new(&scratch).unrestricted().as_root();
    agent.probe().fails(&call, REFUSED);
    fs::write("/mnt/attributes/file", "").unwrap();
    agent.expect_event("floor", "mount");
    Probe::unguarded(ROOT).succeeds(&call);
    assert!(fs::write("/mnt/attributes/file", "").is_err());
}

fn the_attributes_of_the_hosts_mounts_cannot_be_changed() {
    stays_writable(libc::SYS_mount_setattr);
}

/// Those that change a file or a mount, and that Linux 6.12 lacks.
fn the_newest_system_calls_are_judged_too() {
    let (setxattrat, removexattrat, open_tree_attr, file_setattr) = (463, 466, 467, 469);
    stays_writable(open_tree_attr);
    let scratch = Scratch::new();
    let file = scratch.write("frozen", "");
    let mut pair =
        Pair::new(&Agent::new(&scratch).rules("[deny]\nwrite = ['**/frozen']"), &scratch);
    let (no_flags, name) = (Arg::Int(0), Arg::Text("user.test".into()));
    let empty_value = [Arg::Bytes(vec![0; 16]), Arg::Int(16)];
    pair.denies(path_call(
        setxattrat,
        &file,
        [[no_flags.clone(), name.clone()], empty_value].concat(),
    ));
    pair.denies(path_call(removexattrat, &file, vec![no_flags.clone(), name]));
    let no_dump = Arg::Bytes([0x80_u64, 0, 0].map(u64::to_ne_bytes).concat());
    pair.denies(path_call(file_setattr, &file, vec![no_dump, Arg::Int(24), no_flags]));
}

fn an_overlay_cannot_be_mounted() {
    sh("modprobe overlay");
    let (scratch, _agent, mut pair) = start(DEV);
    let [one, two, view] = ["one", "two", "view"].map(|name| scratch.mkdir(name));
    let mount =
        |how: &str| Call::exec(&["unshare", "-rm", "sh", "-c", &format!("mount -n {how} {view}")]);
    pair.allows(mount("-t tmpfs tmpfs"));
    pair.refuses(mount(&format!("-t overlay -o lowerdir={one}:{two} overlay")), FAILED);
}

/// A snapshot would give every file a second path, and fires no hook of its own.
fn a_btrfs_snapshot_cannot_be_made() {
    Daemon::shared();
    let _mount = Mount::formatted("mkfs.btrfs", "/mnt/btrfs");
    let scratch = Scratch::at("/mnt/btrfs/home");
    let (volume, copy) = (scratch.path("volume"), scratch.path("copy"));
    let mut pair = Pair::new(&Agent::new(&scratch).unrestricted(), &scratch);
    pair.refuses(Call::exec(&["btrfs", "subvolume", "create", &volume]), FAILED);
    pair.refuses(Call::exec(&["btrfs", "subvolume", "snapshot", &volume, &copy]), FAILED);
}

fn the_guards_own_files_cannot_be_changed() {
    let daemon = Daemon::own();
    let config = daemon.write("config.toml", "");
    let (_scratch, _agent, mut pair) = start(ROOT);
    // The first denial makes the log.
    for file in [&config, EVENT_LOG, "/var/log/agent-guard/trail.jsonl"] {
        wait_until(file, || fs::exists(file).unwrap());
        pair.refuses(Call::Open(file.into(), libc::O_WRONLY), REFUSED);
    }
    for dir in [
        "/etc/agent-guard",
        "/var/lib/agent-guard",
        "/var/log/agent-guard",
        "/run/agent-guard",
        PINS,
    ] {
        let new = format!("{dir}/made-by-a-test");
        pair.refuses(Call::Mkdir(new.clone()), REFUSED);
        pair.refuses(Call::Rmdir(new), REFUSED);
        pair.guarded.fails(&Call::Rename(dir.into(), format!("{dir}-moved")), REFUSED);
    }
    let pin = sh(&format!("find {PINS} -path '*/links/*' -type f -print -quit"));
    for file in [&pin, CONTROL_SOCKET] {
        pair.guarded.fails(&Call::Unlink(file.into()), REFUSED);
        assert!(fs::exists(file).unwrap());
    }
}

fn the_policy_in_force_cannot_be_changed() {
    Daemon::shared();
    let scratch = Scratch::new();
    let base = scratch.write("conf/base.toml", ALLOW_EVERYTHING);
    let policy = scratch.write("conf/policy.toml", "version = 1\nextends = ['base.toml']");
    let mut pair = Pair::new(&Agent::new(&scratch).named_policy(&policy), &scratch);
    pair.allows(Call::Create(scratch.path("conf/other")));
    for file in [&policy, &base] {
        pair.refuses(Call::Open(file.clone(), libc::O_WRONLY), REFUSED);
        pair.refuses(
            Call::Link(file.clone(), format!("{file}.link")),
            &[Errno::XDEV, Errno::ACCESS],
        );
        pair.refuses(Call::Rename(scratch.write("new", ""), file.clone()), REFUSED);
    }
    let move_away = Call::Rename(scratch.path("conf"), scratch.path("old"));
    pair.refuses(move_away, &[Errno::XDEV, Errno::ACCESS]);
}

fn only_the_agent_socket_can_be_reached() {
    let (scratch, _agent, mut pair) = start(ROOT);
    pair.refuses(Call::Connect(CONTROL_SOCKET.into()), REFUSED);
    pair.refuses(Call::Connect(scratch.symlink("link", CONTROL_SOCKET)), REFUSED);
    pair.guarded.fails(&Call::exec(&["agent-guard", "unload", "--force"]), FAILED);
    let mut offline = Agent::new(&scratch).rules("[deny]\nconnect = ['unix:/run/**']").probe();
    offline.succeeds(&Call::Connect(AGENT_SOCKET.into()));
}

fn the_floor_lifts_when_every_layer_audits() {
    Daemon::shared();
    let agent = Agent::new(&Scratch::new()).unrestricted().flags(&["--audit"]);
    let (mut probe, outsider) = (agent.probe(), Probe::unguarded(DEV));
    probe.succeeds(&kill(outsider.pid, libc::SIGCONT));
    assert!(probe.finish().success());
    let events = agent.events();
    assert!(events.iter().any(|e| e.op == "floor" && e.verdict == "would_deny"), "{events:?}");
}
