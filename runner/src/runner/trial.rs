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
    /// Decodes, in one step, each sequence's sampled token and the draft after it, and appends the first.
    ///
    /// `next_is_right` is given a sequence's index and each of its tokens' logits in turn, of shape `[vocabulary]`, until it
    /// says that the draft does not have the token that follows. The drafts before that are then for
    /// [`Sequence::append_accepted`] to append.
    pub(crate) fn verify<'a>(
        &mut self,
        drafts: impl IntoIterator<Item = (&'a mut Sequence, &'a [u32])>,
        mut next_is_right: impl FnMut(usize, Tensor) -> bool,
    ) -> Result<()> {
        let mut segments = Vec::new();
        for (sequence, tokens) in drafts {
            let segment = segments.push_mut(Segment::new(sequence, tokens, Phase::Decode, Logits::All));
            segment.trial = (tokens.len() > 1).then(Trial::default);
        }
        let scheduled = self.schedule(&segments)?;
        let mut open_step = self.run(&scheduled, &mut segments)?;

        // For each segment, the rows that may still be judged.
        let mut unjudged: Vec<_> = scheduled.schedule.segments.iter().map(|placed| placed.rows.clone()).collect();
        let mut hidden_states = Vec::new();
        for pass in self.logit_passes(&scheduled.schedule) {
            // A pass of nothing but rows after wrong tokens is never run.
            if !unjudged.iter().any(|rows| !rows.is_empty() && pass.contains(&rows.start)) {
                continue;
            }
            self.read_hidden_states_up_to(pass.start, &mut hidden_states)?;
            let logits = self.logits(&pass, &segments, &mut hidden_states)?;
            let judging = Instant::now();
            for (index, rows) in unjudged.iter_mut().enumerate() {
                while rows.start < rows.end && pass.contains(&rows.start) {
                    if let Some(trial) = &mut segments[index].trial {
                        trial.kept += 1;
                    }
                    let goes_on = next_is_right(index, logits.get(rows.start - pass.start)?);
                    rows.start = if goes_on { rows.start + 1 } else { rows.end };
                }
            }
            open_step.exclude(judging.elapsed());
        }

        let stats = &mut self.executor.stats;
        for segment in &segments {
            stats.drafted += segment.tokens.len() as u64 - 1;
            stats.accepted += segment.kept() as u64 - 1;
        }
        stats.verifying_steps += u64::from(segments.iter().any(|segment| segment.trial.is_some()));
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
