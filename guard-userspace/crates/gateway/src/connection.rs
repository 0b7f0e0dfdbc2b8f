//! One connection, from its first bytes to a tunnel or to HTTP.

use std::io::Cursor;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use guard_protocol::gateway::{Client, Greeting, Identify, Mode, Open, Passage, Refuse};
use guard_services::dns::Flow;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;

use crate::greeting::{Start, classify};
use crate::session::Session;
use crate::upstream::{ProxyError, Stream};
use crate::{Gateway, limits};

const BUFFER_BYTES: usize = 32 << 10;

/// Copies each way until both have ended.
pub async fn relay(mut client: Stream, mut server: Stream) {
    let _ = tokio::io::copy_bidirectional_with_sizes(
        &mut client,
        &mut server,
        BUFFER_BYTES,
        BUFFER_BYTES,
    )
    .await;
}

struct Connection {
    gateway: Arc<Gateway>,
    client: Client,
    stream: TcpStream,
    /// All that has been read from the client.
    first: Vec<u8>,
}

/// Anybody can connect to the port. Only what the kernel has sent there is read.
pub async fn serve(gateway: Arc<Gateway>, stream: TcpStream) -> anyhow::Result<()> {
    let flow = Flow { tcp: true, client: stream.peer_addr()?, server: stream.local_addr()? };
    let identity = gateway.broker.call(Identify { cookie: gateway.peers.cookie(flow)? }).await?;
    let client = identity.context("it is no agent's")?;
    let _place = gateway.places.acquire().await?;
    stream.set_nodelay(true)?;
    Connection { gateway: gateway.clone(), client, stream, first: Vec::with_capacity(4096) }
        .serve()
        .await
}

impl Connection {
    async fn open(&self, greeting: Greeting) -> anyhow::Result<Result<Passage, String>> {
        self.gateway.broker.call(Open { client: self.client, greeting }).await
    }

    async fn refuse(&self, reason: impl ToString) -> anyhow::Result<()> {
        let (client, reason) = (self.client, reason.to_string());
        self.gateway.broker.call(Refuse { client, request: None, reason }).await.map(drop)
    }

    /// A client that gets no HTTP answer can't tell the person what their proxy said.
    async fn connect(&self, passage: &Passage) -> anyhow::Result<Stream> {
        let server = self.gateway.tunnel(&passage.route).await;
        if let Some(error) = server.as_ref().err().filter(|it| it.is::<ProxyError>()) {
            self.refuse(format!("{error:#}")).await?;
        }
        // A plain end would look like the server's own.
        server.inspect_err(|_| drop(self.stream.set_zero_linger()))
    }

    /// Returns whether the client may still send more.
    async fn read(&mut self) -> std::io::Result<bool> {
        Ok(self.stream.read_buf(&mut self.first).await? > 0)
    }

    fn into_stream(self) -> Stream {
        let (reader, writer) = self.stream.into_split();
        Box::new(tokio::io::join(Cursor::new(self.first).chain(reader), writer))
    }

    async fn pass(self, mut server: Stream) -> anyhow::Result<()> {
        server.write_all(&self.first).await?;
        relay(Box::new(self.stream), server).await;
        Ok(())
    }

    async fn pass_greeting(mut self, greeting: &[u8], server: Stream) -> anyhow::Result<()> {
        self.stream.write_all(greeting).await?;
        self.pass(server).await
    }

