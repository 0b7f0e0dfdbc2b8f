//! The requests of one connection. Each is parsed, judged and written anew, so the server sees just what was judged.

use std::sync::Arc;

use anyhow::Context;
use guard_policy::Origin;
use guard_protocol::gateway::*;
use http::header::{ALT_SVC, EXPECT, PROXY_AUTHORIZATION, UPGRADE};
use http::{Request, Response, StatusCode, Version, request};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::body::Body;
use crate::connection::relay;
use crate::git::Commands;
use crate::greeting::{HTTP_1, HTTP_2};
use crate::refusal::{self, Fault};
use crate::secrets::{self, Scrubber, sensitive};
use crate::upstream::Stream;
use crate::{Gateway, inspect, limits};

/// Refs in one call of the broker, which takes 64 KiB.
const REFS_PER_CALL: usize = 32;
const WINDOW_BYTES: u32 = 2 << 20;

enum Sender {
    /// With whether its other end is a proxy.
    One(http1::SendRequest<Body>, bool),
    Two(http2::SendRequest<Body>),
}

/// The way to one host.
struct Hop {
    passage: Passage,
    /// A connection that was made before the first request, and the one in use.
    link: Mutex<(Option<Stream>, Option<Sender>)>,
}

pub struct Session {
    gateway: Arc<Gateway>,
    client: Client,
    /// With TLS, its server name fixes the hop.
    is_secure: bool,
    hop: Mutex<Option<Arc<Hop>>>,
}

/// What keeps a request from its server.
enum Stop {
    Fault(Fault),
    Refused(String, Commands),
    Unreachable(anyhow::Error),
    /// The client sees the connection end, as it would without a gateway, and may try again.
    Broken(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Broken(error.into())
    }
}

impl Hop {
    fn new(passage: Passage, early: Option<Stream>) -> Arc<Self> {
        Arc::new(Self { passage, link: Mutex::new((early, None)) })
    }

    async fn connect(
        &self,
        gateway: &Gateway,
        early: Option<Stream>,
        is_two: bool,
    ) -> anyhow::Result<Sender> {
        let route = &self.passage.route;
        let (stream, is_proxy) = match early {
            Some(stream) => (stream, false),
            None if route.origin.is_secure => (
                gateway.secure(route, vec![if is_two { HTTP_2 } else { HTTP_1 }.into()]).await?.0,
                false,
            ),
            None => gateway.reach(route, is_two).await?,
        };
        if is_two {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder
                .initial_stream_window_size(WINDOW_BYTES)
                .initial_connection_window_size(4 * WINDOW_BYTES);
            let (sender, connection) = builder
                .max_header_list_size(limits::HEAD_BYTES as u32)
                .handshake(TokioIo::new(stream))
                .await?;
            tokio::spawn(connection);
            return Ok(Sender::Two(sender));
        }
        let (sender, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Sender::One(sender, is_proxy))
    }

    async fn send(
        &self,
        gateway: &Gateway,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Stop> {
        let mut link = self.link.lock().await;
        let is_usable = match &mut link.1 {
            Some(Sender::One(sender, _)) => sender.ready().await.is_ok(),
            Some(Sender::Two(sender)) => sender.ready().await.is_ok(),
            None => false,
        };
        if !is_usable {
            let connected =
                self.connect(gateway, link.0.take(), request.version() == Version::HTTP_2).await;
            link.1 = Some(connected.map_err(Stop::Unreachable)?);
        }
        let Route { origin, proxy, .. } = &self.passage.route;
        match link.1.as_mut().context("there is no connection")? {
            Sender::One(sender, is_proxy) => {
                let path = request.uri().path_and_query().map_or("/", |it| it.as_str());
                *request.uri_mut() =
                    if *is_proxy { format!("{origin}{path}").parse()? } else { path.parse()? };
                if let Some(login) =
                    proxy.as_ref().and_then(|it| it.authorization.as_ref()).filter(|_| *is_proxy)
                {
                    request.headers_mut().insert(PROXY_AUTHORIZATION, sensitive(&login.0)?);
                }
                Ok(sender.send_request(request).await?)
            }
            Sender::Two(sender) => {
                let response = sender.send_request(request);
                drop(link);
                Ok(response.await?)
            }
        }
    }
}

impl Session {
    /// `secure` is for a connection that is decrypted.
    pub fn new(
        gateway: Arc<Gateway>,
        client: Client,
        secure: Option<(Passage, Option<Stream>)>,
    ) -> Arc<Self> {
        let hop = secure.map(|(passage, early)| Hop::new(passage, early));
        Arc::new(Self { gateway, client, is_secure: hop.is_some(), hop: hop.into() })
    }

