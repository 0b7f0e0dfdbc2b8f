//! Typed views of the kernel's structures. Every raw read is here.
//!
//! A view made from a hook's argument may use `load`, a plain load that the verifier checks against
//! BTF. Any view may use `read`, which costs a helper call and so stays off the common path.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use aya_ebpf::Global;
use aya_ebpf::helpers::generated as helper;
use guard_common::offsets::{ABSENT, Offsets};

#[unsafe(no_mangle)]
pub static OFFSETS: Offsets = Offsets::UNSET;
/// The address of `rename_lock`, whose first word counts renames and is odd during one.
#[unsafe(no_mangle)]
static RENAME_LOCK: Global<u64> = Global::new(0);

/// The running kernel's offset of a member.
macro_rules! offset {
    ($field:ident) => {
        $crate::kernel::constant(&$crate::kernel::OFFSETS.$field)
    };
}
pub(crate) use offset;

/// Reads a value that the loader sets, which the compiler must not fold.
#[inline(always)]
pub fn constant(value: &'static u32) -> u64 {
    // SAFETY: a reference is valid to read.
    u64::from(unsafe { core::ptr::read_volatile(value) })
}

/// Hides what the compiler knows about `value`, so that it keeps a check that the verifier needs.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: the instruction changes nothing. An empty one would give the kernel bad line info.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nostack)) };
    value
}

/// Copies plain data from any kernel address.
#[inline(always)]
pub fn read<T: Copy>(address: u64) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the source and fills `value`; callers name only integer types.
    unsafe {
        let (to, from) = (value.as_mut_ptr().cast(), address as *const c_void);
        (helper::bpf_probe_read_kernel(to, size_of::<T>() as u32, from) == 0)
            .then(|| value.assume_init())
    }
}

/// Reads a pointer that must not be null.
#[inline(always)]
pub fn follow(address: u64) -> Option<u64> {
    read(address).filter(|&pointer| pointer != 0)
}

#[inline(always)]
fn load<T: Copy>(address: u64) -> T {
    // SAFETY: the verifier accepts this only through a typed pointer, and the JIT handles faults.
    unsafe { (address as *const T).read_volatile() }
}

#[inline(always)]
fn load_pointer(address: u64) -> Option<u64> {
    Some(load(address)).filter(|&pointer| pointer != 0)
}

/// Calls `step` until it returns false, at most `limit` times. The verifier looks at one call.
#[inline(always)]
pub fn repeat<F: FnMut() -> bool>(limit: u32, mut step: F) {
    extern "C" fn callback<F: FnMut() -> bool>(_index: u32, step: *mut F) -> u64 {
        // SAFETY: `repeat` passes its own closure, which outlives the loop.
        u64::from(!unsafe { (*step)() })
    }
    // SAFETY: the callback has the signature that the helper expects.
    unsafe { helper::bpf_loop(limit, callback::<F> as *mut c_void, (&raw mut step).cast(), 0) };
}

/// Defines a function that the verifier checks on its own. It gets its state by one pointer.
macro_rules! global {
    ($(#[$doc:meta])* $symbol:ident as $visibility:vis fn $name:ident($state:ident: &mut $type:ty)
        -> $result:ty, or $failed:expr, $body:block) => {
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $symbol(state: *mut $type) -> $result {
            // SAFETY: the only caller is below, and passes a reference.
            let Some($state) = (unsafe { state.as_mut() }) else { return $failed };
            $body
        }

        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name(state: &mut $type) -> $result {
            $symbol(state)
        }
    };
}
pub(crate) use global;

#[inline(always)]
pub fn rename_sequence() -> Option<u32> {
    read(RENAME_LOCK.load())
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helper::bpf_ktime_get_boot_ns() }
}

#[inline(always)]
pub fn current_pid() -> u32 {
    (aya_ebpf::helpers::bpf_get_current_pid_tgid() >> 32) as u32
}

/// Signals the current process. Returns whether the signal was sent.
#[inline(always)]
pub fn signal(number: u32) -> bool {
    // SAFETY: the helper has no preconditions.
    unsafe { helper::bpf_send_signal(number) == 0 }
}

/// Whether the eight bytes at `address` are `text`.
#[inline(always)]
pub fn is_named(address: u64, text: &[u8; 8]) -> Option<bool> {
    Some(read::<u64>(address)? == u64::from_le_bytes(*text))
}

pub const S_IFMT: u16 = 0o170_000;
pub const S_IFIFO: u16 = 0o010_000;
pub const S_IFCHR: u16 = 0o020_000;
pub const S_IFDIR: u16 = 0o040_000;
pub const S_IFBLK: u16 = 0o060_000;
pub const S_IFREG: u16 = 0o100_000;

#[derive(Clone, Copy)]
pub struct File(pub u64);

impl File {
    #[inline(always)]
    pub fn load_dentry(self) -> Option<Dentry> {
        load_pointer(self.0 + offset!(file_dentry)).map(Dentry)
    }

    #[inline(always)]
    pub fn load_mode(self) -> u32 {
        load(self.0 + offset!(file_mode))
    }

    #[inline(always)]
    pub fn load_flags(self) -> u32 {
        load(self.0 + offset!(file_flags))
    }