    async fn serve(mut self) -> anyhow::Result<()> {
        let mut early = None;
        let is_web = matches!(self.client.server.port(), 80 | 443);
        let spoken =
            timeout(if is_web { limits::PARTIAL_LINE } else { limits::SILENCE }, self.read()).await;
        match spoken {
            Ok(is_open) => drop(is_open?),
            Err(_) => match self.open(Greeting::Silence).await? {
                Err(_) => drop(timeout(limits::TIMEOUT, self.read()).await??),
                Ok(passage) => {
                    let (mut server, mut greeting) = (self.connect(&passage).await?, Vec::new());
                    tokio::select! {
                        biased;
                        is_open = self.read() => drop(is_open?),
                        count = server.read_buf(&mut greeting) => {
                            anyhow::ensure!(count? > 0, "the server has gone");
                            return self.pass_greeting(&greeting, server).await;
                        }
                    }
                    early = Some((server, passage.mode));
                }
            },
        }
        let (greeting, offered) = match self.start().await? {
            Start::Http => {
                let session = Session::new(self.gateway.clone(), self.client, None);
                return session.serve(self.into_stream()).await;
            }
            Start::Greeting(greeting, offered) => (greeting, offered),
            _ => return self.refuse("its TLS handshake is malformed, too long or too slow").await,
        };
        let early = match (early, &greeting) {
            (Some((server, Mode::Pass)), Greeting::Other | Greeting::Silence) => {
                return self.pass(server).await;
            }
            (_, Greeting::ServerName(_)) => None,
            (early, _) => early.map(|it| it.0),
        };
        let is_empty = greeting == Greeting::Silence;
        let passage = self.open(greeting).await?.map_err(|refusal| anyhow!(refusal))?;
        match passage.mode {
            Mode::Inspect { .. } => return self.decrypt(passage, offered).await,
            // Browsers and pools open connections that they never use.
            Mode::PassIfGreeted if is_empty => return Ok(()),
            _ => {}
        }
        let mut server = match early {
            Some(server) => server,
            None => self.connect(&passage).await?,
        };
        let mut greeting = Vec::new();
        if let Mode::PassIfGreeted = passage.mode
            && !matches!(
                timeout(limits::SERVER_GREETING, server.read_buf(&mut greeting)).await,
                Ok(Ok(1..))
            )
        {
            return self.refuse("on this port a client must name its host, by TLS or HTTP").await;
        }
        self.pass_greeting(&greeting, server).await
    }

    async fn start(&mut self) -> anyhow::Result<Start> {
        let began = Instant::now();
        loop {
            let is_tls = match classify(&self.first) {
                _ if self.first.is_empty() => {
                    return Ok(Start::Greeting(Greeting::Silence, Vec::new()));
                }
                Start::Partial { is_tls } => is_tls,
                start => return Ok(start),
            };
            let deadline = began + if is_tls { limits::TIMEOUT } else { limits::PARTIAL_LINE };
            let is_long = self.first.len() >= limits::HEAD_BYTES;
            if is_long || !timeout_at(deadline, self.read()).await.unwrap_or(Ok(false))? {
                return Ok(match (is_tls, is_long) {
                    (true, _) => Start::Malformed,
                    (_, true) => Start::Http,
                    _ => Start::Greeting(Greeting::Other, Vec::new()),
                });
            }
        }
    }

    /// The client gets the version of HTTP that the real server has chosen.
    async fn decrypt(self, passage: Passage, offered: Vec<Vec<u8>>) -> anyhow::Result<()> {
        let Mode::Inspect { authority: Some(authority), .. } = &passage.mode else {
            anyhow::bail!("no CA was given")
        };
        let mut config = self.gateway.certificates.config(authority, &passage.route.origin.host)?;
        // If that fails, the first request tries again, and its answer says why.
        let (server, chosen) =
            self.gateway.secure(&passage.route, offered.clone()).await.ok().unzip();
        config.alpn_protocols = chosen.map_or(offered, Vec::from_iter);
        let (gateway, client) = (self.gateway.clone(), self.client);
        let handshake = TlsAcceptor::from(Arc::new(config)).accept(self.into_stream());
        let stream = timeout(limits::TIMEOUT, handshake).await?;
        if let Some(rustls::Error::AlertReceived(alert)) =
            stream.as_ref().err().and_then(|it| it.get_ref()?.downcast_ref())
        {
            let reason = format!(
                "the client doesn't trust the run's CA ({alert:?}): have it use the file that $SSL_CERT_FILE names"
            );
            gateway.broker.call(Refuse { client, request: None, reason }).await?;
        }
        Session::new(gateway, client, Some((passage, server))).serve(Box::new(stream?)).await
    }
}
