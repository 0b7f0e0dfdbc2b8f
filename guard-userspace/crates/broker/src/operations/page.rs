//! Answers the web page's service. It has no privileges, and isn't trusted to say who is asking.

use anyhow::{Context, ensure};
use guard_policy::Key;
use guard_protocol::approvals::Outcome;
use guard_protocol::calls::Allow;
use guard_protocol::events::{Denials, Query};
use guard_protocol::requests::Filter;
use guard_protocol::services::{AllowRow, GetDenials, GetRuns, PageRequest, TakeOffer};
use guard_protocol::{Call, Encoded};
use guard_sys::users::User;

use super::{denials, granting, status};
use crate::activity::summaries;
use crate::approvals::{Owner, Person};
use crate::events::Reader;
use crate::state::Broker;

async fn with_history<T: Send + 'static>(
    broker: &Broker,
    uid: u32,
    look: impl FnOnce(&mut Reader) -> T + Send + 'static,
) -> anyhow::Result<T> {
    broker.histories.with(uid, denials::follow_log(broker, uid, Filter::default()), look).await
}

async fn denials(broker: &'static Broker, uid: u32, query: Query) -> anyhow::Result<Denials> {
    let look = move |reader: &mut Reader| {
        let mut denials = reader.history.query(&query);
        for row in denials.actors.iter_mut().flat_map(|actor| &mut actor.rows) {
            row.approval = broker.approvals.covering(&row.event);
        }
        let uids = denials.actors.iter().map(|actor| actor.uid).chain(broker.approvals.users());
        let uids = uids.chain((uid == 0).then(summaries::users).into_iter().flatten());
        for other in uids.filter(|_| uid == 0) {
            let name = || User::with_uid(other).map_or(format!("uid {other}"), |user| user.name);
            reader.users.entry(other).or_insert_with(name);
        }
        Denials { users: reader.users.clone(), ..denials }
    };
    with_history(broker, uid, look).await
}

/// The page names a row of the log, so its service can't have anything else allowed.
async fn allow_row(broker: &Broker, person: Person, id: String) -> anyhow::Result<Option<Outcome>> {
    let event = with_history(broker, person.uid, move |it| it.history.find(&id).cloned()).await?;
    let event = event.context("That denial is no longer listed.")?;
    ensure!(
        person.uid == 0 || !event.needs_root,
        "Root chose that agent's policy, so only root can allow this."
    );
    let (key, pattern) =
        Key::from_name(&event.op).zip(event.allow).context("That can't be allowed from here.")?;
    let owner = Owner::new(event.uid, event.agent, event.workspace.map(Into::into));
    let call = Allow { owner, key, patterns: vec![pattern], time: None };
    Ok(granting::allow(broker, person, call).await?.pop())
}

pub async fn answer(broker: &'static Broker, request: PageRequest) -> anyhow::Result<Encoded> {
    let sessions = &broker.sessions;
    match request {
        PageRequest::GetDenials(GetDenials { token, query }) => {
            let Some(person) = sessions.person(&token, None)? else {
                return GetDenials::reply(None);
            };
            GetDenials::reply(Some(denials(broker, person.uid, query).await?))
        }
        PageRequest::GetRuns(GetRuns { token }) => {
            let Some(Person { uid, .. }) = sessions.person(&token, None)? else {
                return GetRuns::reply(None);
            };
            broker
                .readers
                .on_thread(uid, move || GetRuns::reply(Some(summaries::newest(uid))))
                .await?
        }
        PageRequest::AllowRow(AllowRow { token, id, seen }) => {
            let Some(person) = sessions.person(&token, Some(seen))? else {
                return AllowRow::reply(None);
            };
            AllowRow::reply(allow_row(broker, person, id).await?)
        }
        PageRequest::TakeOffer(TakeOffer { token, id, seen }) => {
            let Some(person) = sessions.person(&token, Some(seen))? else {
                return TakeOffer::reply(None);
            };
            TakeOffer::reply(Some(granting::allow_pattern(broker, person, id, None, None).await?))
        }
        other => sessions.answer(&broker.approvals, other, |uid| status::status(broker, uid)).await,
    }
}
