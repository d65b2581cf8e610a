//! Random weights in Qwen3.5-35B-A3B's shape, held so that they fit the machine.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Result;
use hotseat_backend_api::{DeviceKind, Plugin};
use hotseat_backend_cpu::CpuPlugin;
use hotseat_cache_policies::trace::Trace;
use hotseat_checkpoint::{Checkpoint, Config};
use hotseat_runner::{CacheBudget, Calibration, Counters, Engine, Options, Plan, Plugins, Stats};
use serde::Serialize;

use crate::Args;
use crate::gpu::Gpu;
use crate::report::{Report, figure};

pub(crate) const NAME: &str = "qwen3.5-35b-a3b";
const ALL_LAYERS: usize = 40;
/// Layers borrow one another's experts, so that the model needs little RAM and loads quickly. One copy, which is a
/// layer's experts in each of the model's two mixes of weight types, takes about this many bytes.
const COPY_BYTES: u64 = 1 << 30;
/// So many copies outgrow any CPU's caches, as the whole model would.
const MOST_COPIES: u64 = 4;

/// How much of the model is run, and for how long.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Extent {
    pub(crate) layers: usize,
    prompt: u16,
    steps: u16,
}

impl Extent {
    const FULL: Self = Self { layers: ALL_LAYERS, prompt: 1024, steps: 96 };
    /// One layer in four has attention, so this has both kinds.
    pub(crate) const QUICK: Self = Self { layers: 4, prompt: 256, steps: 32 };
    /// For a software adapter, which would otherwise take an hour.
    pub(crate) const LEAST: Self = Self { layers: 1, prompt: 16, steps: 2 };
}

/// What one placement reaches.
pub(crate) struct Timed {
    pub(crate) prefill_ts: f64,
    pub(crate) decode_ts: f64,
    /// Of the timed decode steps.
    pub(crate) counters: Counters,
}

pub(crate) struct Model<'a> {
    checkpoint: Checkpoint,
    plugins: &'a Plugins,
    pub(crate) layers: usize,
    prompt: u32,
    steps: u32,
    /// All experts on the CPU, and no cache.
    pub(crate) cpu_moe: Options,
    /// The bytes of one layer's experts, on average. Only [`fit`](Self::fit) finds this and the next.
    pub(crate) layer_expert_bytes: u64,
    /// The bytes of experts that a placement puts on the GPU: a quarter of them, or what it has room for.
    pub(crate) gpu_expert_bytes: u64,
}

impl<'a> Model<'a> {
    /// A model with nothing on the GPU but its dense weights. Without a number of `copies`, no layer borrows experts.
    pub(crate) fn new(gpu: &'a Gpu, extent: Extent, copies: Option<NonZeroUsize>) -> Result<Self> {
        let Extent { layers, prompt, steps } = extent;
        let checkpoint = Checkpoint::synthetic(&format!("{NAME}:layers={layers}"))?;
        let Config { experts, top_k, .. } = checkpoint.config()?;
        let tokens = usize::from(prompt) + 2 * usize::from(steps);

        let mut cpu_moe = Options::default();
        cpu_moe.device = Some(gpu.info.id.clone());
        cpu_moe.cpu_expert_layers = Some(layers);
        cpu_moe.expert_copies = copies;
        cpu_moe.context = Some(tokens);
        // A plan predicts the speed of a prompt of one micro-batch.
        cpu_moe.micro_batch = Some(prompt.into());
        cpu_moe.routing = Some(Arc::new(Trace::synthetic(layers, experts, top_k, tokens + usize::from(prompt), 0)?));
        Ok(Self {
            checkpoint,
            plugins: gpu.plugins(),
            layers,
            prompt: prompt.into(),
            steps: steps.into(),
            cpu_moe,
            layer_expert_bytes: 0,
            gpu_expert_bytes: 0,
        })
    }

