//! The broker's process: its settings, its signals and its event loop.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use guard_enforcer::requests::{self as enforcer, Options, Paths, Phase};
use guard_protocol::config::Config;
use guard_protocol::paths;
use guard_sys::memory::release_memory;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::control::{Server, SocketKind};
use crate::files::AsRoot;
use crate::operations::{operate, reload, restore, services};
use crate::state::Broker;

/// Connects to the enforcer, and gives what the daemon was started with.
pub fn connect(socket: UnixStream) -> anyhow::Result<Options> {
    enforcer::connect(socket);
    Ok(enforcer::options()?)
}

/// Serves until it is told to stop. Enforcement goes on without it.
pub fn run(options: Options) -> anyhow::Result<()> {
    let config = Config::load(options.config_file.as_ref().map(AsRef::as_ref), &AsRoot)?;
    let ceiling = config.ceiling.clone().filter(|it| !guard_policy::is_name(it)).map(Into::into);
    let settings = config.secret_files().into_iter().chain([config.policy_dir.clone()]);
    enforcer::configure(Paths {
        logs: config.logs().map(|log| log.path.clone().into()).into(),
        settings: settings.map(Into::into).chain(ceiling).collect(),
    })?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(config, options));
    runtime.shutdown_background();
    result
}

async fn serve(config: Config, options: Options) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let broker = restore::start(config, options).await?;
    release_memory();
    services::start(broker);
    let (server, sockets) = (Server::new(broker), enforcer::announce(Phase::Ready)?);
    for (socket, kind) in sockets.into_iter().zip([SocketKind::Control, SocketKind::Agent]) {
        let listener = std::os::unix::net::UnixListener::from(socket.0);
        listener.set_nonblocking(true)?;
        tokio::spawn(server.clone().listen(UnixListener::from_std(listener)?, kind));
    }
    if broker.options.transient {
        // The `run` that started this reads it until it closes.
        rustix::stdio::dup2_stderr(std::fs::File::options().write(true).open("/dev/null")?)?;
        tokio::spawn(serve_starter(broker));
    } else {
        tracing::info!("enforcing; listening on {}", paths::CONTROL_SOCKET);
    }
    if let Some(pause) = broker.options.watchdog {
        // It stops if either process hangs.
        tokio::spawn(async move {
            while enforcer::announce(Phase::Alive).is_ok() {
                tokio::time::sleep(pause).await;
            }
        });
    }

    loop {
        tokio::select! {
            _ = hang_up.recv() => drop(tokio::spawn(reload::reload(broker))),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = broker.stop.notified() => break,
        }
    }
    restore::shut_down(broker).await;
    // Answers and events that are on their way get out.
    tokio::task::yield_now().await;
    Ok(())
}

/// A controller that `run` started lasts while it has an agent, or its starter keeps its standard
/// input open. Then it unloads.
async fn serve_starter(broker: &'static Broker) {
    let released = || std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    let _ = tokio::task::spawn_blocking(released).await;
    while !operate::unload_if_unused(&mut broker.lock()) {
        // A run that has ended may still be fetching its events, and nothing tells of that.
        let pause = Duration::from_secs(if broker.lock().scopes.is_empty() { 1 } else { 3600 });
        let _ = tokio::time::timeout(pause, broker.emptied.notified()).await;
    }
}
