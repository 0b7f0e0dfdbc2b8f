//! A web server that speaks HTTP/1.1 and HTTP/2, with and without TLS, under any of its names.

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

pub type Seen = Request<Bytes>;
pub type Reply = Response<BoxBody<Bytes, Infallible>>;
type Handler = dyn Fn(&Seen) -> Reply + Send + Sync;

pub fn reply(status: u16, body: impl Into<Bytes>) -> Reply {
    Response::builder().status(status).body(Full::new(body.into()).boxed()).unwrap()
}

pub fn header<'a>(request: &'a Seen, name: &str) -> &'a str {
    request.headers().get(name).map_or("", |it| it.to_str().unwrap())
}

pub fn host(request: &Seen) -> &str {
    request.uri().host().unwrap_or(header(request, "host").split(':').next().unwrap())
}

fn pem(label: &str, der: &[u8]) -> String {
    let text = BASE64_STANDARD.encode(der);
    let lines = Vec::from_iter(text.as_bytes().chunks(64).map(String::from_utf8_lossy));
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}

pub struct WebServer {
    /// Its CA's certificate, in PEM.
    pub authority: String,
    /// Each request so far.
    pub seen: Arc<Mutex<Vec<Seen>>>,
}

#[derive(Clone)]
struct Service {
    tls: tokio_rustls::TlsAcceptor,
    handler: Arc<Handler>,
    seen: Arc<Mutex<Vec<Seen>>>,
}

impl Service {
    async fn answer(self, request: Request<Incoming>) -> anyhow::Result<Reply> {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, body.collect().await?.to_bytes());
        let mut reply = (self.handler)(&request);
        if request.method() == "HEAD" {
            let length = std::mem::take(reply.body_mut()).size_hint().lower();
            reply.headers_mut().entry("content-length").or_insert(length.into());
        }
        self.seen.lock().unwrap().push(request);
        Ok(reply)
    }

    async fn speak(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let service = hyper::service::service_fn(|it| self.clone().answer(it));
        let _ = auto::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(stream), service)
            .await;
    }

    async fn serve(self, stream: TcpStream) -> std::io::Result<()> {
        let mut first = [0];
        stream.set_nodelay(true).and(stream.peek(&mut first).await)?;
        match first {
            [22] => self.speak(self.tls.accept(stream).await?).await,
            _ => self.speak(stream).await,
        }
        Ok(())
    }
}

impl WebServer {
    /// It lasts as long as this process.
    pub fn start(
        address: &str,
        names: &[&str],
        ports: &[u16],
        handler: impl Fn(&Seen) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let mut params = CertificateParams::default();
        (params.is_ca, params.key_usages) =
            (IsCa::Ca(BasicConstraints::Unconstrained), vec![KeyUsagePurpose::KeyCertSign]);
        params.distinguished_name.push(DnType::CommonName, "the tests' CA");
        let issuer = CertifiedIssuer::self_signed(
            params,
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap(),
        )
        .unwrap();
        let mut params =
            CertificateParams::new(Vec::from_iter(names.iter().map(|it| it.to_string()))).unwrap();
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let own = params.signed_by(&key, &issuer).unwrap();

        #[expect(deprecated, reason = "it is the provider that the workspace has")]
        let mut provider = rustls::crypto::ring::default_provider();
        // rustls would insist on this slow one, which the usual servers don't.
        provider.kx_groups.retain(|it| it.name() != rustls::NamedGroup::secp384r1);
        let builder = rustls::ServerConfig::builder_with_provider(provider.into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = builder
            .with_single_cert(vec![own.into()], key.serialize_der().try_into().unwrap())
            .unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let service = Service {
            tls: Arc::new(config).into(),
            handler: Arc::new(handler),
            seen: Arc::default(),
        };
        let seen = service.seen.clone();
        for &port in ports {
            let (listener, service) =
                (TcpListener::bind((address, port)).unwrap(), service.clone());
            listener.set_nonblocking(true).unwrap();
            let serve = async move {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(service.clone().serve(stream));
                }
            };
            std::thread::spawn(|| {
                tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build()
                    .unwrap()
                    .block_on(serve)
            });
        }
        Self { authority: pem("CERTIFICATE", issuer.der()), seen }
    }
}
