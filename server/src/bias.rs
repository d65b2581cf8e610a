//! The field `logit_bias`: OpenAI's object or llama-server's list of pairs, of token ids or of texts.
//!
//! The forms are those of llama.cpp's `tools/server/server-schema.cpp`.

use hotseat_checkpoint::Tokenizer;
use serde_json::Value;

use crate::fields::Fields;
use crate::raw::prompts::Part;
use crate::refusal::{Refusal, Result};

const FIELD: &str = "logit_bias";
/// The most bytes in all of its texts together.
const MOST_TEXT: usize = 1 << 20;

pub(crate) struct Bias {
    /// A token, or a text that stands for each of its tokens.
    target: Part,
    amount: f32,
}

fn token(id: f64) -> Option<Part> {
    (f64::from(id as u32) == id).then_some(Part::Token(id as u32))
}

/// `false` bans a token.
fn bias(target: Part, amount: &Value) -> Option<Bias> {
    let amount = if *amount == false { f32::NEG_INFINITY } else { amount.as_f64()?.clamp(-1e9, 1e9) as f32 };
    Some(Bias { target, amount })
}

/// An object's key is always a string, so one that spells an integer is an id. `1.` and `1e3` are texts.
fn of_entry(key: &str, amount: &Value) -> Option<Bias> {
    match key.parse::<i64>() {
        Ok(id) => bias(Part::Token(id.try_into().ok()?), amount),
        Err(_) => bias(Part::Text(key.into()), amount),
    }
}

fn of_pair(pair: &Value) -> Option<Bias> {
    match &pair[0] {
        Value::String(text) => bias(Part::Text(text.clone()), &pair[1]),
        id => bias(token(id.as_f64()?)?, &pair[1]),
    }
}

pub(crate) fn read(fields: &Fields) -> Result<Vec<Bias>> {
    let biases: Option<Vec<Bias>> = match fields.raw(FIELD) {
        None => Some(Vec::new()),
        Some(Value::Object(entries)) => entries.iter().map(|(key, amount)| of_entry(key, amount)).collect(),
        Some(Value::Array(pairs)) => pairs.iter().map(of_pair).collect(),
        Some(_) => None,
    };
    let biases =
        biases.ok_or_else(|| Refusal::field(FIELD, "it must pair token ids or texts with numbers or false"))?;
    let text_len = |bias: &Bias| if let Part::Text(text) = &bias.target { text.len() } else { 0 };
    if biases.iter().map(text_len).sum::<usize>() > MOST_TEXT {
        return Err(Refusal::field(FIELD, format!("its texts may have {MOST_TEXT} bytes in all; give token ids")));
    }
    Ok(biases)
}

/// Each token with what is added to its logit. A token that occurs twice gets both amounts.
pub(crate) fn by_token(biases: &[Bias], tokenizer: &Tokenizer) -> Result<Vec<(u32, f32)>> {
    let mut by_token = Vec::new();
    for Bias { target, amount } in biases {
        match target {
            Part::Token(token) => by_token.push((*token, *amount)),
            Part::Text(text) => {
                let tokens =
                    tokenizer.encode_as_text(text, usize::MAX).map_err(|error| Refusal::field(FIELD, error))?;
                by_token.extend(tokens.into_iter().map(|token| (token, *amount)));
            }
        }
    }
    Ok(by_token)
}
