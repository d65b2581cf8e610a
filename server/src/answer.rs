//! A reply in each dialect's JSON, whole or as a stream.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::body::Body;
use crate::generate::{Ending, Event, Piece, Scored, Stop};
use crate::json::merged;
use crate::preflight;
use crate::queue::{Shared, Ticket, Unparsed};
use crate::refusal::{Refusal, Result};
use crate::request::{Completion, Dialect};

/// How long a stream is silent before a comment shows that it is alive.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// A stream that waits longer than this for its turn is opened anyway, and hears of any error as an event.
const HEADERS_WITHIN: Duration = Duration::from_secs(15);

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(()))
}

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

struct Answer {
    dialect: Dialect,
    is_stream: bool,
    has_logprobs: bool,
    /// Whether a stream ends with a chunk of its own for the usage.
    reports_usage: bool,
    head: Value,
}

pub(crate) async fn answer(shared: &Shared, body: Body, dialect: Dialect) -> Result<Response> {
    let fields = body.fields()?;
    let model = shared.catalogue.find(fields.get::<String>("model")?.as_deref())?;
    let reports_usage = fields.raw("stream_options").is_some_and(|options| options["include_usage"] == true);
    // It is read here only to refuse a bad one at once. The worker reads it again when its turn comes.
    let completion = Completion::new(fields, dialect)?;
    let is_stream = completion.stream;
    let has_logprobs = completion.logprobs.is_some();
    drop(completion);
    let body = preflight::check_length(shared, body, model, dialect).await?;
    let mut ticket = shared.submit(model, Some(Unparsed { body, dialect }))?;
    let first = if is_stream {
        tokio::time::timeout(HEADERS_WITHIN, ticket.next()).await.ok()
    } else {
        Some(ticket.next().await)
    };
    let model = match first {
        None => shared.catalogue.name(model.unwrap_or_else(|| shared.catalogue.current())),
        Some(Event::Started(model)) => shared.catalogue.name(model),
        Some(other) => return Err(failure(other)),
    };
    let head = match dialect {
        Dialect::Chat => {
            json!({"id": new_id("chatcmpl-"), "object": if is_stream { "chat.completion.chunk" } else { "chat.completion" }, "created": now(), "model": model})
        }
        Dialect::Text => json!({"id": new_id("cmpl-"), "object": "text_completion", "created": now(), "model": model}),
        Dialect::Native => json!({"index": 0, "id_slot": 0, "model": model}),
    };
    let answer = Answer { dialect, is_stream, has_logprobs, reports_usage, head };
    if is_stream {
        return Ok(answer.stream(ticket));
    }
    match ticket.next().await {
        Event::Ended(ending) => {
            Ok(Json(merged(answer.body(&ending.rest, Some(&ending)), answer.totals(&ending, true))).into_response())
        }
        other => Err(failure(other)),
    }
}

pub(crate) fn failure(event: Event) -> Refusal {
    if let Event::Failed(refusal) = event { refusal } else { Refusal::failure("the worker answered out of turn") }
}

