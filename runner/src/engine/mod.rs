//! The engine: one sequence of tokens, and the cache that serves it.

mod step;

use candle_core::Tensor;
use hotseat_backend_api::Error::{OutOfMemory, Unsupported};
use hotseat_backend_api::Usage;
use hotseat_cache_policies::trace::Control;
use hotseat_cache_policies::{Allowance, Counts, PolicyChoice};
use hotseat_checkpoint::Checkpoint;

use crate::device::Device;
use crate::forced::Forced;
use crate::history::History;
use crate::load::Planned;
use crate::network::{Loaded, Network, Phase};
use crate::offload::Offload;
use crate::plan::{HOST, MODEST_CONTEXT};
use crate::poison::{Poison, contain};
use crate::recorder::Recorder;
use crate::sequence::Sequence;
use crate::shadows::Shadows;
use crate::{Error, Interrupt, Options, Plan, Plugins, Result, Stats, Timeline};

/// The most memory that an engine has held on a GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DevicePeak {
    /// The GPU's id.
    pub id: String,
    /// By the back end's own count.
    pub bytes: u64,
    /// By the driver's, where it gives one. It is read now, which is the peak since an engine frees nothing.
    pub driver_bytes: Option<u64>,
}

/// A loaded model, with its KV cache and its expert cache.
pub struct Engine {
    // Before the network, so that the uploader stops before its device closes.
    pub(crate) offload: Offload,
    network: Network,
    plan: Plan,
    policy: PolicyChoice,
    interrupt: Interrupt,
    timeline: Timeline,
    forced: Option<Forced>,
    sequence: Sequence,
    pub(crate) poison: Poison,
    pub(crate) recorder: Recorder,
    pub(crate) shadows: Shadows,
    pub(crate) history: Option<History>,
    pub(crate) stats: Stats,
}

impl Engine {
    /// Plans, opens the devices, and puts the weights on them.
    ///
    /// Unless weights are [mapped](crate::LoadMode), the engine then has no more need of the checkpoint's files.
    pub fn load(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options) -> Result<Self> {
        let policy = options.live_policy()?;
        let planned = Planned::new(checkpoint, plugins, options, false)?;
        let context = planned.plan.context();
        let may_shrink = options.context.is_none() && context > MODEST_CONTEXT;
        match Self::from_plan(planned, policy, options) {
            // A device has limits that a plan cannot see, such as the size of one buffer.
            Err(Error::Backend(cause @ (OutOfMemory { .. } | Unsupported { .. }))) if may_shrink => {
                let shorter = Options { default_context: MODEST_CONTEXT.max(context / 2), ..options.clone() };
                let mut engine = Self::load(checkpoint, plugins, &shorter)?;
                engine.plan.explain_context(options.default_context);
                engine.plan.warnings.push(format!("the context was shortened, since with {context}: {cause}"));
                Ok(engine)
            }
            result => result,
        }
    }

    fn from_plan(planned: Planned, policy: PolicyChoice, options: &Options) -> Result<Self> {
        let Planned { model, mut plan, mut backends } = planned;
        for gpu in backends[1..].iter_mut().filter(|_| options.timeline.is_recording()) {
            let warning =
                format!("{} has no timestamps, so the time line shows only the waits for it", gpu.device().id);
            plan.warnings.extend((!gpu.record_spans()).then_some(warning));
        }
        let forced = options.routing.clone().map(|trace| Forced::new(trace, plan.cache().shape())).transpose()?;

        let devices = backends
            .into_iter()
            .map(|backend| Device::new(backend, &plan.buffers, options.timeline.clone()))
            .collect::<Result<_>>()?;
        let Loaded { mut network, stores, warning } = Network::load(model, devices, &plan, options)?;
        plan.warnings.extend(warning);
        let offload = contain(|| Offload::new(&plan, &mut network.devices, stores, &policy, options))?;
        let (interrupt, timeline) = (options.interrupt.clone(), options.timeline.clone());
        let (shadows, (sequence, poison, recorder, history, stats)) =
            (contain(|| Shadows::new(&options.shadows, &plan))?, Default::default());
        let mut engine = Self {
            offload,
            network,
            plan,
            policy,
            interrupt,
            timeline,
            forced,
            sequence,
            poison,
            recorder,
            shadows,
            history,
            stats,
        };
        if options.warm_up {
            engine.warm_up()?;
        }
        engine
            .plan
            .warnings
            .extend(engine.network.devices.iter_mut().flat_map(|device| device.backend.take_warnings()));
        Ok(engine)
    }