    /// Sizes the model for the host's RAM and the card's memory, and reports what the planner knows of their speeds.
    pub(crate) fn fit(report: &mut Report, gpu: &'a Gpu, args: &Args) -> Result<Self> {
        let extent = match gpu.info.kind {
            DeviceKind::Software => Extent::LEAST,
            _ if args.quick => Extent::QUICK,
            _ => Extent::FULL,
        };
        // The rest is for the checkpoint, the dense weights and whatever else the machine is doing.
        let ram_for_experts = CpuPlugin.devices()[0].free_memory.unwrap_or(0) / 3;
        let copies = (ram_for_experts / COPY_BYTES).clamp(1, MOST_COPIES);
        let layers = args.layers.unwrap_or(extent.layers);
        let prompt = args.prompt.unwrap_or(extent.prompt);
        let steps = args.steps.unwrap_or(extent.steps);
        let model = Self::new(gpu, Extent { layers, prompt, steps }, NonZeroUsize::new(copies as usize))?;
        report.paragraph(&format!(
            "Random weights in Qwen3.5-35B-A3B's shape, on synthetic routing, with **{layers} of its {ALL_LAYERS} \
             layers**. RAM holds the experts of up to {copies} layers of each mix of types, and the others borrow \
             them. The prompt is {prompt} tokens in one micro-batch, and {steps} decode \
             steps are timed after {steps} others."
        ));

        report_speeds(report, gpu)?;
        let plan = Plan::new(&model.checkpoint, gpu.plugins(), &model.cpu_moe)?;
        let expert_bytes = plan.cache().shape().total_bytes();
        let budget = plan.memory().pop().filter(|budget| budget.device == gpu.info.id);
        let spare_mib = budget.and_then(|budget| Some(budget.usable_mib? - budget.total_mib)).unwrap_or(0.0);
        // A tenth is left for the scratch memory of experts on the GPU, and for layers that are larger than average.
        let gpu_expert_bytes = (expert_bytes / 4).min(((0.9 * spare_mib) as u64) << 20);
        report.item(&format!(
            "Experts: {} MiB, of which a cache or a split has up to {} MiB on the GPU",
            expert_bytes >> 20,
            gpu_expert_bytes >> 20
        ));
        Ok(Self { layer_expert_bytes: expert_bytes / layers as u64, gpu_expert_bytes, ..model })
    }

    /// All experts on the CPU, and a cache of them.
    pub(crate) fn cached(&self) -> Options {
        let mut options = self.cpu_moe.clone();
        options.cache = Some(CacheBudget::Bytes(self.gpu_expert_bytes));
        options
    }

    pub(crate) fn load(&self, options: &Options) -> Result<Engine> {
        Ok(Engine::load(&self.checkpoint, self.plugins, options)?)
    }

    /// Runs each phase twice. The first run compiles, allocates and fills the cache, and the second counts.
    pub(crate) fn time(&self, engine: &mut Engine) -> Result<Timed> {
        self.prefill(engine)?;
        let prefill_ts = self.prefill(engine)?.timings().prompt_per_second;
        self.decode(engine)?;
        let stats = self.decode(engine)?;
        Ok(Timed { prefill_ts, decode_ts: stats.timings().predicted_per_second, counters: stats.decode })
    }

    /// Runs the prompt from an empty sequence.
    fn prefill(&self, engine: &mut Engine) -> Result<Stats> {
        engine.truncate(0);
        engine.prefill(&Vec::from_iter(0..self.prompt))?;
        Ok(engine.take_stats())
    }

    /// Runs the decode steps once. The context has room for two such runs.
    pub(crate) fn decode(&self, engine: &mut Engine) -> Result<Stats> {
        for token in 0..self.steps {
            engine.decode(token)?;
        }
        Ok(engine.take_stats())
    }
}

/// These are the kept figures, from which any other run on this machine is planned too.
fn report_speeds(report: &mut Report, gpu: &Gpu) -> Result<()> {
    let host = gpu.plugins().speeds("cpu", None, Calibration::Kept)?;
    let device = gpu.plugins().speeds(&gpu.info.id, None, Calibration::Kept)?;
    let basis = match gpu.info.kind {
        _ if !device.measured => "nominal",
        DeviceKind::Simulated => "simulated",
        DeviceKind::Software => "a software adapter's",
        _ => "measured",
    };
    report.item(&format!("The CPU's calibration: experts {} GB/s", figure(host.read / 1e9)));
    report.item(&format!(
        "The GPU's ({basis}): experts {} GB/s, round trip {} µs, link {} GB/s, or {} beside the CPU's work",
        figure(device.read / 1e9),
        figure(device.round_trip * 1e6),
        figure(device.link / 1e9),
        figure(device.contended_link / 1e9),
    ));
    Ok(())
}
