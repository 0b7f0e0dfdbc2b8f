//! The calls that have more than one reply, or go both ways.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, bail};
use guard_protocol::calls::{
    Attach, Cover, Events, Guard, Journal, Monitor, Request, Resume, Run, Steps,
};
use guard_protocol::events::Event;
use guard_protocol::requests::{Filter, NewAgent, Reply};
use guard_protocol::review::{Message, News};
use guard_protocol::{Call, Encoded};
use serde::de::IgnoredAny;
use tokio::io::Interest;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::connection::{Connection, Fairness};
use crate::events::{Snapshot, Subscription};
use crate::operations::gateway::equipment;
use crate::operations::{checkpoints, denials, launch, recording, reviews, trail};
use crate::readiness::Readiness;
use crate::scopes::Caller;
use crate::shares::Quota;
use crate::state::Broker;
use crate::sync::{Permit, UserSemaphore};

/// How many of one user's clients read the log at a time, and how long the next waits.
const REPLAYS: usize = 8;
const REPLAY_WAIT: Duration = Duration::from_secs(60);
/// A process closes its connections a moment before it has exited.
const EXIT_WAIT: Duration = Duration::from_secs(5);
/// A monitor that reads nothing for this long must connect again, and look for itself.
const SEND_TIME: Duration = Duration::from_secs(30);

pub struct Streams {
    broker: &'static Broker,
    pub fairness: Fairness,
    replays: UserSemaphore,
}

/// Sends events until the client says something or hangs up.
async fn relay(connection: &mut Connection, events: &mut Subscription) -> anyhow::Result<()> {
    loop {
        tokio::select! {
            () = connection.readable() => return Ok(()),
            Some(reply) = events.next() => connection.send(&reply).await?,
        }
    }
}

async fn tell(connection: &mut Connection, news: News) -> anyhow::Result<()> {
    timeout(SEND_TIME, connection.done(Monitor::reply(news))).await?
}

impl Streams {
    pub fn new(broker: &'static Broker, fairness: Fairness) -> Self {
        Self { broker, fairness, replays: UserSemaphore::new(REPLAYS) }
    }

    /// `quota` pays for the request while it is in memory.
    pub async fn run(
        &self,
        connection: &mut Connection,
        caller: &Caller,
        agent: NewAgent,
        quota: Option<Quota>,
    ) -> anyhow::Result<()> {
        let checked = launch::validate(self.broker, caller, agent.clone());
        let candidate = connection.unless_closed(checked).await?;
        connection.done(Run::reply(candidate.proposal()?)).await?;
        let Some((Request::Guard(child), _)) =
            connection.receive(caller.uid, &self.fairness).await?
        else {
            bail!("the request is out of place")
        };
        let start = launch::start(self.broker, caller, (agent, candidate), child);
        let (started, notices) = connection.unless_closed(start).await?;
        drop(quota);
        for notice in notices {
            connection.send(&Reply::Notice(notice)).await?;
        }
        let serial = started.serial;
        connection.done(Guard::reply(started)).await?;
        self.follow_run(connection, caller, serial).await
    }

    /// Gives the last reply.
    pub async fn attach(
        &self,
        connection: &mut Connection,
        caller: &Caller,
        Attach { agent, cgroup, peers }: Attach,
    ) -> anyhow::Result<Encoded> {
        let (serial, stack) =
            launch::foresee(self.broker, caller, agent.clone(), cgroup.clone()).await?;
        connection.done(Attach::reply(equipment::needs_of(serial, &stack, None, peers)?)).await?;
        let Some((Request::Cover(Cover { delivery }), _quota)) =
            connection.receive(caller.uid, &self.fairness).await?
        else {
            bail!("the request is out of place")
        };
        let notices = launch::attach(self.broker, caller, (serial, agent), cgroup).await?;
        delivery.map(|it| equipment::equip(&mut self.broker.lock(), serial, it)).transpose()?;
        Cover::reply(notices)
    }

    pub async fn follow_run(
        &self,
        connection: &mut Connection,
        caller: &Caller,
        serial: u32,
    ) -> anyhow::Result<()> {
        let mut events = denials::follow_run(&mut self.broker.lock(), caller.uid, serial)?;
        let reported = async {
            connection.done(Resume::reply(serial)).await?;
            relay(connection, &mut events).await?;
            connection.receive::<IgnoredAny>(caller.uid, &self.fairness).await
        };
        let reported = reported.await.map(|it| it.is_some());
        if !matches!(reported, Ok(true)) {
            drop(events);
            // A `run` that was killed reports no end. One that lives may come back.
            let exit = Readiness::of(&caller.process, Interest::READABLE)?;
            if timeout(EXIT_WAIT, exit.changed()).await == Ok(true) {
                denials::leave_run(&self.broker.lock(), serial);
            }
            return reported.map(drop);
        }
        let end = denials::finish_run(self.broker, serial).await;
        for reply in events.queued() {
            connection.send(&reply).await?;
        }
        connection.send(&end).await
    }

