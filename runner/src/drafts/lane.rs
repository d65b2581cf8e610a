//! One sequence's part in a step with drafts: what its caller gives, and what comes of it.

use candle_core::Tensor;

use super::forced::ForcedAcceptance;
use super::record::Asked;
use crate::{Sampling, Sequence};

/// Says which token follows each position of a step.
pub(crate) trait Chooser {
    /// The settings that it samples with, if it does.
    fn sampling(&self) -> Option<&Sampling>;

    /// The token after `history`, whose logits these are. If one is `forced`, it is that. There is none if it cannot
    /// go on, which ends its part in the step and is no failure of the other lanes.
    fn choose(&mut self, logits: Tensor, history: &[u32], forced: Option<u32>) -> Option<u32>;
}

/// Where a reply is going to end.
#[derive(Clone, Copy)]
pub(crate) struct DraftLimits<'a> {
    pub(crate) longest: usize,
    pub(crate) end_tokens: &'a [u32],
}

/// A sequence that is about to be decoded.
pub(crate) struct Lane<'a> {
    pub(crate) sequence: &'a mut Sequence,
    /// The token that was sampled last, which the step appends.
    pub(crate) token: u32,
    pub(crate) limits: DraftLimits<'a>,
    pub(crate) chooser: &'a mut dyn Chooser,
}

/// What a step has been for one lane.
#[derive(Default)]
pub(crate) struct Lap {
    /// The sequence, the sampled token and the draft.
    pub(super) text: Vec<u32>,
    /// The draft's length.
    pub(crate) drafted: usize,
    /// For each source.
    pub(super) asked: Vec<Asked>,
    /// What the chooser has chosen. All but the last were the draft's.
    pub(super) yielded: Vec<u32>,
}

impl Lap {
    /// The sampled token and the draft.
    pub(super) fn rows(&self) -> &[u32] {
        &self.text[self.text.len() - self.drafted - 1..]
    }

    /// Has the chooser choose from the next row's logits, and tells whether the draft has that token.
    pub(super) fn judge(
        &mut self,
        logits: Tensor,
        chooser: &mut dyn Chooser,
        forced: Option<&mut ForcedAcceptance>,
    ) -> bool {
        let (settled, draft) = self.text.split_at(self.text.len() - self.drafted);
        let forced = forced.and_then(|forced| forced.next_token(&self.yielded, &self.asked, draft));
        let history = &self.text[..settled.len() + self.yielded.len()];
        let Some(token) = chooser.choose(logits, history, forced) else { return false };
        let is_drafted = draft.get(self.yielded.len()) == Some(&token);
        self.yielded.push(token);
        is_drafted
    }
}
