//! What the unprivileged services may ask of the controller. It checks each request as if an agent
//! had made it, and answers a service only those of its own kind.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::approvals::{Answer, Listing, Outcome, Telegram};
use crate::call::calls;
use crate::events::{Denials, Query};
use crate::gateway::GatewayRequest;
use crate::journal::RunSummary;
use crate::otlp::OtlpRequest;
use crate::requests::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Service {
    Metrics,
    Otlp,
    Page,
    Resolver,
    Telegram,
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::Metrics => "metrics",
            Self::Otlp => "otlp",
            Self::Page => "page",
            Self::Resolver => "resolver",
            Self::Telegram => "telegram",
        }
    }
}

/// From any service.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Common(CommonRequest),
    Gateway(GatewayRequest),
    Metrics(MetricsRequest),
    Otlp(OtlpRequest),
    Page(PageRequest),
    Resolver(ResolverRequest),
    Telegram(TelegramRequest),
}

macro_rules! kinds {
    ($($kind:ident($request:ty)),*) => {$(
        impl From<$request> for Request {
            fn from(request: $request) -> Self {
                Self::$kind(request)
            }
        }
    )*};
}
kinds!(
    Common(CommonRequest),
    Gateway(GatewayRequest),
    Metrics(MetricsRequest),
    Otlp(OtlpRequest),
    Page(PageRequest),
    Resolver(ResolverRequest),
    Telegram(TelegramRequest)
);

calls! {
    CommonRequest:
    /// It has started, or why it can't.
    Started { fault: Option<String> } -> ();
}

calls! {
    MetricsRequest:
    GetFigures {} -> Figures;
    /// A line for each thing that is wrong.
    GetFaults {} -> Vec<String>;
}

calls! {
    /// Each gives `None` unless its ticket or token is valid. `seen` is the `clock` of the state on
    /// which a person clicked: a click that was held up on its way does nothing.
    PageRequest:
    /// Gives a token.
    Redeem { ticket: String } -> Option<String>;
    GetState { token: String } -> Option<PageState>;
    Click { token: String, id: String, answer: Answer, seen: Option<u64> } -> Option<Outcome>;
    /// Approves the pattern that a request offers.
    TakeOffer { token: String, id: String, seen: u64 } -> Option<Outcome>;
    GetDenials { token: String, query: Query } -> Option<Denials>;
    /// Newest first.
    GetRuns { token: String } -> Option<Vec<RunSummary>>;
    /// Does what the `allow` command of a denial's row would.
    AllowRow { token: String, id: String, seen: u64 } -> Option<Outcome>;
}

/// All that the page shows, but for denials and runs.
#[derive(Serialize, Deserialize)]
pub struct PageState {
    pub status: Status,
    pub listing: Listing,
    pub clock: u64,
    pub uid: u32,
}

calls! {
    TelegramRequest:
    GetBot {} -> Bot;
    /// Everybody's, without secrets. With `after`, it first waits a while for another revision.
    GetListing { after: Option<u64> } -> Listing;
    /// By a Telegram user, who must be among those configured.
    Tap { user: i64, id: String, answer: Answer } -> Outcome;
    /// What keeps messages from being sent, or taps from being received, if anything does.
    Fault { sending: bool, cause: Option<String> } -> ();
}

/// Not `Debug`, because of the token.
#[derive(Serialize, Deserialize)]
pub struct Bot {
    pub config: Telegram,
    pub token: String,
}

calls! {
    /// `scope` is a serial, from an [`Assignment`].
    ResolverRequest:
    /// The pid whose socket, with this cookie, the kernel redirected to the scope's port.
    GetCaller { scope: u32, cookie: u64 } -> Option<u32>;
    /// Whether the look-up may go on. The broker reports it if need be.
    Judge { scope: u32, pid: u32, name: String, kind: u16, setup: ClientSetup } -> Lookup;
    /// A query for something that is no host name, which is always refused.
    Malformed { scope: u32, pid: u32, text: String } -> ();
    /// Applies the rules for `name` to its addresses, each with its TTL.
    Admit { scope: u32, name: String, aliases: Vec<String>, addresses: Vec<(IpAddr, u32)> } -> ();
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lookup {
    #[default]
    Refused,
    Allowed,
    /// The gateway reaches it through a proxy, so it need not resolve here.
    Proxied,
}

/// What resolv.conf makes a client do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientSetup {
    /// The name server that it asks first.
    pub server: SocketAddr,
    pub search: Vec<String>,
    pub ndots: usize,
}

/// A datagram from the broker to the resolver, or to a gateway.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Assignment {
    /// It carries the scope's sockets: for each loopback address, one for UDP and then one for TCP.
    /// A gateway gets only those for TCP.
    Serve {
        scope: u32,
        agent: u32,
    },
    Stop {
        scope: u32,
    },
}

/// Everything that a scrape reports, at one moment.
#[derive(Default, Serialize, Deserialize)]
pub struct Figures {
    /// By agent and policy, the counters of a `Tally`.
    pub denials: Vec<((String, String), Vec<u64>)>,
    pub events_lost: u64,
    /// By agent, policy, operation and role.
    pub recorded: Vec<([String; 4], u64)>,
    pub records_lost: u64,
    pub log_errors: u64,
    pub agents: usize,
    /// Of those, how many have each mode.
    pub modes: BTreeMap<String, i64>,
    pub frozen_agents: usize,
    pub enforcing: bool,
    pub reloads: u64,
    pub failed_reloads: u64,
    pub tables_compiled: u64,
    pub approvals_pending: usize,
    /// Hashes by name.
    pub policies: BTreeMap<String, String>,
    pub unguarded: Vec<(String, u64)>,
    /// For each service that is wanted: whether it is up, and how often it has been restarted.
    pub services: Vec<(Service, bool, u64)>,
    /// The uid and the share, for each that refused something lately.
    pub exhausted_shares: Vec<(u32, String)>,
}
