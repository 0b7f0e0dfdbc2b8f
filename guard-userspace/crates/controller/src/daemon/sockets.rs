//! The listening sockets, from systemd or of our own making.

use std::fs;
use std::os::fd::FromRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::Context;

/// The sockets that systemd passed.
pub struct Inherited(Vec<UnixListener>);

/// Removes a socket's file when dropped, so that clients see at once that nobody listens.
pub struct SocketFile(&'static str);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.0);
    }
}

pub fn inherited() -> anyhow::Result<Inherited> {
    // SAFETY: these descriptors were passed to this process, and nothing else takes them.
    let own = |fd| unsafe { UnixListener::from_raw_fd(fd) };
    Ok(Inherited(sd_notify::listen_fds().context("taking systemd's sockets")?.map(own).collect()))
}

impl Inherited {
    pub fn listen(
        &mut self,
        path: &'static str,
    ) -> anyhow::Result<(tokio::net::UnixListener, Option<SocketFile>)> {
        let is_at = |listener: &UnixListener| {
            listener.local_addr().is_ok_and(|at| at.as_pathname() == Some(Path::new(path)))
        };
        // A controller that `run` started removes the file when it makes way, systemd's too.
        let usable = self.0.iter().position(is_at).filter(|_| Path::new(path).exists());
        let (listener, file) = match usable {
            Some(index) => (self.0.swap_remove(index), None),
            None => {
                let _ = fs::remove_file(path);
                let listener =
                    UnixListener::bind(path).with_context(|| format!("binding {path}"))?;
                fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
                (listener, Some(SocketFile(path)))
            }
        };
        listener.set_nonblocking(true)?;
        Ok((tokio::net::UnixListener::from_std(listener)?, file))
    }
}
