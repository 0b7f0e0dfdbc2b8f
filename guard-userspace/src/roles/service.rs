//! A service's or a gateway's process. Its standard input leads to the broker, and its standard output is the
//! socket that it serves.

use std::io::{stdin, stdout};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use guard_protocol::rpc::Channel;

pub fn run(serve: impl AsyncFnOnce(Channel, OwnedFd) -> anyhow::Result<()>) -> anyhow::Result<()> {
    super::start_log(&Default::default());
    let controller = UnixStream::from(stdin().as_fd().try_clone_to_owned()?);
    controller.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let (channel, answers) = Channel::open(controller.try_into()?);
        tokio::select! {
            result = serve(channel, stdout().as_fd().try_clone_to_owned()?) => result,
            () = answers => Ok(()),
        }
    });
    runtime.shutdown_background();
    result
}