impl Answer {
    fn stream(self, ticket: Ticket) -> Response {
        let role =
            json!({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": null}]});
        let first = (self.dialect == Dialect::Chat).then(|| merged(self.head.clone(), role).to_string());
        let rest = stream::unfold(Some((self, ticket)), |state| async {
            let (answer, mut ticket) = state?;
            Some(match ticket.next().await {
                Event::Started(_) => (Vec::new(), Some((answer, ticket))),
                Event::Piece(piece) => (vec![answer.body(&piece, None).to_string()], Some((answer, ticket))),
                Event::Ended(ending) => (answer.last_chunks(*ending), None),
                other => (vec![failure(other).body().to_string()], None),
            })
        });
        let events = stream::iter(first)
            .chain(rest.flat_map(stream::iter))
            .map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
        Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("alive")).into_response()
    }

    fn last_chunks(&self, ending: Ending) -> Vec<String> {
        let rest = &ending.rest;
        let has_rest = !(rest.content.is_empty()
            && rest.reasoning.is_empty()
            && rest.calls.is_empty()
            && rest.logprobs.is_empty());
        let is_native = self.dialect == Dialect::Native;
        let usage = merged(self.head.clone(), merged(json!({"choices": []}), self.totals(&ending, true)));
        let chunks = [
            (has_rest || is_native).then(|| self.body(rest, None).to_string()),
            Some(merged(self.body(&Piece::default(), Some(&ending)), self.totals(&ending, false)).to_string()),
            (self.reports_usage && !is_native).then(|| usage.to_string()),
            (!is_native).then(|| "[DONE]".into()),
        ];
        chunks.into_iter().flatten().collect()
    }

    fn body(&self, piece: &Piece, ending: Option<&Ending>) -> Value {
        let finish_reason = ending.map(|ending| match ending.stop {
            _ if !ending.rest.calls.is_empty() => "tool_calls",
            Stop::EndToken | Stop::Word(_) => "stop",
            Stop::Limit | Stop::ContextFull => "length",
        });
        let logprobs = (self.has_logprobs && !(self.is_stream && piece.logprobs.is_empty()))
            .then(|| self.logprobs(&piece.logprobs));
        let choice = |own: Value| json!({"choices": [merged(own, json!({"index": 0, "logprobs": logprobs, "finish_reason": finish_reason}))]});
        let own = match self.dialect {
            Dialect::Chat => choice(json!({if self.is_stream { "delta" } else { "message" }: self.message(piece)})),
            Dialect::Text => choice(json!({"text": piece.content})),
            Dialect::Native => {
                let probabilities =
                    logprobs.as_ref().map(|logprobs| json!({"completion_probabilities": logprobs["content"]}));
                merged(
                    json!({"content": piece.content, "tokens": piece.tokens, "stop": ending.is_some()}),
                    probabilities.unwrap_or_default(),
                )
            }
        };
        merged(self.head.clone(), own)
    }

    fn message(&self, piece: &Piece) -> Value {
        let mut message = if self.is_stream {
            json!({})
        } else {
            json!({"role": "assistant", "content": piece.calls.is_empty().then_some("")})
        };
        for (name, text) in [("content", &piece.content), ("reasoning_content", &piece.reasoning)] {
            if !text.is_empty() {
                message[name] = text.as_str().into();
            }
        }
        let calls = piece.calls.iter().enumerate().map(|(index, call)| {
            // Mistral's templates insist on nine letters or digits.
            json!({"index": index, "id": new_id("")[..9], "type": "function", "function": {"name": call.name, "arguments": call.arguments.to_string()}})
        });
        if !piece.calls.is_empty() {
            message["tool_calls"] = calls.collect();
        }
        message
    }

    fn logprobs(&self, rows: &[Vec<Scored>]) -> Value {
        let text = |scored: &Scored| String::from_utf8_lossy(&scored.bytes).into_owned();
        let entry = |scored: &Scored| json!({"id": scored.token, "token": text(scored), "bytes": scored.bytes, "logprob": scored.logprob});
        let column = |each: &dyn Fn(&[Scored]) -> Value| rows.iter().map(|row| each(row)).collect::<Value>();
        let content = json!({"content": column(&|row| merged(entry(&row[0]), json!({"top_logprobs": row[1..].iter().map(entry).collect::<Value>()})))});
        if self.dialect != Dialect::Text {
            return content;
        }
        let older = json!({
            "tokens": column(&|row| text(&row[0]).into()),
            "token_logprobs": column(&|row| row[0].logprob.into()),
            "top_logprobs": column(&|row| row[1..].iter().map(|scored| (text(scored), scored.logprob)).collect()),
        });
        merged(content, older)
    }

    fn totals(&self, Ending { stop, prompt_tokens, stats, .. }: &Ending, with_usage: bool) -> Value {
        let timings = stats.timings();
        let own = match self.dialect {
            Dialect::Native => json!({
                "tokens_predicted": timings.predicted_n,
                "tokens_evaluated": prompt_tokens,
                "tokens_cached": timings.cache_n,
                "stop_type": match stop { Stop::EndToken => "eos", Stop::Word(_) => "word", Stop::Limit | Stop::ContextFull => "limit" },
                "stopping_word": if let Stop::Word(word) = stop { word } else { "" },
                "truncated": *stop == Stop::ContextFull,
            }),
            _ if with_usage => json!({"usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": timings.predicted_n,
                "total_tokens": *prompt_tokens as u64 + timings.predicted_n,
                "prompt_tokens_details": {"cached_tokens": timings.cache_n},
            }}),
            _ => json!({}),
        };
        merged(own, json!({"timings": timings, "cache": {"decode": stats.decode, "prefill": stats.prefill}}))
    }
}
