//! What only the raw routes have: `/v1/completions`, `/completion` and `/infill`, whose prompts are no conversations.

pub(crate) mod infill;
pub(crate) mod lines;
pub(crate) mod offsets;
pub(crate) mod prompts;

use std::time::Duration;

use hotseat_checkpoint::Tokenizer;
use serde::de::DeserializeOwned;

use self::lines::LineLimits;
use self::prompts::Part;
use crate::fields::Fields;
use crate::refusal::{Refusal, Result};
use crate::request::Dialect;
use crate::unsupported::is_blank;

/// The most replies to one prompt, as in OpenAI's API.
const MOST_COPIES: usize = 128;
const MOST_PRESERVED: usize = 4096;
const MOST_RESPONSE_FIELDS: usize = 256;

/// Whether a route honours this field, which the routes for conversations refuse.
pub(crate) fn honours(dialect: Dialect, field: &str) -> bool {
    match field {
        "n" | "n_cmpl" | "n_indent" | "t_max_predict_ms" => dialect.is_raw(),
        "echo" => dialect == Dialect::Text,
        "response_fields" => matches!(dialect, Dialect::Native | Dialect::Infill),
        _ => false,
    }
}

/// Those fields. For a conversation each has the value that changes nothing.
pub(crate) struct Options {
    /// How many replies each prompt gets.
    pub(crate) copies: usize,
    /// Whether a reply's text and log-probabilities start with its prompt's.
    pub(crate) echoes: bool,
    pub(crate) line_limits: LineLimits,
    /// Unless there are none, the response has only these.
    pub(crate) response_fields: Vec<String>,
    /// Special tokens that a reply shows.
    preserved: Vec<Part>,
}

/// A field's value, unless it is `0`, `false`, `""` or `[]`, with which clients switch a field of any type off.
fn in_use<T: DeserializeOwned>(fields: &Fields, name: &str) -> Result<Option<T>> {
    if fields.raw(name).is_none_or(is_blank) { Ok(None) } else { fields.get(name) }
}

fn list<T: DeserializeOwned>(fields: &Fields, name: &str, longest: usize) -> Result<Vec<T>> {
    let items: Vec<T> = in_use(fields, name)?.unwrap_or_default();
    if items.len() > longest {
        return Err(Refusal::field(name, format!("there may be {longest} at most")));
    }
    Ok(items)
}

fn copies(fields: &Fields) -> Result<usize> {
    for name in ["n_cmpl", "n"] {
        if let Some(copies) = in_use(fields, name)? {
            if copies > MOST_COPIES {
                return Err(Refusal::field(name, format!("it must be from 1 to {MOST_COPIES}")));
            }
            return Ok(copies);
        }
    }
    Ok(1)
}

impl Options {
    /// For fields that have been through [`refuse`](crate::unsupported::refuse).
    pub(crate) fn of(fields: &Fields, dialect: Dialect) -> Result<Self> {
        // A negative number turns either limit off.
        let least_indent = in_use::<f64>(fields, "n_indent")?.unwrap_or(0.0) as usize;
        let most_milliseconds = in_use::<f64>(fields, "t_max_predict_ms")?;
        let most_time = most_milliseconds.and_then(|milliseconds| Duration::try_from_secs_f64(milliseconds / 1e3).ok());

        // In a conversation llama-server puts the template's own list in its place.
        let preserved = if dialect.is_raw() { list(fields, "preserved_tokens", MOST_PRESERVED)? } else { Vec::new() };
        Ok(Self {
            copies: copies(fields)?,
            echoes: in_use(fields, "echo")?.unwrap_or(false),
            line_limits: LineLimits { least_indent, most_time },
            response_fields: list(fields, "response_fields", MOST_RESPONSE_FIELDS)?,
            preserved,
        })
    }

    /// A text that is not exactly one token is passed over, as llama-server does: ordinary tokens are shown anyway.
    pub(crate) fn preserved_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let token_of = |part: &Part| match part {
            Part::Token(token) => Some(*token),
            Part::Text(text) => tokenizer.encode_within(text, 1).ok()?.first().copied(),
        };
        self.preserved.iter().filter_map(token_of).collect()
    }
}
