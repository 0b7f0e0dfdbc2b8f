//! Host name rules.

use std::io;
use std::ops::Deref;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::Arc;

use guard_controller::names::Names;
pub use guard_controller::names::{
    Admissions, Approval, Blame, BootTime, Host, Objection, ScopeId,
};
pub use guard_protocol::dns_limits as limits;
use guard_protocol::services::Request;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

pub struct Settings {
    pub resolv_conf: PathBuf,
    pub hosts: PathBuf,
    /// Where to keep what the next controller needs.
    pub directory: PathBuf,
    /// The port of the name servers in `resolv_conf`, which has no syntax for one.
    pub server_port: u16,
}

/// It serves until its last clone is dropped.
#[derive(Clone)]
pub struct Resolver {
    names: Names,
    _tasks: Arc<JoinSet<()>>,
}

impl Deref for Resolver {
    type Target = Names;

    fn deref(&self) -> &Names {
        &self.names
    }
}

impl Resolver {
    /// Of what an earlier controller admitted, it keeps that of the scopes that `goes_on` picks.
    pub fn new(
        runtime: Handle,
        map: Box<dyn Admissions>,
        settings: Settings,
        goes_on: impl Fn(u32) -> bool,
    ) -> io::Result<Self> {
        let Settings { resolv_conf, hosts, directory, server_port } = settings;
        let (_entered, (ours, theirs)) = (runtime.enter(), UnixDatagram::pair()?);
        ours.set_nonblocking(true)?;
        let names = Names::new(runtime.clone(), map, hosts, directory, goes_on)?;
        let (judge, assignments, mut tasks) =
            (names.clone(), names.clone().assign_to(ours.try_into()?), JoinSet::new());
        let answer = move |request| {
            std::future::ready(match request {
                Request::Resolver(request) => judge.answer(request),
                _ => Ok(Value::Null),
            })
        };
        tasks.spawn(async { drop(assignments.await) });
        tasks.spawn(super::run(answer, move |channel| {
            guard_services::dns::run(channel, theirs.into(), resolv_conf, server_port)
        }));
        Ok(Self { names, _tasks: tasks.into() })
    }
}