    /// The `S_IFMT` bits.
    #[inline(always)]
    pub fn load_kind(self) -> Option<u16> {
        let inode = load_pointer(self.0 + offset!(file_inode))?;
        Some(load::<u16>(inode + offset!(inode_mode)) & S_IFMT)
    }

    #[inline(always)]
    pub fn dentry(self) -> Option<Dentry> {
        follow(self.0 + offset!(file_dentry)).map(Dentry)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Dentry(pub u64);

impl Dentry {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn load_parent(self) -> Option<Self> {
        load_pointer(self.0 + offset!(dentry_parent)).map(Self)
    }

    #[inline(always)]
    pub fn load_inode(self) -> Option<u64> {
        load_pointer(self.0 + offset!(dentry_inode))
    }

    #[inline(always)]
    pub fn load_is_directory(self) -> bool {
        self.load_inode()
            .is_some_and(|inode| load::<u16>(inode + offset!(inode_mode)) & S_IFMT == S_IFDIR)
    }

    /// The name's first byte. Names under 32 bytes always lie in the dentry itself.
    #[inline(always)]
    pub fn load_initial(self) -> Option<u8> {
        (load::<u32>(self.0 + offset!(dentry_name_length)) < 32)
            .then(|| load(self.0 + offset!(dentry_inline_name)))
    }

    #[inline(always)]
    pub fn parent(self) -> Option<Self> {
        follow(self.0 + offset!(dentry_parent)).map(Self)
    }

    /// The address of the name, which ends in NUL.
    #[inline(always)]
    pub fn name(self) -> Option<u64> {
        follow(self.0 + offset!(dentry_name))
    }

    #[inline(always)]
    pub fn super_block(self) -> Option<SuperBlock> {
        follow(self.0 + offset!(dentry_super_block)).map(SuperBlock)
    }

    #[inline(always)]
    pub fn folds_case(self) -> Option<bool> {
        const S_CASEFOLD: u32 = 1 << 15;
        let inode = follow(self.0 + offset!(dentry_inode))?;
        Some(read::<u32>(inode + offset!(inode_flags))? & S_CASEFOLD != 0)
    }
}

#[derive(Clone, Copy)]
pub struct SuperBlock(pub u64);

impl SuperBlock {
    #[inline(always)]
    pub fn device(self) -> Option<u32> {
        read(self.0 + offset!(sb_device))
    }

    #[inline(always)]
    pub fn magic(self) -> Option<u32> {
        read(self.0 + offset!(sb_magic))
    }

    #[inline(always)]
    pub fn root(self) -> Option<Dentry> {
        follow(self.0 + offset!(sb_root)).map(Dentry)
    }

    /// Whether only the kernel mounts it, as with the tmpfs behind memfds.
    #[inline(always)]
    pub fn is_internal(self) -> Option<bool> {
        const SB_KERNMOUNT: u32 = 1 << 22;
        Some(read::<u32>(self.0 + offset!(sb_flags))? & SB_KERNMOUNT != 0)
    }

    #[inline(always)]
    pub fn owner(self) -> Option<UserNamespace> {
        follow(self.0 + offset!(sb_namespace)).map(UserNamespace)
    }

    /// Whether its directories can be set to ignore case.
    #[inline(always)]
    pub fn may_fold_case(self) -> Option<bool> {
        let offset = offset!(sb_encoding);
        Some(offset != u64::from(ABSENT) && read::<u64>(self.0 + offset)? != 0)
    }
}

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

    /// The pid as the process itself sees it.
    #[inline(always)]
    pub fn namespaced_pid(self) -> Option<u32> {
        const UPID_SIZE: u64 = 16;
        let pid = follow(follow(self.0 + offset!(task_leader))? + offset!(task_pids))?;
        let level = read::<u32>(pid + offset!(pid_level))?;
        read(pid + offset!(pid_numbers) + UPID_SIZE * u64::from(level))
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

    #[inline(always)]
    pub fn program(self) -> Option<Dentry> {
        File(follow(follow(self.0 + offset!(task_mm))? + offset!(mm_exe))?).dentry()
    }

    #[inline(always)]
    pub fn reads_from_pipe(self) -> Option<bool> {
        let table = follow(follow(self.0 + offset!(task_files))? + offset!(files_table))?;
        let input = read::<u64>(follow(table + offset!(fdtable_files))?)?;
        if input == 0 {
            return Some(false);
        }
        let inode = follow(input + offset!(file_inode))?;
        Some(read::<u16>(inode + offset!(inode_mode))? & S_IFMT == S_IFIFO)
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

/// A `struct msghdr`, with its name already copied into the kernel.
#[derive(Clone, Copy)]
pub struct Message(pub u64);

impl Message {
    #[inline(always)]
    pub fn load_has_name(self) -> bool {
        load::<u64>(self.0 + offset!(msghdr_name)) != 0
    }

    #[inline(always)]
    pub fn flags(self) -> Option<u32> {
        read(self.0 + offset!(msghdr_flags))
    }

    /// The address of the `sockaddr`, and its length.
    #[inline(always)]
    pub fn name(self) -> Option<(u64, u32)> {
        Some((follow(self.0 + offset!(msghdr_name))?, read(self.0 + offset!(msghdr_name_length))?))
    }
}
