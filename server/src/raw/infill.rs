//! The prompt of `/infill`, laid out as `format_prompt_infill` in llama.cpp's `tools/server/server-common.cpp` does:
//!
//! ```text
//! <repository>myproject⏎ <separator>NAME⏎ TEXT … <separator>filename⏎ <prefix>BEFORE LINE <suffix>AFTER <middle>
//! └────────────────────────── extra ───────────────────────────────┘ └──────────────── local ────────────────┘
//! ```

use hotseat_checkpoint::{Error, Tokenizer};
use serde::Deserialize;

use super::prompts::{Part, parts_of};
use crate::Defaults;
use crate::fields::Fields;
use crate::refusal::{Refusal, Result};

/// llama-server's default for `-b`.
const USUAL_WINDOW: usize = 2048;
/// The tokens of the context that are left for the reply. It does not depend on the request, so that an editor's
/// request that only warms the cache is cut as its next one will be.
const REPLY_ROOM: usize = 256;
/// Text is cut to this many bytes for each token that may be kept before it is encoded, so a huge file costs little.
const BYTES_PER_TOKEN: usize = 64;
/// What parts the other files where a model has no token for that.
const PLAIN_SEPARATOR: &str = "\n\n--- snippet ---\n\n";

/// Some of another file.
#[derive(Deserialize)]
struct Chunk {
    text: String,
    filename: Option<String>,
}

pub(crate) struct Infill {
    /// The text before the cursor's line.
    prefix: Vec<Part>,
    /// That line, up to the cursor.
    line: String,
    suffix: Vec<Part>,
    extra: Vec<Chunk>,
}

pub(crate) struct InfillPrompt {
    pub(crate) ids: Vec<u32>,
    /// Whether some was left out for lack of context.
    pub(crate) is_truncated: bool,
}

/// The tokens that a model must have.
struct Markers {
    prefix: u32,
    suffix: u32,
    middle: u32,
}

impl Markers {
    fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let tokens = tokenizer.infill_tokens();
        let require = |token: Option<u32>, role: &str| {
            token.ok_or_else(|| {
                Refusal::not_supported(format!(
                    "Infill is not supported by this model: its vocabulary has no {role} token; serve one that was \
                     trained to fill in the middle, or use /completion"
                ))
            })
        };
        Ok(Self {
            prefix: require(tokens.prefix, "prefix")?,
            suffix: require(tokens.suffix, "suffix")?,
            middle: require(tokens.middle, "middle")?,
        })
    }
}

/// Which end of a text is nearest to the cursor, and so is kept.
#[derive(Clone, Copy)]
enum Keep {
    Start,
    End,
}

impl Keep {
    fn of_ids(self, ids: &[u32], most: usize) -> &[u32] {
        match self {
            Self::Start => &ids[..ids.len().min(most)],
            Self::End => &ids[ids.len().saturating_sub(most)..],
        }
    }

    fn of_text(self, text: &str, most_bytes: usize) -> &str {
        match self {
            Self::Start => &text[..text.floor_char_boundary(most_bytes)],
            Self::End => &text[text.floor_char_boundary(text.len().saturating_sub(most_bytes))..],
        }
    }
}

/// Encodes the text of one field, of which no more than `most_tokens` will be used.
struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    field: &'a str,
    keep: Keep,
    most_tokens: usize,
}

impl Encoder<'_> {
    fn text(&self, text: &str) -> Result<Vec<u32>> {
        let near = self.keep.of_text(text, self.most_tokens.saturating_mul(BYTES_PER_TOKEN));
        self.tokenizer.encode_as_text(near, usize::MAX).map_err(|error| Refusal::field(self.field, error))
    }

    fn parts(&self, parts: &[Part]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for part in parts {
            match part {
                Part::Token(id) => ids.push(*id),
                Part::Text(text) => ids.extend(self.text(text)?),
            }
        }
        Ok(ids)
    }
}

/// The tokens around the cursor.
struct Local {
    markers: Markers,
    first_token: Option<u32>,
    prefix: Vec<u32>,
    line: Vec<u32>,
    suffix: Vec<u32>,
    has_suffix_first: bool,
}

