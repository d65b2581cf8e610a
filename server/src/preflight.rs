//! Refusing a huge prompt before it is queued. Otherwise it would wait for the replies in hand, only to be refused then.

use std::sync::Arc;

use crate::body::Body;
use crate::prepare;
use crate::queue::Shared;
use crate::refusal::{Refusal, Result};
use crate::request::{Completion, Dialect, Prompt};
use crate::status::Status;

/// Gives the body back unless its prompt is too long for `model`. A small body is left for the worker to measure, and so
/// is one that another model than the last to be loaded may answer.
pub(crate) async fn check_length(shared: &Shared, body: Body, model: Option<usize>, dialect: Dialect) -> Result<Body> {
    let Some(status) = shared.catalogue.status() else { return Ok(body) };
    let is_for_this_model = model == Some(status.model) || shared.catalogue.len() == 1;
    if !body.is_large() || !is_for_this_model {
        return Ok(body);
    }
    // The task keeps the turn, since it runs to its end even if the client leaves.
    let turn = Arc::clone(&shared.preflight_turn).lock_owned().await;
    let task = move || {
        let measured = measure(&body, dialect, &status);
        drop(turn);
        measured.map(|()| body)
    };
    tokio::task::spawn_blocking(task).await.map_err(Refusal::failure)?
}

fn measure(body: &Body, dialect: Dialect, status: &Status) -> Result<()> {
    let completion = Completion::new(body.fields()?, dialect)?;
    match &completion.prompt {
        Prompt::Batch(batch) => prepare::encode_batch(batch, &completion, status).map(drop),
        // It is cut to fit.
        Prompt::Infill(_) => Ok(()),
        Prompt::Conversation(conversation) => conversation.encode(&status.text, status.context).map(drop),
    }
}
