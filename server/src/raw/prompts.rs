//! The field `prompt`: one prompt or a batch of them, each of texts and token ids.

use hotseat_checkpoint::Tokenizer;
use serde::Deserialize;
use serde_json::Value;

use crate::fields::Fields;
use crate::refusal::{Refusal, Result};

/// The most replies that one request may ask for.
const MOST_CHOICES: usize = 2048;

/// A piece of a prompt that is not a conversation.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a string, or a list of token ids and strings")]
pub(crate) enum Part {
    Text(String),
    Token(u32),
}

/// Reads one prompt. `field` is what to blame.
pub(crate) fn parts_of(prompt: &Value, field: &str) -> Result<Vec<Part>> {
    let items = prompt.as_array().map_or(std::slice::from_ref(prompt), Vec::as_slice);
    items.iter().map(|item| Part::deserialize(item).map_err(|error| Refusal::field(field, error))).collect()
}

/// A list with a token id in it is one prompt, and any other a batch, as in `tokenize_input_prompts` in llama.cpp's
/// `tools/server/server-common.cpp`. Each prompt is to get `copies` replies.
pub(crate) fn read(fields: &Fields, copies: usize) -> Result<Vec<Vec<Part>>> {
    let prompts = match fields.raw("prompt") {
        Some(Value::Array(items)) if !items.iter().any(Value::is_number) => items.as_slice(),
        Some(only) => std::slice::from_ref(only),
        None => &[],
    };
    if prompts.is_empty() {
        return Err(Refusal::field("prompt", "at least one is required"));
    }
    let choices = prompts.len() * copies;
    if choices > MOST_CHOICES {
        let problem = format!("{choices} replies are asked for, and the limit is {MOST_CHOICES}; send smaller batches");
        return Err(Refusal::field("prompt", problem));
    }
    let read_one = |(index, prompt)| parts_of(prompt, "prompt").map_err(|why| why.about_prompt(index, prompts.len()));
    prompts.iter().enumerate().map(read_one).collect()
}

/// One prompt's tokens, if they fit in the context.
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
