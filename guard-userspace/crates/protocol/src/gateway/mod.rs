//! What an agent's gateway asks of the broker. It speaks TLS and HTTP, and the broker decides.

mod equipment;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use guard_policy::Origin;
use serde::{Deserialize, Serialize};

pub use self::equipment::*;
use crate::call::calls;

/// On these ports a client must say which host it wants.
pub const WEB_PORTS: [u16; 4] = [80, 443, 8080, 8443];

/// The resolver's answer for a name that only a proxy can look up. It lies in 198.18.0.0/15, which no network routes.
pub fn placeholder_address(name: &str) -> Ipv4Addr {
    let [a, b, c, ..] = guard_policy::digest(&name);
    Ipv4Addr::new(198, 18 | a & 1, b, c.clamp(1, 254))
}

pub fn is_placeholder(address: IpAddr, name: &str) -> bool {
    matches!(address, IpAddr::V4(it) if it.octets()[0] == 198 && it == placeholder_address(name))
}

calls! {
    GatewayRequest:
    /// Whose socket this is, if the kernel has sent it to this gateway.
    Identify { cookie: u64 } -> Option<Client>;
    /// Where a connection goes, or why it doesn't.
    Open { client: Client, greeting: Greeting } -> Result<Passage, String>;
    JudgeRequest { client: Client, request: Attempt } -> Judgement;
    /// `None` if the request is still pending after a while.
    AwaitAnswer { id: String } -> Option<Result<(), String>>;
    /// Tells of what the gateway refused by itself. Gives the text for the client.
    Refuse { client: Client, request: Option<String>, reason: String } -> String;
    /// The certificates that the person trusts, unless they are the machine's.
    GetRoots {} -> Option<PathBuf>;
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Client {
    pub scope: u32,
    pub pid: u32,
    pub is_own: bool,
    /// What it connected to.
    pub server: SocketAddr,
}

/// How a client begins.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Greeting {
    /// It waits for the server, or is slow.
    Silence,
    /// Neither TLS nor HTTP.
    Other,
    /// It takes the server for a proxy.
    ToProxy,
    Host(String),
    ServerName(String),
    NoServerName {
        offers_http: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Passage {
    pub route: Route,
    pub mode: Mode,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    pub origin: Origin,
    /// It is tried first.
    pub proxy: Option<Proxy>,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Mode {
    Pass,
    /// Once the server has spoken first, which no web server does.
    PassIfGreeted,
    /// Each request is judged. With TLS there is an `authority`.
    Inspect {
        authority: Option<Authority>,
        placeholders: Vec<String>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attempt {
    /// As events spell it.
    pub request: String,
    /// If it is a push, or prepares one, these are judged in its place. The same goes for mutations.
    pub pushes: Vec<String>,
    pub mutations: Vec<String>,
    /// Those that its headers have.
    pub placeholders: Vec<String>,
    pub has_other_credential: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Judgement {
    Allow(Credentials),
    Refuse(String),
    /// Ask again after a yes to this request. `refusal` is for when nobody answers in `time`.
    Wait {
        id: String,
        time: Duration,
        refusal: String,
    },
}

/// What becomes of an allowed request's headers.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Credentials {
    /// Each placeholder and its secret. Without one, the header is left out.
    pub swaps: Vec<(String, Option<Hidden>)>,
    /// For a request that has no such header.
    pub authorization: Option<Hidden>,
    /// A cookie is a credential too, but clients send theirs unasked.
    pub drops_cookies: bool,
}