    pub async fn steps(
        &self,
        connection: &mut Connection,
        uid: u32,
        run: &str,
    ) -> anyhow::Result<()> {
        let mut requests = checkpoints::keep_steps(&mut self.broker.lock().scopes, uid, run);
        while let Some((label, answer)) =
            connection.unless_closed(async { Ok(requests.recv().await) }).await?
        {
            connection.done(Steps::reply(Some(label))).await?;
            // A snapshot may take longer than a request may.
            connection.readable().await;
            let taken = connection.receive(uid, &self.fairness).await?;
            let _ = answer.send(taken.context("the client has gone")?.0);
        }
        connection.done(Steps::reply(None)).await
    }

    /// News of held files go out, and the monitor's lists of changes come in.
    pub async fn monitor(
        &self,
        connection: &mut Connection,
        uid: u32,
        token: &str,
    ) -> anyhow::Result<()> {
        let opened = reviews::open_monitor(&mut self.broker.lock(), uid, token);
        let Some((serial, owner, mut news)) = opened else {
            return tell(connection, News::Ended).await;
        };
        let mut monitor = self.broker.approvals.monitor(owner);
        loop {
            tokio::select! {
                biased;
                Some(decision) = monitor.decisions.recv() => tell(connection, News::Decision(decision)).await?,
                item = news.recv() => tell(connection, item.context("the monitor has missed some news")?).await?,
                // A message may be long in coming, unlike the rest of a request.
                () = connection.readable() => match connection.receive(uid, &self.fairness).await? {
                    Some((Message::List(changes), _quota)) => monitor.list(changes)?,
                    Some((Message::Sync, _)) => reviews::sync_monitor(&mut self.broker.lock(), serial),
                    None => return Ok(()),
                },
            }
        }
    }

    pub async fn journal(
        &self,
        connection: &mut Connection,
        uid: u32,
        run: String,
    ) -> anyhow::Result<()> {
        let _permit = self.replays.take(uid).await;
        let (head, file) = recording::journal(self.broker, uid, run).await?;
        let mut rest = file.take(head.bytes);
        connection.done(Journal::reply(head)).await?;
        loop {
            let read = move || {
                let mut piece = Vec::new();
                rest.by_ref().take(1 << 20).read_to_end(&mut piece).map(|_| (piece, rest))
            };
            let piece;
            (piece, rest) = self.broker.readers.on_thread(uid, read).await??;
            connection.send_bytes(&piece).await?;
            if piece.is_empty() || rest.limit() == 0 {
                return Ok(());
            }
        }
    }

    pub async fn list(
        &self,
        connection: &mut Connection,
        uid: u32,
        call: Events,
    ) -> anyhow::Result<()> {
        let permit = timeout(REPLAY_WAIT, self.replays.take(uid)).await.ok();
        let permit = permit.with_context(|| {
            format!("{REPLAYS} other commands of this user are still reading the log")
        })?;
        let (filter, mut trail) = (call.filter.clone(), None);
        let (log, mut events) = match call.records {
            true => recording::follow_log(self.broker, uid, filter).await?,
            false if filter.trail => {
                denials::catch_up_for(self.broker, uid).await;
                let ([log, rest], events) = trail::follow(&mut self.broker.lock(), uid, filter)?;
                trail = Some(rest);
                (log, events)
            }
            false => denials::follow_log(self.broker, uid, filter).await?,
        };
        let unwritten = self.broker.lock().events.log_errors();
        if unwritten > 0 && !call.records {
            let notice = format!(
                "the log lacks {unwritten} events that couldn't be written, as on a full disk"
            );
            connection.send(&Reply::<()>::Notice(notice)).await?;
        }
        let mut past = replay(log.merged(trail), uid, call.filter, permit)?;
        while let Some(reply) = past.recv().await {
            connection.send(&reply).await?;
        }
        if call.follow {
            relay(connection, &mut events).await
        } else {
            connection.done(Events::reply(())).await
        }
    }
}

/// The logged events that `uid` may see, read on a thread of their own.
fn replay(
    log: impl Iterator<Item = Option<Event>> + Send + 'static,
    uid: u32,
    filter: Filter,
    permit: Permit,
) -> anyhow::Result<mpsc::Receiver<Reply>> {
    let (sender, receiver) = mpsc::channel(64);
    let read = move || {
        let _permit = permit;
        for entry in log {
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
    std::thread::Builder::new().name("replay".into()).spawn(read).context("reading the log")?;
    Ok(receiver)
}
