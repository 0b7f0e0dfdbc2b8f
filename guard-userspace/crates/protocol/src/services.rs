//! What the unprivileged services may ask of the controller. It checks each request as if an agent
//! had made it, and answers a service only those of its own kind.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::approvals::{Answer, Telegram};
use crate::events::Query;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Service {
    Metrics,
    Page,
    Resolver,
    Telegram,
}

impl Service {
    pub const ALL: [Self; 4] = [Self::Metrics, Self::Page, Self::Resolver, Self::Telegram];

    pub fn name(self) -> &'static str {
        match self {
            Self::Metrics => "metrics",
            Self::Page => "page",
            Self::Resolver => "resolver",
            Self::Telegram => "telegram",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// From any service: it has started, or why it can't.
    Started(Result<(), String>),
    Metrics(MetricsRequest),
    Page(PageRequest),
    Resolver(ResolverRequest),
    Telegram(TelegramRequest),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MetricsRequest {
    /// Gives [`Figures`].
    Figures,
    /// Gives a line for each thing that is wrong.
    Faults,
}

/// Each gives `None` unless its ticket or token is valid. `seen` is the `clock` of the state on
/// which a person clicked: a click that was held up on its way does nothing.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PageRequest {
    /// Gives a token.
    Redeem { ticket: String },
    /// Gives all that the page shows.
    State { token: String },
    /// Gives an [`Outcome`](crate::approvals::Outcome).
    Answer { token: String, id: String, answer: Answer, seen: Option<u64> },
    /// Approves the pattern that a request offers. Gives an outcome.
    AllowPattern { token: String, id: String, seen: u64 },
    /// Gives [`Denials`](crate::events::Denials).
    Denials { token: String, query: Query },
    /// Gives the [`RunSummary`](crate::journal::RunSummary) of each recent run, newest first.
    Runs { token: String },
    /// Does what the `allow` command of a denial's row would. Gives an outcome.
    Allow { token: String, id: String, seen: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TelegramRequest {
    /// Gives a [`Bot`].
    Bot,
    /// Gives everybody's [`Listing`](crate::approvals::Listing), without secrets. With `after`, it
    /// first waits a while for a revision other than that.
    List { after: Option<u64> },
    /// A tap by a Telegram user, who must be among those configured.
    Answer { user: i64, id: String, answer: Answer },
    /// What keeps messages from being sent, or taps from being received, if anything does.
    Fault { sending: bool, cause: Option<String> },
}

/// Not `Debug`, because of the token.
#[derive(Serialize, Deserialize)]
pub struct Bot {
    pub config: Telegram,
    pub token: String,
}

/// `scope` is a serial, from an [`Assignment`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ResolverRequest {
    /// Gives the pid whose socket, with this cookie, the kernel redirected to the scope's port.
    Caller { scope: u32, cookie: u64 },
    /// Gives whether the look-up may go on. The controller reports it if need be.
    Judge { scope: u32, pid: u32, name: String, kind: u16, setup: ClientSetup },
    /// A query for something that is no host name, which is always refused.
    Malformed { scope: u32, pid: u32, text: String },
    /// Applies the rules for `name` to its addresses, each with its TTL.
    Admit { scope: u32, name: String, aliases: Vec<String>, addresses: Vec<(IpAddr, u32)> },
}

/// What resolv.conf makes a client do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientSetup {
    /// The name server that it asks first.
    pub server: SocketAddr,
    pub search: Vec<String>,
    pub ndots: usize,
}

/// A datagram from the controller to the resolver.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Assignment {
    /// It carries the scope's sockets: for each loopback address, one for UDP and then one for TCP.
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
