//! Errors in the form of each API.

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::{Value, json};

use crate::refusal::{CONTEXT_CODE, Refusal};

/// Rewrites a refusal on a route of either API. As a layer it also meets those that no handler has made: of a key, a
/// method or a path.
pub(crate) async fn in_own_form(request: Request, next: Next) -> Response {
    let form = request.uri().path().split('/').find_map(|segment| match segment {
        "messages" => Some(for_messages as fn(&Refusal) -> Value),
        "responses" => Some(for_responses),
        _ => None,
    });
    let mut response = next.run(request).await;
    if let Some(form) = form
        && let Some(refusal) = response.extensions_mut().remove::<Refusal>()
    {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = form(&refusal).to_string().into();
    }
    response
}

/// As `ErrorResponse` in Anthropic's Python SDK has it.
pub(crate) fn for_messages(refusal: &Refusal) -> Value {
    let kind = match refusal.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::REQUEST_TIMEOUT => "timeout_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        StatusCode::INTERNAL_SERVER_ERROR => "api_error",
        _ => "invalid_request_error",
    };
    let mut error = json!({"type": kind, "message": anthropic_s_words(refusal)});
    if let Some(details) = refusal.body()["error"].get("details") {
        error["details"] = details.clone();
    }
    json!({"type": "error", "error": error})
}

/// Claude Code compacts its history when it reads "prompt is too long", and by as much as the two numbers say.
fn anthropic_s_words(refusal: &Refusal) -> String {
    let error = &refusal.body()["error"];
    if error["code"] != CONTEXT_CODE {
        return refusal.message.clone();
    }
    match error["n_prompt_tokens"].as_u64().zip(error["n_ctx"].as_u64()) {
        Some((needed, context)) => {
            format!("prompt is too long: {needed} tokens > {context} maximum; raise -c or shorten the prompt")
        }
        None => format!("prompt is too long: {}", refusal.message),
    }
}

/// As the chat route has it, except that `code` is a word, and never the status. Codex reads no error with a number there.
pub(crate) fn for_responses(refusal: &Refusal) -> Value {
    let mut body = refusal.body();
    let code = &mut body["error"]["code"];
    if code.is_number() {
        *code = Value::Null;
    }
    body
}