    pub async fn serve(self: Arc<Self>, stream: Stream) -> anyhow::Result<()> {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        (builder.http1().timer(TokioTimer::new()).header_read_timeout(limits::TIMEOUT))
            .max_buf_size(limits::HEAD_BYTES)
            .preserve_header_case(true)
            .auto_date_header(false);
        (builder.http2().max_concurrent_streams(limits::STREAMS))
            .max_header_list_size(limits::HEAD_BYTES as u32)
            .auto_date_header(false);
        let asked = tokio::sync::Notify::new();
        let service = hyper::service::service_fn(|request| {
            asked.notify_one();
            self.clone().answer(request)
        });
        // hyper has no time-out before it knows the version, nor for HTTP/2.
        let idle = async {
            timeout(limits::TIMEOUT, asked.notified()).await?;
            std::future::pending().await
        };
        tokio::select! {
            served = builder.serve_connection_with_upgrades(TokioIo::new(stream), service) => served.map_err(anyhow::Error::from_boxed),
            idle = idle => idle,
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let (mut body, upgrade) = (Body::new(body, None), head.extensions.remove::<OnUpgrade>());
        let stop = match self.admit(&mut head, &mut body).await {
            Ok((hop, scrubber)) => {
                let request = Request::from_parts(head.clone(), std::mem::take(&mut body));
                match hop.send(&self.gateway, request).await {
                    Ok(response) => return Ok(forward(response, upgrade, scrubber)),
                    Err(stop) => stop,
                }
            }
            Err(stop) => stop,
        };
        refusal::discard(body);
        let (status, why, push) = match stop {
            Stop::Broken(error) => return Err(error),
            Stop::Refused(why, push) => (StatusCode::FORBIDDEN, why, push),
            Stop::Unreachable(error) => (
                StatusCode::BAD_GATEWAY,
                format!("the server can't be reached: {error:#}"),
                Commands::default(),
            ),
            Stop::Fault(Fault(status, reason)) => {
                let host = inspect::host(&head).unwrap_or(self.client.server.ip().to_string());
                let origin =
                    Origin { is_secure: self.is_secure, host, port: self.client.server.port() };
                let mut request = format!("{} {origin}{}", head.method, head.uri.path());
                request.truncate(request.floor_char_boundary(1024));
                let refuse = Refuse { client: self.client, request: Some(request), reason };
                (status, self.gateway.broker.call(refuse).await?, Commands::default())
            }
        };
        Ok(refusal::answer(&head, status, &why, &push))
    }

    async fn hop(&self, host: String) -> Result<Arc<Hop>, Stop> {
        let mut hop = self.hop.lock().await;
        match &*hop {
            Some(hop) if hop.passage.route.origin.host == host => return Ok(hop.clone()),
            _ if self.is_secure => {
                let why = "the request is for another host than its TLS connection";
                return Err(Stop::Fault(Fault(StatusCode::MISDIRECTED_REQUEST, why.into())));
            }
            _ => {}
        }
        let opened = self
            .gateway
            .broker
            .call(Open { client: self.client, greeting: Greeting::Host(host) })
            .await?;
        let passage = opened.map_err(|why| Stop::Refused(why, Commands::default()))?;
        Ok(hop.insert(Hop::new(passage, None)).clone())
    }

    /// Makes a request ready for its server, if it may go there.
    async fn admit(
        &self,
        head: &mut request::Parts,
        body: &mut Body,
    ) -> Result<(Arc<Hop>, Option<Scrubber>), Stop> {
        let hop = self.hop(inspect::host(head).map_err(Stop::Fault)?).await?;
        // After such an upgrade the client could send requests that nobody sees.
        let is_http = |it: &http::HeaderValue| {
            let offer = String::from_utf8_lossy(it.as_bytes()).to_ascii_lowercase();
            ["h2", "http", "tls"].iter().any(|name| offer.contains(name))
        };
        let is_upgrade_to_http = head.headers.get_all(UPGRADE).iter().any(is_http);
        for name in
            [EXPECT, PROXY_AUTHORIZATION].into_iter().chain(is_upgrade_to_http.then_some(UPGRADE))
        {
            head.headers.remove(name);
        }
        let Mode::Inspect { placeholders, .. } = &hop.passage.mode else { return Ok((hop, None)) };
        let inspected = inspect::attempt(&hop.passage.route.origin, head, body, placeholders).await;
        let (mut attempt, push) = inspected.map_err(Stop::Fault)?;
        let (mut pushes, mut allowed) = (std::mem::take(&mut attempt.pushes), None::<Credentials>);
        while allowed.is_none() || !pushes.is_empty() {
            let pushes = pushes.drain(..pushes.len().min(REFS_PER_CALL)).collect();
            let part = match self.judge(Attempt { pushes, ..attempt.clone() }).await? {
                Ok(credentials) => credentials,
                Err(why) => return Err(Stop::Refused(why, push)),
            };
            // A secret that is withheld from one part is withheld from all.
            let secrets = |it: &Credentials| {
                it.swaps.iter().flat_map(|it| &it.1).chain(&it.authorization).count()
            };
            allowed = allowed.into_iter().chain([part]).min_by_key(secrets);
        }
        let scrubber = secrets::apply(&mut head.headers, allowed.unwrap_or_default())?;
        Ok((hop, scrubber))
    }

    async fn judge(&self, request: Attempt) -> anyhow::Result<Result<Credentials, String>> {
        let (broker, client) = (&self.gateway.broker, self.client);
        loop {
            let (id, time, refusal) =
                match broker.call(JudgeRequest { client, request: request.clone() }).await? {
                    Judgement::Allow(credentials) => return Ok(Ok(credentials)),
                    Judgement::Refuse(why) => return Ok(Err(why)),
                    Judgement::Wait { id, time, refusal } => (id, time, refusal),
                };
            let answer = async {
                loop {
                    if let Some(answer) = broker.call(AwaitAnswer { id: id.clone() }).await? {
                        return anyhow::Ok(answer);
                    }
                }
            };
            match timeout(time, answer).await.ok().transpose()? {
                Some(Ok(())) => {}
                Some(Err(why)) => return Ok(Err(format!("request {id} was {why}"))),
                None => return Ok(Err(format!("nobody has answered yet: {refusal}"))),
            }
        }
    }
}

fn forward(
    mut response: Response<Incoming>,
    upgrade: Option<OnUpgrade>,
    scrubber: Option<Scrubber>,
) -> Response<Body> {
    if let Some(client) = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let (client, server) = tokio::try_join!(client, server)?;
            relay(Box::new(TokioIo::new(client)), Box::new(TokioIo::new(server))).await;
            hyper::Result::Ok(())
        });
    }
    // It would send the client to QUIC, which is closed.
    response.headers_mut().remove(ALT_SVC);
    scrubber.iter().for_each(|it| it.pass_headers(response.headers_mut()));
    response.map(|body| Body::new(body, scrubber))
}
