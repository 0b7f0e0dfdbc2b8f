//! What a client's first bytes say about the host that it wants.

use guard_policy::url_host;
use guard_protocol::gateway::Greeting;
use rustls::server::Acceptor;

const TLS_HANDSHAKE: u8 = 22;
pub const HTTP_1: &[u8] = b"http/1.1";
pub const HTTP_2: &[u8] = b"h2";

#[derive(Debug, PartialEq, Eq)]
pub enum Start {
    /// More must come, for a ClientHello or for what may be a request's first line.
    Partial {
        is_tls: bool,
    },
    /// Each request names its host.
    Http,
    /// With the versions of HTTP that it offers under TLS.
    Greeting(Greeting, Vec<Vec<u8>>),
    Malformed,
}

fn of_tls(mut bytes: &[u8]) -> Start {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        let accepted = match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
            Ok(Ok(None)) => continue,
            Ok(Ok(Some(accepted))) => accepted,
            _ => return Start::Malformed,
        };
        let hello = accepted.client_hello();
        let offered = hello.alpn().into_iter().flatten().filter(|it| [HTTP_1, HTTP_2].contains(it));
        let offered = Vec::from_iter(offered.take(2).map(Vec::from));
        let greeting = match hello.server_name().map(url_host) {
            Some(Some(name)) => Greeting::ServerName(name),
            Some(None) => return Start::Malformed,
            None => Greeting::NoServerName { offers_http: !offered.is_empty() },
        };
        return Start::Greeting(greeting, offered);
    }
    Start::Partial { is_tls: true }
}

pub fn classify(bytes: &[u8]) -> Start {
    if matches!(bytes, [TLS_HANDSHAKE] | [TLS_HANDSHAKE, 3, ..]) {
        return of_tls(bytes);
    }
    // With no room for headers, it reads the first line alone.
    let mut request = httparse::Request::new(&mut []);
    let parsed = request.parse(bytes);
    match (request.method, request.path, request.version) {
        (Some("PRI"), Some("*"), _) => Start::Http,
        (_, Some(path), Some(_)) if path.starts_with(['/', '*']) => Start::Http,
        (_, _, Some(_)) => Start::Greeting(Greeting::ToProxy, Vec::new()),
        _ if parsed.is_ok() => Start::Partial { is_tls: false },
        _ => Start::Greeting(Greeting::Other, Vec::new()),
    }
}
