//! The ask tier and the resolver as library types, each with its services inside the caller's own
//! process. The daemon doesn't use these: it runs its services as processes without privileges.

pub mod approvals;
pub mod dns;

use guard_protocol::rpc::{self, Channel};
use guard_protocol::services::Request;
use serde_json::Value;

/// Runs a service against `answer`, until it fails.
async fn run<A, S>(answer: impl Fn(Request) -> A, service: impl FnOnce(Channel) -> S)
where
    A: Future<Output = anyhow::Result<Value>> + Send + 'static,
    S: Future<Output = anyhow::Result<()>>,
{
    let joined = async {
        let (ours, theirs) = tokio::net::UnixStream::pair()?;
        let (channel, answers) = Channel::open(theirs);
        tokio::select! {
            result = rpc::serve(ours, answer) => result,
            result = service(channel) => result,
            () = answers => Ok(()),
        }
    };
    if let Err(error) = joined.await {
        tracing::error!("{error:#}");
    }
}
