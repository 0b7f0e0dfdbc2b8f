//! The answers that the gateway gives by itself.

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;

use crate::body::Body;
use crate::git::Commands;
use crate::limits;

/// Why a request can't be judged.
#[derive(Debug)]
pub struct Fault(pub StatusCode, pub String);

impl Fault {
    pub fn bad(why: &str) -> Self {
        Self(StatusCode::BAD_REQUEST, why.into())
    }
}

fn response(status: StatusCode, kind: &'static str, content: Vec<u8>) -> Response<Body> {
    let mut response = Response::new(Body::of(content));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

/// An answer that says `why`, in the form in which this client will show it.
pub fn answer(
    head: &http::request::Parts,
    status: StatusCode,
    why: &str,
    push: &Commands,
) -> Response<Body> {
    let why = format!("agent-guard: {why}");
    let names = |header, word: &str| {
        head.headers.get(header).is_some_and(|it| it.to_str().is_ok_and(|it| it.contains(word)))
    };
    if let Some(report) = push.rejection(&why) {
        return response(StatusCode::OK, "application/x-git-receive-pack-result", report);
    }
    if names(http::header::ACCEPT, "json") {
        // GitHub's clients and git-lfs show the first, and npm the second.
        let json = serde_json::json!({ "message": why, "error": why });
        return response(status, "application/json", format!("{json}\n").into());
    }
    let mut response = response(status, "text/plain; charset=utf-8", format!("{why}\n").into());
    response.headers_mut().insert("x-content-type-options", HeaderValue::from_static("nosniff"));
    response
}

/// A client that is cut off while it sends may never read the answer.
pub fn discard(mut body: Body) {
    tokio::spawn(tokio::time::timeout(limits::TIMEOUT, async move {
        while let Some(Ok(_)) = body.frame().await {}
    }));
}
