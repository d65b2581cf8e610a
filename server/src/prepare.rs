//! From a request to the runner's terms: a prompt's tokens, a sampler and the rules of the reply. It needs no engine.

use std::hash::{BuildHasher, RandomState};

use hotseat_checkpoint::Tokenizer;
use hotseat_runner::Sampler;
use hotseat_runner::reply::Rules;

use crate::boundaries::{self, Boundaries};
use crate::refusal::{Refusal, Result};
use crate::request::{Completion, Part, Prompt};
use crate::status::Status;
use crate::{Defaults, constraint};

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
pub(crate) struct Prepared {
    pub(crate) prompt: Vec<u32>,
    pub(crate) boundaries: Boundaries,
    pub(crate) sampler: Sampler,
    pub(crate) rules: Rules,
}

/// Refuses a request that this model cannot answer.
pub(crate) fn prepare(model: &Status, request: &Completion) -> Result<Prepared> {
    let text = &model.text;
    let settings = request.settings(&text.defaults)?;
    let mut rules = Rules::default();
    rules.most_tokens = settings.most_tokens;
    rules.stops = if request.stops.is_empty() { settings.stops.clone() } else { request.stops.clone() };
    rules.stops.retain(|stop| !stop.is_empty());

    let context = model.context;
    let mut boundaries = Boundaries::default();
    let constraint;
    let prompt = match &request.prompt {
        Prompt::Parts(parts) => {
            rules.shows_special = settings.shows_special;
            constraint = constraint::of_completion(&request.fields, text)?;
            encode(parts, &text.tokenizer, context)?
        }
        Prompt::Conversation(conversation) => {
            let prompt = conversation.encode(text, context)?;
            let turn = conversation.turn(&prompt.text, &text.defaults);
            constraint = constraint::of_chat(&request.fields, text, conversation.reply(&prompt.text, &turn, text)?)?;
            rules.turn = Some(turn);
            boundaries = boundaries::find(conversation.messages(), &prompt, &text.tokenizer);
            prompt.ids
        }
    };
    for &(token, _) in &settings.sampling.bias {
        if token as usize >= model.vocabulary {
            return Err(Refusal::field("logit_bias", format!("there is no token {token}")));
        }
    }
    let mut sampler = sampler(settings, &text.tokenizer);
    if let Some(constraint) = constraint {
        sampler.constrain(constraint);
    }
    Ok(Prepared { prompt, boundaries, sampler, rules })
}

fn sampler(mut settings: Defaults, tokenizer: &Tokenizer) -> Sampler {
    if settings.ignore_eos {
        settings.sampling.banned.extend(tokenizer.end_tokens());
    }
    let seed = settings.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
    Sampler::new(settings.sampling, seed)
}
