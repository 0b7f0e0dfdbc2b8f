//! The guests' root images.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::kernel::Arch;
use crate::{cache, host};

const PACKAGES: &str = include_str!("../guest/packages.txt");
const RECIPE: &str = include_str!("../guest/build-image.sh");

fn packages(suite: &str, arch: &str, is_slow: bool) -> String {
    let lines = PACKAGES.lines().filter(|line| !line.starts_with('#'));
    let is_slow = is_slow && (suite, arch) == ("trixie", "amd64");
    let labels = [suite, arch, if is_slow { "slow" } else { suite }];
    let wanted = lines.filter_map(|line| match line.split_once(':') {
        Some((only, names)) => labels.contains(&only).then_some(names),
        None => Some(line),
    });
    wanted.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
}

/// The cached root disk of a Debian release, built first if its recipe has changed.
pub fn root_disk(suite: &str, arch: Arch, is_slow: bool) -> Result<PathBuf> {
    ensure!(cfg!(target_arch = "x86_64"), "guests can be made only on an x86-64 machine");
    let arch = arch.name();
    let (name, packages) = (format!("{suite}-{arch}"), packages(suite, arch, is_slow));
    let build = |dir: &Path| {
        host::install(&["mmdebstrap", "debian-archive-keyring", "e2fsprogs", "fdisk"])?;
        host::step(&format!("Building the root image {name} (once; a few minutes)"), || {
            let mut script = host::as_root(host::root().join("xtask/guest/build-image.sh"));
            host::run_quietly(script.arg(dir).args([suite, arch, &packages]))
        })
    };
    Ok(cache::entry(&name, &[RECIPE, &packages], build)?.join("root.img"))
}
