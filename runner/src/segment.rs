//! A segment: one sequence's part in a step.

use std::borrow::Cow;
use std::ops::Range;

use candle_core::{DType, Tensor};
use hotseat_cache_policies::trace::Phase;

use crate::{Error, Result, Sequence};

/// The tokens of a [`Segment`] whose logits are wanted. Each costs a product with the whole vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None, as for a part of a prompt that more will follow.
    None,
    /// The last token's, from which the next is sampled.
    Last,
    /// Every token's, as for scoring a text or verifying a draft.
    All,
}

/// Some tokens to append to one sequence in a [step](crate::Runner::step).
#[derive(Debug)]
pub struct Segment<'a> {
    pub(crate) sequence: &'a mut Sequence,
    pub(crate) tokens: Cow<'a, [u32]>,
    pub(crate) phase: Phase,
    pub(crate) logits: Logits,
}

impl<'a> Segment<'a> {
    /// Tokens of a prompt, as a tensor of integers of shape `[tokens]`. They leave the expert cache as it is. The logits
    /// of the last are wanted, unless [`with_logits`](Self::with_logits) says otherwise.
    pub fn prefill(sequence: &'a mut Sequence, tokens: &Tensor) -> Result<Self> {
        Ok(Self { sequence, tokens: token_ids(tokens)?.into(), phase: Phase::Prefill, logits: Logits::Last })
    }

    /// Tokens of a reply, as a tensor of integers of shape `[tokens]`: the one that was sampled, and any draft after it.
    /// The expert cache reacts to them. The logits of all are wanted, unless [`with_logits`](Self::with_logits) says
    /// otherwise.
    pub fn decode(sequence: &'a mut Sequence, tokens: &Tensor) -> Result<Self> {
        Ok(Self { sequence, tokens: token_ids(tokens)?.into(), phase: Phase::Decode, logits: Logits::All })
    }

    /// The same, with other logits wanted.
    #[must_use]
    pub fn with_logits(self, logits: Logits) -> Self {
        Self { logits, ..self }
    }

    /// Which of its tokens' logits are wanted, counted from its first token.
    pub(crate) fn wanted(&self) -> Range<usize> {
        let len = self.tokens.len();
        match self.logits {
            Logits::None => len..len,
            Logits::Last => len.saturating_sub(1)..len,
            Logits::All => 0..len,
        }
    }
}

pub(crate) fn token_ids(tokens: &Tensor) -> Result<Vec<u32>> {
    if tokens.rank() != 1 || !tokens.dtype().is_int() {
        let given = format!("{} of shape {:?}", tokens.dtype().as_str(), tokens.dims());
        return Err(Error::NotTokens(format!("they are {given}")));
    }
    let as_id = |value: i64| u32::try_from(value).map_err(|_| Error::NotTokens(format!("one of them is {value}")));
    tokens.to_dtype(DType::I64)?.to_vec1()?.into_iter().map(as_id).collect()
}
