//! The engine: a runner with one sequence, and tokens as plain slices.

use std::io::Write;

use candle_core::Tensor;
use hotseat_cache_policies::trace::{Phase, Trace};
use hotseat_cache_policies::{Allowance, Counts, PolicyChoice};
use hotseat_checkpoint::Checkpoint;

use crate::drafts::Drafter;
use crate::{DevicePeak, Error, Interrupt, Logits, Options, Plan, Plugins, Result, Runner, Segment, Sequence, Stats};

/// A loaded model with one sequence: the short way to use a [`Runner`].
pub struct Engine {
    pub(crate) runner: Runner,
    pub(crate) sequence: Sequence,
    /// Present if the plan has drafts.
    pub(crate) drafter: Option<Drafter>,
}

/// The sequence.
impl Engine {
    /// Plans, opens the devices, and puts the weights on them.
    ///
    /// Unless weights are [mapped](crate::LoadMode), the engine then has no more need of the checkpoint's files.
    pub fn load(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options) -> Result<Self> {
        let (mut runner, sequence) = Runner::load_with_sequence(checkpoint, plugins, options)?;
        let drafter = Drafter::load(&mut runner, plugins, options)?;
        Ok(Self { runner, sequence, drafter })
    }

    /// The sequence so far.
    pub fn tokens(&self) -> &[u32] {
        self.sequence.tokens()
    }

    /// Forgets all but the first `len` tokens at most, and returns how many are left, which may be only those of a
    /// [`snapshot`](Self::snapshot), or none: see [`Sequence::truncate`]. The expert cache keeps its contents.
    pub fn truncate(&mut self, len: usize) -> usize {
        self.sequence.truncate(len)
    }

    /// Lets any model come back to this length. See [`Runner::snapshot`].
    pub fn snapshot(&mut self) -> Result<()> {
        self.runner.snapshot(&mut self.sequence)
    }

    /// Copies the snapshot that a cut went back to onto the devices. The next step does so anyway, so this is only for
    /// a benchmark that leaves the copy out of that step's time.
    pub fn resume(&mut self) -> Result<()> {
        self.runner.resume(&mut self.sequence)
    }

    /// Appends a prompt, and returns the logits of its last token, of shape `[vocabulary]`.
    pub fn prefill(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let logits = self.runner.prefill_ids(&mut self.sequence, tokens)?;
        self.show_prompt_to_drafter()?;
        Ok(logits)
    }

    /// Appends one token as a decode step, and returns its logits, of shape `[vocabulary]`.
    pub fn decode(&mut self, token: u32) -> Result<Tensor> {
        self.runner.last_logits(&mut self.sequence, Phase::Decode, &[token])
    }

    /// Appends tokens, and hands over the logits of all of them, a few rows at a time, as `[rows, vocabulary]`. With
    /// a micro-batch of 1 every token is a decode step.
    pub fn score<E: From<Error>>(
        &mut self,
        tokens: &[u32],
        each: impl FnMut(Tensor) -> Result<(), E>,
    ) -> Result<(), E> {
        self.score_last(tokens, tokens.len(), each)
    }

    /// [`score`](Self::score), but only the logits of the last `scored` tokens are computed and handed over.
    pub fn score_last<E: From<Error>>(
        &mut self,
        tokens: &[u32],
        scored: usize,
        mut each: impl FnMut(Tensor) -> Result<(), E>,
    ) -> Result<(), E> {
        self.runner.check_append(&self.sequence, tokens)?;
        let micro_batch = self.plan().micro_batch();
        let phase = if micro_batch == 1 { Phase::Decode } else { Phase::Prefill };
        let mut unscored = tokens.len().saturating_sub(scored);
        for tokens in tokens.chunks(micro_batch) {
            let segment = Segment { unscored, ..Segment::new(&mut self.sequence, tokens, phase, Logits::All) };
            unscored = unscored.saturating_sub(tokens.len());
            self.runner.step_delivering(&mut [segment], &mut |_, logits| each(logits))?;
        }
        Ok(())
    }

    /// Checks that [`generate`](Self::generate) would take a prompt.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        self.runner.check_tokens(prompt)?;
        let context = self.sequence.context();
        if prompt.len() > context { Err(Error::ContextFull { needed: prompt.len(), context }) } else { Ok(()) }
    }
}

/// The model and its expert cache, which are the runner's.
impl Engine {
    /// What is where.
    pub fn plan(&self) -> &Plan {
        self.runner.plan()
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.runner.vocabulary()
    }

    /// The cache policy in force.
    pub fn policy(&self) -> &PolicyChoice {
        self.runner.policy()
    }

    /// Swaps the cache policy between two tokens. See [`Runner::set_policy`].
    pub fn set_policy(&mut self, policy: &PolicyChoice) -> Result<()> {
        self.runner.set_policy(policy)
    }

    /// Empties the expert cache. See [`Runner::reset_cache`].
    pub fn reset_cache(&mut self) -> Result<()> {
        self.runner.reset_cache()
    }

    /// The limit on background uploads.
    pub fn allowance(&self) -> Allowance {
        self.runner.allowance()
    }

    /// The experts that the policy holds, as layer and expert.
    pub fn resident(&self) -> impl Iterator<Item = (usize, usize)> {
        self.runner.resident()
    }

    /// What the cache has counted, in the way that a shadow counts. See [`Runner::cache_counts`].
    pub fn cache_counts(&self) -> Counts {
        self.runner.cache_counts()
    }

    /// What each of [`Options::shadows`] would have counted in decoding.
    pub fn shadows(&self) -> impl Iterator<Item = (&PolicyChoice, Counts)> {
        self.runner.shadows()
    }

    /// Records every step from now on. A new request begins at each [`truncate`](Self::truncate). See [`Runner::record`].
    pub fn record(&mut self, out: impl Write + Send + 'static) -> Result<()> {
        self.runner.record(out)
    }

    /// Starts to keep the cache's state, from a saved one if given. See [`Runner::keep_cache_state`].
    pub fn keep_cache_state(&mut self, saved: Option<&Trace>) -> Result<usize> {
        self.runner.keep_cache_state(saved)
    }

    /// Writes the cache's state, and tells whether there was any. See [`Runner::save_cache_state`].
    pub fn save_cache_state(&self, out: impl Write + Send + 'static) -> Result<bool> {
        self.runner.save_cache_state(out)
    }

    /// Listens to another handle, in place of [`Options::interrupt`].
    pub fn set_interrupt(&mut self, interrupt: Interrupt) {
        self.runner.set_interrupt(interrupt);
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        self.runner.stats()
    }

    /// The totals so far, which then start again from zero.
    pub fn take_stats(&mut self) -> Stats {
        self.runner.take_stats()
    }

    /// The most memory held at once on each GPU.
    pub fn device_peaks(&self) -> Vec<DevicePeak> {
        self.runner.device_peaks()
    }

    /// The same on all of them together, in bytes.
    pub fn device_peak_bytes(&self) -> u64 {
        self.runner.device_peak_bytes()
    }

    /// The micro-batch from which prefill streams experts to a GPU, if it ever does.
    pub fn streams_from(&self) -> Option<usize> {
        self.runner.streams_from()
    }

    /// The rate at which uploads have crossed the link, in bytes a second, if there were any.
    pub fn link_speed(&self) -> Option<f64> {
        self.runner.link_speed()
    }

    /// Times the CPU's threads reading its experts, in bytes a second, if they are enough to tell.
    pub fn measure_read_bandwidth(&mut self) -> Result<Option<f64>> {
        self.runner.measure_read_bandwidth()
    }
}
