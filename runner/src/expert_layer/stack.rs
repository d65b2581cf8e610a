//! The layers that were loaded together, and so share devices and a cache.

use hotseat_backend_api::{ExpertShape, MatrixId, Op, PoolId, op};
use hotseat_cache_policies::trace::Phase;

use super::ExpertWeights;
use crate::Signals;
use crate::buffers::{BufferSizes, scratch_widths};
use crate::executor::{Executor, OpenStep, open_devices};
use crate::model::Scratch;
use crate::offload::{Home, Job};
use crate::plan::{HOST, LayerOutline, Outline, Place};
use crate::planned::{self, Purpose};
use crate::tier::HostExperts;
use crate::{Counters, Error, Options, Plan, Plugins, Result};

#[derive(Clone, Copy)]
struct LoadedLayer {
    place: Place,
    router: MatrixId,
    home_pool: PoolId,
    shape: ExpertShape,
}

/// The scratch that each layer uses.
#[derive(Clone, Copy)]
struct LayerScratch {
    input: Scratch,
    router_logits: Scratch,
}

impl LayerScratch {
    fn new(hidden: usize, experts: usize) -> Self {
        Self { input: Scratch { buffer: 0, width: hidden }, router_logits: Scratch { buffer: 1, width: experts } }
    }
}

pub(super) struct Stack {
    pub(super) plan: Plan,
    pub(super) executor: Executor,
    layers: Vec<LoadedLayer>,
    scratch: LayerScratch,
    /// The caller runs one layer at a time, so a step stays open from the first layer to the last.
    open_step: Option<OpenStep>,
}

impl Stack {
    pub(super) fn load(weights: &[ExpertWeights], top_k: usize, plugins: &Plugins, options: &Options) -> Result<Self> {
        refuse_signals(options.needed_signals()?)?;
        let (plan, backends) = planned::plan(outline(weights, top_k)?, plugins, options, Purpose::Loading)?;
        let mut devices = open_devices(backends, &plan, options)?;
        let mut layers = Vec::new();
        let mut host_stores = Vec::new();
        for (ExpertWeights { router, experts }, &place) in weights.iter().zip(&plan.layout.placement.layers) {
            layers.push(LoadedLayer {
                place,
                router: devices[place.device].load_matrix(router)?,
                home_pool: devices[place.experts].backend.load_experts(experts)?,
                shape: experts.shape(),
            });
            host_stores.push((place.experts == HOST).then(|| experts.clone()));
        }
        let executor =
            Executor::new(&plan, devices, HostExperts::new(host_stores, None), &options.live_policy()?, options)?;
        let scratch = LayerScratch::new(plan.buffers.hidden, plan.outline.experts);
        Ok(Self { plan, executor, layers, scratch, open_step: None })
    }

    /// Takes and gives one row of floats for each token.
    pub(super) fn run(&mut self, layer: usize, input: &[f32]) -> Result<Vec<f32>> {
        let hidden = self.plan.buffers.hidden;
        let tokens = input.len() / hidden;
        let phase = if tokens == 1 { Phase::Decode } else { Phase::Prefill };
        if layer == 0 {
            // The step before is still open if the caller left out its last layer.
            self.end_step();
            self.open_step = Some(match phase {
                Phase::Decode => self.executor.begin_step(0, &[None]),
                Phase::Prefill => self.executor.begin_step(tokens, &[]),
            });
        }
        let mut output = Vec::with_capacity(input.len());
        for micro_batch in input.chunks(self.plan.micro_batch() * hidden) {
            self.run_micro_batch(layer, phase, micro_batch)?;
            output.extend_from_slice(&self.executor.staged);
        }
        if layer + 1 == self.layers.len() {
            self.end_step();
        }
        Ok(output)
    }

    fn end_step(&mut self) {
        if let Some(step) = self.open_step.take() {
            self.executor.end_step(step);
        }
    }

    /// A token counts from its first layer on.
    pub(super) fn decode_counters(&self) -> Counters {
        let mut counters = self.executor.stats.decode;
        counters.tokens += self.open_step.as_ref().map_or(0, |step| step.decoded_tokens as u64);
        counters
    }

    /// Leaves the result in the executor's `staged`.
    fn run_micro_batch(&mut self, layer: usize, phase: Phase, input: &[f32]) -> Result<()> {
        let LoadedLayer { place, router, home_pool, shape } = self.layers[layer];
        let rows = 0..input.len() / shape.hidden;
        let device = &mut self.executor.devices[place.device];
        let input_view = device.scratch(self.scratch.input, &rows);
        let logits = device.scratch(self.scratch.router_logits, &rows);
        // The experts add to the residual stream, so from zero it ends as their sum.
        let sum = device.residual(&rows);
        device.write(input_view, input)?;
        device.write(sum, &vec![0.0; input.len()])?;
        device.run(Op::Matmul(op::Matmul::new(input_view, &[router], logits)))?;
        device.run(Op::Route(op::Route::new(logits, device.routing(layer, &rows), true)))?;

        let job = Job {
            layer,
            place,
            decoded: if phase == Phase::Decode { rows.clone() } else { 0..0 },
            rows,
            tokens_with_signals: 0,
            is_warm_up: false,
            input: self.scratch.input,
            shape,
            home: Home::Pool(home_pool),
            experts: self.plan.outline.experts,
            scale: 1.0,
        };
        self.executor.on_device(place.device, |executor| {
            job.begin_fetch(executor.offload.fetch(&job), &mut executor.devices[place.device])?;
            executor.run_experts(&job, None).map(drop)
        })?;
        self.executor.devices[place.device].read(&[sum], &mut self.executor.staged)
    }
}

/// Expert layers inside another program's model compute no signals.
pub(super) fn refuse_signals(needed: Signals) -> Result<()> {
    match needed.first_lacking(|_| false) {
        None => Ok(()),
        Some(name) => Err(Error::Options(format!(
            "an `ExpertLayer` does not compute the signal `{name}`; choose a policy that does not need it, or load the whole model"
        ))),
    }
}

/// Describes the layers to the planner as a model with neither attention nor a vocabulary.
fn outline(weights: &[ExpertWeights], top_k: usize) -> Result<Outline> {
    let experts = weights.first().map_or(0, |first| first.router.rows());
    let hidden = weights.first().map_or(0, |first| first.router.cols());
    let are_alike = weights.iter().all(|layer| layer.router.rows() == experts && layer.router.cols() == hidden);
    if !are_alike || !(1..=experts).contains(&top_k) || experts > u16::MAX.into() {
        return Err(Error::Options(format!(
            "there must be layers, all of one width and with as many experts, and at least the {top_k} that a token uses"
        )));
    }

    let mut layers = Vec::new();
    let mut expert_width = 0;
    for layer in weights {
        let mut outline = LayerOutline::of_experts(layer.experts.shape());
        outline.dense.bytes = layer.router.tiled_bytes() as u64;
        layers.push(outline);
        expert_width = layer.experts.shape().width.max(expert_width);
    }
    let LayerScratch { input, router_logits } = LayerScratch::new(hidden, experts);
    let scratch = scratch_widths([input, router_logits]);
    Ok(Outline {
        name: "expert layers".into(),
        layers,
        output: Default::default(),
        experts,
        top_k,
        embedding_bytes: 0,
        ngram_table_bytes: 0,
        is_tied: false,
        is_in_ram: true,
        has_expert_files: false,
        experts_are_reordered: false,
        trained_context: usize::MAX,
        drafts: Default::default(),
        buffers: BufferSizes::without_attention(hidden, scratch, expert_width, weights.len(), top_k),
    })
}
