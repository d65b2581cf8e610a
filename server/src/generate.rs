//! One reply, from prompt to last token.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use hotseat_checkpoint::{TextStream, Tokenizer};
use hotseat_runner::{Engine, Sampler, Stats};

use crate::Text;
use crate::refusal::{Refusal, Result};
use crate::reply::{self, Call, Splitter, Stops};
use crate::request::{Completion, Part, Prompt};
use crate::status::Status;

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
    pub(crate) reasoning: String,
    pub(crate) calls: Vec<Call>,
    pub(crate) tokens: Vec<u32>,
    /// For each token itself, and then the likeliest.
    pub(crate) logprobs: Vec<Vec<Scored>>,
}

pub(crate) struct Scored {
    pub(crate) token: u32,
    pub(crate) bytes: Vec<u8>,
    pub(crate) logprob: f32,
}

#[derive(PartialEq)]
pub(crate) enum Stop {
    EndToken,
    Word(String),
    Limit,
    ContextFull,
}

pub(crate) struct Ending {
    /// All that has not been sent.
    pub(crate) rest: Piece,
    pub(crate) stop: Stop,
    pub(crate) prompt_tokens: usize,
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

/// By the model's own distribution, before any sampler.
fn score(logits: &[f32], chosen: u32, likeliest: usize, tokenizer: &Tokenizer) -> Vec<Scored> {
    let best = logits.iter().copied().fold(f32::MIN, f32::max);
    let total = best + logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
    let order = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    if likeliest < tokens.len() {
        tokens.select_nth_unstable_by(likeliest, order);
        tokens.truncate(likeliest);
    }
    tokens.sort_unstable_by(order);
    let scored =
        |token: u32| Scored { token, bytes: tokenizer.spelling(token), logprob: logits[token as usize] - total };
    [chosen].into_iter().chain(tokens).map(scored).collect()
}

pub(crate) fn run(
    engine: &mut Engine,
    text: &Text,
    request: &Completion,
    started: impl FnOnce(),
    mut send: impl FnMut(Piece),
    mut between_tokens: impl FnMut(&mut Engine),
) -> Result<Ending> {
    let tokenizer = &text.tokenizer;
    let mut settings = request.settings(&text.defaults)?;
    let context = engine.plan().context();
    let mut splitter = None;
    let prompt = match &request.prompt {
        Prompt::Parts(parts) => encode(parts, tokenizer, context)?,
        Prompt::Conversation(conversation) => {
            let prompt = conversation.encode(text, context)?;
            splitter = Some(Splitter::new(&prompt.text, conversation, &text.defaults));
            prompt.ids
        }
    };
    engine.check_prompt(&prompt)?;
    if let Some((token, _)) = settings.sampling.bias.iter().find(|(token, _)| *token as usize >= engine.vocabulary()) {
        return Err(Refusal::field("logit_bias", format!("there is no token {token}")));
    }
    started();

    if settings.ignore_eos {
        settings.sampling.banned.extend(tokenizer.end_tokens());
    }
    if !request.reuses_prompt {
        engine.truncate(0);
    }
    let (before, seed) = (engine.stats(), settings.seed.unwrap_or_else(|| RandomState::new().hash_one(())));
    let mut sampler = Sampler::new(settings.sampling, seed);
    let mut tokens = engine.generate(&prompt, &mut sampler)?;
    let mut characters = TextStream::default();
    let mut stops = Stops::new(if request.stops.is_empty() { &text.defaults.stops } else { &request.stops });
    let mut piece = Piece::default();
    let mut stop = Stop::Limit;
    let is_chat = splitter.is_some();
    let mut add = |text: &str, piece: &mut Piece| match &mut splitter {
        Some(splitter) => splitter.push(text, piece),
        None => piece.content += text,
    };
    for _ in 0..settings.most_tokens.unwrap_or(usize::MAX) {
        let Some(token) = tokens.next().transpose()? else {
            stop = Stop::ContextFull;
            break;
        };
        piece.tokens.push(token);
        if tokenizer.end_tokens().contains(&token) {
            stop = Stop::EndToken;
            break;
        }
        if let Some(likeliest) = request.logprobs {
            piece.logprobs.push(score(
                &tokens.logits().to_vec1().map_err(Refusal::failure)?,
                token,
                likeliest,
                tokenizer,
            ));
        }
        let bytes = Some(tokenizer.spelling(token)).filter(|spelling| is_chat && reply::is_marker(spelling));
        let (text, word) = stops.push(&characters.push(&bytes.unwrap_or_else(|| tokenizer.bytes(token))));
        add(&text, &mut piece);
        if let Some(word) = word {
            stop = Stop::Word(word.into());
            break;
        }
        if request.stream && !(piece.content.is_empty() && piece.reasoning.is_empty()) {
            send(std::mem::take(&mut piece));
        }
        between_tokens(tokens.engine());
    }
    add(&stops.finish(), &mut piece);
    if let Some(splitter) = splitter {
        splitter.finish(&mut piece);
    }
    Ok(Ending { rest: piece, stop, prompt_tokens: prompt.len(), stats: engine.stats().since(&before) })
}
