//! Every limit of host name rules. docs/network.md lists them.

use std::time::Duration;

/// How long an address stays admitted after its TTL has run out.
pub const GRACE: Duration = Duration::from_secs(300);
/// A longer TTL, in seconds, is cut to this, in the answer too.
pub const MAX_TTL: u32 = 3600;
/// How long the addresses of a name that was approved with `--once` stay open.
pub const ONCE_WINDOW: Duration = Duration::from_secs(60);

/// Pairs of a name and an address, for an agent with its subagents. The oldest makes way.
pub const CLAIMS_PER_AGENT: usize = 1024;
/// Such pairs from /etc/hosts that the rules of one scope match.
pub const LISTED_PER_SCOPE: usize = 1024;
/// Records of the asked type in one answer. The rest are left out.
pub const RECORDS_PER_ANSWER: usize = 32;
/// CNAME records in one answer. A longer chain fails.
pub const MAX_ALIASES: usize = 12;

/// Queries of one agent that are being answered. The others wait their turn.
pub const QUERIES_PER_AGENT: usize = 64;
/// DNS connections over TCP of one agent. The others wait their turn.
pub const CONNECTIONS_PER_AGENT: usize = 16;
/// How long such a connection may be silent, or take to read an answer.
pub const CONNECTION_IDLE: Duration = Duration::from_secs(10);

/// How soon a change to /etc/hosts reaches a running agent.
pub const UPKEEP: Duration = Duration::from_secs(2);
/// How long the queries of one process for one name count as one look-up.
pub const SEARCH_TIME: Duration = Duration::from_secs(10);
/// Look-ups that are remembered for that purpose, in one scope.
pub const SEARCHES_PER_SCOPE: usize = 64;
