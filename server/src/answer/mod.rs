//! The HTTP side of a completion: it queues the request, waits for the worker, and responds whole or as a stream.
//!
//! What the response says is up to a [`Writer`], of which each API has one.

mod anthropic;
mod common;
mod native;
mod openai;
mod responses;
mod stream;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use self::anthropic::Anthropic;
use self::native::Native;
use self::openai::{Endpoint, OpenAi};
use self::responses::Responses;
use crate::apis::{self, Layout};
use crate::body::Body;
use crate::event::{Ending, Event, Piece, Start};
use crate::fields::Fields;
use crate::queue::{Shared, Ticket, Unparsed};
use crate::refusal::{Refusal, Result};
use crate::request::{Completion, Dialect};
use crate::{constraint, preflight};

/// A stream that waits longer than this for its turn is opened anyway, and hears of any error as an event.
const HEADERS_WITHIN: Duration = Duration::from_secs(15);

/// One server-sent event.
enum Chunk {
    /// An event that has no name.
    Data(String),
    /// An event that is named after the `type` of its JSON.
    Typed(Value),
    /// A line that clients skip.
    Comment(&'static str),
}

impl From<Value> for Chunk {
    fn from(data: Value) -> Self {
        Self::Data(data.to_string())
    }
}

/// Puts one request's replies into the JSON of one API.
trait Writer: Send {
    /// Takes a reply that has ended while others of its request go on. A stream gets the chunks that close it. Otherwise
    /// there are none, and it is kept for [`whole`](Self::whole).
    fn end_choice(&mut self, _ending: &Ending) -> Vec<Chunk> {
        Vec::new()
    }

    /// The response to a request that is not streamed, given the reply that has ended last.
    fn whole(&mut self, ending: &Ending) -> Value;

    /// The chunks that open a stream, whose request may still be waiting for its turn.
    fn open(&mut self) -> Vec<Chunk> {
        Vec::new()
    }

    /// The chunks for the moment when the model begins to read the prompt.
    fn start(&mut self, _start: Start) -> Vec<Chunk> {
        Vec::new()
    }

    fn piece(&mut self, piece: &Piece) -> Vec<Chunk>;

    /// The chunks that close a stream, with what is left of the reply.
    fn end(&mut self, ending: &Ending) -> Vec<Chunk>;

    /// The chunks that close a stream in place of those.
    fn fail(&mut self, refusal: &Refusal) -> Vec<Chunk> {
        vec![refusal.body().into()]
    }

    /// What shows that a silent stream is alive.
    fn keep_alive(&mut self) -> Chunk {
        Chunk::Comment("alive")
    }
}

/// What a request says about the form of its response.
struct Form {
    is_stream: bool,
    has_logprobs: bool,
    /// Whether a stream ends with a chunk of its own for the counts of tokens.
    has_usage_chunk: bool,
    /// How many replies each prompt gets.
    copies: usize,
    echoes: bool,
    /// Unless there are none, the last response has only these.
    response_fields: Vec<String>,
}

impl Form {
    /// Refuses a translated request that is bad, so that it does not wait first. It waits as its body, which is
    /// smaller, and the worker reads it again.
    fn of(fields: Fields, dialect: Dialect) -> Result<Self> {
        let has_usage_chunk = fields.raw("stream_options").is_some_and(|options| options["include_usage"] == true);
        let completion = Completion::from_translated(fields, dialect)?;
        Ok(Self {
            is_stream: completion.stream,
            has_logprobs: completion.logprobs.is_some(),
            has_usage_chunk,
            copies: completion.raw.copies,
            echoes: completion.raw.echoes,
            response_fields: completion.raw.response_fields,
        })
    }

    /// Whether the JSON for a piece has log-probabilities. A whole reply has them even if it has no token.
    fn shows_logprobs(&self, piece: &Piece) -> bool {
        if self.is_stream { !piece.logprobs.is_empty() } else { self.has_logprobs }
    }
}

pub(crate) async fn answer(shared: &Shared, body: Body, dialect: Dialect) -> Result<Response> {
    let mut fields = body.fields()?;
    let layout = apis::translate(&mut fields, dialect)?;
    let own_names = layout.own_names();
    let answered = answer_translated(shared, body, dialect, fields, layout).await;
    answered.map_err(|refusal| refusal.renamed(&own_names))
}

async fn answer_translated(
    shared: &Shared,
    body: Body,
    dialect: Dialect,
    fields: Fields,
    layout: Layout,
) -> Result<Response> {
    let model_name: Option<String> = fields.get("model")?;
    let named_model = shared.catalogue.find(model_name.as_deref())?;
    if dialect == Dialect::Messages {
        // Not in the translation, since a request to count tokens has none.
        fields.require::<u64>("max_tokens")?;
    }
    let (body, form) = if constraint::is_asked_for(&fields) {
        // Compiling a large schema on this thread would hold up every stream. The request waits for another as its body.
        drop(fields);
        let check = move || {
            let mut fields = body.fields()?;
            apis::translate(&mut fields, dialect)?;
            Form::of(fields, dialect).map(|form| (body, form))
        };
        tokio::task::spawn_blocking(check).await.map_err(Refusal::failure)??
    } else {
        (body, Form::of(fields, dialect)?)
    };

    let body = preflight::check_length(shared, body, named_model, dialect).await?;
    let mut ticket = shared.submit(named_model, Some(Unparsed { body, dialect }))?;
    let is_stream = form.is_stream;
    let start = if is_stream {
        tokio::time::timeout(HEADERS_WITHIN, wait_for_start(&mut ticket)).await.ok().transpose()?
    } else {
        Some(wait_for_start(&mut ticket).await?)
    };

    let model = start.map(|start| start.model).or(named_model).unwrap_or_else(|| shared.catalogue.current());
    let own_names = layout.own_names();
    let mut writer = writer(layout, form, shared.catalogue.name(model));
    if is_stream {
        return Ok(stream::respond(writer, ticket, start, own_names));
    }
    loop {
        match ticket.next().await {
            Event::ChoiceEnded(ending) => _ = writer.end_choice(&ending),
            Event::Ended(ending) => return Ok(Json(writer.whole(&ending)).into_response()),
            other => return Err(failure(other)),
        }
    }
}

async fn wait_for_start(ticket: &mut Ticket) -> Result<Start> {
    match ticket.next().await {
        Event::Started(start) => Ok(start),
        other => Err(failure(other)),
    }
}

fn writer(layout: Layout, form: Form, model_name: &str) -> Box<dyn Writer> {
    match layout {
        Layout::Chat => Box::new(OpenAi::new(Endpoint::Chat, form, model_name)),
        Layout::Text => Box::new(OpenAi::new(Endpoint::Text, form, model_name)),
        Layout::Native => Box::new(Native::new(form, model_name)),
        Layout::Messages(wishes) => Box::new(Anthropic::new(wishes, model_name)),
        Layout::Responses(wishes) => Box::new(Responses::new(wishes, model_name)),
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
