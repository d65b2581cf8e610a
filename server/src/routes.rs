//! The routes. Only completions, and a change of model, wait in the queue.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::answer::{self, answer};
use crate::apis::{self, errors};
use crate::body::Body;
use crate::catalogue::Catalogue;
use crate::event::Event;
use crate::guard;
use crate::messages::Conversation;
use crate::queue::Shared;
use crate::refusal::{Refusal, Result};
use crate::request::{Dialect, Fields};
use crate::status::{self, Status};
use crate::tokens::{self, Tokens};

type Context = State<Arc<Shared>>;

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    let complete =
        |dialect| post(move |State(shared): Context, body| async move { answer(&shared, body, dialect).await });
    let count = |dialect| post(move |State(shared): Context, body| count_tokens(shared, body, dialect));
    let common = Router::new()
        .route("/health", get(health))
        .route("/models", get(models))
        .route("/props", get(properties))
        .route("/metrics", get(metrics))
        .route("/cache", get(cache).post(swap_policy))
        .route("/cache/map", get(cache_map))
        .route("/chat/completions", complete(Dialect::Chat))
        .route("/messages", complete(Dialect::Messages))
        .route("/messages/count_tokens", count(Dialect::Messages))
        .route("/responses", complete(Dialect::Responses))
        .route("/responses/input_tokens", count(Dialect::Responses))
        .route("/completion", complete(Dialect::Native))
        .route("/infill", complete(Dialect::Infill))
        .route("/tokenizer_info", get(tokenizer_info))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/apply-template", post(apply_template));
    let root = if shared.settings.has_page { crate::page::routes() } else { Router::new() };
    root.route("/completions", complete(Dialect::Native))
        .route("/v1/completions", complete(Dialect::Text))
        .merge(common.clone())
        .nest("/v1", common)
        .fallback(no_route)
        .method_not_allowed_fallback(async |method: Method| {
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
        })
        // A request meets the last layer first.
        .layer(middleware::from_fn_with_state(Arc::clone(&shared), guard::admit))
        .layer(middleware::from_fn_with_state(Arc::clone(&shared), guard::check_origin))
        .layer(middleware::from_fn_with_state(Arc::clone(&shared), guard::check_host))
        .layer(middleware::from_fn(errors::in_own_form))
        .with_state(shared)
}

/// Moves all routes under a path such as `/llm`.
pub(crate) fn under_prefix(prefix: &str, router: Router) -> std::io::Result<Router> {
    let path = prefix.trim_matches('/');
    if path.is_empty() {
        return Ok(router);
    }
    if !path.chars().all(|letter| letter.is_ascii_alphanumeric() || "/-._~".contains(letter)) {
        let problem = format!("the API prefix `{prefix}` may have only letters, digits and any of /-._~");
        return Err(std::io::Error::new(std::io::ErrorKind::InvalidInput, problem));
    }
    let elsewhere = Router::new().fallback(no_route).layer(middleware::from_fn(errors::in_own_form));
    Ok(elsewhere.nest_service(&format!("/{path}"), router))
}

async fn no_route(uri: Uri) -> Refusal {
    Refusal::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
}

async fn health(State(shared): Context) -> Result<Json<Value>> {
    shared.catalogue.require_started()?;
    let is_loaded = shared.catalogue.status().is_some_and(|status| status.is_loaded);
    // A server that waits for a request before it loads a model must not tell clients to send none.
    let awaits_request = shared.settings.outlives_load_failure || shared.catalogue.loads_only_on_request();
    if !is_loaded && !awaits_request {
        return Err(Refusal::unavailable("no model is loaded"));
    }
    Ok(Json(json!({"status": "ok"})))
}

async fn models(State(shared): Context) -> Json<Value> {
    Json(json!({"object": "list", "data": shared.catalogue.list(answer::now())}))
}

/// The query of `/props`, as names and values. They are a list, since a struct would refuse a name that is repeated.
#[derive(Deserialize)]
#[serde(transparent)]
struct ModelQuery(Vec<(String, String)>);

impl ModelQuery {
    /// The model that it names, as [`Catalogue::find`] gives it.
    fn find(&self, catalogue: &Catalogue) -> Result<Option<usize>> {
        let Some((_, name)) = self.0.iter().find(|(key, _)| key == "model") else { return Ok(None) };
        // In a query a `+` stands for a space, but a name such as `command-r+` is also taken as it is typed.
        let as_typed = name.replace(' ', "+");
        catalogue.find(Some(name)).or_else(|unknown| catalogue.find(Some(&as_typed)).map_err(|_| unknown))
    }
}

