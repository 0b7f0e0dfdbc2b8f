//! Where the members of kernel structures lie. Rust has no CO-RE, so the loader reads these from
//! the running kernel's BTF and stores them in the object's read-only data, where the verifier
//! takes them as constants.

/// The offset of an optional member that this kernel lacks.
pub const ABSENT: u32 = u32::MAX;

/// The helper number that the object calls where it means `bpf_rdonly_cast`. The loader links it.
pub const CAST_PLACEHOLDER: u32 = 0x7ca5_7ca5;

macro_rules! offsets {
    ($($field:ident = $path:literal,)*) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct Offsets {
            $(pub $field: u32,)*
        }

        impl Offsets {
            pub const UNSET: Self = Self { $($field: ABSENT,)* };

            /// Fills every field from its path, `struct.member.member`. `|` separates the
            /// spellings of different kernels, and a closing `?` marks an optional member.
            /// A bit field stands for the byte that holds it.
            pub fn find<E>(mut offset: impl FnMut(&str) -> Result<u32, E>) -> Result<Self, E> {
                Ok(Self { $($field: offset($path)?,)* })
            }
        }
    };
}

offsets! {
    bprm_argc = "linux_binprm.argc",
    bprm_cred = "linux_binprm.cred",
    bprm_file = "linux_binprm.file",
    bprm_filename = "linux_binprm.filename",
    bprm_interp = "linux_binprm.interp",
    bprm_stack = "linux_binprm.p",
    cgroup_node = "cgroup.kn",
    cgroup_parent = "cgroup.self.parent",
    cgroup_self = "cgroup.self",
    cred_effective = "cred.cap_effective",
    cred_egid = "cred.egid",
    cred_euid = "cred.euid",
    cred_gid = "cred.gid",
    cred_namespace = "cred.user_ns",
    cred_permitted = "cred.cap_permitted",
    cred_uid = "cred.uid",
    css_set_cgroup = "css_set.dfl_cgrp",
    dentry_filesystem_data = "dentry.d_fsdata",
    dentry_hashed = "dentry.d_hash.pprev",
    dentry_inline_name = "dentry.d_iname|dentry.d_shortname",
    dentry_inode = "dentry.d_inode",
    dentry_name = "dentry.d_name.name",
    dentry_name_length = "dentry.d_name.len",
    dentry_parent = "dentry.d_parent",
    dentry_sequence = "dentry.d_seq",
    dentry_super_block = "dentry.d_sb",
    fdtable_files = "fdtable.fd",
    file_dentry = "file.f_path.dentry",
    file_flags = "file.f_flags",
    file_inode = "file.f_inode",
    file_mode = "file.f_mode",
    file_private = "file.private_data",
    files_table = "files_struct.fdt",
    fs_context_type = "fs_context.fs_type",
    fs_type_name = "file_system_type.name",
    hashinfo_listeners = "inet_hashinfo.lhash2",
    hashinfo_mask = "inet_hashinfo.lhash2_mask",
    iattr_mode = "iattr.ia_mode",
    iattr_valid = "iattr.ia_valid",
    inode_changed = "inode.i_ctime_sec|inode.__i_ctime.tv_sec|inode.i_ctime.tv_sec",
    inode_flags = "inode.i_flags",
    inode_generation = "inode.i_generation",
    inode_links = "inode.i_nlink",
    inode_lock = "inode.i_rwsem.count?",
    inode_mode = "inode.i_mode",
    inode_modified = "inode.i_mtime_sec|inode.__i_mtime.tv_sec|inode.i_mtime.tv_sec",
    inode_modified_ns = "inode.i_mtime_nsec|inode.__i_mtime.tv_nsec|inode.i_mtime.tv_nsec",
    inode_number = "inode.i_ino",
    inode_readers = "inode.i_readcount",
    inode_size = "inode.i_size",
    inode_super_block = "inode.i_sb",
    inode_uid = "inode.i_uid",
    inode_writers = "inode.i_writecount",
    kernfs_id = "kernfs_node.id",
    kernfs_name = "kernfs_node.name",
    key_uid = "key.uid",
    listeners_head = "inet_listen_hashbucket.nulls_head",
    mm_exe = "mm_struct.exe_file",
    mount_namespace_number = "mnt_namespace.ns.inum",
    mount_namespace_owner = "mnt_namespace.user_ns",
    msghdr_flags = "msghdr.msg_flags",
    msghdr_name = "msghdr.msg_name",
    msghdr_name_length = "msghdr.msg_namelen",
    net_hashinfo = "net.ipv4.tcp_death_row.hashinfo",
    net_owner = "net.user_ns",
    nsproxy_network = "nsproxy.net_ns",
    nsproxy_mounts = "nsproxy.mnt_ns",
    path_dentry = "path.dentry",
    pid_level = "pid.level",
    pid_namespace_number = "pid_namespace.ns.inum",
    pid_numbers = "pid.numbers",
    pid_tasks = "pid.tasks",
    proc_inode_inode = "proc_inode.vfs_inode",
    proc_inode_pid = "proc_inode.pid",
    registers_arm64 = "pt_regs.regs?",
    registers_third = "pt_regs.dx?",
    registers_fourth = "pt_regs.r10?",
    registers_syscall = "pt_regs.orig_ax|pt_regs.syscallno",
    sb_device = "super_block.s_dev",
    sb_encoding = "super_block.s_encoding?",
    sb_flags = "super_block.s_flags",
    sb_magic = "super_block.s_magic",
    sb_namespace = "super_block.s_user_ns",
    sb_root = "super_block.s_root",
    sb_uuid = "super_block.s_uuid",
    signal_terminal = "signal_struct.tty",
    skb_interface = "sk_buff.skb_iif",
    sock_address4 = "sock.__sk_common.skc_rcv_saddr",
    sock_address6 = "sock.__sk_common.skc_v6_rcv_saddr",
    sock_cgroup = "sock.sk_cgrp_data.cgroup",
    sock_family = "sock.__sk_common.skc_family",
    sock_net = "sock.__sk_common.skc_net",
    sock_node = "sock.__sk_common.skc_nulls_node",
    sock_options = "sock.__sk_common.skc_reuse",
    sock_port = "sock.__sk_common.skc_num",
    sock_protocol = "sock.sk_protocol",
    sock_socket = "sock.sk_socket",
    sock_state = "sock.__sk_common.skc_state",
    socket_sock = "socket.sk",
    socket_type = "socket.type",
    task_cgroups = "task_struct.cgroups",
    task_cred = "task_struct.cred",
    task_files = "task_struct.files",
    task_flags = "task_struct.flags",
    task_leader = "task_struct.group_leader",
    task_lookup = "task_struct.nameidata",
    lookup_dentry = "nameidata.path.dentry",
    task_mm = "task_struct.mm",
    task_name = "task_struct.comm",
    task_namespaces = "task_struct.nsproxy",
    task_parent = "task_struct.parent",
    task_pid = "task_struct.pid",
    task_pid_links = "task_struct.pid_links",
    task_pids = "task_struct.thread_pid",
    task_ptrace = "task_struct.ptrace",
    task_real_cred = "task_struct.real_cred",
    task_signals = "task_struct.signal",
    task_tgid = "task_struct.tgid",
    tty_driver_data = "tty_struct.driver_data",
    tty_of_file = "tty_file_private.tty",
    tty_readers = "tty_struct.read_wait.head",
    unix_address = "unix_sock.addr",
    unix_address_length = "unix_address.len",
    unix_address_name = "unix_address.name",
    unix_dentry = "unix_sock.path.dentry",
    upid_namespace = "upid.ns",
    user_namespace_level = "user_namespace.level",
    user_namespace_owner = "user_namespace.owner",
    user_namespace_parent = "user_namespace.parent",
    vma_file = "vm_area_struct.vm_file",
}
