//! Steps of which only the first few tokens stay: [trials](crate::sequence).

use std::time::Instant;

use candle_core::Tensor;
use hotseat_cache_policies::trace::Phase;

use super::Runner;
use crate::plan::HOST;
use crate::poison::contain;
use crate::segment::Trial;
use crate::{Logits, Result, Segment, Sequence};

impl Runner {
    /// Decodes a sampled token and the draft after it in one step, and appends the first.
    ///
    /// `next_is_right` is given each token's logits in turn, of shape `[vocabulary]`, until it says that the draft does not
    /// have the token that follows. The drafts before that are then for [`Sequence::append_accepted`] to append.
    pub(crate) fn verify(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        mut next_is_right: impl FnMut(Tensor) -> Result<bool>,
    ) -> Result<()> {
        let mut segments = [Segment::new(sequence, tokens, Phase::Decode, Logits::All)];
        segments[0].trial = (tokens.len() > 1).then(Trial::default);
        let scheduled = self.schedule(&segments)?;
        let mut open_step = self.run(&scheduled, &mut segments)?;

        let mut kept = 0;
        let mut hidden_states = Vec::new();
        // The passes after a wrong token are never run.
        'passes: for pass in self.logit_passes(&scheduled.schedule) {
            let logits = self.logits(&pass, &mut hidden_states)?;
            for row in 0..pass.len() {
                kept += 1;
                let judging = Instant::now();
                let goes_on = next_is_right(logits.get(row)?)?;
                open_step.exclude(judging.elapsed());
                if !goes_on {
                    break 'passes;
                }
            }
        }

        if let Some(trial) = &mut segments[0].trial {
            trial.kept = kept;
            let stats = &mut self.executor.stats;
            stats.drafted += tokens.len() as u64 - 1;
            stats.accepted += kept as u64 - 1;
            stats.verifying_steps += 1;
        }
        self.post_process(&scheduled, &mut segments, &hidden_states, open_step)
    }

    /// The logits that the sequence would have after some more tokens, of shape `[vocabulary]`. It keeps none of them.
    pub(crate) fn logits_if(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<Tensor> {
        let mut segment = Segment::new(sequence, tokens, Phase::Prefill, Logits::Last);
        segment.trial = Some(Trial::default());
        Ok(self.step([segment])?[0].squeeze(0)?)
    }

    /// Has a GPU fold now, where the next step would.
    pub(crate) fn start_folding(&mut self, sequence: &mut Sequence) -> Result<()> {
        let device = self.network.output_device();
        if device == HOST || !sequence.has_unfolded_tokens() {
            return Ok(());
        }
        self.fold(sequence)?;
        self.executor.devices[device].submit()
    }

    /// Brings a sequence's recurrent states up to date after a trial.
    pub(super) fn fold(&mut self, sequence: &mut Sequence) -> Result<()> {
        sequence.fold_with(|positions, memory| contain(|| self.network.fold(positions, memory, &mut self.executor)))
    }
}
