//! Loads the eBPF object and attaches its programs.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, bail};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSockAddr, Lsm};
use aya::{Ebpf, EbpfLoader, Endianness, VerifierLogLevel};
use guard_common::maps::PINNED;
use guard_common::offsets::Offsets;
use sha2::{Digest, Sha256};

use super::btf::Btf;
use super::hooks::{self, Hook};
use super::support::{self, BTF};
use super::{Plain, cast, pins};

static OBJECT: &[u8] = include_bytes!("../../bpf/guard.bpf.o");

/// Tells this build's programs from another's.
pub fn object_hash() -> String {
    hex::encode(&Sha256::digest(OBJECT)[..8])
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

/// Attaches every program, on the pinned maps if there are any. The links aren't pinned yet.
pub fn attach(cgroup_root: &Path, debug: bool) -> anyhow::Result<(Ebpf, Vec<(String, FdLink)>)> {
    let data = std::fs::read(BTF).with_context(|| format!("reading {BTF}"))?;
    let layout = Btf::parse(&data)?;
    let hooks = hooks::select(&layout)?;
    let offsets = Plain(Offsets::find(|path| layout.offset(path))?);
    let (rename_lock, debug) = (rename_lock()?, u32::from(debug));
    let btf = aya::Btf::parse(&data, Endianness::default())?;
    // aya needs the bytes aligned, as the system's allocator leaves them.
    let mut code = OBJECT.to_vec();
    let word_type = cast::link(&mut code, &layout);

    let mut loader = EbpfLoader::new();
    loader
        .btf(None)
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .override_global("OFFSETS", &offsets, true)
        .override_global("RENAME_LOCK", &rename_lock, true)
        .override_global("WORD_TYPE", &word_type, true)
        .override_global("DEBUG", &debug, true);
    for name in PINNED {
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
    for name in hooks::DNS {
        let link =
            attach_dns(&mut object, name, &cgroup).with_context(|| format!("attaching {name}"))?;
        links.push((name.to_owned(), link));
    }
    Ok((object, links))
}
