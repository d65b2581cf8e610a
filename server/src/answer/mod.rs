//! The HTTP side of a completion: it queues the request, waits for the worker, and responds whole or as a stream.
//!
//! What the response says is up to a [`Writer`], of which each API has one.

mod common;
mod native;
mod openai;
mod stream;

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use self::native::Native;
use self::openai::{Endpoint, OpenAi};
use crate::body::Body;
use crate::event::{Ending, Event, Piece};
use crate::preflight;
use crate::queue::{Shared, Ticket, Unparsed};
use crate::refusal::{Refusal, Result};
use crate::request::{Completion, Dialect};

/// A stream that waits longer than this for its turn is opened anyway, and hears of any error as an event.
const HEADERS_WITHIN: Duration = Duration::from_secs(15);

/// Puts one reply into the JSON of one API. A chunk is the data of one event of a stream.
trait Writer: Send {
    /// The response to a request that is not streamed.
    fn whole(&self, ending: &Ending) -> Value;

    /// The chunks that open a stream, before the model has written anything.
    fn first_chunks(&self) -> Vec<String>;

    fn chunk(&self, piece: &Piece) -> String;

    /// The chunks that close a stream, with what is left of the reply.
    fn last_chunks(&self, ending: &Ending) -> Vec<String>;
}

/// What a request says about the form of its response.
#[derive(Clone, Copy)]
struct Form {
    is_stream: bool,
    has_logprobs: bool,
    /// Whether a stream ends with a chunk of its own for the counts of tokens.
    has_usage_chunk: bool,
}

impl Form {
    /// Whether the JSON for a piece has log-probabilities. A whole reply has them even if it has no token.
    fn shows_logprobs(self, piece: &Piece) -> bool {
        if self.is_stream { !piece.logprobs.is_empty() } else { self.has_logprobs }
    }
}

pub(crate) async fn answer(shared: &Shared, body: Body, dialect: Dialect) -> Result<Response> {
    let fields = body.fields()?;
    let model_name: Option<String> = fields.get("model")?;
    let named_model = shared.catalogue.find(model_name.as_deref())?;
    let has_usage_chunk = fields.raw("stream_options").is_some_and(|options| options["include_usage"] == true);
    // The request is read here so that a bad one is refused at once. It waits as its body, which is smaller, and the
    // worker reads it again.
    let completion = Completion::new(fields, dialect)?;
    let form = Form { is_stream: completion.stream, has_logprobs: completion.logprobs.is_some(), has_usage_chunk };
    drop(completion);

    let body = preflight::check_length(shared, body, named_model, dialect).await?;
    let mut ticket = shared.submit(named_model, Some(Unparsed { body, dialect }))?;
    let model = if form.is_stream {
        match tokio::time::timeout(HEADERS_WITHIN, wait_for_start(&mut ticket)).await {
            Ok(started) => started?,
            Err(_still_waiting) => named_model.unwrap_or_else(|| shared.catalogue.current()),
        }
    } else {
        wait_for_start(&mut ticket).await?
    };

    let writer = writer(dialect, form, shared.catalogue.name(model));
    if form.is_stream {
        return Ok(stream::respond(writer, ticket));
    }
    match ticket.next().await {
        Event::Ended(ending) => Ok(Json(writer.whole(&ending)).into_response()),
        other => Err(failure(other)),
    }
}

/// Returns the place in the catalogue of the model that has begun to answer.
async fn wait_for_start(ticket: &mut Ticket) -> Result<usize> {
    match ticket.next().await {
        Event::Started(start) => Ok(start.model),
        other => Err(failure(other)),
    }
}

fn writer(dialect: Dialect, form: Form, model_name: &str) -> Box<dyn Writer> {
    match dialect {
        Dialect::Chat => Box::new(OpenAi::new(Endpoint::Chat, form, model_name)),
        Dialect::Text => Box::new(OpenAi::new(Endpoint::Text, form, model_name)),
        Dialect::Native => Box::new(Native::new(form, model_name)),
    }
}

/// The error for an event other than the one that was awaited.
pub(crate) fn failure(event: Event) -> Refusal {
    match event {
        Event::Failed(refusal) => refusal,
        _ => Refusal::failure("the worker answered out of turn"),
    }
}

/// The time in seconds since 1970, as the field `created` has it.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
