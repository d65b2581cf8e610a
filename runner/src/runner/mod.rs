//! The runner: a loaded model, through which any number of sequences take steps.

mod cache;
mod head;
#[cfg(test)]
mod head_tests;
mod load;
mod prefill;
mod schedule;
mod step;
#[cfg(test)]
mod tests;
mod trial;

use hotseat_cache_policies::PolicyChoice;
use hotseat_cache_policies::trace::Phase;

use crate::drafts::RoutingMemo;
use crate::executor::Executor;
use crate::forced::Forced;
use crate::network::Network;
use crate::observers::Observers;
use crate::plan::HOST;
use crate::poison::Poison;
use crate::sequence::Allocator;
use crate::{Error, Interrupt, Plan, Result, SavedSequence, Sequence, Stats};

/// The most memory that an engine has held on a GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DevicePeak {
    /// The GPU's id.
    pub id: String,
    /// By the back end's own count.
    pub bytes: u64,
    /// By the driver's, where it gives one. It is read now, which is the peak unless a sequence has been freed.
    pub driver_bytes: Option<u64>,
}

/// A loaded model and its expert cache, which any number of [`Sequence`]s share. For one, [`Engine`](crate::Engine) is
/// shorter.
///
/// A [step](Self::step) is a list of [`Segment`](crate::Segment)s, each some tokens of one sequence. A prompt, the next
/// token of a reply, a draft to verify and four clients at once are all such lists.
///
/// ```no_run
/// use candle_core::{Device, Tensor};
/// use hotseat_checkpoint::Checkpoint;
/// use hotseat_runner::{Options, Plugins, Runner, Segment};
///
/// let mut options = Options::default();
/// options.sequences = 2;
/// let plugins = Plugins::new(hotseat_backend_cpu::CpuPlugin);
/// let mut runner = Runner::load(&Checkpoint::open("model.gguf")?, &plugins, &options)?;
/// let ids = |ids: &[u32]| Tensor::new(ids, &Device::Cpu);
///
/// let mut first = runner.new_sequence(1024)?;
/// let mut second = runner.new_sequence(1024)?;
/// runner.prefill(&mut first, &ids(&[17, 9, 4])?)?;
///
/// // One sequence decodes while the other takes its prompt. Each gets logits of `[1, vocabulary]`.
/// let logits = runner.step([Segment::decode(&mut first, &ids(&[5])?)?, Segment::prefill(&mut second, &ids(&[8, 2])?)?])?;
///
/// let saved = runner.save(&first)?;
/// runner.free(first)?;
/// let mut first = runner.restore(&saved, 2048)?;
/// first.truncate(3);
/// # Ok::<(), hotseat_runner::Error>(())
/// ```
pub struct Runner {
    plan: Plan,
    network: Network,
    pub(crate) executor: Executor,
    allocator: Allocator,
    observers: Observers,
    policy: PolicyChoice,
    forced: Option<Forced>,
    /// Present if drafts are priced by their experts.
    pub(crate) routing_memo: Option<RoutingMemo>,
    poison: Poison,
    pub(crate) interrupt: Interrupt,
}

