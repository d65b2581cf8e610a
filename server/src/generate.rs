//! The worker's side of one request.

use hotseat_runner::Engine;
use hotseat_runner::reply::Reply;

use crate::event::{Ending, Piece, Start, Unsent};
use crate::prepare::{Prepared, prepare};
use crate::refusal::{Refusal, Result};
use crate::request::Completion;
use crate::status::Status;

/// Answers a request. `started` is called once it is known to be valid, and `send` with each piece of a stream.
pub(crate) fn run(
    engine: &mut Engine,
    model: &Status,
    request: &Completion,
    started: impl FnOnce(Start),
    mut send: impl FnMut(Piece),
    mut between_tokens: impl FnMut(&mut Engine),
) -> Result<Ending> {
    let Prepared { prompt, mut sampler, rules, .. } = prepare(model, request)?;
    engine.check_prompt(&prompt)?;
    started(Start { model: model.model, prompt_tokens: prompt.len(), reused_tokens: 0 });

    if !request.reuses_prompt {
        engine.truncate(0);
    }
    let stats_before = engine.stats();
    let generation = engine.generate(&prompt, &mut sampler)?;
    let tokenizer = &model.text.tokenizer;
    let mut unsent = Unsent::new(request.stream, request.logprobs);
    Reply::new(tokenizer, rules).run::<Refusal>(generation, |events, generation| {
        for event in events {
            unsent.add(event, Some(generation.logits()), tokenizer)?;
        }
        if let Some(piece) = unsent.take_piece() {
            send(piece);
        }
        between_tokens(generation.engine());
        Ok(())
    })?;
    unsent.into_ending(prompt.len(), engine.stats().since(&stats_before))
}
