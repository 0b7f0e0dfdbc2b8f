//! One accepted connection: who is there, and lines of bounded size.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::controller::Caller;
use guard_protocol::requests::{MAX_REQUEST_BYTES, Reply};
use guard_sys::process::Process;

/// Longer requests take turns, so that many connections can't use much memory together.
const SHORT_REQUEST_BYTES: usize = 128 << 10;
static LONG_REQUESTS: Semaphore = Semaphore::const_new(4);
const REQUEST_TIME: Duration = Duration::from_secs(60);

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::with_capacity(4096, stream))
    }

    /// A pidfd for the very process that connected. Linux has offered this since 6.5.
    fn peer_pidfd(&self) -> io::Result<OwnedFd> {
        const SO_PEERPIDFD: i32 = 77;
        let (mut fd, mut size) = (-1, size_of::<i32>() as libc::socklen_t);
        let (socket, value) = (self.0.get_ref().as_raw_fd(), (&raw mut fd).cast());
        // SAFETY: `value` has room for `size` bytes.
        if unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, SO_PEERPIDFD, value, &mut size) } < 0
        {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the kernel made this descriptor for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    pub fn caller(&self) -> io::Result<Caller> {
        let credentials = self.0.get_ref().peer_cred()?;
        let pid = credentials.pid().unwrap_or(0) as u32;
        let process = match self.peer_pidfd() {
            Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => Process::open(pid)?,
            fd => Process::pinned(pid, fd?),
        };
        Ok(Caller { uid: credentials.uid(), process })
    }

    /// Waits until the client says something or hangs up.
    pub async fn stirred(&mut self) {
        let _ = self.0.fill_buf().await;
    }

    async fn line(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let (mut line, mut turn) = (Vec::new(), None);
        loop {
            let buffer = self.0.fill_buf().await?;
            if buffer.is_empty() {
                return Ok(None);
            }
            let end = buffer.iter().position(|&byte| byte == b'\n');
            let used = end.map_or(buffer.len(), |end| end + 1);
            line.extend_from_slice(&buffer[..used]);
            self.0.consume(used);
            if end.is_some() {
                return Ok(Some(line));
            }
            ensure!(
                line.len() < MAX_REQUEST_BYTES,
                "a request is limited to {MAX_REQUEST_BYTES} bytes"
            );
            if line.len() > SHORT_REQUEST_BYTES && turn.is_none() {
                turn = Some(LONG_REQUESTS.acquire().await?);
            }
        }
    }

    /// The next request, or `None` if the client has hung up.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> anyhow::Result<Option<T>> {
        let Ok(line) = timeout(REQUEST_TIME, self.line()).await else { bail!("no request came") };
        let parse = |line: Vec<u8>| serde_json::from_slice(&line);
        line?.map(parse).transpose().context("the request is malformed, or of another version")
    }

    pub async fn send(&mut self, reply: &Reply) -> anyhow::Result<()> {
        let mut line = serde_json::to_vec(reply)?;
        line.push(b'\n');
        Ok(self.0.get_mut().write_all(&line).await?)
    }
}
