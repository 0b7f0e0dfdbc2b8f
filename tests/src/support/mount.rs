//! Filesystems that a case makes, and that go away with it.

use super::*;

pub struct Mount {
    pub dir: String,
    image: Option<String>,
}

impl Mount {
    /// Runs `mount ARGUMENTS DIR`.
    #[track_caller]
    pub fn new(arguments: &str, dir: &str) -> Self {
        sh(&format!("mkdir -p {dir}; mount {arguments} {dir}"));
        Self { dir: dir.into(), image: None }
    }

    /// Takes over a mount that the case has made.
    pub fn adopt(dir: &str) -> Self {
        Self { dir: dir.into(), image: None }
    }

    /// Binds `file` over another file.
    #[track_caller]
    pub fn over(file: &str, covered: &str) -> Self {
        rustix::mount::mount_bind(file, covered).unwrap();
        Self { dir: covered.into(), image: None }
    }

    #[track_caller]
    pub fn tmpfs(dir: &str) -> Self {
        Self::new("-t tmpfs tmpfs", dir)
    }

    /// Makes a filesystem on a loop device with `mkfs`, a command that takes the device last.
    #[track_caller]
    pub fn formatted(mkfs: &str, dir: &str) -> Self {
        Self::formatted_with(mkfs, "rw", dir)
    }

    #[track_caller]
    pub fn formatted_with(mkfs: &str, options: &str, dir: &str) -> Self {
        let image = sh(&format!(
            "modprobe loop; image=$(mktemp -p /dev/shm); truncate -s 300M $image
             {mkfs} $image >/dev/null; echo $image"
        ));
        let mut mount = Self::new(&format!("-o loop,{options} {image}"), dir);
        mount.image = Some(image);
        mount
    }

    pub fn device(&self) -> String {
        sh(&format!("findmnt --noheadings --nofsroot --output SOURCE {}", self.dir))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // A failed case may have unmounted it, and a second panic would hide the first.
        let _ = rustix::mount::unmount(&self.dir, rustix::mount::UnmountFlags::DETACH);
        let _ = self.image.as_ref().map(std::fs::remove_file);
    }
}

/// `dev`'s own sshfs mount of `source`, which root may not look into. It caches nothing, so it
/// hangs while its server is stopped.
pub fn sshfs(source: &str, point: &str) -> Mount {
    let server = format!("{STATE_DIR}/sftp");
    std::fs::write(&server, "#!/bin/sh\nexec /usr/lib/openssh/sftp-server\n").unwrap();
    sh(&format!("[ -e /dev/fuse ] || modprobe fuse; chmod 666 /dev/fuse; chmod 755 {server}"));
    let options = format!("ssh_command={server},dir_cache=no,entry_timeout=0,attr_timeout=0");
    shell(DEV, &format!("mkdir -p {point}; sshfs -o {options} host:{source} {point} &>/dev/null"))
        .ran()
        .ok();
    Mount::adopt(point)
}
