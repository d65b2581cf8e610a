//! Sending a reply as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::{Writer, failure};
use crate::event::Event;
use crate::queue::Ticket;

/// How long a stream is silent before a comment shows that it is alive.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// Turns the worker's events into chunks. It is dropped when the client leaves, and its ticket then cancels the job.
struct Relay {
    writer: Box<dyn Writer>,
    ticket: Ticket,
    has_ended: bool,
}

impl Relay {
    /// The chunks for the worker's next event, or `None` after its last.
    async fn next_chunks(&mut self) -> Option<Vec<String>> {
        if self.has_ended {
            return None;
        }
        let chunks = match self.ticket.next().await {
            // The stream was opened while the request still waited for its turn.
            Event::Started(_) => Vec::new(),
            Event::Piece(piece) => vec![self.writer.chunk(&piece)],
            Event::Ended(ending) => {
                self.has_ended = true;
                self.writer.last_chunks(&ending)
            }
            other => {
                self.has_ended = true;
                vec![failure(other).body().to_string()]
            }
        };
        Some(chunks)
    }
}

pub(super) fn respond(writer: Box<dyn Writer>, ticket: Ticket) -> Response {
    let first_chunks = stream::iter(writer.first_chunks());
    let relay = Relay { writer, ticket, has_ended: false };
    let later_chunks = stream::unfold(relay, |mut relay| async move {
        let chunks = relay.next_chunks().await?;
        Some((stream::iter(chunks), relay))
    });
    let chunks = first_chunks.chain(later_chunks.flatten());
    let events = chunks.map(|chunk| Ok::<_, Infallible>(sse::Event::default().data(chunk)));
    let keep_alive = KeepAlive::new().interval(KEEP_ALIVE).text("alive");
    Sse::new(events).keep_alive(keep_alive).into_response()
}