impl Runner {
    /// What is where.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.network.vocabulary()
    }

    /// An empty sequence with room for `context` tokens, which may be up to [`Plan::context`].
    ///
    /// The plan has room for [`Options::sequences`](crate::Options::sequences) of that full length. More are made as
    /// long as each GPU has memory to spare, and are then refused.
    pub fn new_sequence(&mut self, context: usize) -> Result<Sequence> {
        self.allocator.new_sequence(context, &mut self.executor.devices)
    }

    /// Drops a sequence and frees its memory at once. A back end that cannot free memory keeps it for the next sequence
    /// that fits in it.
    pub fn free(&mut self, sequence: Sequence) -> Result<()> {
        self.allocator.check_made(&sequence)?;
        drop(sequence);
        self.allocator.free_dropped(&mut self.executor.devices)
    }

    /// Lets a sequence be [cut back](Sequence::truncate) to its present length, if it is recurrent or keeps
    /// [only its windows](crate::Options::swa_full). The shortest snapshot and the three that were last made or used are
    /// kept. Other sequences need none.
    pub fn snapshot(&mut self, sequence: &mut Sequence) -> Result<()> {
        self.allocator.check_made(sequence)?;
        self.fold(sequence)?;
        if self.network.has_prediction_head() {
            // Otherwise the snapshot would hold a whole micro-batch of hidden states.
            let work = self.executor.begin_step(0, &[]);
            self.keep_head_near(sequence)?;
            self.executor.end_drafting(work, Phase::Prefill);
        }
        sequence.snapshot(sequence.tokens().len(), &mut self.executor.devices)
    }

    pub(crate) fn resume(&mut self, sequence: &mut Sequence) -> Result<()> {
        self.allocator.check_made(sequence)?;
        sequence.resume(&mut self.executor.devices)
    }

    /// Copies a sequence to RAM, its snapshots included, and leaves it as it is. A back end may decline.
    pub fn save(&mut self, sequence: &Sequence) -> Result<SavedSequence> {
        self.allocator.check_made(sequence)?;
        SavedSequence::of(sequence, sequence.tokens().len(), &mut self.executor.devices)
    }

    /// The same for its first `len` tokens, which it must be able to go on from. It may have been through a draft's trial.
    pub(crate) fn save_start(&mut self, sequence: &mut Sequence, len: usize) -> Result<SavedSequence> {
        self.fold(sequence)?;
        SavedSequence::of(sequence, len, &mut self.executor.devices)
    }

    pub(crate) fn placeholder_sequence(&self) -> Sequence {
        self.allocator.placeholder()
    }

    /// A new sequence, with room for `context` tokens, that goes on exactly as the saved one would have.
    pub fn restore(&mut self, saved: &SavedSequence, context: usize) -> Result<Sequence> {
        saved.restore(context, &mut self.allocator, &mut self.executor.devices)
    }

    /// Listens to another handle, in place of [`Options::interrupt`](crate::Options::interrupt).
    pub fn set_interrupt(&mut self, interrupt: Interrupt) {
        self.interrupt = interrupt;
    }

    /// The totals so far, over all sequences.
    pub fn stats(&self) -> Stats {
        self.executor.stats
    }

    /// The totals so far, which then start again from zero.
    pub fn take_stats(&mut self) -> Stats {
        std::mem::take(&mut self.executor.stats)
    }

    pub(crate) fn stats_mut(&mut self) -> &mut Stats {
        &mut self.executor.stats
    }

    /// The most memory held at once on each GPU.
    pub fn device_peaks(&self) -> Vec<DevicePeak> {
        let gpus = self.executor.devices[HOST + 1..].iter().map(|device| &device.backend);
        gpus.map(|gpu| DevicePeak {
            id: gpu.device().id.clone(),
            bytes: gpu.usage().peak_bytes,
            driver_bytes: gpu.driver_bytes(),
        })
        .collect()
    }

    pub(crate) fn device_peak_bytes(&self) -> u64 {
        self.executor.usage().peak_bytes
    }

    /// The number of prompt tokens in a step from which experts are streamed to a GPU, if they ever are.
    pub fn streams_from(&self) -> Option<usize> {
        self.executor.offload.streams_from()
    }

    /// The rate at which uploads have crossed the link, in bytes a second, if there were any.
    pub fn link_speed(&self) -> Option<f64> {
        self.executor.offload.vram.mover()?.speed()
    }

    pub(crate) fn measure_read_bandwidth(&mut self) -> Result<Option<f64>> {
        Ok(self.executor.devices[HOST].backend.measure_read_bandwidth()?)
    }

    /// Checks that there are tokens, and that the model knows them.
    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary();
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        if tokens.is_empty() { Err(Error::EmptyPrompt) } else { Ok(()) }
    }

    /// Checks that tokens can be appended to a sequence.
    pub(crate) fn check_append(&self, sequence: &Sequence, tokens: &[u32]) -> Result<()> {
        self.allocator.check_made(sequence)?;
        self.check_tokens(tokens)?;
        sequence.check_room(tokens.len())
    }
}
