//! The routes. Only completions, and a change of model, wait in the queue.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{Html, IntoResponse};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};

use crate::answer::{self, answer};
use crate::generate::Event;
use crate::messages::Conversation;
use crate::queue::Shared;
use crate::refusal::{Refusal, Result};
use crate::request::{Dialect, Fields};
use crate::status::Status;

type Context = State<Arc<Shared>>;

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    let complete =
        |dialect| post(move |State(shared): Context, fields| async move { answer(&shared, fields, dialect).await });
    let common = Router::new()
        .route("/health", get(health))
        .route("/models", get(models))
        .route("/props", get(properties))
        .route("/metrics", get(metrics))
        .route("/cache", get(cache).post(swap_policy))
        .route("/cache/map", get(cache_map))
        .route("/chat/completions", complete(Dialect::Chat))
        .route("/completion", complete(Dialect::Native))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/apply-template", post(apply_template));
    let root = if shared.settings.has_page { Router::new().route("/", get(page)) } else { Router::new() };
    root.route("/completions", complete(Dialect::Native))
        .route("/v1/completions", complete(Dialect::Text))
        .merge(common.clone())
        .nest("/v1", common)
        .fallback(async |uri: Uri| Refusal::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async |method: Method| {
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
        })
        .layer(DefaultBodyLimit::max(shared.settings.body_limit))
        .layer(middleware::from_fn_with_state(Arc::clone(&shared), crate::guard::guard))
        .with_state(shared)
}

impl FromRequest<Arc<Shared>> for Fields {
    type Rejection = Refusal;

    async fn from_request(request: Request, shared: &Arc<Shared>) -> Result<Self> {
        let body = Bytes::from_request(request, shared).await.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                Refusal::new(status, format!("the body is over the limit of {} bytes", shared.settings.body_limit))
            }
            status => Refusal::new(status, rejection.body_text()),
        });
        Self::parse(&body?)
    }
}

async fn page() -> impl IntoResponse {
    const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:; frame-ancestors 'none'";
    ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(include_str!("page.html")))
}

async fn health(State(shared): Context) -> Result<Json<Value>> {
    shared
        .status()?
        .is_loaded
        .then(|| Json(json!({"status": "ok"})))
        .ok_or_else(|| Refusal::unavailable("no model is loaded"))
}

async fn models(State(shared): Context) -> Json<Value> {
    let loaded = shared.status().ok().filter(|status| status.is_loaded);
    let describe = |(index, name): (usize, &String)| {
        let status = loaded.as_ref().filter(|status| status.model == index);
        let (state, meta) = (
            status.map_or("unloaded", |_| "loaded"),
            status.map(|status| json!({"n_ctx": status.context, "n_vocab": status.vocabulary})),
        );
        json!({"id": name, "object": "model", "created": answer::now(), "owned_by": "hotseat", "status": {"value": state}, "meta": meta})
    };
    Json(json!({"object": "list", "data": shared.names.iter().enumerate().map(describe).collect::<Value>()}))
}

/// They are known only of the model that is loaded.
async fn properties(State(shared): Context, uri: Uri) -> Result<Json<Value>> {
    let (status, asked) = (
        shared.status()?,
        uri.query().into_iter().flat_map(|query| query.split('&')).find_map(|pair| pair.strip_prefix("model=")),
    );
    let asked = asked.map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
    if shared.model_named(asked.as_deref())?.is_some_and(|model| model != status.model) {
        return Err(Refusal::field("model", "it is not loaded; send it a request first"));
    }
    Ok(Json(status.properties(&shared)))
}

async fn metrics(State(shared): Context) -> Result<impl IntoResponse> {
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], shared.status()?.metrics(&shared)))
}

async fn cache(State(shared): Context) -> Result<Json<Value>> {
    Ok(Json(shared.status()?.cache(&shared)))
}

async fn cache_map(State(shared): Context) -> Result<Json<Value>> {
    shared.status().map(|status| Json(json!({"experts": status.experts, "resident": status.resident})))
}

async fn swap_policy(State(shared): Context, fields: Fields) -> Result<Json<Value>> {
    let policy = shared.settings.policies.resolve(&fields.require::<String>("policy")?);
    shared.swap(policy.map_err(|error| Refusal::field("policy", error))?).await?;
    cache(State(shared)).await
}

/// Loads the request's model if need be, and works with its text on a thread that may take its time.
async fn with_model(
    shared: &Shared,
    fields: Fields,
    work: fn(&Status, &Fields) -> Result<Value>,
) -> Result<Json<Value>> {
    let (mut status, model) = (shared.status()?, shared.model_named(fields.get::<String>("model")?.as_deref())?);
    if model.is_some_and(|model| model != status.model) {
        status = match shared.submit(model, None)?.next().await {
            Event::Loaded(status) => status,
            other => return Err(answer::failure(other)),
        };
    }
    tokio::task::spawn_blocking(move || work(&status, &fields).map(Json)).await.map_err(Refusal::failure)?
}

async fn tokenize(State(shared): Context, fields: Fields) -> Result<Json<Value>> {
    let work = |status: &Status, fields: &Fields| {
        let (tokenizer, text) = (&status.text.tokenizer, fields.require::<String>("content")?);
        if fields.get("parse_special")? == Some(false) {
            return Err(Refusal::field("parse_special", "it is not supported, except as true"));
        }
        let ids = if fields.get("add_special")? == Some(true) {
            tokenizer.encode_prompt(&text)
        } else {
            tokenizer.encode(&text)
        };
        let ids = ids.map_err(|error| Refusal::field("content", error))?.into_iter();
        let piece =
            |id| String::from_utf8(tokenizer.spelling(id)).map_or_else(|error| json!(error.into_bytes()), Value::from);
        let with_pieces = fields.get("with_pieces")? == Some(true);
        Ok(
            json!({"tokens": ids.map(|id| if with_pieces { json!({"id": id, "piece": piece(id)}) } else { id.into() }).collect::<Value>()}),
        )
    };
    with_model(&shared, fields, work).await
}

async fn detokenize(State(shared): Context, fields: Fields) -> Result<Json<Value>> {
    let work = |status: &Status, fields: &Fields| {
        let ids: Vec<u32> = fields.require("tokens")?;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= status.vocabulary) {
            return Err(Refusal::field("tokens", format!("there is no token {id}")));
        }
        let bytes: Vec<u8> = ids.into_iter().flat_map(|id| status.text.tokenizer.spelling(id)).collect();
        Ok(json!({"content": String::from_utf8_lossy(&bytes)}))
    };
    with_model(&shared, fields, work).await
}

async fn apply_template(State(shared): Context, fields: Fields) -> Result<Json<Value>> {
    with_model(&shared, fields, |status, fields| {
        Ok(json!({"prompt": Conversation::new(fields)?.render(&status.text)?}))
    })
    .await
}
