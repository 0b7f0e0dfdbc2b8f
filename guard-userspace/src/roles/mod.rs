//! What the daemon's other processes do, once they have given up root: `agent-guard internal ROLE`.
//! An agent's [container engine](crate::containers) starts its own in the same way.

mod service;
mod worker;

use std::io::{stderr, stdout};
use std::os::fd::AsFd;

use anyhow::Context;
use guard_enforcer::requests::Options;
use guard_enforcer::roles::Role;
use guard_protocol::services::Service;
use tracing::Level;

pub fn start_log(options: &Options) {
    let level = match options {
        Options { debug: true, .. } => Level::DEBUG,
        Options { transient: true, .. } => Level::ERROR,
        _ => Level::INFO,
    };
    let log = tracing_subscriber::fmt().with_writer(stderr).with_max_level(level);
    let log = log.with_target(false).log_internal_errors(false);
    // The journal stamps lines itself, and `run` shows them at once.
    if options.transient || std::env::var_os("JOURNAL_STREAM").is_some() {
        log.without_time().init();
    } else {
        log.init();
    }
}

/// Its standard output leads to the enforcer.
fn broker() -> anyhow::Result<()> {
    let options = guard_broker::daemon::connect(stdout().as_fd().try_clone_to_owned()?.into())?;
    start_log(&options);
    guard_broker::daemon::run(options)
}

pub fn run(words: &[String]) -> anyhow::Result<()> {
    match words {
        [role, stores] if role == "engine" => {
            return crate::containers::engine::run(stores.as_ref());
        }
        [role, store, rest @ ..] if role == "runtime" => {
            return crate::containers::runtime::run(store, rest);
        }
        _ => {}
    }
    let role = Role::parse(words).context("`internal` is for the daemon's own use")?;
    let entered = role.enter();
    let serve =
        |it| service::run(async |broker, socket| guard_services::run(it, broker, socket).await);
    match role {
        Role::Compile => worker::compile(entered),
        Role::Resolve(_) => worker::resolve(entered),
        _ if entered.is_err() => entered,
        Role::Broker => broker(),
        Role::Gateway => service::run(guard_gateway::run),
        Role::Metrics => serve(Service::Metrics),
        Role::Otlp => serve(Service::Otlp),
        Role::Page => serve(Service::Page),
        Role::Resolver => serve(Service::Resolver),
        Role::Telegram => serve(Service::Telegram),
    }
}
