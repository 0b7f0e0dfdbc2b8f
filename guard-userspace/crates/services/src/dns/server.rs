//! One scope's listeners: UDP and TCP, on one port of 127.0.0.1 and ::1.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::peer::Flow;
use super::upstream::{read_frame, write_frame};
use super::wire::{Answer, EDNS_BYTES, Question, Request};
use guard_protocol::dns_limits::{CONNECTION_IDLE, CONNECTIONS_PER_AGENT, QUERIES_PER_AGENT};

/// The pause after a socket has failed, as it does while descriptors run out.
const BACK_OFF: Duration = Duration::from_millis(100);

/// What a server asks of whoever runs it.
pub trait Service: Send + Sync + 'static {
    /// The pid of the client. `None` if it is a stranger, who gets no reply.
    fn caller(&self, flow: Flow) -> impl Future<Output = Option<u32>> + Send;

    fn answer(&self, pid: u32, question: Question) -> impl Future<Output = Answer> + Send;
}

/// What an agent and its subagents may use of the resolver at one time.
#[derive(Clone)]
pub struct Budget {
    queries: Arc<Semaphore>,
    connections: Arc<Semaphore>,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            queries: Arc::new(Semaphore::new(QUERIES_PER_AGENT)),
            connections: Arc::new(Semaphore::new(CONNECTIONS_PER_AGENT)),
        }
    }
}

/// Serves until it is dropped.
pub struct Server {
    _tasks: JoinSet<()>,
}

impl Server {
    /// `sockets` are bound, and come in pairs: one for UDP, then one for TCP.
    pub fn start<S: Service>(
        sockets: Vec<OwnedFd>,
        service: S,
        budget: &Budget,
    ) -> io::Result<Self> {
        let (service, mut tasks, mut sockets) =
            (Arc::new(service), JoinSet::new(), sockets.into_iter());
        while let Some((udp, tcp)) = sockets.next().zip(sockets.next()) {
            let (udp, tcp) = (UdpSocket::from_std(udp.into())?, TcpListener::from_std(tcp.into())?);
            let address = udp.local_addr()?;
            let listener =
                Arc::new(Listener { address, service: service.clone(), budget: budget.clone() });
            tasks.spawn(listener.clone().serve_udp(Arc::new(udp)));
            tasks.spawn(listener.serve_tcp(tcp));
        }
        Ok(Self { _tasks: tasks })
    }
}

/// The service at one address.
struct Listener<S> {
    address: SocketAddr,
    service: Arc<S>,
    budget: Budget,
}

impl<S: Service> Listener<S> {
    async fn caller(&self, tcp: bool, client: SocketAddr) -> Option<u32> {
        self.service.caller(Flow { tcp, client, server: self.address }).await
    }

    async fn reply(&self, pid: u32, request: &Request, limit: usize) -> Option<Vec<u8>> {
        let answer = match request.question() {
            Ok(question) => self.service.answer(pid, question).await,
            Err(refusal) => refusal,
        };
        request.reply(answer, limit)
    }

    async fn back_off(&self, error: io::Error) {
        tracing::warn!("the DNS listener at {} failed: {error}", self.address);
        tokio::time::sleep(BACK_OFF).await;
    }

    async fn serve_udp(self: Arc<Self>, socket: Arc<UdpSocket>) {
        let (mut buffer, mut tasks) = (vec![0; EDNS_BYTES.into()], JoinSet::new());
        loop {
            let (length, client) = match socket.recv_from(&mut buffer).await {
                Ok(received) => received,
                Err(error) => {
                    self.back_off(error).await;
                    continue;
                }
            };
            let Some(pid) = self.caller(false, client).await else { continue };
            let Some(request) = Request::parse(&buffer[..length]) else { continue };
            let permit = self.budget.queries.clone().acquire_owned().await;
            let (this, socket) = (self.clone(), socket.clone());
            while tasks.try_join_next().is_some() {}
            tasks.spawn(async move {
                if let Some(reply) = this.reply(pid, &request, request.datagram_bytes()).await {
                    // A client that has gone needs no reply.
                    let _ = socket.send_to(&reply, client).await;
                }
                drop(permit);
            });
        }
    }

    async fn serve_tcp(self: Arc<Self>, listener: TcpListener) {
        let mut tasks = JoinSet::new();
        loop {
            let (stream, client) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    self.back_off(error).await;
                    continue;
                }
            };
            let Some(pid) = self.caller(true, client).await else { continue };
            let permit = self.budget.connections.clone().acquire_owned().await;
            let this = self.clone();
            while tasks.try_join_next().is_some() {}
            tasks.spawn(async move {
                this.converse(pid, stream).await;
                drop(permit);
            });
        }
    }

    /// Answers until the client leaves, falls silent or sends something else than a query.
    async fn converse(&self, pid: u32, mut stream: TcpStream) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        loop {
            let frame = timeout(CONNECTION_IDLE, read_frame(&mut stream)).await.ok()?.ok()?;
            let request = Request::parse(&frame)?;
            let permit = self.budget.queries.acquire().await;
            let reply = self.reply(pid, &request, u16::MAX.into()).await?;
            drop(permit);
            timeout(CONNECTION_IDLE, write_frame(&mut stream, &reply)).await.ok()?.ok()?;
        }
    }
}
