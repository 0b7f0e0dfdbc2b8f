//! The approval page, on loopback.
//!
//! The floor keeps guarded processes from this port. The checks here keep out the other users of
//! the machine (a token) and the other sites in the person's browser (Host and Origin).

mod keys;
mod listener;

use std::io;
use std::net::{IpAddr, SocketAddr};

use axum::extract::{DefaultBodyLimit, FromRequestParts, Request, State};
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{Method, StatusCode, request::Parts, uri::Authority};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

pub(super) use self::keys::Keys;
use super::answer::Person;
use super::{Approvals, Views};
use guard_policy::text::printable;
use guard_protocol::approvals::{Answer, Outcome};

const SHOWN_DENIALS: usize = 50;

const HEADERS: [(HeaderName, &str); 5] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
    // The listener limits a connection's life, which must not end in mid-request.
    (header::CONNECTION, "close"),
];

#[derive(Clone)]
struct Site {
    approvals: Approvals,
    views: Views,
}

type Refusal = (StatusCode, String);

pub(super) fn start(approvals: &Approvals, address: SocketAddr, views: Views) -> io::Result<()> {
    let listener = listener::Bounded::bind(address)?;
    approvals.0.keys.serve_at(axum::serve::Listener::local_addr(&listener)?);
    let file = |kind: &'static str, body: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, format!("text/{kind}; charset=utf-8"))], body))
    };
    let router = Router::new()
        .route("/", file("html", include_str!("page/index.html")))
        .route("/page.js", file("javascript", include_str!("page/page.js")))
        .route("/page.css", file("css", include_str!("page/page.css")))
        .route("/api/session", post(session))
        .route("/api/state", get(state))
        .route("/api/answer", post(answer))
        .layer(DefaultBodyLimit::max(1024))
        .layer(middleware::from_fn(same_origin_only))
        .with_state(Site { approvals: approvals.clone(), views });
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(())
}

async fn same_origin_only(request: Request, next: Next) -> Response {
    let mut response = if is_same_origin(request.method(), request.headers()) {
        next.run(request).await
    } else {
        (StatusCode::FORBIDDEN, "wrong Host or Origin").into_response()
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn is_same_origin(method: &Method, headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(header::HOST).and_then(|host| host.to_str().ok()) else {
        return false;
    };
    // Any other name may be a site that made its DNS point here. The port is free, for `ssh -L`.
    let local = host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    });
    local
        && match headers.get(header::ORIGIN) {
            Some(origin) => *origin == format!("http://{host}"),
            None => method == Method::GET,
        }
}

fn bearer(headers: &HeaderMap) -> &str {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    value.and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default()
}

fn unauthorized() -> Refusal {
    (StatusCode::UNAUTHORIZED, "run `agent-guard approvals web` for a new link".into())
}

/// The uid whose token came with the request. Not a cookie, which every port of the host gets.
struct User(u32);

impl FromRequestParts<Site> for User {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, site: &Site) -> Result<Self, Refusal> {
        site.approvals.0.keys.user(bearer(&parts.headers)).map(Self).ok_or_else(unauthorized)
    }
}

async fn session(State(site): State<Site>, headers: HeaderMap) -> Result<Json<Value>, Refusal> {
    let token = site.approvals.0.keys.redeem(bearer(&headers)).ok_or_else(unauthorized)?;
    Ok(Json(json!({ "token": token })))
}

async fn state(State(site): State<Site>, User(uid): User) -> Result<Json<Value>, Refusal> {
    let views = site.views.clone();
    let look = tokio::task::spawn_blocking(move || {
        let denials = (views.denials)(uid);
        let newest = denials.iter().rev().take(SHOWN_DENIALS).map(|event| {
            json!({
                "time": event.time, "verdict": event.verdict, "op": event.op,
                "target": event.target, "actor": event.actor(), "cause": event.cause(),
                "count": event.count,
            })
        });
        let mut state =
            json!({ "status": (views.status)(uid), "denials": Value::from_iter(newest) });
        make_printable(&mut state);
        state
    });
    let failed =
        |error: tokio::task::JoinError| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string());
    let mut state = look.await.map_err(failed)?;
    state["listing"] = json!(site.approvals.list(uid, true));
    Ok(Json(state))
}

fn make_printable(value: &mut Value) {
    match value {
        Value::String(text) => *text = printable(text),
        Value::Array(items) => items.iter_mut().for_each(make_printable),
        Value::Object(fields) => fields.values_mut().for_each(make_printable),
        _ => {}
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Click {
    id: String,
    answer: Answer,
}

async fn answer(
    State(site): State<Site>,
    User(uid): User,
    Json(click): Json<Click>,
) -> Result<Json<Outcome>, Refusal> {
    let person = Person { uid, name: format!("web:{uid}") };
    let outcome = site.approvals.answer(person, &click.id, click.answer).await;
    outcome.map(Json).map_err(|error| (StatusCode::CONFLICT, format!("{error:#}")))
}
