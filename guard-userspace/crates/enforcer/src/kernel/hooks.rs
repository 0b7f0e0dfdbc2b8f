//! Every program of the eBPF object, and the promise that it keeps.

use anyhow::bail;

use super::btf::Btf;

/// LSM hooks that every supported kernel has. Each has a program of the same name. They are
/// attached in this order, and the directory cache must be kept true before it is filled.
const REQUIRED: &[(&str, &str)] = &[
    ("inode_rename", "files: a renamed directory leaves the cache"),
    ("inode_free_security", "files: a freed directory leaves the cache, and a freed file its note"),
    ("d_instantiate", "files: what an agent made is its own"),
    ("sb_show_options", "files: the controller learns where names ignore case"),
    ("file_open", "files: read, write, list, and no block devices"),
    ("path_mknod", "files: create"),
    ("path_mkdir", "files: create"),
    ("path_symlink", "files: create"),
    ("path_link", "files: no rights gained by a new name"),
    ("path_rename", "files: no rights gained by a new name"),
    ("path_unlink", "files: delete"),
    ("inode_unlink", "files: delete a message queue"),
    ("inode_getattr", "files: a loader doesn't find the person's .env"),
    ("path_rmdir", "files: delete"),
    ("inode_setattr", "files: truncate, mode, owner and times"),
    ("inode_setxattr", "files: extended attributes"),
    ("inode_removexattr", "files: extended attributes"),
    ("sb_delete", "files: a reused device number inherits no rules"),
    ("inode_follow_link", "review: a held symlink leads nowhere"),
    ("inode_readlink", "review: a held symlink leads nowhere"),
    ("task_free", "exec: held processes and dead controllers are forgotten"),
    (
        "bprm_check_security",
        "exec: run a file; a required program starts only under an enforced policy",
    ),
    ("bprm_committed_creds", "exec: command rules, and holding for an answer"),
    ("mmap_file", "exec: the loader is no way round"),
    ("file_mprotect", "exec: the loader is no way round"),
    ("socket_create", "network: only families that can be judged"),
    ("socket_connect", "network: addresses"),
    ("socket_sendmsg", "network: sends without connect"),
    ("unix_stream_connect", "network: Unix sockets"),
    ("unix_may_send", "network: Unix sockets"),
    ("socket_bind", "network: self"),
    ("socket_listen", "network: self"),
    ("socket_getsockname", "network: self"),
    ("inet_conn_request", "network: other machines' connections"),
    ("shm_alloc_security", "ipc: what an agent made is its own"),
    ("sem_alloc_security", "ipc: what an agent made is its own"),
    ("msg_queue_alloc_security", "ipc: what an agent made is its own"),
    ("ipc_permission", "ipc: use"),
    ("shm_shmctl", "ipc: change and remove"),
    ("sem_semctl", "ipc: change and remove"),
    ("msg_queue_msgctl", "ipc: change and remove"),
    ("task_alloc", "floor: no child in another cgroup"),
    ("task_kill", "floor: signals"),
    ("task_prlimit", "floor: signals by resource limit"),
    ("file_fcntl", "floor: signals by SIGIO"),
    ("ptrace_access_check", "floor: tracing, memory and environment"),
    ("bprm_creds_from_file", "floor: no setuid gain"),
    ("file_ioctl", "floor: TIOCSTI, snapshots and file flags"),
    ("bpf", "floor: no bpf(2)"),
    ("capable", "floor: no modules, reboot, raw I/O or mount attributes"),
    ("sb_mount", "floor: mounts"),
    ("sb_umount", "floor: mounts"),
    ("sb_remount", "floor: mounts"),
    ("sb_pivotroot", "floor: mounts"),
    ("move_mount", "floor: mounts"),
    ("fs_context_parse_param", "floor: no overlays"),
];

/// Hooks that later kernels split off. Where one is missing, a hook above sees the same calls.
const SPLIT_OFF: &[(&str, &str)] = &[
    ("inode_set_acl", "files: ACLs"),
    ("inode_remove_acl", "files: ACLs"),
    ("inode_file_setattr", "files: flags"),
    ("file_ioctl_compat", "floor: ioctls of 32-bit programs"),
];

/// Hooks that a kernel without keyrings lacks.
const KEYS: &[(&str, &str)] =
    &[("key_alloc", "keys: what an agent made is its own"), ("key_permission", "keys: use")];

/// The cgroup programs that send DNS to the resolver, and connections to the gateway.
pub const REDIRECTS: [&str; 8] = [
    "redirect_connect4",
    "redirect_connect6",
    "redirect_sendmsg4",
    "redirect_sendmsg6",
    "redirect_recvmsg4",
    "redirect_recvmsg6",
    "redirect_peer4",
    "redirect_peer6",
];

pub struct Hook {
    pub name: &'static str,
    pub program: &'static str,
    pub promise: &'static str,
}

/// The hooks of the running kernel, each with the program that fits its signature.
pub fn select(btf: &Btf) -> anyhow::Result<Vec<Hook>> {
    let mut hooks = Vec::new();
    for entry @ &(name, promise) in REQUIRED.iter().chain(SPLIT_OFF).chain(KEYS) {
        let program = match btf.parameters(&format!("bpf_lsm_{name}")) {
            Some(parameters) if name == "inode_setattr" && parameters.len() == 3 => {
                "inode_setattr_idmap"
            }
            Some(_) => name,
            None if !REQUIRED.contains(entry) => continue,
            None => bail!(
                "this kernel has no LSM hook {name} ({promise}); it needs CONFIG_BPF_LSM, \
                 CONFIG_SECURITY_PATH and CONFIG_SECURITY_NETWORK"
            ),
        };
        hooks.push(Hook { name, program, promise });
    }
    Ok(hooks)
}
