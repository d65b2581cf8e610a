//! What every request passes first: its host, its origin and its key.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::queue::Shared;
use crate::refusal::Refusal;

const PUBLIC: [&str; 3] = ["/", "/health", "/v1/health"];

/// The names by which a container reaches its host in Docker Desktop, Podman and Lima. No page elsewhere can bear
/// one, since public DNS has no `.internal`.
const CONTAINER_HOSTS: [&str; 5] = [
    "host.docker.internal",
    "gateway.docker.internal",
    "host.containers.internal",
    "gateway.containers.internal",
    "host.lima.internal",
];

fn text(request: &Request, name: impl header::AsHeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// A page elsewhere can point its own name at this machine, but its requests still bear that name.
fn is_local(host: &str) -> bool {
    let Ok(host) = host.parse::<Authority>() else { return false };
    let name = host.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost")
        || CONTAINER_HOSTS.iter().any(|known| name.eq_ignore_ascii_case(known))
        || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Digests are compared, so that the time tells nothing of the key's length either.
fn bears(request: &Request, key: &str) -> bool {
    let bearer = text(request, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let given = bearer
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, key)| key)
        .or(text(request, "x-api-key"));
    given.is_some_and(|given| Sha256::digest(given.trim()).ct_eq(&Sha256::digest(key)).into())
}

pub(crate) async fn guard(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let (host, settings) = (text(&request, header::HOST), &shared.settings);
    if shared.is_loopback && !host.is_none_or(is_local) {
        return Refusal::new(StatusCode::FORBIDDEN, "the Host header is foreign; use localhost, or serve with --host")
            .into_response();
    }
    let foreign = text(&request, header::ORIGIN)
        .filter(|origin| origin.split_once("://").is_none_or(|(_, own)| Some(own) != host));
    if foreign.is_some_and(|origin| !settings.origins.iter().any(|allowed| allowed == "*" || allowed == origin)) {
        return Refusal::new(StatusCode::FORBIDDEN, "this Origin is not allowed; name it with --cors-origin")
            .into_response();
    }
    let origin = foreign.and(request.headers().get(header::ORIGIN)).cloned();

    let mut response = if request.method() == Method::OPTIONS && origin.is_some() {
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let methods = [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")];
        (StatusCode::NO_CONTENT, methods, asked.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]), ())
            .into_response()
    } else if shared.is_stopping() {
        Refusal::stopping().into_response()
    } else if PUBLIC.contains(&request.uri().path())
        || settings.api_keys.is_empty()
        || settings.api_keys.iter().any(|key| bears(&request, key))
    {
        next.run(request).await
    } else {
        Refusal::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong; send `Authorization: Bearer KEY`")
            .into_response()
    };
    if let Some(origin) = origin {
        response.headers_mut().extend([
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
            (header::VARY, HeaderValue::from_static("Origin")),
        ]);
    }
    response
}
