//! What a request does, in the policy's terms. One that a server might read otherwise is refused.

use guard_policy::{HttpRequest, Origin, Push};
use guard_protocol::gateway::Attempt;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, HOST, TRANSFER_ENCODING};
use http::{Method, StatusCode, request};
use tokio::time::timeout;

use crate::body::Body;
use crate::git::{self, Commands};
use crate::refusal::Fault;
use crate::{graphql, limits, secrets};

/// Some servers take the method or the path from these.
const OVERRIDES: [&str; 6] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
];

/// The one host that a request names. Its port is the connection's, whatever it says.
pub fn host(head: &request::Parts) -> Result<String, Fault> {
    let named = head.headers.get_all(HOST).iter().map(|it| it.to_str().unwrap_or_default());
    let mut named = named.chain(head.uri.authority().map(|it| it.as_str()));
    let first = named.next().ok_or(Fault::bad("the request names no host"))?;
    if named.any(|it| it != first) || head.headers.get_all(HOST).iter().count() > 1 {
        return Err(Fault::bad("the request names more than one host"));
    }
    let codings = Vec::from_iter(head.headers.get_all(TRANSFER_ENCODING));
    if codings.len() > 1 || codings.iter().any(|it| !it.as_bytes().eq_ignore_ascii_case(b"chunked"))
    {
        return Err(Fault::bad("servers differ on where a body ends that isn't plainly chunked"));
    }
    match Origin::of_url(&format!("http://{first}")) {
        _ if head.method == Method::CONNECT => {
            Err(Fault::bad("CONNECT would lead to another host"))
        }
        Ok((origin, "")) => Ok(origin.host),
        _ => Err(Fault::bad("the request's host is malformed")),
    }
}

/// Reads until `enough` gives something, which it is told whether the body has ended.
async fn read_until<T>(
    body: &mut Body,
    enough: impl Fn(&[u8], bool) -> Result<Option<T>, &'static str>,
) -> Result<Option<T>, Fault> {
    let read = async {
        let (mut is_open, mut tried) = (true, 0);
        while is_open && body.start.len() <= limits::PREFIX_BYTES {
            is_open =
                body.read().await.map_err(|_| Fault::bad("the request's body is cut short"))?;
            // A long start is parsed again only once it has grown by a part.
            if !is_open || body.start.len() >= tried + tried / 8 {
                tried = body.start.len();
                if let Some(found) = enough(&body.start, !is_open).map_err(Fault::bad)? {
                    return Ok(Some(found));
                }
            }
        }
        Ok(None)
    };
    let late = || Fault(StatusCode::REQUEST_TIMEOUT, "the request's body comes too slowly".into());
    timeout(limits::TIMEOUT, read).await.map_err(|_| late())?
}

/// Also gives a push's commands. It reads as much of the body as it must.
pub async fn attempt(
    origin: &Origin,
    head: &request::Parts,
    body: &mut Body,
    placeholders: &[String],
) -> Result<(Attempt, Commands), Fault> {
    let (path, query) = (head.uri.path(), head.uri.query());
    if path.len() + head.method.as_str().len() > limits::PATH_BYTES {
        return Err(Fault(
            StatusCode::URI_TOO_LONG,
            format!("a path has at most {} bytes", limits::PATH_BYTES),
        ));
    }
    let decoded =
        percent_encoding::percent_decode_str(query.unwrap_or_default()).decode_utf8_lossy();
    let is_override =
        |name: &http::HeaderName| OVERRIDES.contains(&&*name.as_str().replace('_', "-"));
    if head.headers.keys().any(is_override)
        || decoded.split(['&', ';']).any(|it| it.starts_with("_method="))
    {
        return Err(Fault::bad("the request tells the server to take it for another"));
    }
    let unclear = |error: guard_policy::Error| Fault::bad(error.message());
    let mut request =
        HttpRequest::parse(&format!("{} {origin}{path}", head.method)).map_err(unclear)?;
    if request.path != path || request.method == "*" {
        return Err(Fault::bad("the request's method or path is malformed"));
    }
    let (placeholders, has_other_credential) = secrets::find(head, placeholders);
    let mut attempt = Attempt { placeholders, has_other_credential, ..Attempt::default() };
    let (mut commands, is_plain) =
        (Commands::default(), !head.headers.contains_key(CONTENT_ENCODING));
    if let Some(push) = request.push(query).transpose().map_err(unclear)? {
        if request.ends_in(&["git-receive-pack"]) {
            let found =
                read_until(body, |bytes, _| git::commands(bytes)).await?.filter(|_| is_plain);
            commands = found.ok_or(Fault::bad(
                "the push's list of refs is too long, cut short or compressed",
            ))?;
        }
        let each =
            commands.refs.iter().map(|name| Push { reference: Some(name.clone()), ..push.clone() });
        attempt.pushes = each
            .chain(commands.refs.is_empty().then(|| push.clone()))
            .map(|it| it.to_string())
            .collect();
    } else if request.ends_in(&["graphql"]) && matches!(&*request.method, "POST" | "QUERY") {
        let types = Vec::from_iter(
            head.headers.get_all(CONTENT_TYPE).iter().map(|it| it.as_bytes().to_ascii_lowercase()),
        );
        let is_json = |it: &[u8]| {
            [&b"application/json"[..], b"application/json; charset=utf-8"].contains(&it)
        };
        let mut found = None;
        if is_plain && query.is_none() && matches!(&types[..], [it] if is_json(it)) {
            found = read_until(body, |bytes, is_all| Ok(is_all.then(|| graphql::mutations(bytes))))
                .await?
                .flatten();
        }
        request.method =
            if found.as_ref().is_some_and(Vec::is_empty) { "QUERY" } else { "POST" }.into();
        attempt.mutations = found.unwrap_or_default();
    }
    Ok((Attempt { request: request.to_string(), ..attempt }, commands))
}