    /// What is where.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.network.vocabulary()
    }

    /// The sequence so far.
    pub fn tokens(&self) -> &[u32] {
        &self.sequence.tokens
    }

    /// Forgets all but the first `len` tokens at most, and returns how many are left: a recurrent model goes back
    /// only to a [`snapshot`](Self::snapshot), or to the start. The expert cache keeps its contents.
    pub fn truncate(&mut self, len: usize) -> usize {
        self.recorder.end_request();
        self.sequence.truncate(len, &self.network)
    }

    /// Lets a recurrent model come back to this length. The shortest and the latest three are kept; other models need none.
    pub fn snapshot(&mut self) -> Result<()> {
        self.sequence.snapshot(&mut self.network)
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.network.is_recurrent()
    }

    /// Appends a prompt, and returns the logits of its last token, of shape `[vocabulary]`.
    pub fn prefill(&mut self, tokens: &[u32]) -> Result<Tensor> {
        self.check(tokens)?;
        let micro_batch = self.plan.buffers.micro_batch;
        let (earlier, last) = tokens.split_at((tokens.len() - 1) / micro_batch * micro_batch);
        if self.is_observed() || self.forced.is_some() || self.plan.devices.len() == 1 {
            earlier
                .chunks(micro_batch)
                .try_for_each(|batch| self.step::<Error>(Phase::Prefill, batch, 0..0, &mut |_| Ok(())))?;
        } else if !earlier.is_empty() {
            self.pipeline(earlier)?;
        }
        self.last_logits(Phase::Prefill, last)
    }

    /// Appends one token as a decode step, and returns its logits, of shape `[vocabulary]`.
    pub fn decode(&mut self, token: u32) -> Result<Tensor> {
        self.check(&[token])?;
        self.last_logits(Phase::Decode, &[token])
    }

    /// Appends tokens, and hands over the logits of all of them, a few rows at a time, as `[rows, vocabulary]`. With
    /// a micro-batch of 1 every token is a decode step.
    pub fn score<E: From<Error>>(
        &mut self,
        tokens: &[u32],
        mut each: impl FnMut(Tensor) -> Result<(), E>,
    ) -> Result<(), E> {
        self.check(tokens)?;
        let (micro_batch, vocabulary) = (self.plan.buffers.micro_batch, self.vocabulary());
        let phase = if micro_batch == 1 { Phase::Decode } else { Phase::Prefill };
        tokens.chunks(micro_batch).try_for_each(|batch| {
            self.step(phase, batch, 0..batch.len(), &mut |rows| {
                let shape = (rows.len() / vocabulary, vocabulary);
                each(Tensor::from_vec(rows, shape, &candle_core::Device::Cpu).map_err(Error::from)?)
            })
        })
    }

    /// The cache policy in force.
    pub fn policy(&self) -> &PolicyChoice {
        &self.policy
    }

    /// Swaps the cache policy between two tokens. The cache keeps its contents, and on an error its old policy.
    pub fn set_policy(&mut self, policy: &PolicyChoice) -> Result<()> {
        self.offload.set_policy(policy)?;
        self.policy = policy.clone();
        self.recorder.control(&Control::Policy(policy.to_string()))
    }

    /// Empties the expert cache, and makes the policy forget what it has learnt. A forced routing starts again.
    pub fn reset_cache(&mut self) -> Result<()> {
        contain(|| self.offload.cache.reset(&self.policy).map_err(Error::from).and_then(|()| self.shadows.reset()))?;
        self.poison = Poison::default();
        self.forced.iter_mut().for_each(Forced::rewind);
        self.recorder.control(&Control::Reset)
    }

    /// The ration on background uploads.
    pub fn allowance(&self) -> Allowance {
        self.offload.cache.allowance()
    }

    /// The experts that the policy holds, as layer and expert.
    pub fn resident(&self) -> impl Iterator<Item = (usize, usize)> {
        let geometry = self.plan.cache();
        self.offload.cache.slots().resident().map(|key| (geometry.layer(key), geometry.expert(key)))
    }

    /// What each of [`Options::shadows`] would have counted in decoding.
    pub fn shadows(&self) -> impl Iterator<Item = (&PolicyChoice, Counts)> {
        self.shadows.counts()
    }

    /// Listens to another handle, in place of [`Options::interrupt`].
    pub fn set_interrupt(&mut self, interrupt: Interrupt) {
        self.interrupt = interrupt;
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// The totals so far, which then start again from zero.
    pub fn take_stats(&mut self) -> Stats {
        std::mem::take(&mut self.stats)
    }

    /// The most memory held at once on each GPU.
    pub fn device_peaks(&self) -> Vec<DevicePeak> {
        let peak = |Device { backend, .. }: &Device| DevicePeak {
            id: backend.device().id.clone(),
            bytes: backend.usage().peak_bytes,
            driver_bytes: backend.driver_bytes(),
        };
        self.network.devices[1..].iter().map(peak).collect()
    }

    /// The same on all of them together, in bytes.
    pub fn device_peak_bytes(&self) -> u64 {
        self.usage().peak_bytes
    }

    /// The micro-batch from which prefill streams experts to a GPU, if it ever does.
    pub fn streams_from(&self) -> Option<usize> {
        self.offload.streams_from()
    }

    /// The rate at which uploads have crossed the link, in bytes a second, if there were any.
    pub fn link_speed(&self) -> Option<f64> {
        self.offload.link_speed()
    }

    /// Times the CPU's threads reading its experts, in bytes a second, if they are enough to tell.
    pub fn measure_read_bandwidth(&mut self) -> Result<Option<f64>> {
        Ok(self.network.devices[HOST].backend.measure_read_bandwidth()?)
    }

    fn usage(&self) -> Usage {
        self.network.devices.iter().map(|device| device.backend.usage()).fold(Usage::default(), |mut sum, usage| {
            sum.syncs += usage.syncs;
            sum.allocations += usage.allocations;
            sum.peak_bytes += usage.peak_bytes;
            sum
        })
    }

    /// Checks that [`generate`](Self::generate) would take a prompt.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        self.check_after(0, prompt)
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        self.check_after(self.tokens().len(), tokens)
    }

    fn check_after(&self, held: usize, tokens: &[u32]) -> Result<()> {
        let (needed, context, vocabulary) = (held + tokens.len(), self.plan.context(), self.vocabulary());
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Error::UnknownToken { token, vocabulary }),
            None if tokens.is_empty() => Err(Error::EmptyPrompt),
            None if needed > context => Err(Error::ContextFull { needed, context }),
            None => Ok(()),
        }
    }
}
