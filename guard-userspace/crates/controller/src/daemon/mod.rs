//! The controller's process: its lock, its sockets, its signals and systemd.

mod sockets;
pub mod transient;

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use crate::approvals::Views;
use crate::control::{Door, Server};
use crate::controller::{Handle, Options};
use crate::kernel::support;
use crate::metrics;
use guard_protocol::Client;
use guard_protocol::config::Config;
use guard_protocol::paths;
use guard_protocol::requests::Request;
use guard_sys::memory::release_memory;

/// Takes the lock that makes this the machine's only controller, if it is free.
pub fn try_lock() -> anyhow::Result<Option<File>> {
    if !fs::exists(paths::RUN_DIR)? {
        fs::create_dir_all(paths::RUN_DIR)
            .with_context(|| format!("creating {}", paths::RUN_DIR))?;
        fs::set_permissions(paths::RUN_DIR, fs::Permissions::from_mode(0o755))?;
    }
    let file = File::options().append(true).create(true).mode(0o600).open(paths::LOCK);
    let file = file.with_context(|| format!("opening {}", paths::LOCK))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Waits for the lock. A controller that `run` started makes way for the daemon; one that finds
/// another at work isn't needed, and gets `None`.
fn lock(transient: bool) -> anyhow::Result<Option<File>> {
    let deadline = Instant::now() + Duration::from_secs(120);
    while Instant::now() < deadline {
        if let Some(lock) = try_lock()? {
            return Ok(Some(lock));
        }
        if let Some(mut other) = Client::try_connect()? {
            other.set_patience(Some(Duration::from_secs(2)))?;
            if transient && other.call::<serde_json::Value>(&Request::Status).is_ok() {
                return Ok(None);
            }
            if !transient && other.call::<bool>(&Request::Yield).is_ok_and(|yielded| !yielded) {
                bail!("another daemon is running");
            }
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    bail!("another controller holds {} and doesn't answer", paths::LOCK)
}

/// Runs the controller until it is told to stop. Enforcement goes on without it.
pub fn run(options: Options) -> anyhow::Result<()> {
    support::require()?;
    let inherited = sockets::inherited()?;
    let config = Config::load(options.config_file.as_deref())?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let Some(_lock) = lock(options.transient)? else { return transient::announce() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(config, options, inherited));
    runtime.shutdown_background();
    result
}

async fn serve(
    config: Config,
    options: Options,
    mut inherited: sockets::Inherited,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let (transient, metrics_address) = (options.transient, config.metrics);
    let controller = Handle::start(config, options)?;
    release_memory();

    // Anybody can take a port first, and that must not keep agents from being guarded.
    if let Some(address) = metrics_address {
        match tokio::net::TcpListener::bind(address).await {
            Ok(listener) => drop(tokio::spawn(
                axum::serve(listener, metrics::routes(controller.clone())).into_future(),
            )),
            Err(error) => tracing::error!("no metrics are served on {address}: {error}"),
        }
    }
    let approvals = controller.lock().approvals.clone();
    approvals.serve(views(&controller));
    let server = Server::new(controller.clone());
    let mut own_sockets = Vec::new();
    for (path, door) in [(paths::AGENT_SOCKET, Door::Agent), (paths::CONTROL_SOCKET, Door::Control)]
    {
        let (listener, file) = inherited.listen(path)?;
        own_sockets.extend(file);
        tokio::spawn(server.clone().listen(listener, door));
    }
    if transient {
        transient::serve(controller.clone())?;
    } else {
        tracing::info!("enforcing; listening on {}", paths::CONTROL_SOCKET);
        notify_systemd();
    }

    let stop = controller.lock().stop.clone();
    loop {
        tokio::select! {
            _ = hang_up.recv() => drop(controller.lock().reload()),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = stop.notified() => break,
        }
    }
    drop(own_sockets);
    controller.lock().shut_down();
    // Answers and events that are on their way get out.
    tokio::task::yield_now().await;
    Ok(())
}

fn views(controller: &Handle) -> Views {
    let (for_status, for_denials) = (controller.clone(), controller.clone());
    Views {
        status: Arc::new(move |uid| {
            serde_json::to_value(for_status.lock().status(uid)).unwrap_or_default()
        }),
        denials: Arc::new(move |uid| for_denials.lock().denials_for(uid)),
    }
}

fn notify_systemd() {
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    if let Some(limit) = sd_notify::watchdog_enabled() {
        // This shares the controller's thread, so it stops if the controller hangs.
        tokio::spawn(async move {
            loop {
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
                tokio::time::sleep(limit / 4).await;
            }
        });
    }
}
