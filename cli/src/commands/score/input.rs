//! What is scored: a text or a list of ids.

use anyhow::{Context, Result};
use hotseat_checkpoint::{Checkpoint, Error};

use super::Args;
use crate::args::unescaped;
use crate::files;

pub(super) enum Input {
    Ids(Vec<u32>),
    Text {
        /// With its escapes read, if that was asked for.
        text: String,
        /// Whether its file ends in a line break, and not in an escape that stands for one.
        ends_in_line_break: bool,
    },
}

impl Input {
    /// `None` if the arguments name neither.
    pub(super) fn read(args: &Args) -> Result<Option<Self>> {
        if let Some(path) = &args.ids {
            let ids = serde_json::from_str(&files::read_text(path)?)
                .with_context(|| format!("{}: not a JSON list of token ids", files::name(path).display()))?;
            return Ok(Some(Self::Ids(ids)));
        }
        let Some(path) = &args.file else { return Ok(None) };
        let text = files::read_text(path)?;
        let ends_in_line_break = text.ends_with('\n');
        let text = if args.escape { unescaped(&text) } else { text };
        Ok(Some(Self::Text { text, ends_in_line_break }))
    }

    /// The ids that `run --raw` would give the model.
    pub(super) fn into_prompt(self, checkpoint: &Checkpoint) -> Result<Vec<u32>> {
        match self {
            Self::Ids(ids) => Ok(ids),
            Self::Text { text, .. } => Ok(checkpoint.tokenizer()?.encode_prompt(&text)?),
        }
    }

    /// The same, or `None` if there are more than `most_tokens`.
    pub(super) fn as_prompt_within(&self, checkpoint: &Checkpoint, most_tokens: usize) -> Result<Option<Vec<u32>>> {
        match self {
            Self::Ids(ids) => Ok((ids.len() <= most_tokens).then(|| ids.clone())),
            Self::Text { text, .. } => match checkpoint.tokenizer()?.encode_prompt_within(text, most_tokens) {
                Err(Error::TooLong { .. }) => Ok(None),
                ids => Ok(Some(ids?)),
            },
        }
    }

    /// The ids that llama-perplexity makes of a text. It drops one line break at the end (`-f` in `common/arg.cpp`), and
    /// takes the spelling of a special token as ordinary text.
    pub(super) fn into_plain_ids(self, checkpoint: &Checkpoint) -> Result<Vec<u32>> {
        match self {
            Self::Ids(ids) => Ok(ids),
            Self::Text { mut text, ends_in_line_break } => {
                if ends_in_line_break {
                    text.pop();
                }
                let mut tokenizer = checkpoint.tokenizer()?;
                tokenizer.set_parse_special(false);
                Ok(tokenizer.encode_prompt(&text)?)
            }
        }
    }
}

/// The token that the model wants at the start of every text, if it wants one.
pub(super) fn bos(checkpoint: &Checkpoint) -> Option<u32> {
    match checkpoint.tokenizer().and_then(|tokenizer| tokenizer.encode_prompt("")) {
        Ok(ids) => ids.first().copied(),
        // Ids can be scored without a tokenizer.
        Err(cause) => {
            tracing::warn!("no window is given a BOS token, since there is no tokenizer to name one: {cause}");
            None
        }
    }
}
