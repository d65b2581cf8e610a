//! A segment: one sequence's part in a step.

use std::borrow::Cow;
use std::ops::Range;

use candle_core::{DType, Tensor};
use hotseat_cache_policies::trace::{Phase, Verdict};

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
    /// How many of its first tokens [`Logits::All`] leaves out.
    pub(crate) unscored: usize,
    /// Present if only some of its tokens will stay.
    pub(crate) trial: Option<Trial>,
}

/// How a segment with a draft turns out. Every token but its first is the draft's.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Trial {
    /// How many of its first tokens stay. It is set once their logits have been judged.
    pub(crate) kept: usize,
}

impl<'a> Segment<'a> {
    pub(crate) fn new(
        sequence: &'a mut Sequence,
        tokens: impl Into<Cow<'a, [u32]>>,
        phase: Phase,
        logits: Logits,
    ) -> Self {
        Self { sequence, tokens: tokens.into(), phase, logits, unscored: 0, trial: None }
    }

    /// Tokens of a prompt, as a tensor of integers of shape `[tokens]`. They leave the expert cache as it is. The logits
    /// of the last are wanted, unless [`with_logits`](Self::with_logits) says otherwise.
    pub fn prefill(sequence: &'a mut Sequence, tokens: &Tensor) -> Result<Self> {
        Ok(Self::new(sequence, token_ids(tokens)?, Phase::Prefill, Logits::Last))
    }

    /// Tokens of a reply, as a tensor of integers of shape `[tokens]`: the one that was sampled, and any draft after it.
    /// The expert cache reacts to them. The logits of all are wanted, unless [`with_logits`](Self::with_logits) says
    /// otherwise.
    pub fn decode(sequence: &'a mut Sequence, tokens: &Tensor) -> Result<Self> {
        Ok(Self::new(sequence, token_ids(tokens)?, Phase::Decode, Logits::All))
    }

    /// The same, with other logits wanted.
    #[must_use]
    pub fn with_logits(self, logits: Logits) -> Self {
        Self { logits, ..self }
    }

    /// How many of its first tokens stay.
    pub(crate) fn kept(&self) -> usize {
        self.trial.map_or(self.tokens.len(), |trial| trial.kept)
    }

    /// Gives them to its sequence.
    pub(crate) fn end(&mut self) {
        match self.trial {
            Some(trial) => self.sequence.end_trial(self.tokens.len(), &self.tokens[..trial.kept]),
            None => self.sequence.end_step(&self.tokens),
        }
    }

    /// What has become of each of its tokens.
    pub(crate) fn verdicts(&self) -> impl Iterator<Item = Verdict> {
        (0..self.tokens.len()).map(|token| match self.trial {
            Some(trial) if token > 0 && token < trial.kept => Verdict::Accepted,
            Some(_) if token > 0 => Verdict::Rejected,
            _ => Verdict::Sampled,
        })
    }

    /// Which of its tokens' logits are wanted, counted from its first token.
    pub(crate) fn wanted(&self) -> Range<usize> {
        let len = self.tokens.len();
        match self.logits {
            Logits::None => len..len,
            Logits::Last => len.saturating_sub(1)..len,
            Logits::All => self.unscored.min(len)..len,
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