/// A model's properties are known only while it is loaded.
async fn properties(State(shared): Context, query: Result<Query<ModelQuery>, QueryRejection>) -> Result<Json<Value>> {
    let catalogue = &shared.catalogue;
    catalogue.require_started()?;
    let query = query.map_err(|rejection| Refusal::new(rejection.status(), rejection.body_text()))?;
    let status = catalogue.status();
    if let Some(asked) = query.find(catalogue)?
        && status.as_ref().is_none_or(|status| status.model != asked)
    {
        let problem = catalogue.failure(asked).unwrap_or_else(|| "it is not loaded; send it a request first".into());
        return Err(Refusal::field("model", problem));
    }
    Ok(Json(status.map_or_else(status::properties_of_no_model, |status| status.properties(&shared))))
}

async fn metrics(State(shared): Context) -> Result<impl IntoResponse> {
    shared.catalogue.require_started()?;
    let text = crate::metrics::text(&shared).map_err(Refusal::failure)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

async fn cache(State(shared): Context) -> Result<Json<Value>> {
    Ok(Json(shared.catalogue.require_status()?.cache(&shared)))
}

async fn cache_map(State(shared): Context) -> Result<Json<Value>> {
    let status = shared.catalogue.require_status()?;
    Ok(Json(json!({"experts": status.experts, "resident": status.resident})))
}

async fn swap_policy(State(shared): Context, body: Body) -> Result<Json<Value>> {
    let policy = shared.settings.policies.resolve(&body.fields()?.require::<String>("policy")?);
    shared.swap(policy.map_err(|error| Refusal::field("policy", error))?).await?;
    cache(State(shared)).await
}

/// Loads the request's model if need be, and works with its text on a thread that may take its time.
async fn with_model<T: Send + 'static>(
    shared: &Shared,
    body: Body,
    work: impl FnOnce(&Status, &mut Fields) -> Result<T> + Send + 'static,
) -> Result<Json<T>> {
    let model = {
        let fields = body.fields()?;
        fields.refuse_media()?;
        shared.catalogue.find(fields.get::<String>("model")?.as_deref())?
    };
    let status = match shared.catalogue.status() {
        Some(status) if model.is_none_or(|model| model == status.model) => status,
        _ => match shared.submit(model, None)?.next().await {
            Event::Loaded(status) => status,
            other => return Err(answer::failure(other)),
        },
    };
    // The body is parsed again here, so that those which wait for a thread are not all held in that larger form.
    let task = move || work(&status, &mut body.fields()?).map(Json);
    tokio::task::spawn_blocking(task).await.map_err(Refusal::failure)?
}

async fn tokenize(State(shared): Context, body: Body) -> Result<Json<Tokens>> {
    with_model(&shared, body, tokens::tokenize).await
}

async fn detokenize(State(shared): Context, body: Body) -> Result<Json<Value>> {
    with_model(&shared, body, tokens::detokenize).await
}

async fn tokenizer_info(State(shared): Context) -> Result<Json<Value>> {
    Ok(Json(tokens::describe(&shared.catalogue.require_status()?.text)))
}

/// Counts the tokens of the prompt that a request to one of the translated APIs would have.
async fn count_tokens(shared: Arc<Shared>, body: Body, dialect: Dialect) -> Result<Json<Value>> {
    let work = move |status: &Status, fields: &mut Fields| {
        let own_names = apis::translate(fields, dialect)?.own_names();
        // Clients ask this to find out that a prompt is too long. The limit keeps the work to seconds.
        let most_tokens = status.context.saturating_mul(2).max(1 << 20);
        let prompt = Conversation::new(fields).and_then(|conversation| conversation.encode(&status.text, most_tokens));
        let prompt = prompt.map_err(|refusal| refusal.renamed(&own_names))?;
        let mut count = json!({"input_tokens": prompt.ids.len()});
        if dialect == Dialect::Responses {
            count["object"] = "response.input_tokens".into();
        }
        Ok(count)
    };
    with_model(&shared, body, work).await
}

async fn apply_template(State(shared): Context, body: Body) -> Result<Json<Value>> {
    with_model(&shared, body, |status, fields| Ok(json!({"prompt": Conversation::new(fields)?.render(&status.text)?})))
        .await
}
