//! One scope's listeners: UDP and TCP, on one port of 127.0.0.1 and ::1.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::limits::{CONNECTION_IDLE, CONNECTIONS_PER_AGENT, QUERIES_PER_AGENT};
use super::peer::Flow;
use super::upstream::{read_frame, write_frame};
use super::wire::{Answer, EDNS_BYTES, Question, Request};

/// How often to try for a port that is free for all four sockets.
const BIND_ATTEMPTS: usize = 32;
/// The pause after a socket has failed, as it does while descriptors run out.
const BACK_OFF: Duration = Duration::from_millis(100);

/// What a server asks of whoever runs it.
pub trait Service: Send + Sync + 'static {
    /// The pid of the client. `None` if it is a stranger, who gets no reply.
    fn caller(&self, flow: Flow) -> Option<u32>;

    fn answer(&self, pid: u32, question: Question) -> impl Future<Output = Answer> + Send;
}

/// What an agent and its subagents may use of the controller at one time.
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
    pub port: u16,
    _tasks: JoinSet<()>,
}

type Sockets = Vec<(SocketAddr, std::net::UdpSocket, std::net::TcpListener)>;

/// Binds `port`, or with 0 any port, on the loopback addresses that the machine has.
fn bind(mut port: u16) -> io::Result<Sockets> {
    let mut sockets = Sockets::new();
    for address in [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)] {
        let udp = match std::net::UdpSocket::bind((address, port)) {
            Err(error) if address.is_ipv6() && lacks_ipv6(&error) => break,
            bound => bound?,
        };
        let local = udp.local_addr()?;
        port = local.port();
        let tcp = std::net::TcpListener::bind(local)?;
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        sockets.push((local, udp, tcp));
    }
    Ok(sockets)
}

fn lacks_ipv6(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT))
}

impl Server {
    /// Listens on `preferred` if that is free and not 0, and else on any port.
    pub fn start<S: Service>(
        runtime: &Handle,
        preferred: u16,
        service: S,
        budget: &Budget,
    ) -> io::Result<Self> {
        let sockets = (1..BIND_ATTEMPTS).fold(bind(preferred), |bound, _| match bound {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => bind(0),
            settled => settled,
        })?;
        let (_entered, service) = (runtime.enter(), Arc::new(service));
        let (mut port, mut tasks) = (0, JoinSet::new());
        for (address, udp, tcp) in sockets {
            port = address.port();
            let desk = Desk { address, service: service.clone(), budget: budget.clone() };
            let desk = Arc::new(desk);
            tasks.spawn(desk.clone().serve_udp(Arc::new(UdpSocket::from_std(udp)?)));
            tasks.spawn(desk.serve_tcp(TcpListener::from_std(tcp)?));
        }
        Ok(Self { port, _tasks: tasks })
    }
}

/// The service at one address.
struct Desk<S> {
    address: SocketAddr,
    service: Arc<S>,
    budget: Budget,
}

impl<S: Service> Desk<S> {
    fn caller(&self, tcp: bool, client: SocketAddr) -> Option<u32> {
        self.service.caller(Flow { tcp, client, server: self.address })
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
            let Some(pid) = self.caller(false, client) else { continue };
            let Some(request) = Request::parse(&buffer[..length]) else { continue };
            let permit = self.budget.queries.clone().acquire_owned().await;
            let (desk, socket) = (self.clone(), socket.clone());
            while tasks.try_join_next().is_some() {}
            tasks.spawn(async move {
                if let Some(reply) = desk.reply(pid, &request, request.datagram_bytes()).await {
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
            let Some(pid) = self.caller(true, client) else { continue };
            let permit = self.budget.connections.clone().acquire_owned().await;
            let desk = self.clone();
            while tasks.try_join_next().is_some() {}
            tasks.spawn(async move {
                desk.converse(pid, stream).await;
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
