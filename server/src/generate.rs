//! The worker's side of one request: it runs the runner's reply loop, and gathers its events into pieces to send.

use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::sync::Arc;

use hotseat_checkpoint::Tokenizer;
use hotseat_runner::reply::{self, Call, Reply, Rules, Stop};
use hotseat_runner::{Engine, Generation, Sampler, Stats};

use crate::logprobs::Logprobs;
use crate::refusal::{Refusal, Result};
use crate::request::{Completion, Part, Prompt};
use crate::status::Status;
use crate::{Defaults, Text};

/// What the worker tells a client.
pub(crate) enum Event {
    Loaded(Arc<Status>),
    /// The prompt is valid, and this model is about to read it.
    Started(usize),
    Piece(Piece),
    Ended(Box<Ending>),
    Failed(Refusal),
}

/// Some of a reply.
#[derive(Default)]
pub(crate) struct Piece {
    pub(crate) content: String,
    pub(crate) thought: String,
    pub(crate) calls: Vec<Call>,
    pub(crate) tokens: Vec<u32>,
    /// If the request asks for them, those of each token but an end token.
    pub(crate) logprobs: Vec<Logprobs>,
}

impl Piece {
    pub(crate) fn has_text(&self) -> bool {
        !self.content.is_empty() || !self.thought.is_empty()
    }
}

pub(crate) struct Ending {
    /// All that has not been sent: the whole reply, unless it is streamed.
    pub(crate) rest: Piece,
    pub(crate) stop: Stop,
    pub(crate) prompt_tokens: usize,
    /// Of this request alone.
    pub(crate) stats: Stats,
}

/// The tokens of a prompt that is no conversation, if they fit in the context.
pub(crate) fn encode(parts: &[Part], tokenizer: &Tokenizer, context: usize) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        // The parts that have not been read count as a token each.
        let unread = parts.len() - index - 1;
        let encoded = match part {
            Part::Token(id) => Ok(vec![*id]),
            Part::Text(text) if index == 0 => tokenizer.encode_prompt_within(text, context),
            Part::Text(text) => tokenizer.encode_within(text, context - ids.len()),
        };
        match encoded {
            Ok(more) => ids.extend(more),
            Err(hotseat_checkpoint::Error::TooLong { tokens, .. }) => {
                return Err(Refusal::context_full(ids.len() + tokens + unread, context));
            }
            Err(other) => return Err(Refusal::field("prompt", other)),
        }
        if ids.len() > context {
            return Err(Refusal::context_full(ids.len() + unread, context));
        }
    }
    Ok(ids)
}

/// A request in the runner's terms.
struct Prepared {
    prompt: Vec<u32>,
    sampler: Sampler,
    rules: Rules,
}

/// Refuses a request that this model cannot answer.
fn prepare(engine: &Engine, text: &Text, request: &Completion) -> Result<Prepared> {
    let settings = request.settings(&text.defaults)?;
    let mut rules = Rules::default();
    rules.most_tokens = settings.most_tokens;
    rules.stops = if request.stops.is_empty() { settings.stops.clone() } else { request.stops.clone() };
    rules.stops.retain(|stop| !stop.is_empty());

    let context = engine.plan().context();
    let prompt = match &request.prompt {
        Prompt::Parts(parts) => encode(parts, &text.tokenizer, context)?,
        Prompt::Conversation(conversation) => {
            let prompt = conversation.encode(text, context)?;
            rules.turn = Some(conversation.turn(&prompt.text, &text.defaults));
            prompt.ids
        }
    };
    engine.check_prompt(&prompt)?;
    for &(token, _) in &settings.sampling.bias {
        if token as usize >= engine.vocabulary() {
            return Err(Refusal::field("logit_bias", format!("there is no token {token}")));
        }
    }
    Ok(Prepared { prompt, sampler: sampler(settings, &text.tokenizer), rules })
}

fn sampler(mut settings: Defaults, tokenizer: &Tokenizer) -> Sampler {
    if settings.ignore_eos {
        settings.sampling.banned.extend(tokenizer.end_tokens());
    }
    let seed = settings.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
    Sampler::new(settings.sampling, seed)
}

/// What has come of a reply, and has not been sent.
struct Unsent<'a> {
    tokenizer: &'a Tokenizer,
    /// If the request asks for log-probabilities, of how many of the likeliest tokens.
    top_logprobs: Option<usize>,
    piece: Piece,
    stop: Option<Stop>,
}

impl Unsent<'_> {
    fn add(&mut self, event: reply::Event, generation: &Generation) -> Result<()> {
        match event {
            reply::Event::Token(token) => {
                self.piece.tokens.push(token);
                if let Some(count) = self.top_logprobs {
                    let logits = generation.logits().to_vec1().map_err(Refusal::failure)?;
                    self.piece.logprobs.push(Logprobs::new(&logits, token, count, self.tokenizer));
                }
            }
            reply::Event::Content(text) => self.piece.content.push_str(&text),
            reply::Event::Thought(text) => self.piece.thought.push_str(&text),
            reply::Event::Call(call) => self.piece.calls.push(call),
            reply::Event::Stop(stop) => {
                if let Stop::EndToken(token) = stop {
                    self.piece.tokens.push(token);
                }
                self.stop = Some(stop);
            }
            // No API has a field for the others.
            _ => {}
        }
        Ok(())
    }
}

/// Answers a request. `started` is called once it is known to be valid, and `send` with each piece of a stream.
pub(crate) fn run(
    engine: &mut Engine,
    text: &Text,
    request: &Completion,
    started: impl FnOnce(),
    mut send: impl FnMut(Piece),
    mut between_tokens: impl FnMut(&mut Engine),
) -> Result<Ending> {
    let Prepared { prompt, mut sampler, rules } = prepare(engine, text, request)?;
    started();

    if !request.reuses_prompt {
        engine.truncate(0);
    }
    let stats_before = engine.stats();
    let generation = engine.generate(&prompt, &mut sampler)?;
    let tokenizer = &text.tokenizer;
    let mut unsent = Unsent { tokenizer, top_logprobs: request.logprobs, piece: Piece::default(), stop: None };
    Reply::new(tokenizer, rules).run::<Refusal>(generation, |events, generation| {
        for event in events {
            unsent.add(event, generation)?;
        }
        // What comes with the stop is sent as the ending.
        if unsent.stop.is_none() {
            if request.stream && unsent.piece.has_text() {
                send(mem::take(&mut unsent.piece));
            }
            between_tokens(generation.engine());
        }
        Ok(())
    })?;

    let stop = unsent.stop.ok_or_else(|| Refusal::failure("the reply ended without a reason"))?;
    Ok(Ending { rest: unsent.piece, stop, prompt_tokens: prompt.len(), stats: engine.stats().since(&stats_before) })
}
