//! Tasks, their credentials and their execs.

use aya_ebpf::helpers::generated as helper;
use guard_common::offsets::ABSENT;

use super::{Dentry, File, S_IFIFO, S_IFMT, follow, load_pointer, offset, read};

/// The size of a `struct upid`: a pid and its namespace.
const UPID_SIZE: u64 = 16;

#[derive(Clone, Copy)]
pub struct UserNamespace(pub u64);

impl UserNamespace {
    #[inline(always)]
    pub fn is_initial(self) -> Option<bool> {
        Some(read::<u32>(self.0 + offset!(user_namespace_level))? == 0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Cred(pub u64);

impl Cred {
    #[inline(always)]
    pub fn namespace(self) -> Option<UserNamespace> {
        follow(self.0 + offset!(cred_namespace)).map(UserNamespace)
    }

    #[inline(always)]
    pub fn effective_capabilities(self) -> Option<u64> {
        read(self.0 + offset!(cred_effective))
    }

    /// Whether these credentials have an id or a capability that `old` lacks.
    #[inline(always)]
    pub fn exceeds(self, old: Self) -> Option<bool> {
        let gains = |effective: u64, real: u64| {
            let id = read::<u32>(self.0 + effective)?;
            Some(id != read::<u32>(old.0 + effective)? && id != read::<u32>(old.0 + real)?)
        };
        let permitted = |cred: Self| read::<u64>(cred.0 + offset!(cred_permitted));
        Some(
            gains(offset!(cred_euid), offset!(cred_uid))?
                || gains(offset!(cred_egid), offset!(cred_gid))?
                // Capabilities in a namespace of one's own are no gain on the machine.
                || (permitted(self)? & !permitted(old)? != 0 && self.namespace()?.is_initial()?),
        )
    }
}

/// The address of the registers with which the current task entered the kernel.
#[inline(always)]
fn registers() -> u64 {
    // SAFETY: the second helper takes what the first one returns.
    unsafe { helper::bpf_task_pt_regs(helper::bpf_get_current_task_btf()) as u64 }
}

#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helper::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn thread_id(self) -> Option<u32> {
        read(self.0 + offset!(task_pid))
    }

    #[inline(always)]
    pub fn pid(self) -> Option<u32> {
        read(self.0 + offset!(task_tgid))
    }

    /// The main task of its process.
    #[inline(always)]
    pub fn leader(self) -> Option<Self> {
        follow(self.0 + offset!(task_leader)).map(Self)
    }

    /// How far it has come along a path, as in open(2) or stat(2). Outside one, that is nowhere.
    #[inline(always)]
    pub fn lookup(self) -> Option<Dentry> {
        match read::<u64>(self.0 + offset!(task_lookup))? {
            0 => Some(Dentry::NONE),
            lookup => follow(lookup + offset!(lookup_dentry)).map(Dentry),
        }
    }

    /// Whether a file is being made by an open, so that `file_open` follows. Every other call has
    /// finished its look-up by then.
    #[inline(always)]
    pub fn is_opening(self) -> bool {
        follow(self.0 + offset!(task_lookup)).is_some()
    }

    /// The address of the process's `struct pid`, and how deep its PID namespace is nested.
    #[inline(always)]
    fn pids(self) -> Option<(u64, u32)> {
        let pid = follow(self.leader()?.0 + offset!(task_pids))?;
        Some((pid, read(pid + offset!(pid_level))?))
    }

    /// The pid as the process itself sees it.
    #[inline(always)]
    pub fn namespaced_pid(self) -> Option<u32> {
        let (pid, level) = self.pids()?;
        read(pid + offset!(pid_numbers) + UPID_SIZE * u64::from(level))
    }

    /// Its pid in the namespace with this inode number, if that is among the first few levels.
    #[inline(always)]
    pub fn pid_in(self, namespace: u32) -> Option<u32> {
        const MAX_LEVEL: u32 = 4;
        let (pid, deepest) = self.pids()?;
        for level in (1..=MAX_LEVEL).take_while(|&level| level <= deepest) {
            let entry = pid + offset!(pid_numbers) + UPID_SIZE * u64::from(level);
            let own = follow(entry + offset!(upid_namespace))?;
            if read::<u32>(own + offset!(pid_namespace_number))? == namespace {
                return read(entry);
            }
        }
        None
    }

    /// The number of the system call that the current task is in.
    #[inline(always)]
    pub fn current_syscall() -> Option<u32> {
        read(registers() + offset!(registers_syscall))
    }

    /// Whether the current task is in a 64-bit stat(2) of a path, and follows a symlink there.
    #[inline(always)]
    pub fn is_following_stat() -> Option<bool> {
        const SYMLINK_NOFOLLOW_OR_EMPTY_PATH: u64 = 0x100 | 0x1000;
        let is_arm64 = offset!(registers_arm64) != u64::from(ABSENT);
        let flags = match (is_arm64, Self::current_syscall()?) {
            (false, 4) => return Some(true),
            // newfstatat(2), then statx(2).
            (false, 262) => offset!(registers_fourth),
            (false, 332) => offset!(registers_third),
            (true, 79) => offset!(registers_arm64) + 3 * 8,
            (true, 291) => offset!(registers_arm64) + 2 * 8,
            _ => return Some(false),
        };
        Some(read::<u64>(registers() + flags)? & SYMLINK_NOFOLLOW_OR_EMPTY_PATH == 0)
    }

    /// Its controlling terminal, if that is a pseudo-terminal. For any other, no dentry has the address.
    #[inline(always)]
    pub fn terminal(self) -> Option<Dentry> {
        let terminal = follow(follow(self.0 + offset!(task_signals))? + offset!(signal_terminal))?;
        follow(terminal + offset!(tty_driver_data)).map(Dentry)
    }

    /// The address of its cgroup in the unified hierarchy.
    #[inline(always)]
    pub fn cgroup(self) -> Option<u64> {
        follow(follow(self.0 + offset!(task_cgroups))? + offset!(css_set_cgroup))
    }

    /// The credentials with which it acts now.
    #[inline(always)]
    pub fn cred(self) -> Option<Cred> {
        follow(self.0 + offset!(task_cred)).map(Cred)
    }

    #[inline(always)]
    pub fn real_cred(self) -> Option<Cred> {
        follow(self.0 + offset!(task_real_cred)).map(Cred)
    }

    #[inline(always)]
    pub fn is_dumping_core(self) -> Option<bool> {
        const PF_DUMPCORE: u32 = 0x200;
        Some(read::<u32>(self.0 + offset!(task_flags))? & PF_DUMPCORE != 0)
    }

    /// Whether it has been through exit(2), as every task has that ever ran.
    #[inline(always)]
    pub fn has_run(self) -> Option<bool> {
        const PF_EXITING: u32 = 4;
        Some(read::<u32>(self.0 + offset!(task_flags))? & PF_EXITING != 0)
    }

    #[inline(always)]
    pub fn is_traced(self) -> Option<bool> {
        Some(read::<u32>(self.0 + offset!(task_ptrace))? != 0)
    }

    /// Its tracer, while it is traced.
    #[inline(always)]
    pub fn parent(self) -> Option<Self> {
        follow(self.0 + offset!(task_parent)).map(Self)
    }

    #[inline(always)]
    pub fn program(self) -> Option<Dentry> {
        File(follow(follow(self.0 + offset!(task_mm))? + offset!(mm_exe))?).dentry()
    }

    /// One of its first descriptors, for which every table has room. A closed one is `File(0)`.
    #[inline(always)]
    pub fn descriptor(self, number: u64) -> Option<File> {
        let table = follow(follow(self.0 + offset!(task_files))? + offset!(files_table))?;
        read(follow(table + offset!(fdtable_files))? + 8 * number).map(File)
    }

    #[inline(always)]
    pub fn reads_from_pipe(self) -> Option<bool> {
        let File(input) = self.descriptor(0)?;
        if input == 0 {
            return Some(false);
        }
        let inode = follow(input + offset!(file_inode))?;
        Some(read::<u16>(inode + offset!(inode_mode))? & S_IFMT == S_IFIFO)
    }

    /// Its `struct net`.
    #[inline(always)]
    pub fn network(self) -> Option<u64> {
        follow(follow(self.0 + offset!(task_namespaces))? + offset!(nsproxy_network))
    }

    /// The inode number of its mount namespace, and that namespace's owner.
    #[inline(always)]
    pub fn mount_namespace(self) -> Option<(u32, UserNamespace)> {
        let mounts = follow(follow(self.0 + offset!(task_namespaces))? + offset!(nsproxy_mounts))?;
        let owner = follow(mounts + offset!(mount_namespace_owner))?;
        Some((read(mounts + offset!(mount_namespace_number))?, UserNamespace(owner)))
    }
}

/// An execve(2) in progress.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Binprm(pub u64);

impl Binprm {
    /// The file being started: a script first, then its interpreter.
    #[inline(always)]
    pub fn load_file(self) -> Option<File> {
        load_pointer(self.0 + offset!(bprm_file)).map(File)
    }

    #[inline(always)]
    pub fn file(self) -> Option<File> {
        follow(self.0 + offset!(bprm_file)).map(File)
    }

    /// The address of the path that the caller gave.
    #[inline(always)]
    pub fn filename(self) -> Option<u64> {
        follow(self.0 + offset!(bprm_filename))
    }

    /// The address of the interpreter's path; the same as `filename` while there is none.
    #[inline(always)]
    pub fn interpreter(self) -> Option<u64> {
        follow(self.0 + offset!(bprm_interp))
    }

    #[inline(always)]
    pub fn argc(self) -> Option<u32> {
        read(self.0 + offset!(bprm_argc))
    }

    /// The user address of `argv[0]`. Readable only once the new memory is in place.
    #[inline(always)]
    pub fn arguments(self) -> Option<u64> {
        follow(self.0 + offset!(bprm_stack))
    }

    #[inline(always)]
    pub fn cred(self) -> Option<Cred> {
        follow(self.0 + offset!(bprm_cred)).map(Cred)
    }
}
