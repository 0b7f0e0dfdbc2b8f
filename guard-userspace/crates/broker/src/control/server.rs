//! Takes each request to its operation.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use guard_enforcer::requests as enforcer;
use guard_protocol::calls::*;
use guard_protocol::events::Event;
use guard_protocol::requests::Reply;
use guard_protocol::{Call, Encoded, Refused};
use tokio::net::UnixListener;

use super::connection::{Connection, Fairness};
use super::streams::Streams;
use crate::activity::summaries;
use crate::approvals::Person;
use crate::operations::gateway::equipment;
use crate::operations::{
    checkpoints, denials, granting, health, launch, operate, reload, reviews, status, subagents,
    trail,
};
use crate::scopes::Caller;
use crate::shares::Share;
use crate::state::Broker;

#[derive(Clone, Copy)]
pub enum SocketKind {
    Control,
    Agent,
}

pub struct Server {
    broker: &'static Broker,
    streams: Streams,
}

impl Server {
    pub fn new(broker: &'static Broker) -> Arc<Self> {
        Arc::new(Self { broker, streams: Streams::new(broker, Fairness::new(broker)) })
    }

    pub async fn listen(self: Arc<Self>, listener: UnixListener, kind: SocketKind) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    drop(tokio::spawn(self.clone().serve(Connection::new(stream), kind)))
                }
                Err(error) => {
                    tracing::error!("accepting a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn serve(self: Arc<Self>, mut connection: Connection, kind: SocketKind) {
        let Ok(caller) = connection.caller() else { return };
        let share = match kind {
            SocketKind::Control => Share::Connections,
            SocketKind::Agent => Share::AgentConnections,
        };
        let (result, _quota) = match (self.broker.shares.take(caller.uid, share, 1), kind) {
            (Err(error), _) => (Err(error), None),
            (Ok(it), SocketKind::Control) => {
                (self.serve_person(&mut connection, &caller).await, Some(it))
            }
            (Ok(it), SocketKind::Agent) => {
                (self.serve_agent(&mut connection, &caller).await, Some(it))
            }
        };
        if let Err(error) = result {
            let _ = connection.send(&Reply::from(Refused::from(&error))).await;
        }
    }

    async fn serve_agent(
        &self,
        connection: &mut Connection,
        caller: &Caller,
    ) -> anyhow::Result<()> {
        let broker = self.broker;
        while let Some((request, _quota)) =
            connection.receive(caller.uid, &self.streams.fairness).await?
        {
            let reply = match request {
                AgentRequest::Subagent(Subagent { subagent }) => Subagent::reply(
                    connection.unless_closed(subagents::enter(broker, caller, subagent)).await?,
                ),
                AgentRequest::Context => {
                    let scopes = &broker.lock().scopes;
                    GetContext::reply(
                        scopes.agent_of(scopes.require(caller)?).record.context.clone(),
                    )
                }
                // Without the environment, which may hold what `env.drop` hid.
                AgentRequest::Found => {
                    let scopes = &broker.lock().scopes;
                    let discovery = scopes.discovery_of(scopes.require(caller)?);
                    GetFound::reply(discovery.map(|it| it.found.clone()).unwrap_or_default())
                }
                AgentRequest::Step(Step { label }) => Step::reply(
                    connection.unless_closed(checkpoints::take_step(broker, caller, label)).await?,
                ),
                AgentRequest::GetOwnNeeds(_) => {
                    let state = &broker.lock();
                    GetOwnNeeds::reply(equipment::needs(
                        state,
                        state.scopes.require(caller)?,
                        Vec::new(),
                    )?)
                }
                AgentRequest::EquipOwn(EquipOwn { delivery }) => {
                    let state = &mut *broker.lock();
                    EquipOwn::reply(equipment::equip_subagent(
                        state,
                        state.scopes.require(caller)?,
                        delivery,
                    )?)
                }
                AgentRequest::Standing => GetStanding::reply(status::standing(broker, caller)?),
                AgentRequest::Denials => Denials::reply(denials::of_caller(broker, caller).await?),
            };
            connection.done(reply).await?;
        }
        Ok(())
    }

    async fn serve_person(
        &self,
        connection: &mut Connection,
        caller: &Caller,
    ) -> anyhow::Result<()> {
        let (broker, streams, uid) = (self.broker, &self.streams, caller.uid);
        let Some((request, quota)) = connection.receive(uid, &streams.fairness).await? else {
            return Ok(());
        };
        // The floor keeps guarded processes out, but not in audit mode.
        let is_guarded = broker.lock().scopes.of(caller)?.is_some();
        ensure!(!is_guarded, "a guarded process can't control the guard; use `run --subagent`");
        let is_roots =
            matches!(request, Request::Reload(_) | Request::Unload(_) | Request::Yield(_));
        ensure!(uid == 0 || !is_roots, "only root may do that");
        let person = Person::at_terminal(uid);
        // A long reply is worked out and written down off the event loop.
        let long = async |reply: Box<dyn FnOnce() -> anyhow::Result<Encoded> + Send>| {
            broker.readers.on_thread(uid, reply).await?
        };
        let reply = match request {
            Request::Run(Run { agent }) => {
                return streams.run(connection, caller, agent, quota).await;
            }
            Request::Guard(_) | Request::Cover(_) => bail!("the request is out of place"),
            Request::Resume(Resume { serial }) => {
                return streams.follow_run(connection, caller, serial).await;
            }
            Request::Events(call) => return streams.list(connection, uid, call).await,
            Request::Journal(Journal { run }) => {
                return streams.journal(connection, uid, run).await;
            }
            Request::Steps(Steps { run }) => return streams.steps(connection, uid, &run).await,
            Request::Monitor(Monitor { token }) => {
                return streams.monitor(connection, uid, &token).await;
            }
            Request::GuardUnsaved(call) => {
                GuardUnsaved::reply(checkpoints::guard_unsaved(broker, uid, call).await?)
            }
            Request::Summarize(Summarize { summary }) => {
                long(Box::new(move || Summarize::reply(summaries::save(uid, &summary)?))).await
            }
            Request::GetStatus(_) => {
                long(Box::new(move || GetStatus::reply(status::status(broker, uid)))).await
            }
            Request::GetStack(call) => {
                let stack = move || status::stack_of(&broker.lock().scopes, uid, call);
                long(Box::new(|| GetStack::reply(stack()?))).await
            }
            Request::Owned(Owned { owner }) => {
                let newest = move || granting::newest_of(&broker.lock().scopes, uid, &owner);
                long(Box::new(move || Owned::reply(newest()))).await
            }
            Request::MayReplaceConfig(MayReplaceConfig { pid, config }) => {
                let may = move || reviews::may_replace_config(broker, uid, pid, &config);
                long(Box::new(move || MayReplaceConfig::reply(may()?))).await
            }
            Request::Prove(_) => {
                health::prove(broker).await?;
                long(Box::new(|| Prove::reply(enforcer::speed()?))).await
            }
            Request::Review(Review { token, patterns }) => {
                Review::reply(reviews::add_patterns(broker, uid, &token, patterns).await?)
            }
            Request::NoteReview(call) => {
                long(Box::new(move || NoteReview::reply(trail::note_review(broker, person, call)?)))
                    .await
            }
            Request::Attach(call) => streams.attach(connection, caller, call).await,
            Request::GetNeeds(GetNeeds { serial, peers }) => {
                let state = &broker.lock();
                GetNeeds::reply(equipment::needs(
                    state,
                    equipment::started_by(state, uid, serial)?,
                    peers,
                )?)
            }
            Request::Equip(Equip { serial, delivery }) => {
                let state = &mut *broker.lock();
                Equip::reply(equipment::equip(
                    state,
                    equipment::started_by(state, uid, serial)?,
                    delivery,
                )?)
            }
            Request::Launches(_) => {
                Launches::reply(launch::launched_by(&broker.lock().scopes, uid))
            }
            Request::Reapply(Reapply { serial, agent }) => {
                Reapply::reply(launch::reapply(broker, caller, serial, agent).await?)
            }
            Request::Reload(_) => Reload::reply(reload::reload(broker).await?),
            Request::ListApprovals(ListApprovals { reveal, after }) => {
                ListApprovals::reply(broker.approvals.list_after(uid, reveal, after).await)
            }
            Request::AnswerRequest(AnswerRequest { id, answer }) => {
                AnswerRequest::reply(broker.approvals.answer(person, &id, answer).await?)
            }
            Request::AreAllowed(AreAllowed { events }) => {
                let is_allowed = move |it: &Event| {
                    (uid == 0 || it.uid == uid) && broker.approvals.covering(it).is_some()
                };
                long(Box::new(move || AreAllowed::reply(events.iter().map(is_allowed).collect())))
                    .await
            }
            Request::WebLink(_) => WebLink::reply(broker.sessions.link(uid)?),
            Request::Allow(call) => Allow::reply(granting::allow(broker, person, call).await?),
            Request::AllowPattern(AllowPattern { id, pattern, time }) => AllowPattern::reply(
                granting::allow_pattern(broker, person, id, Some(pattern), time).await?,
            ),
            Request::Detach(Detach { id }) => {
                Detach::reply(operate::detach(broker, uid, &id).await?)
            }
            Request::Kill(Kill { id }) => {
                Kill::reply(operate::kill(&broker.lock().scopes, uid, &id)?)
            }
            Request::Override(call) => {
                Override::reply(operate::override_for(broker, uid, call).await?)
            }
            Request::Unload(Unload { force }) => {
                Unload::reply(operate::unload(broker, force).await?)
            }
            Request::Yield(_) => {
                broker.options.transient.then(|| broker.stop.notify_one());
                Yield::reply(broker.options.transient)
            }
        };
        connection.done(reply).await
    }
}
