//! Keeps the services running, with or without systemd.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use guard_enforcer::roles::Role;
use guard_policy::text::printable;
use guard_protocol::services::{CommonRequest, Request, Service, Started};
use guard_protocol::{Call, Encoded, rpc};
use tokio::sync::watch;

use crate::child::Child;
use crate::sync::lock;

/// The wait before a restart doubles from the first to the second, while a service dies young.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(10)];
const START_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
enum Status {
    #[default]
    Starting,
    Up,
    /// It said why it can't work.
    Failed(String),
    /// It ended, and is about to be started again.
    Died,
}

#[derive(Default)]
struct State {
    status: Status,
    restarts: u64,
}

/// What the broker does for one service.
pub trait Peer: Clone + Send + Sync + 'static {
    /// The socket for a new process of the service, and what feeds that while the process lasts.
    fn connect(
        &self,
    ) -> anyhow::Result<(Option<OwnedFd>, impl Future<Output = anyhow::Result<()>> + Send)>;

    fn answer(
        self,
        request: Request,
    ) -> impl Future<Output = anyhow::Result<Encoded>> + Send + 'static;
}

#[derive(Default)]
pub struct Supervisor {
    services: Mutex<BTreeMap<Service, watch::Sender<State>>>,
}

impl Supervisor {
    pub fn start(&self, service: Service, peer: impl Peer) {
        let state = watch::Sender::<State>::default();
        lock(&self.services).insert(service, state.clone());
        tokio::spawn(async move {
            let mut pause = PAUSES[0];
            loop {
                let started = Instant::now();
                let Err(error) = run(service, &peer, &state).await;
                state.send_modify(|state| {
                    state.restarts += 1;
                    if !matches!(state.status, Status::Failed(_)) {
                        tracing::error!("restarting the {} service: {error:#}", service.name());
                        state.status = Status::Died;
                    }
                });
                pause = if started.elapsed() > PAUSES[1] {
                    PAUSES[0]
                } else {
                    PAUSES[1].min(2 * pause)
                };
                tokio::time::sleep(pause).await;
            }
        });
    }

    /// Notes a service that is wanted and can't be started.
    pub fn give_up(&self, service: Service) {
        let state = State { status: Status::Failed("see the daemon's log".into()), restarts: 0 };
        lock(&self.services).insert(service, watch::Sender::new(state));
    }

    /// Waits until a service that was started is up.
    pub async fn ready(&self, service: Service) -> anyhow::Result<()> {
        let mut state =
            lock(&self.services).get(&service).context("it wasn't started")?.subscribe();
        let settled =
            state.wait_for(|state| matches!(state.status, Status::Up | Status::Failed(_)));
        match tokio::time::timeout(START_TIME, settled)
            .await
            .map(|it| it.map(|it| it.status.clone()))
        {
            Ok(Ok(Status::Up)) => Ok(()),
            Ok(Ok(Status::Failed(cause))) => bail!(cause),
            _ => bail!(
                "the {} service didn't start within {} seconds",
                service.name(),
                START_TIME.as_secs()
            ),
        }
    }

    /// For each service that is wanted: whether it is up, and its number of restarts.
    pub fn report(&self) -> Vec<(Service, bool, u64)> {
        let describe = |(&service, state): (_, &watch::Sender<State>)| {
            let state = state.borrow();
            (service, matches!(state.status, Status::Starting | Status::Up), state.restarts)
        };
        lock(&self.services).iter().map(describe).collect()
    }
}

/// One life of a service.
async fn run(
    service: Service,
    peer: &impl Peer,
    state: &watch::Sender<State>,
) -> anyhow::Result<std::convert::Infallible> {
    let ((ours, theirs), (socket, feed)) = (UnixStream::pair()?, peer.connect()?);
    let role = match service {
        Service::Metrics => Role::Metrics,
        Service::Otlp => Role::Otlp,
        Service::Page => Role::Page,
        Service::Resolver => Role::Resolver,
        Service::Telegram => Role::Telegram,
    };
    let mut child =
        Child::start(role, (theirs.into(), socket), None).context("starting its process")?;
    ours.set_nonblocking(true)?;
    let answer = |request| {
        let (peer, state) = (peer.clone(), state.clone());
        async move {
            let Request::Common(CommonRequest::Started(Started { fault })) = request else {
                return peer.answer(request).await;
            };
            let status = fault.map_or(Status::Up, |cause| Status::Failed(printable(&cause)));
            if let Status::Failed(cause) = &status
                && !matches!(&state.borrow().status, Status::Failed(known) if known == cause)
            {
                tracing::error!("the {} service can't work: {cause}", service.name());
            }
            state.send_modify(|state| state.status = status);
            Started::reply(())
        }
    };
    let calls = rpc::serve(tokio::net::UnixStream::from_std(ours)?, answer);
    let error = tokio::select! {
        result = calls => result.err(),
        result = feed => result.err(),
    };
    let status = child.end(true).await?;
    Err(error.unwrap_or_else(|| anyhow!("it ended with {status}")))
}