impl Local {
    /// The prefix gets three quarters of a window of tokens. The line and the suffix share the rest with two markers.
    fn within(&self, window: usize) -> Vec<u32> {
        let quarter = window / 4;
        let prefix = Keep::End.of_ids(&self.prefix, 3 * quarter);
        let suffix = Keep::Start.of_ids(&self.suffix, quarter.saturating_sub(2 + self.line.len()));
        let mut halves =
            [[&[self.markers.prefix], prefix, &self.line].concat(), [&[self.markers.suffix], suffix].concat()];
        if self.has_suffix_first {
            halves.reverse();
        }
        [self.first_token.as_slice(), &halves[0], &halves[1], &[self.markers.middle]].concat()
    }
}

impl Infill {
    pub(crate) fn new(fields: &Fields) -> Result<Self> {
        let side = |name: &str| parts_of(fields.raw(name).ok_or_else(|| Refusal::field(name, "it is required"))?, name);
        Ok(Self {
            prefix: side("input_prefix")?,
            line: fields.get("prompt")?.unwrap_or_default(),
            suffix: side("input_suffix")?,
            extra: fields.get("input_extra")?.unwrap_or_default(),
        })
    }

    pub(crate) fn encode(&self, tokenizer: &Tokenizer, defaults: &Defaults, context: usize) -> Result<InfillPrompt> {
        let room = context - REPLY_ROOM.min(context / 4);
        let window = defaults.infill_window.unwrap_or(USUAL_WINDOW);
        let encoder = |field, keep| Encoder { tokenizer, field, keep, most_tokens: window };
        let local = Local {
            markers: Markers::of(tokenizer)?,
            first_token: tokenizer.first_token(),
            prefix: encoder("input_prefix", Keep::End).parts(&self.prefix)?,
            line: tokenizer.encode_as_text(&self.line, context).map_err(|error| match error {
                Error::TooLong { tokens, .. } => Refusal::context_full(tokens, context),
                other => Refusal::field("prompt", other),
            })?,
            suffix: encoder("input_suffix", Keep::Start).parts(&self.suffix)?,
            has_suffix_first: defaults.infills_suffix_first,
        };
        let mut local_ids = local.within(window);
        let is_local_cut = local_ids.len() > room;
        if is_local_cut {
            local_ids = local.within(window.min(room).saturating_sub(local.line.len()));
        }

        let left = room.saturating_sub(local_ids.len());
        let extra = self.encode_extra(tokenizer, left)?;
        let is_extra_cut = extra.len() > left;
        // A cut that moved with the cursor would leave no start of the prompt to reuse, so it allows for a full window.
        let kept = if is_extra_cut { left.min(room.saturating_sub(window + 2)) } else { left };
        let ids = [Keep::End.of_ids(&extra, kept), &local_ids].concat();
        Ok(InfillPrompt { ids, is_truncated: is_local_cut || is_extra_cut })
    }

    /// The tokens of the other files: all of them, or else an end that is longer than `most_tokens`.
    fn encode_extra(&self, tokenizer: &Tokenizer, most_tokens: usize) -> Result<Vec<u32>> {
        let tokens = tokenizer.infill_tokens();
        let encoder = Encoder { tokenizer, field: "input_extra", keep: Keep::End, most_tokens: most_tokens + 1 };
        let heading = |marker: u32, name: &str| -> Result<Vec<u32>> {
            Ok([vec![marker], encoder.text(&format!("{name}\n"))?].concat())
        };

        let mut last_first = Vec::new();
        if let Some(separator) = tokens.separator {
            last_first.push(heading(separator, "filename")?);
        }
        let mut len = 0;
        for chunk in self.extra.iter().rev() {
            if len > most_tokens {
                break;
            }
            let mut ids = match tokens.separator {
                Some(separator) => heading(separator, chunk.filename.as_deref().unwrap_or("tmp"))?,
                None => encoder.text(PLAIN_SEPARATOR)?,
            };
            ids.extend(encoder.text(&chunk.text)?);
            len += ids.len();
            last_first.push(ids);
        }
        if let Some(repository) = tokens.repository {
            last_first.push(heading(repository, "myproject")?);
        }
        Ok(last_first.into_iter().rev().flatten().collect())
    }
}
