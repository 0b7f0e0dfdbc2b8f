//! Takes requests to the controller, and its events to those who follow them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{bail, ensure};
use guard_common::limits::MAX_SCOPES;
use serde::Serialize;
use tokio::net::UnixListener;
use tokio::sync::mpsc;

use super::connection::Connection;
use crate::controller::{Caller, Handle, Subscription};
use crate::events::Snapshot;
use guard_protocol::requests::{AgentRequest, Filter, Reply, Request};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Door {
    Control,
    Agent,
}

impl Door {
    /// Open connections for one user. Each `run` keeps one to control.sock.
    fn limit(self) -> u32 {
        if self == Self::Control { MAX_SCOPES + 256 } else { 1024 }
    }
}

pub struct Server {
    controller: Handle,
    open: Mutex<HashMap<(Door, u32), u32>>,
}

fn done(answer: impl Serialize) -> anyhow::Result<Reply> {
    Ok(Reply::Done(serde_json::to_value(answer)?))
}

impl Server {
    pub fn new(controller: Handle) -> Arc<Self> {
        Arc::new(Self { controller, open: Mutex::default() })
    }

    pub async fn listen(self: Arc<Self>, listener: UnixListener, door: Door) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    drop(tokio::spawn(self.clone().serve(Connection::new(stream), door)))
                }
                Err(error) => {
                    tracing::error!("accepting a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// Changes the count of a user's connections, and returns it.
    fn count(&self, key: (Door, u32), change: i32) -> u32 {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let count = open.remove(&key).unwrap_or(0).saturating_add_signed(change);
        open.extend((count > 0).then_some((key, count)));
        count
    }

    async fn serve(self: Arc<Self>, mut connection: Connection, door: Door) {
        let Ok(caller) = connection.caller() else { return };
        let result = if self.count((door, caller.uid), 1) > door.limit() {
            Err(anyhow::anyhow!("this user has {} connections open already", door.limit()))
        } else if door == Door::Control {
            self.serve_person(&mut connection, &caller).await
        } else {
            self.serve_agent(&mut connection, &caller).await
        };
        if let Err(error) = result {
            let _ = connection.send(&Reply::Failed(format!("{error:#}"))).await;
        }
        self.count((door, caller.uid), -1);
    }

    async fn serve_agent(
        &self,
        connection: &mut Connection,
        caller: &Caller,
    ) -> anyhow::Result<()> {
        while let Some(request) = connection.receive().await? {
            let reply = {
                let mut controller = self.controller.lock();
                let scope = controller.require_scope(caller)?;
                match request {
                    AgentRequest::Subagent(new) => {
                        done(controller.enter_subagent(caller, scope, new)?)
                    }
                    AgentRequest::Context => done(&controller.agent_of(scope).record.context),
                    AgentRequest::Denials => done(controller.denials_of(scope)),
                }
            };
            connection.send(&reply?).await?;
        }
        Ok(())
    }

    async fn serve_person(
        &self,
        connection: &mut Connection,
        caller: &Caller,
    ) -> anyhow::Result<()> {
        let Some(request) = connection.receive().await? else { return Ok(()) };
        // The floor keeps guarded processes out, but not in audit mode.
        let guarded = self.controller.lock().scope_of(caller)?.is_some();
        ensure!(!guarded, "a guarded process can't control the guard; use `run --subagent`");
        let reply = match request {
            Request::Run { agent, child } => {
                let (serial, notices) = self.controller.lock().start(caller, agent, child)?;
                for notice in notices {
                    connection.send(&Reply::Notice(notice)).await?;
                }
                return self.follow_run(connection, caller, serial).await;
            }
            Request::Resume { serial } => return self.follow_run(connection, caller, serial).await,
            Request::Events { filter, follow } => {
                return self.list_events(connection, caller, filter, follow).await;
            }
            Request::Approvals(call) => {
                let approvals = self.controller.lock().approvals.clone();
                Reply::Done(approvals.handle(caller.uid, call).await?)
            }
            request => self.answer(caller, request)?,
        };
        connection.send(&reply).await
    }

    fn answer(&self, caller: &Caller, request: Request) -> anyhow::Result<Reply> {
        let mut controller = self.controller.lock();
        let for_root = matches!(request, Request::Reload | Request::Unload { .. } | Request::Yield);
        ensure!(caller.uid == 0 || !for_root, "only root may do that");
        match request {
            Request::Attach { agent, cgroup } => done(controller.attach(caller, agent, &cgroup)?),
            Request::Detach { id } => done(controller.detach(caller.uid, &id)?),
            Request::Status => done(controller.status(caller.uid)),
            Request::Stack { id } => done(controller.stack_of(caller.uid, &id)?),
            Request::Reload => done(controller.reload()?),
            Request::Kill { id } => done(controller.kill(caller.uid, &id)?),
            Request::Override { id, time, reason } => {
                done(controller.override_for(caller.uid, &id, time, &reason)?)
            }
            Request::Unload { force } => done(controller.unload(force)?),
            Request::Prove => controller.prove().and_then(|()| done(controller.speed()?)),
            Request::Yield => done(controller.give_way()),
            _ => bail!("the request is out of place"),
        }
    }

    /// Sends events until the client says something or hangs up.
    async fn relay(connection: &mut Connection, events: &mut Subscription) -> anyhow::Result<()> {
        loop {
            tokio::select! {
                () = connection.stirred() => return Ok(()),
                Some(reply) = events.next() => connection.send(&reply).await?,
            }
        }
    }

    async fn follow_run(
        &self,
        connection: &mut Connection,
        caller: &Caller,
        serial: u32,
    ) -> anyhow::Result<()> {
        let mut events = self.controller.lock().follow_run(caller.uid, serial)?;
        connection.send(&done(serial)?).await?;
        Self::relay(connection, &mut events).await?;
        if connection.receive::<Request>().await?.is_none() {
            return Ok(());
        }
        let end = self.controller.lock().finish_run(serial);
        for reply in events.rest() {
            connection.send(&reply).await?;
        }
        connection.send(&end).await
    }

    async fn list_events(
        &self,
        connection: &mut Connection,
        caller: &Caller,
        filter: Filter,
        follow: bool,
    ) -> anyhow::Result<()> {
        let (log, mut events) = self.controller.lock().follow_log(caller.uid, filter.clone())?;
        let mut past = replay(log, caller.uid, filter);
        while let Some(reply) = past.recv().await {
            connection.send(&reply).await?;
        }
        if follow {
            return Self::relay(connection, &mut events).await;
        }
        connection.send(&done(())?).await
    }
}

/// The logged events that `uid` may see, read on a thread of their own.
fn replay(log: Snapshot, uid: u32, filter: Filter) -> mpsc::Receiver<Reply> {
    let (sender, receiver) = mpsc::channel(64);
    let notice = sender.clone();
    let read = move || {
        for entry in log.events() {
            let reply = match entry {
                Some(event) if (uid == 0 || event.uid == uid) && filter.matches(&event) => {
                    Reply::Event(event.into())
                }
                None if uid == 0 => Reply::Notice(Snapshot::DAMAGED.to_owned()),
                _ => continue,
            };
            if sender.blocking_send(reply).is_err() {
                return;
            }
        }
    };
    // Not the runtime's pool, which readers that never read could fill.
    if let Err(error) = std::thread::Builder::new().name("replay".into()).spawn(read) {
        let _ = notice.try_send(Reply::Failed(format!("reading the log: {error}")));
    }
    receiver
}
