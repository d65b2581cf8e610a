//! Errors, in the chat route's JSON. `apis::errors` has the other APIs' forms.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

/// OpenAI's `code` for a prompt that does not fit the context.
pub(crate) const CONTEXT_CODE: &str = "context_length_exceeded";

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    /// The field at fault.
    field: Option<String>,
    /// Fields that take the place of the usual ones.
    details: Option<Box<Value>>,
}

/// A message may quote what the client sent, which may be megabytes long.
fn shortened(message: String) -> String {
    const MOST_BYTES: usize = 4096;
    if message.len() <= MOST_BYTES {
        return message;
    }
    let start = &message[..message.floor_char_boundary(MOST_BYTES / 2)];
    let end = &message[message.floor_char_boundary(message.len() - MOST_BYTES / 2)..];
    format!("{start}…{end}")
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: shortened(message.to_string()), field: None, details: None }
    }

    pub(crate) fn field(name: &str, problem: impl std::fmt::Display) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            message: shortened(format!("`{name}`: {problem}")),
            field: Some(name.into()),
            details: None,
        }
    }

    /// Adds the word by which Anthropic's SDK tells this error from others of its status.
    pub(crate) fn with_error_code(self, code: &str) -> Self {
        Self { details: Some(json!({"details": {"error_code": code}}).into()), ..self }
    }

    pub(crate) fn unavailable(why: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, why)
    }

    /// For a route that the model cannot serve. The status and the type are llama-server's.
    pub(crate) fn not_supported(why: String) -> Self {
        let details = json!({"type": "not_supported_error"});
        Self { details: Some(details.into()), ..Self::new(StatusCode::NOT_IMPLEMENTED, why) }
    }

    /// Says which of a batch of `count` prompts is at fault, if there are several.
    pub(crate) fn about_prompt(mut self, index: usize, count: usize) -> Self {
        if count > 1 {
            self.message += &format!(" (in `prompt[{index}]`)");
        }
        self
    }

    pub(crate) fn stopping() -> Self {
        Self::unavailable("the server is stopping")
    }

    /// For a request that cannot fit the context, and whose tokens were not counted.
    pub(crate) fn beyond_context(problem: impl std::fmt::Display) -> Self {
        let details = json!({"type": "exceed_context_size_error", "code": CONTEXT_CODE});
        let message = format!("the request exceeds the available context size: {problem}");
        Self { details: Some(details.into()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    pub(crate) fn failure(error: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }

    /// Agents shorten their history when they see these words.
    pub(crate) fn context_full(needed: usize, context: usize) -> Self {
        let message = format!(
            "the request exceeds the available context size: {needed} tokens do not fit in the context of {context}; \
             raise -c or shorten the prompt"
        );
        let details = json!({
            "type": "exceed_context_size_error",
            "code": CONTEXT_CODE,
            "n_prompt_tokens": needed,
            "n_ctx": context,
        });
        Self { details: Some(details.into()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    /// Names the field at fault by the second of a pair of `names`, if it is the first or lies within that. The place
    /// within it is left out, since the client's field is laid out otherwise.
    pub(crate) fn renamed(mut self, names: &[(&str, &str)]) -> Self {
        let Some(field) = &self.field else { return self };
        let outermost = field.split(['.', '[']).next();
        if let Some((_, name)) = names.iter().find(|(old, _)| Some(*old) == outermost) {
            self.message = self.message.replacen(field, name, 1);
            self.field = Some((*name).to_owned());
        }
        self
    }

    pub(crate) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            StatusCode::INTERNAL_SERVER_ERROR => "server_error",
            _ => "invalid_request_error",
        };
        let error = json!({"message": self.message, "type": kind, "param": self.field, "code": self.status.as_u16()});
        json!({"error": crate::json::merged(error, self.details.as_deref().cloned().unwrap_or_default())})
    }
}

impl From<hotseat_runner::Error> for Refusal {
    fn from(error: hotseat_runner::Error) -> Self {
        use hotseat_runner::Error::*;
        match error {
            ContextFull { needed, context, .. } => Self::context_full(needed, context),
            UnknownToken { .. } | EmptyPrompt | Options(_) | Cache(_) => Self::new(StatusCode::BAD_REQUEST, error),
            Interrupted => Self::unavailable("the request was cancelled"),
            _ => Self::failure(error),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        let body = Json(self.body());
        // The refusal goes along, for the layer that puts it in another API's form.
        (self.status, advice, Extension(self), body).into_response()
    }
}
