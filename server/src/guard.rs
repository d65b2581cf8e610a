//! What every request passes first: the checks of its host, its origin and its key, in that order.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tower::{Layer, ServiceExt};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::queue::Shared;
use crate::refusal::Refusal;

/// The paths that need no key.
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

/// A header's value, if the request has that header. One that is not text counts as empty.
fn header_text(request: &Request, name: impl header::AsHeaderName) -> Option<&str> {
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

/// Whether a request with this `Origin` and this `Host` comes from the server's own page.
fn is_same_origin(origin: &str, host: Option<&str>) -> bool {
    origin.split_once("://").is_some_and(|(_scheme, authority)| Some(authority) == host)
}

/// The key in OpenAI's header.
fn bearer_key(request: &Request) -> Option<&str> {
    let (scheme, key) = header_text(request, header::AUTHORIZATION)?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(key)
}

/// Whether OpenAI's header or Anthropic's has the key. Anthropic's clients send both if both are set.
///
/// Compares in constant time. It compares digests, so that the time tells nothing of the key's length either.
fn bears(request: &Request, key: &str) -> bool {
    let mut given_keys = [bearer_key(request), header_text(request, "x-api-key")].into_iter().flatten();
    given_keys.any(|given| Sha256::digest(given.trim()).ct_eq(&Sha256::digest(key)).into())
}

/// On loopback, refuses a request that was meant for another host.
pub(crate) async fn check_host(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let is_foreign = header_text(&request, header::HOST).is_some_and(|host| !is_local(host));
    if shared.is_loopback && is_foreign {
        let problem = "the Host header is foreign; use localhost, or serve with --host";
        return Refusal::new(StatusCode::FORBIDDEN, problem).into_response();
    }
    next.run(request).await
}

/// Refuses a request from a page of another origin, unless that origin is allowed. CORS alone would not do: it only
/// hides the answer from such a page, and the request would still be carried out.
pub(crate) async fn check_origin(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let Some(origin) = header_text(&request, header::ORIGIN) else { return next.run(request).await };
    if is_same_origin(origin, header_text(&request, header::HOST)) {
        return next.run(request).await;
    }
    if !shared.settings.origins.iter().any(|allowed| allowed == "*" || allowed == origin) {
        let problem = "this Origin is not allowed; name it with --cors-origin";
        return Refusal::new(StatusCode::FORBIDDEN, problem).into_response();
    }
    with_cors(request, next).await
}

/// Lets a page of an allowed origin read the answer, and answers its preflight, which bears no key.
///
/// The layer is not put on the router, since there it would take every `OPTIONS` request for a preflight.
async fn with_cors(request: Request, next: Next) -> Response {
    let is_preflight = request.method() == Method::OPTIONS;
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request());
    let Ok(mut response) = cors.layer(next).oneshot(request).await;
    if is_preflight {
        // The API answers a preflight with 204, where the layer gives 200.
        *response.status_mut() = StatusCode::NO_CONTENT;
    }
    response
}

/// Refuses every request once the server is stopping, and until then those that need a key and lack it.
pub(crate) async fn admit(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    if shared.is_stopping() {
        return Refusal::stopping().into_response();
    }
    let keys = &shared.settings.api_keys;
    let needs_key = !keys.is_empty() && !PUBLIC.contains(&request.uri().path());
    if needs_key && !keys.iter().any(|key| bears(&request, key)) {
        let problem = "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`";
        return Refusal::new(StatusCode::UNAUTHORIZED, problem).into_response();
    }
    next.run(request).await
}
