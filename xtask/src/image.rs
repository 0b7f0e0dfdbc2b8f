//! The guests' root image and kernels.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::{cache, host};

const PACKAGES: &str = include_str!("../guest/packages.txt");
const RECIPE: &str = include_str!("../guest/build-image.sh");

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernel {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

impl Kernel {
    pub const ALL: [Self; 2] = [Self::V6_1, Self::V6_12];

    fn metapackage(self) -> &'static str {
        match self {
            Self::V6_1 => "linux-image-cloud-amd64",
            Self::V6_12 => "linux-image-6.12-cloud-amd64",
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        })
    }
}

pub struct Image(PathBuf);

impl Image {
    /// The cached image, built first if its recipe has changed.
    pub fn get() -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "guests run this machine's binaries and are x86-64");
        let lines = PACKAGES.lines().filter(|line| !line.starts_with('#'));
        let packages = lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
        let kernels = Kernel::ALL.map(|kernel| format!("{kernel}={}", kernel.metapackage()));
        let build = |dir: &std::path::Path| {
            host::install(&["mmdebstrap", "debian-archive-keyring", "e2fsprogs"])?;
            host::step("Building the guests' root image (once; a few minutes)", || {
                let mut script = host::as_root(host::root().join("xtask/guest/build-image.sh"));
                host::run_quietly(script.arg(dir).arg(&packages).args(&kernels))
            })
        };
        cache::entry("image", &[RECIPE, &packages, &kernels.join(" ")], build).map(Self)
    }

    pub fn disk(&self) -> PathBuf {
        self.0.join("root.img")
    }

    pub fn kernel(&self, kernel: Kernel) -> PathBuf {
        self.0.join(format!("vmlinuz-{kernel}"))
    }
}
