//! What an engine does with drafts.

use candle_core::Tensor;
use hotseat_cache_policies::trace::Phase;

use super::{Chooser, DraftLimits, DraftSource, Lane};
use crate::{Engine, Error, Logits, Result, Sampling, Segment};

/// Follows a text, whatever the logits say.
struct Reader<'a> {
    rest: std::slice::Iter<'a, u32>,
}

impl Chooser for Reader<'_> {
    fn sampling(&self) -> Option<&Sampling> {
        None
    }

    fn choose(&mut self, _: Tensor, _: &[u32], forced: Option<u32>) -> Option<u32> {
        let next = self.rest.next().expect("a draft is shorter than the text");
        Some(forced.unwrap_or(*next))
    }
}

/// Drafts.
impl Engine {
    /// Adds a source of drafts. The plan must have room for them: if [`Options::drafts`](crate::Options::drafts) has no
    /// other source, set its `longest`.
    pub fn add_draft_source(&mut self, source: impl DraftSource + 'static) -> Result<()> {
        let problem =
            "the plan has no room for drafts; load the engine with `Drafts::longest` and a micro-batch above 1";
        self.drafter.as_mut().ok_or_else(|| Error::Options(problem.into()))?.add_source(source);
        Ok(())
    }

    /// One decode step on a given text, for timing. It appends the first token, and as many more as a draft foretells, but
    /// never the last of several, which only says whether the guess before it is right. Returns how many it has appended.
    pub fn decode_along(&mut self, text: &[u32]) -> Result<usize> {
        let [token, rest @ ..] = text else { return Err(Error::EmptyPrompt) };
        if rest.is_empty() {
            return self.decode(*token).map(|_| 1);
        }
        let limits = DraftLimits { longest: rest.len() - 1, end_tokens: &[] };
        self.decode_with_draft(*token, &limits, &mut Reader { rest: rest.iter() })?;
        let mut appended = 1;
        while self.append_accepted() {
            appended += 1;
        }
        Ok(appended)
    }

    /// Makes `tokens` the whole sequence, and hands over the prediction head's logits a few rows at a time, as
    /// `[rows, vocabulary]`. Row `i` is its guess at token `i + 2`, so there is one row less than there are tokens.
    pub fn score_drafts<E: From<Error>>(
        &mut self,
        tokens: &[u32],
        mut each: impl FnMut(Tensor) -> Result<(), E>,
    ) -> Result<(), E> {
        self.runner.check_has_head()?;
        self.check_prompt(tokens)?;
        self.truncate(0);
        let vocabulary = self.vocabulary();
        for tokens in tokens.chunks(self.plan().micro_batch()) {
            let first_row = self.tokens().len().saturating_sub(1);
            self.runner.step([Segment::new(&mut self.sequence, tokens, Phase::Prefill, Logits::None)])?;
            self.runner.score_with_head(&mut self.sequence, first_row, &mut |outputs| {
                let shape = (outputs.logits.len() / vocabulary, vocabulary);
                each(Tensor::from_vec(outputs.logits, shape, &candle_core::Device::Cpu).map_err(Error::from)?)
            })?;
        }
        Ok(())
    }

    pub(crate) fn show_prompt_to_drafter(&mut self) -> Result<()> {
        match &mut self.drafter {
            Some(drafter) => drafter.read_prompt(&mut self.runner, &mut self.sequence),
            None => Ok(()),
        }
    }

    /// Appends a token, and has the chooser choose the next. If a draft has that one too, it chooses another, and so on.
    pub(crate) fn decode_with_draft(
        &mut self,
        token: u32,
        limits: &DraftLimits,
        chooser: &mut dyn Chooser,
    ) -> Result<()> {
        if let Some(drafter) = &mut self.drafter {
            let lane = Lane { sequence: &mut self.sequence, token, limits: *limits, chooser };
            return drafter.step(&mut self.runner, &mut [lane]).map(drop);
        }
        let logits = self.decode(token)?;
        chooser.choose(logits, self.tokens(), None);
        Ok(())
    }

    /// Appends the next token of the last step's draft, if that was right and nothing has happened to the sequence since.
    pub(crate) fn append_accepted(&mut self) -> bool {
        let has_appended = self.sequence.append_accepted();
        self.runner.stats_mut().decode.tokens += u64::from(has_appended);
        has_appended
    }
}
