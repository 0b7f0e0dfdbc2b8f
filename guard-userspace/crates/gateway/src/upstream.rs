//! The way to a real server: directly or through a proxy, and with or without TLS.

use std::io;
use std::sync::Arc;

use anyhow::{Context, bail};
use guard_policy::Origin;
use guard_protocol::gateway::{GetRoots, Proxy, Route};
use http::header::{HOST, PROXY_AUTHORIZATION};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::body::Body;
use crate::secrets::sensitive;
use crate::{Gateway, limits, verify};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
pub type Stream = Box<dyn Io>;

#[derive(Debug, thiserror::Error)]
#[error("the proxy at {0} failed")]
pub struct ProxyError(Origin);

fn bare(origin: &Origin) -> &str {
    origin.host.trim_matches(['[', ']'])
}

/// The client's own connect has succeeded, so it can't go on to the next address by itself.
async fn direct(Route { origin, addresses, .. }: &Route) -> anyhow::Result<Stream> {
    let (mut left, mut attempts) = (addresses.iter(), JoinSet::new());
    let mut error = io::Error::other("it has no address, and there is no proxy for it");
    loop {
        left.next()
            .into_iter()
            .for_each(|&it| drop(attempts.spawn(TcpStream::connect((it, origin.port)))));
        let wait = if left.len() > 0 { limits::NEXT_ADDRESS } else { limits::TIMEOUT };
        match timeout(wait, attempts.join_next()).await {
            Ok(Some(Ok(Ok(stream)))) => {
                return Ok(stream.set_nodelay(true).map(|()| Box::new(stream))?);
            }
            Ok(Some(failed)) => error = failed?.err().unwrap_or(error),
            Err(_) if wait == limits::NEXT_ADDRESS => {}
            Err(elapsed) => return Err(elapsed.into()),
            Ok(None) => return Err(error.into()),
        }
    }
}

impl Gateway {
    /// Also gives the protocol that the server chose among those `offered`.
    async fn handshake(
        &self,
        origin: &Origin,
        stream: Stream,
        offered: Vec<Vec<u8>>,
    ) -> anyhow::Result<(Stream, Option<Vec<u8>>)> {
        let configure = async || verify::config(self.broker.call(GetRoots {}).await?);
        let mut config = self.tls.get_or_try_init(configure).await?.clone();
        config.alpn_protocols = offered;
        let name = ServerName::try_from(bare(origin).to_owned())?;
        let stream =
            timeout(limits::TIMEOUT, TlsConnector::from(Arc::new(config)).connect(name, stream))
                .await??;
        let chosen = stream.get_ref().1.alpn_protocol().map(Vec::from);
        Ok((Box::new(stream), chosen))
    }

    async fn to_proxy(&self, Proxy { origin, .. }: &Proxy) -> anyhow::Result<Stream> {
        let stream = TcpStream::connect((bare(origin), origin.port)).await?;
        stream.set_nodelay(true)?;
        match origin.is_secure {
            true => Ok(self.handshake(origin, Box::new(stream), Vec::new()).await?.0),
            false => Ok(Box::new(stream)),
        }
    }

    async fn through(
        &self,
        proxy: &Proxy,
        Origin { host, port, .. }: &Origin,
    ) -> anyhow::Result<Stream> {
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .title_case_headers(true)
            .handshake(TokioIo::new(self.to_proxy(proxy).await?))
            .await?;
        tokio::spawn(connection.with_upgrades());
        let target = format!("{host}:{port}");
        let mut request =
            http::Request::connect(&target).header(HOST, &target).body(Body::default())?;
        if let Some(login) = &proxy.authorization {
            request.headers_mut().insert(PROXY_AUTHORIZATION, sensitive(&login.0)?);
        }
        let response = sender.send_request(request).await?;
        if !response.status().is_success() {
            bail!("it answered {}", response.status());
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
    }

    /// Also gives whether the stream ends at the proxy, which it does only unless `is_tunnel`.
    pub(crate) async fn reach(
        &self,
        route: &Route,
        is_tunnel: bool,
    ) -> anyhow::Result<(Stream, bool)> {
        if let Some(proxy) = &route.proxy {
            let proxied = async {
                if is_tunnel {
                    self.through(proxy, &route.origin).await
                } else {
                    self.to_proxy(proxy).await
                }
            };
            match timeout(limits::TIMEOUT, proxied).await.unwrap_or_else(|it| Err(it.into())) {
                Err(_) if !route.addresses.is_empty() => {}
                stream => {
                    return Ok((stream.context(ProxyError(proxy.origin.clone()))?, !is_tunnel));
                }
            }
        }
        Ok((direct(route).await?, false))
    }

    pub(crate) async fn tunnel(&self, route: &Route) -> anyhow::Result<Stream> {
        Ok(self.reach(route, true).await?.0)
    }

    pub(crate) async fn secure(
        &self,
        route: &Route,
        offered: Vec<Vec<u8>>,
    ) -> anyhow::Result<(Stream, Option<Vec<u8>>)> {
        self.handshake(&route.origin, self.tunnel(route).await?, offered).await
    }
}
