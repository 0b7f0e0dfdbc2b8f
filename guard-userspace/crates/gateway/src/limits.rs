//! docs/gateway.md states these.

use std::time::Duration;

/// Of one agent at one time. More wait.
pub const CONNECTIONS: usize = 1024;
/// Of one HTTP/2 connection.
pub const STREAMS: u32 = 128;
/// A TLS ClientHello, or a request's line and headers.
pub const HEAD_BYTES: usize = 64 << 10;
pub const PATH_BYTES: usize = 8 << 10;
/// What is read of a body before it is judged: a push's refs, or a GraphQL document.
pub const PREFIX_BYTES: usize = 1 << 20;
pub const REF_BYTES: usize = 512;
pub const MUTATIONS: usize = 16;

/// For a handshake, a head or the start of a body, and for reaching a server.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// After this, a client that has said nothing may be waiting for its server.
pub const SILENCE: Duration = Duration::from_millis(50);
/// For the rest of what may be an HTTP request's first line, and for a web port's server to speak first.
pub const PARTIAL_LINE: Duration = Duration::from_secs(1);
pub const SERVER_GREETING: Duration = Duration::from_secs(5);
/// Before a host's next address is tried too.
pub const NEXT_ADDRESS: Duration = Duration::from_millis(250);
