//! Loads the eBPF object and attaches its programs.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSockAddr, Lsm, ProgramError};
use aya::{Ebpf, EbpfLoader, Endianness, VerifierLogLevel};
use guard_common::offsets::Offsets;
use sha2::{Digest, Sha256};

use super::btf::Btf;
use super::hooks::{self, Hook};
use super::{Plain, Shortcuts, cast, pins};
use crate::support::{self, BTF};
use guard_sys::paths::{LOAD_LOG, LOG_DIR};

static OBJECT: &[u8] = include_bytes!("../../bpf/guard.bpf.o");

/// The fixed inode number of the initial PID namespace.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// The inode number of this process's PID namespace, or 0 for the initial one.
fn pid_namespace() -> anyhow::Result<u32> {
    let own = std::fs::read_link("/proc/self").context("reading /proc/self")?;
    ensure!(
        own.as_os_str() == std::process::id().to_string().as_str(),
        "/proc is that of another PID namespace: mount this one's, as `unshare --mount-proc` does"
    );
    let number = std::fs::metadata("/proc/self/ns/pid").context("reading /proc/self/ns/pid")?.ino();
    Ok(if number == INITIAL_PID_NAMESPACE { 0 } else { number as u32 })
}

/// Tells these programs from another build's, and from those loaded with other settings.
pub fn identity(shortcuts: Shortcuts, debug: bool) -> anyhow::Result<String> {
    let settings = format!("{shortcuts:?} {debug} {}", pid_namespace()?);
    Ok(hex::encode(&Sha256::new().chain_update(OBJECT).chain_update(settings).finalize()[..8]))
}

fn rename_lock() -> anyhow::Result<u64> {
    let symbols = BufReader::new(File::open("/proc/kallsyms").context("opening /proc/kallsyms")?);
    for line in symbols.lines() {
        if let Some(line) = line?.strip_suffix(" rename_lock") {
            return match u64::from_str_radix(line.split(' ').next().unwrap_or(""), 16)? {
                0 => bail!("kernel addresses are hidden: set the sysctl kernel.kptr_restrict to 1"),
                address => Ok(address),
            };
        }
    }
    bail!("/proc/kallsyms has no rename_lock: the kernel needs CONFIG_KALLSYMS_ALL")
}

/// Root gets EPERM only where the machine forbids this altogether.
fn explain(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    let errno = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    if errno == Some(libc::EPERM) { support::loads_refused().into() } else { error }
}

fn attach_hook(object: &mut Ebpf, hook: &Hook, btf: &aya::Btf) -> anyhow::Result<FdLink> {
    let program = object.program_mut(hook.program).context("it isn't in the object")?;
    let program: &mut Lsm = program.try_into()?;
    program.load(hook.name, btf).map_err(explain)?;
    let link = program.attach().map_err(explain)?;
    Ok(program.take_link(link)?.into())
}

fn attach_dns(object: &mut Ebpf, name: &str, cgroup: &File) -> anyhow::Result<FdLink> {
    let program = object.program_mut(name).context("it isn't in the object")?;
    let program: &mut CgroupSockAddr = program.try_into()?;
    program.load().map_err(explain)?;
    // As links they coexist with other programs. The kernel refuses the flag that would say so.
    let link = program.attach(cgroup, CgroupAttachMode::Single)?;
    Ok(program.take_link(link)?.try_into()?)
}

/// The programs, attached but not yet pinned.
pub struct Attached {
    pub object: Ebpf,
    pub links: Vec<(String, FdLink)>,
    pub shortcuts: Shortcuts,
}

/// Attaches every program, on the pinned maps if there are any, with as many short cuts as this
/// kernel's verifier takes.
pub fn attach(cgroup_root: &Path, debug: bool) -> anyhow::Result<Attached> {
    let data = std::fs::read(BTF).with_context(|| format!("reading {BTF}"))?;
    let mut log = String::new();
    let mut refused = String::new();
    for shortcuts in Shortcuts::offered_by(&Btf::parse(&data)?) {
        let error = match attach_with(shortcuts, &data, cgroup_root, debug) {
            Ok(attached) => return Ok(attached),
            Err(error) => error,
        };
        let Some(ProgramError::LoadError { io_error, verifier_log }) = error.downcast_ref() else {
            return Err(error);
        };
        refused = format!("{error}: {io_error}");
        log += &format!("{refused}\nwith the short cuts {shortcuts:?}\n{verifier_log}\n");
        let saved = std::fs::create_dir_all(LOG_DIR).and_then(|()| std::fs::write(LOAD_LOG, &log));
        if let Err(error) = saved {
            tracing::warn!("the verifier's log can't be saved as {LOAD_LOG}: {error}");
        }
    }
    Err(support::verifier_refused(&refused).into())
}

fn attach_with(
    shortcuts: Shortcuts,
    data: &[u8],
    cgroup_root: &Path,
    debug: bool,
) -> anyhow::Result<Attached> {
    let layout = Btf::parse(data)?;
    let hooks = hooks::select(&layout)?;
    let offsets = Plain(Offsets::find(|path| layout.offset(path))?);
    let (rename_lock, debug) = (rename_lock()?, u32::from(debug));
    let btf = aya::Btf::parse(data, Endianness::default())?;
    // aya needs the bytes aligned, as the system's allocator leaves them.
    let mut code = OBJECT.to_vec();
    let word_type = if shortcuts == Shortcuts::All { cast::link(&mut code, &layout) } else { 0 };
    let typed_loads = u32::from(shortcuts != Shortcuts::None);
    let (weak_ordering, pid_namespace) =
        (u32::from(!cfg!(target_arch = "x86_64")), pid_namespace()?);

    let mut loader = EbpfLoader::new();
    loader
        .btf(None)
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .override_global("OFFSETS", &offsets, true)
        .override_global("RENAME_LOCK", &rename_lock, true)
        .override_global("WORD_TYPE", &word_type, true)
        .override_global("TYPED_LOADS", &typed_loads, true)
        .override_global("WEAK_ORDERING", &weak_ordering, true)
        .override_global("PID_NAMESPACE", &pid_namespace, true)
        .override_global("DEBUG", &debug, true);
    for name in pins::names() {
        loader.map_pin_path(name, pins::map(name));
    }
    let mut object = loader.load(&code).map_err(explain).context("creating the guard's maps")?;

    let mut links = Vec::new();
    for hook in &hooks {
        let link = attach_hook(&mut object, hook, &btf)
            .with_context(|| format!("attaching {} ({})", hook.name, hook.promise))?;
        links.push((hook.name.to_owned(), link));
    }
    let cgroup = File::open(cgroup_root)?;
    for name in hooks::REDIRECTS {
        let link =
            attach_dns(&mut object, name, &cgroup).with_context(|| format!("attaching {name}"))?;
        links.push((name.to_owned(), link));
    }
    Ok(Attached { object, links, shortcuts })
}
