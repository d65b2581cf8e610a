//! Sending a reply as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::{Chunk, Writer, failure};
use crate::apis::OwnNames;
use crate::event::{Event, Start};
use crate::queue::Ticket;

/// How long a stream is silent before it shows that it is alive.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// Turns the worker's events into chunks. It is dropped when the client leaves, and its ticket then cancels the job.
struct Relay {
    writer: Box<dyn Writer>,
    ticket: Ticket,
    own_names: OwnNames,
    has_ended: bool,
}

impl Relay {
    /// The next chunks to send, or `None` after the last.
    async fn next_chunks(&mut self) -> Option<Vec<Chunk>> {
        let deadline = Instant::now() + KEEP_ALIVE;
        while !self.has_ended {
            let chunks = match timeout_at(deadline, self.ticket.next()).await {
                Ok(event) => self.chunks_for(event),
                Err(_silence) => vec![self.writer.keep_alive()],
            };
            if !chunks.is_empty() {
                return Some(chunks);
            }
        }
        None
    }

    fn chunks_for(&mut self, event: Event) -> Vec<Chunk> {
        match event {
            // The stream was opened while the request still waited for its turn.
            Event::Started(start) => self.writer.start(start),
            Event::Piece(piece) => self.writer.piece(&piece),
            Event::ChoiceEnded(ending) => self.writer.end_choice(&ending),
            Event::Ended(ending) => {
                self.has_ended = true;
                self.writer.end(&ending)
            }
            other => {
                self.has_ended = true;
                self.writer.fail(&failure(other).renamed(&self.own_names))
            }
        }
    }
}

fn server_sent(chunk: Chunk) -> Result<sse::Event, Infallible> {
    let event = sse::Event::default();
    Ok(match chunk {
        Chunk::Data(data) => event.data(data),
        Chunk::Typed(data) => event.event(data["type"].as_str().unwrap_or_default()).data(data.to_string()),
        Chunk::Comment(text) => event.comment(text),
    })
}

/// `start` is absent if the request still waits for its turn.
pub(super) fn respond(
    mut writer: Box<dyn Writer>,
    ticket: Ticket,
    start: Option<Start>,
    own_names: OwnNames,
) -> Response {
    let mut first_chunks = writer.open();
    if let Some(start) = start {
        first_chunks.extend(writer.start(start));
    }
    let relay = Relay { writer, ticket, own_names, has_ended: false };
    let later_chunks = stream::unfold(relay, |mut relay| async move {
        let chunks = relay.next_chunks().await?;
        Some((stream::iter(chunks), relay))
    });
    Sse::new(stream::iter(first_chunks).chain(later_chunks.flatten()).map(server_sent)).into_response()
}
