//! From a checkpoint to a runner that is ready for its first step.

use hotseat_backend_api::Error::{OutOfMemory, Unsupported};
use hotseat_cache_policies::PolicyChoice;
use hotseat_checkpoint::Checkpoint;

use super::Runner;
use crate::executor::{Executor, open_devices};
use crate::forced::Forced;
use crate::network::{Batch, HeadPass, Loaded, Network};
use crate::observers::{Observers, Recorder, Requests, Shadows};
use crate::plan::{HOST, MODEST_CONTEXT};
use crate::planned::{Planned, Purpose};
use crate::poison::{Poison, contain};
use crate::sequence::Allocator;
use crate::{DraftKind, DraftSources, Error, Options, Plugins, Result, Sequence, Stats};

/// Enough that a GPU takes its batched kernels.
const WARM_UP_TOKENS: usize = 8;

impl Runner {
    /// Plans, opens the devices, and puts the weights on them.
    ///
    /// Unless weights are [mapped](crate::LoadMode) or experts [stay on disk](Options::ram_cache), the runner then has no
    /// more need of the checkpoint's files.
    pub fn load(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options) -> Result<Self> {
        if options.drafts.sources != DraftSources::None {
            let problem = "a `Runner` makes no drafts; load an `Engine`, or leave `Options::drafts` at its default";
            return Err(Error::Options(problem.into()));
        }
        let (mut runner, sequence) = Self::load_with_sequence(checkpoint, plugins, options)?;
        runner.free(sequence)?;
        Ok(runner)
    }

    /// Also returns an empty sequence of the plan's whole context. Making one is what proves that the devices can.
    pub(crate) fn load_with_sequence(
        checkpoint: &Checkpoint,
        plugins: &Plugins,
        options: &Options,
    ) -> Result<(Self, Sequence)> {
        let policy = options.live_policy()?;
        let planned = Planned::new(checkpoint, plugins, options, Purpose::Loading)?;
        let context = planned.plan.context();
        let may_shrink = options.context.is_none() && context > MODEST_CONTEXT;
        let has_unnamed_head =
            planned.plan.outline.drafts.head.is_some() && options.drafts.sources == DraftSources::Auto;
        match Self::from_plan(planned, policy, options) {
            // A device has limits that a plan cannot see, such as the size of one buffer.
            Err(Error::Backend(cause @ (OutOfMemory { .. } | Unsupported { .. }))) if may_shrink => {
                let shorter = Options { default_context: MODEST_CONTEXT.max(context / 2), ..options.clone() };
                let (mut runner, sequence) = Self::load_with_sequence(checkpoint, plugins, &shorter)?;
                runner.plan.explain_context(options.default_context);
                runner.plan.warnings.push(format!("the context was shortened, since with {context}: {cause}"));
                Ok((runner, sequence))
            }
            // If the fault is not the head's, the second try meets it too.
            Err(cause) if has_unnamed_head && !matches!(cause, Error::Interrupted) => {
                let mut headless = options.clone();
                headless.drafts.sources = DraftSources::Named(vec![DraftKind::LookUp]);
                headless.drafts.file = None;
                let (mut runner, sequence) = Self::load_with_sequence(checkpoint, plugins, &headless)?;
                runner.plan.warnings.push(format!("the prediction head is left out, since with it: {cause}"));
                Ok((runner, sequence))
            }
            result => result,
        }
    }

    pub(super) fn from_plan(planned: Planned, policy: PolicyChoice, options: &Options) -> Result<(Self, Sequence)> {
        let Planned { model, mut plan, mut backends } = planned;
        if options.timeline.is_recording() {
            for gpu in &mut backends[HOST + 1..] {
                if !gpu.record_spans() {
                    let id = &gpu.device().id;
                    plan.warnings.push(format!("{id} has no timestamps, so the time line shows only the waits for it"));
                }
            }
        }
        let forced = match &options.routing {
            Some(trace) => Some(Forced::new(trace.clone(), plan.cache().shape(), plan.signals())?),
            None => None,
        };

        let mut devices = open_devices(backends, &plan, options)?;
        // Before the weights, so that a context that a device refuses is found out without reading them.
        let mut allocator = Allocator::new(&plan);
        let sequence = allocator.new_sequence(plan.context(), &mut devices)?;
        let Loaded { network, host_experts, warnings } = Network::load(model, &mut devices, &plan, options)?;
        plan.warnings.extend(warnings);
        let executor = Executor::new(&plan, devices, host_experts, &policy, options)?;
        let shadows = contain(|| Shadows::new(&options.shadows, &plan))?;

        let mut runner = Self {
            plan,
            network,
            executor,
            allocator,
            observers: Observers {
                requests: Requests::default(),
                recorder: Recorder::default(),
                shadows,
                history: None,
            },
            policy,
            forced,
            routing_memo: None,
            poison: Poison::default(),
            interrupt: options.interrupt.clone(),
        };
        if options.warm_up {
            let outcome = contain(|| runner.warm_up(&sequence));
            outcome.map_err(|error| sequence.memory().explain(error, WARM_UP_TOKENS, &mut runner.executor.devices))?;
        }
        for device in &mut runner.executor.devices {
            runner.plan.warnings.extend(device.backend.take_warnings());
        }
        Ok((runner, sequence))
    }

    /// Runs a few tokens and then one, so that every kernel is compiled and every buffer touched. The policy sees
    /// nothing of it, and the sequence stays empty: what this leaves in its memory, its first step overwrites.
    fn warm_up(&mut self, empty: &Sequence) -> Result<()> {
        for len in [WARM_UP_TOKENS.min(self.plan.micro_batch()), 1] {
            self.check_interrupt()?;
            let tokens: Vec<u32> = (0..len).map(|token| (token % self.vocabulary()) as u32).collect();
            let mut batch =
                Batch { needed_rows: 0..len, is_warm_up: true, ..Batch::of_prompt(&tokens, &[], &[], empty.memory()) };
            if len == 1 && self.plan.longest_draft() > 0 {
                batch.spans[0].in_trial = Some(0);
            }
            self.network.forward(&batch, &mut self.executor)?;
            let outputs = self.network.logits(&(len - 1..len), &mut self.executor)?;
            if self.network.has_prediction_head() {
                let pass = HeadPass {
                    hidden_states: &outputs.hidden_states.repeat(len),
                    next_tokens: &tokens,
                    position: 0,
                    memory: empty.memory(),
                    needed_rows: len - 1..len,
                    forced_routing: None,
                };
                self.network.predict(&pass, &mut self.executor)?;
                self.network.predicted_logits(&pass.needed_rows, &mut self.executor)?;
            }
        }
        self.executor.stats = Stats::default();
        Ok(())
    }
}
