//! Receiving a request's body, in bounded time and memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use crate::fields::Fields;
use crate::queue::Shared;
use crate::refusal::{Refusal, Result};
use crate::size;

/// A body up to this many bytes needs no share of the [`Room`], so that large ones never hold up an ordinary one.
const SMALL: usize = 256 << 10;

/// The bytes a second that a body must keep up, so that one which trickles in times out like one that has stalled.
const SLOWEST_RATE: f64 = 1024.0;

/// The memory that all large bodies share, from their arrival to their turn. One that finds no room waits unread.
pub(crate) struct Room {
    kibibytes: Arc<Semaphore>,
}

fn kibibytes(bytes: usize) -> u32 {
    // More than this would overflow a semaphore on a 32-bit system.
    const MOST: usize = 1 << 26;
    bytes.div_ceil(1024).min(MOST) as u32
}

impl Room {
    /// Makes room for two bodies of the largest size.
    pub(crate) fn new(body_limit: usize) -> Self {
        Self { kibibytes: Arc::new(Semaphore::new(2 * kibibytes(body_limit) as usize)) }
    }
}

/// Waits, in the order of arrival, until there is room for so many bytes.
async fn take_room(shared: &Shared, bytes: usize) -> Result<OwnedSemaphorePermit> {
    const SWEEP_EVERY: Duration = Duration::from_millis(250);
    let mut share = std::pin::pin!(Arc::clone(&shared.room.kibibytes).acquire_many_owned(kibibytes(bytes)));
    loop {
        shared.drop_cancelled();
        if let Ok(share) = timeout(SWEEP_EVERY, &mut share).await {
            return share.map_err(Refusal::failure);
        }
    }
}

/// A whole body, which is known to be cheap enough to parse.
pub(crate) struct Body {
    bytes: Vec<u8>,
    /// Its share of the [`Room`], which is given back with it.
    _share: Option<OwnedSemaphorePermit>,
}

impl Body {
    pub(crate) fn fields(&self) -> Result<Fields> {
        Fields::parse(&self.bytes)
    }

    pub(crate) fn is_large(&self) -> bool {
        self.bytes.len() > SMALL
    }
}

impl FromRequest<Arc<Shared>> for Body {
    type Rejection = Refusal;

    async fn from_request(request: Request, shared: &Arc<Shared>) -> Result<Self> {
        let body = receive(request.into_body(), shared).await?;
        size::check(&body.bytes, shared.catalogue.largest_model())?;
        Ok(body)
    }
}

async fn receive(incoming: axum::body::Body, shared: &Shared) -> Result<Body> {
    let limit = shared.settings.body_limit;
    let patience = shared.settings.timeout;
    let too_large =
        || Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {limit} bytes"));
    let too_slow =
        |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly; serve with a longer --timeout");
    let broken = |error| Refusal::new(StatusCode::BAD_REQUEST, format!("the body cannot be read: {error}"));

    // A body that comes in chunks does not declare its length.
    let declared = incoming.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    if declared.is_some_and(|length| length > limit) {
        return Err(too_large());
    }
    let mut chunks = incoming.into_data_stream();
    let mut bytes = Vec::new();
    let mut share = None;
    let mut deadline = Instant::now() + patience;
    while let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(too_slow)? {
        let chunk = chunk.map_err(broken)?;
        let length = bytes.len() + chunk.len();
        if length > limit {
            return Err(too_large());
        }
        if length > SMALL && share.is_none() {
            share = Some(take_room(shared, declared.unwrap_or(limit)).await?);
            bytes.reserve_exact(declared.unwrap_or(length).saturating_sub(bytes.len()));
            // That wait was the server's, not the client's.
            deadline = Instant::now() + patience;
        }
        bytes.extend_from_slice(&chunk);
        let earned = Duration::from_secs_f64(chunk.len() as f64 / SLOWEST_RATE);
        deadline = (deadline + earned).min(Instant::now() + patience);
    }
    bytes.shrink_to_fit();
    // What was taken for a body of unknown length, and not needed, goes back.
    let share = share.and_then(|mut share| share.split(kibibytes(bytes.len()) as usize));
    Ok(Body { bytes, _share: share })
}
