//! What each service is given, and which requests it is answered.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use anyhow::{Context, bail};
use guard_protocol::services::{
    GetFaults, GetFigures, MetricsRequest, Request, ResolverRequest, Service,
};
use guard_protocol::{Call, Encoded};

use super::{export, health, page};
use crate::approvals::telegram;
use crate::names::Names;
use crate::state::Broker;
use crate::supervisor::Peer;

/// The broker keeps each listener, so that no user can take its port during a restart.
#[derive(Clone)]
pub enum Services {
    Metrics(&'static Broker, Arc<TcpListener>),
    Otlp(&'static Broker),
    Page(&'static Broker, Arc<TcpListener>),
    Resolver(&'static Broker, Names),
    Telegram(&'static Broker),
}

impl Peer for Services {
    fn connect(
        &self,
    ) -> anyhow::Result<(Option<OwnedFd>, impl Future<Output = anyhow::Result<()>> + Send)> {
        let (socket, assignments) = match self {
            Self::Metrics(_, listener) | Self::Page(_, listener) => {
                (Some(listener.try_clone()?.into()), None)
            }
            Self::Resolver(_, names) => {
                let (ours, theirs) = UnixDatagram::pair()?;
                ours.set_nonblocking(true)?;
                (Some(theirs.into()), Some(names.clone().assign_to(ours.try_into()?)))
            }
            Self::Otlp(_) | Self::Telegram(_) => (None, None),
        };
        let feed = async {
            match assignments {
                Some(assignments) => Ok(assignments.await?),
                None => std::future::pending().await,
            }
        };
        Ok((socket, feed))
    }

    async fn answer(self, request: Request) -> anyhow::Result<Encoded> {
        match (self, request) {
            (Self::Metrics(broker, _), Request::Metrics(request)) => match request {
                MetricsRequest::GetFigures(_) => GetFigures::reply(health::figures(broker).await?),
                MetricsRequest::GetFaults(_) => {
                    GetFaults::reply(health::faults(&mut broker.lock()))
                }
            },
            (Self::Otlp(broker), Request::Otlp(request)) => export::answer(broker, request).await,
            (Self::Page(broker, _), Request::Page(request)) => page::answer(broker, request).await,
            (Self::Resolver(broker, names), Request::Resolver(request)) => {
                // Each look-up starts with this request.
                if let ResolverRequest::GetCaller(call) = &request {
                    let user = broker.lock().scopes.user_of(call.scope);
                    broker.pacer.admit(user.context("the scope has ended")?).await;
                }
                names.answer(request)
            }
            (Self::Telegram(broker), Request::Telegram(request)) => {
                telegram::answer(&broker.approvals, request).await
            }
            _ => bail!("that request is for another service"),
        }
    }
}

/// Starts all but the resolver, which starts with the first host name rule. Anybody can take a
/// port first, and that must not keep agents from being guarded.
pub fn start(broker: &'static Broker) {
    let Broker { config, approvals, supervisor, .. } = broker;
    let start = |service, peer: Option<Services>| match peer {
        Some(peer) => supervisor.start(service, peer),
        None => supervisor.give_up(service),
    };
    if let Some(address) = config.metrics {
        let listener = TcpListener::bind(address)
            .inspect_err(|error| tracing::error!("no metrics are served on {address}: {error}"));
        start(Service::Metrics, listener.ok().map(|it| Services::Metrics(broker, it.into())));
    }
    if config.otlp.is_some() {
        supervisor.start(Service::Otlp, Services::Otlp(broker));
    }
    if config.approvals.web.is_some() {
        start(
            Service::Page,
            broker.sessions.bind(approvals).map(|it| Services::Page(broker, it.into())),
        );
    }
    if config.approvals.telegram.is_some() {
        start(
            Service::Telegram,
            telegram::is_usable(approvals).then_some(Services::Telegram(broker)),
        );
    }
    tokio::spawn(async move {
        if let Err(error) = approvals.clone().expire_forever().await {
            tracing::error!("requests and approvals no longer end on time: {error}");
        }
    });
}
