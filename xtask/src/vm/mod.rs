//! Boots a QEMU guest that runs one script. Nothing that a guest writes outlives it, and it can
//! reach no network but one that [`Nic`] describes.

mod console;
mod nic;
mod running;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
pub use console::Death;
pub use nic::Nic;
pub use running::Running;

use crate::kernel::{Arch, Files, Kernel};
use crate::payload::Payload;
use crate::{host, image};

const KERNEL_ARGS: &[&str] = &[
    "root=PARTUUID=600d600d-01 rootfstype=ext4 rootwait rw init=/sbin/guest-init net.ifnames=0",
    // A kernel fault ends the guest, and so fails the run.
    "quiet oops=panic panic=-1",
    // Work that only slows emulation down.
    "mitigations=off cryptomgr.notests init_on_alloc=0 audit=0 rootflags=noinit_itable",
    // A busy host stalls a guest, which mustn't take that for broken hardware.
    "no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
    "nvme_core.io_timeout=3600 systemd.default_timeout_start_sec=600",
];

/// Five-level paging and byte-wise string copies are slow to emulate.
const EMULATED_CPU: &str = "max,la57=off,erms=off,fsrm=off";

#[derive(Clone)]
pub struct Vm {
    pub kernel: Kernel,
    /// The Debian release of its root image.
    pub suite: &'static str,
    /// Uses the image that has the packages for slow cases too, if the suite has one.
    pub is_slow: bool,
    /// Boots systemd, which runs the script as a service, in place of a minimal init.
    pub systemd: bool,
    pub kernel_args: Vec<String>,
    /// Makes a guest nanosecond one instruction, on one emulated CPU.
    pub icount: bool,
    /// Emulates both CPUs at the same time rather than in turns, which can crash the guest: see
    /// [`Death::is_stale_breakpoint`].
    pub parallel: bool,
    /// Lets the guest reboot. It keeps its disks and runs the script again.
    pub reboots: bool,
    /// They become eth0, eth1 and so on.
    pub nics: Vec<Nic>,
    pub timeout: Duration,
}

impl Vm {
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            suite: kernel.suite(),
            is_slow: std::env::var_os("GUARD_TEST_SLOW").is_some(),
            systemd: false,
            kernel_args: Vec::new(),
            icount: false,
            parallel: false,
            reboots: false,
            nics: Vec::new(),
            timeout: Duration::from_secs(3600),
        }
    }

    /// Installs the emulator, and returns the root image and the kernel's files.
    pub fn prepare(&self) -> Result<(PathBuf, Files)> {
        let qemu = match self.kernel.arch {
            Arch::Amd64 => "qemu-system-x86",
            Arch::Arm64 => "qemu-system-arm",
        };
        host::install(&[qemu, "e2fsprogs"])?;
        Ok((image::root_disk(self.suite, self.kernel.arch, self.is_slow)?, self.kernel.fetch()?))
    }

    /// Runs a bash script as root, passes each line that it prints on, and returns its status.
    pub fn run(&self, payload: Payload, script: &str, on_line: impl FnMut(&str)) -> Result<u8> {
        self.start(payload, script)?.wait(on_line)
    }

    /// Boots the guest. It lives until the result is dropped, even after the script has ended.
    pub fn start(&self, mut payload: Payload, script: &str) -> Result<Running> {
        let console = match self.kernel.arch {
            Arch::Amd64 => "console=ttyS0",
            Arch::Arm64 => "console=ttyAMA0",
        };
        let (root, kernel) = self.prepare()?;
        payload.write("guest/init", include_str!("../../guest/init"))?;
        payload.write("guest/main", include_str!("../../guest/main"))?;
        payload.write("guest/network", &nic::guest_script(&self.nics))?;
        payload.write("guest/script", script)?;
        if self.systemd {
            payload.write("guest/use-systemd", "")?;
        }
        let dir = tempfile::Builder::new().prefix("agent-guard-vm-").tempdir()?;
        payload.into_disk(&dir.path().join("payload.img"))?;
        // Links, since QEMU's options give commas in a path a meaning.
        std::os::unix::fs::symlink(root, dir.path().join("root.img"))?;
        std::os::unix::fs::symlink(kernel.modules(), dir.path().join("modules.img"))?;

        let mut qemu = Command::new(format!("qemu-system-{}", self.kernel.arch.machine()));
        qemu.current_dir(&dir).args(["-nodefaults", "-display", "none", "-m", "3G"]);
        qemu.args(self.cpu_args());
        qemu.arg("-kernel").arg(kernel.image());
        let mut line = vec![KERNEL_ARGS.join(" "), console.into(), self.kernel_args.join(" ")];
        if self.kernel.arch == Arch::Amd64 && !self.icount && !has_kvm() {
            line.push(format!("tsc_early_khz={}", tsc_khz()));
            // QEMU translates code again for each address at which it runs.
            line.push("norandmaps".into());
        }
        qemu.arg("-append").arg(line.join(" "));
        // These kernels have NVMe built in, so they need neither an initramfs nor modules.
        qemu.args(["-device", "nvme,serial=guest"]);
        for (disk, number) in ["root", "payload", "modules"].into_iter().zip(1..) {
            let file = format!("file={disk}.img,format=raw,snapshot=on");
            qemu.args(["-drive", &format!("if=none,id={disk},{file}")]);
            qemu.args(["-device", &format!("nvme-ns,drive={disk},nsid={number}")]);
        }
        qemu.args(["-serial", &format!("file:{}", running::CONSOLE)]);
        qemu.args(match self.kernel.arch {
            Arch::Amd64 => &["-serial", "stdio"][..],
            Arch::Arm64 => &["-chardev", "stdio,id=script", "-device", "pci-serial,chardev=script"],
        });
        qemu.args(self.nics.iter().enumerate().flat_map(|(index, nic)| nic.qemu_args(index)));
        if !self.reboots {
            qemu.arg("-no-reboot");
        }
        Running::spawn(qemu, dir, self.timeout)
    }

    fn cpu_args(&self) -> Vec<&'static str> {
        if self.kernel.arch == Arch::Arm64 {
            vec!["-M", "virt", "-accel", "tcg,thread=single", "-cpu", "cortex-a72", "-smp", "2"]
        } else if self.icount {
            vec!["-accel", "tcg", "-cpu", EMULATED_CPU, "-smp", "1", "-icount", "shift=0,sleep=off"]
        } else if has_kvm() {
            vec!["-accel", "kvm", "-cpu", "host", "-smp", "2"]
        } else {
            let emulator = if self.parallel { "tcg,thread=multi" } else { "tcg,thread=single" };
            vec!["-accel", emulator, "-cpu", EMULATED_CPU, "-smp", "2"]
        }
    }
}

/// The rate of this machine's time-stamp counter, which an emulated guest reads as its own. A guest
/// that measures it while the host is busy can get it wrong many times over, and every wait with it.
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 processor has the instruction.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // Being descheduled between the two readings can only lengthen the time.
    let sample = || {
        let (start, first) = (Instant::now(), ticks());
        std::thread::sleep(Duration::from_millis(50));
        u128::from(ticks() - first) * 1_000_000 / start.elapsed().as_nanos()
    };
    sample().max(sample()).max(sample())
}

/// Whether guests run at native speed. Some virtual machines have a /dev/kvm that can't run one.
pub fn has_kvm() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
