//! The options of every command that runs a model. Where llama.cpp has one, it is spelt and meant the same.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use hotseat_backend_api::{DType, Numa};
use hotseat_backend_paced::PacedPlugin;
use hotseat_cache_policies::{Input, OnMiss, PolicyChoice};
use hotseat_checkpoint::{Checkpoint, Need, Quantization};
use hotseat_runner::{
    CacheBudget, Calibration, DiskReads, Drafts, LoadMode, Options, RamCacheSize, Timeline, Uploads, Widen,
};

use super::devices::{GpuChoice, own_id};
use super::drafts::{DraftArgs, DraftUse};
use super::rope::RopeArgs;
use super::values::{
    Automatic, Overrides, Shares, cache_budget, gigabytes_per_second, gpu_layers, mebibytes, on_miss, overrides,
    ram_cache_size, shares, uploads, within,
};
use super::{ModelArgs, WrongUsage};
use crate::traces::TraceFile;
use crate::{App, console};

/// The positions in the KV cache unless `-c` is given: room for a coding agent's first request.
const DEFAULT_CONTEXT: usize = 32_768;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SplitMode {
    /// Use one GPU, which --main-gpu chooses
    None,
    /// Give each GPU of --device or --tensor-split some layers
    Layer,
}

#[derive(Clone, Copy, ValueEnum)]
enum Quantize {
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_k")]
    Q4K,
}

#[derive(Clone, Copy, ValueEnum)]
enum NumaStrategy {
    /// Spread threads over all nodes, each of which holds the slice of the weights that its threads read
    #[value(alias = "")]
    Distribute,
    /// Keep threads and weights on the node where the program started
    Isolate,
    /// Keep to the processors that numactl allowed, and move no weights
    Numactl,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvType {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
    F32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Load {
    /// `none` if the weights fit in RAM, else experts stay on disk behind a RAM cache, else `mmap`
    Auto,
    /// Copy the weights into the layout that is fastest
    #[value(alias = "dio")]
    None,
    /// Leave them in the file, which may be larger than RAM
    Mmap,
    /// Copy them, and keep them from being swapped out
    Mlock,
    /// Leave them in the file, and keep them from being swapped out
    #[value(name = "mmap+mlock")]
    MmapMlock,
}

#[derive(Clone, Copy, ValueEnum)]
enum WidenMode {
    /// Where RAM has room to spare and a measurement shows the gain
    Auto,
    /// As far as RAM has room, with a warning about the rest
    On,
    /// Keep them as the file stores them
    Off,
}

#[derive(Clone, Copy, ValueEnum)]
enum Reads {
    /// Direct, unless the file system refuses that or it measures slower
    Auto,
    /// Past the system's page cache
    Direct,
    /// Through the page cache, whose pages are dropped before and after, except on Windows
    Ordinary,
}

#[derive(clap::Args, Clone)]
pub(crate) struct EngineArgs {
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    /// Quantise float weights once, and keep the result in the user's cache folder
    #[arg(long, ignore_case = true)]
    quantize: Option<Quantize>,
    /// How the CPU's weights are held
    #[arg(long, ignore_case = true, default_value = "auto", value_name = "MODE")]
    load_mode: Load,
    /// The same as --load-mode none
    #[arg(long)]
    no_mmap: bool,
    /// Keep the CPU's weights from being swapped out
    #[arg(long)]
    mlock: bool,
    /// Hold the CPU's IQ1, IQ2 and IQ3 weights in a larger form that is faster and gives the same results
    #[arg(long, ignore_case = true, default_value = "auto", value_name = "MODE")]
    widen: WidenMode,

    /// [-dev] auto, cpu, or GPUs such as wgpu0 or cuda0,wgpu1. A software adapter is used only when named. bench and plan
    /// also take the simulated GPUs paced0 (RTX 4070, x16) and paced1 (RTX 5060 Ti, x4)
    #[arg(long, help_heading = "Placement", default_value = "auto")]
    device: String,
    /// [-ts] Each GPU's share of the layers, as in 3,1 [default: by their memory]
    #[arg(long, help_heading = "Placement", value_name = "SHARES", value_parser = shares)]
    tensor_split: Option<Shares>,
    /// [-sm] Whether the layers may be spread over several GPUs
    #[arg(long, help_heading = "Placement", value_name = "MODE", ignore_case = true, default_value = "layer")]
    split_mode: SplitMode,
    /// [-mg] The GPU to use with --split-mode none, counted from 0; -1 for none
    #[arg(long, help_heading = "Placement", value_name = "INDEX", default_value = "0")]
    main_gpu: isize,
    /// [-ot] Place tensors by their GGUF names, as in 'blk\.[0-9]\..*exps=CPU'. It may be repeated
    #[arg(long, help_heading = "Placement", value_name = "REGEX=DEVICE", value_parser = overrides)]
    override_tensor: Vec<Overrides>,
    /// Measure the devices and the disk again, as after a change of hardware or a busy first run
    #[arg(long, help_heading = "Placement")]
    recalibrate: bool,
    /// [-ngl] Layers on the GPU: a number, all or auto
    #[arg(long, help_heading = "Placement", value_name = "N", value_parser = gpu_layers)]
    n_gpu_layers: Option<Automatic<usize>>,
    /// [-cmoe] Keep all experts on the CPU
    #[arg(long, help_heading = "Placement", overrides_with = "n_cpu_moe")]
    cpu_moe: bool,
    /// [-ncmoe] Keep the experts of the first N layers on the CPU
    #[arg(long, help_heading = "Placement", value_name = "N")]
    n_cpu_moe: Option<usize>,
    /// Memory that may be used on each GPU [default: what is free, less a margin]
    #[arg(long, help_heading = "Placement", value_name = "MIB", value_parser = mebibytes)]
    vram_mib: Option<u64>,
    /// Stream the busiest absent experts to the GPU in micro-batches of at least N tokens [default: by measured speeds]
    #[arg(long, help_heading = "Placement", value_name = "N")]
    stream_from: Option<usize>,
    /// Never stream experts
    #[arg(long, help_heading = "Placement", overrides_with = "stream_from")]
    no_op_offload: bool,

    /// Device memory for cached experts, or auto [default: auto, or 0 with a placement option]
    #[arg(long, help_heading = "Expert cache", value_name = "MIB", value_parser = cache_budget)]
    moe_cache_mib: Option<CacheBudget>,
    /// Who stays in the cache: NAME[:key=value...], as in slru:protected=0.8
    #[arg(long, help_heading = "Expert cache", value_name = "POLICY", default_value = "default")]
    cache_policy: String,
    /// A trace whose expert frequencies a policy such as `pinned` starts from, in either cache
    #[arg(long, help_heading = "Expert cache", value_name = "TRACE")]
    pub(crate) profile: Option<PathBuf>,
    /// Who computes a miss: cpu, upload (the GPU, after waiting for it) or split[:SHARE] [default: by the link]
    #[arg(long, help_heading = "Expert cache", value_name = "MODE", value_parser = on_miss)]
    pub(crate) on_miss: Option<OnMiss>,
    /// Background uploads for each decoded token: a size, auto or unlimited [default: auto]
    #[arg(long, help_heading = "Expert cache", value_name = "MIB", value_parser = uploads)]
    pub(crate) upload_mib: Option<Uploads>,
    /// Wait for late uploads and fix the allowance, so that a run repeats bit for bit
    #[arg(long, help_heading = "Expert cache")]
    deterministic: bool,
    /// Slow uploads to this rate, to study a narrower link
    #[arg(long, help_heading = "Expert cache", value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    link_limit: Option<f64>,

    /// Keep only this much of the CPU's experts in RAM, and read the rest from disk; auto does so where they do not fit
    #[arg(long, help_heading = "Experts on disk", value_name = "MIB", default_value = "auto", value_parser = ram_cache_size)]
    pub(crate) ram_cache_mib: RamCacheSize,
    /// Who stays in RAM: a policy as for --cache-policy [default: the RAM cache's own]
    #[arg(long, help_heading = "Experts on disk", value_name = "POLICY")]
    pub(crate) ram_cache_policy: Option<String>,
    /// How experts are read from disk
    #[arg(long, help_heading = "Experts on disk", value_name = "MODE", ignore_case = true, default_value = "auto")]
    disk_reads: Reads,

    /// Positions in the KV cache; 0 for all that the model was trained on [default: at most 32768, less to fit]
    #[arg(short, long, help_heading = "Engine", value_name = "N", value_parser = within(0, 1 << 24))]
    ctx_size: Option<usize>,
    /// A bound on the micro-batch, and in serve on the prefix and suffix of /infill
    #[arg(short, long, help_heading = "Engine", value_name = "N", value_parser = within(1, 1 << 24))]
    pub(crate) batch_size: Option<usize>,
    /// [-ub] The most tokens in one step [default: 512, or what suits link, disk and memory]
    #[arg(long, help_heading = "Engine", value_name = "N", value_parser = within(1, 1 << 15))]
    ubatch_size: Option<usize>,
    /// Busy CPU threads [default: one a core, with efficiency cores and SMT siblings only if they time faster]
    #[arg(short, long, help_heading = "Engine", value_name = "N", value_parser = ..=1024)]
    pub(crate) threads: Option<i64>,
    /// How to use several NUMA nodes [default: distribute, unless numactl has set a memory policy]
    #[arg(long, help_heading = "Engine", value_name = "TYPE", ignore_case = true)]
    numa: Option<NumaStrategy>,
    /// [-ctk] How keys are stored
    #[arg(long, help_heading = "Engine", value_name = "TYPE", ignore_case = true, default_value = "f16")]
    cache_type_k: KvType,
    /// [-ctv] How values are stored
    #[arg(long, help_heading = "Engine", value_name = "TYPE", ignore_case = true, default_value = "f16")]
    cache_type_v: KvType,
    /// Let a sliding window's layers keep the whole context, so that any prefix of a prompt can be reused
    #[arg(long, help_heading = "Engine")]
    swa_full: bool,
    /// [-fa] Accepted and without effect: attention always works block by block
    #[arg(long, help_heading = "Engine", value_name = "MODE", num_args = 0..=1, value_parser = ["on", "off", "auto"])]
    flash_attn: Option<Option<String>>,
    /// Do not run a few tokens while loading
    #[arg(long, help_heading = "Engine")]
    no_warmup: bool,
    /// Record the routing as JSON Lines, gzipped if the name ends in .gz
    #[arg(long, help_heading = "Engine", value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    /// Compute these for --trace to record, or for a policy that is swapped in later [default: what the policy needs]
    #[arg(long, help_heading = "Engine", value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    pub(crate) signals: Vec<Signal>,
    /// Write a Chrome trace of GPU, CPU and upload work, and of what each token waited for
    #[arg(long, help_heading = "Engine", value_name = "FILE")]
    pub(crate) timeline: Option<PathBuf>,
    /// Write the run's counters as JSON
    #[arg(long, help_heading = "Engine", value_name = "FILE")]
    pub(crate) stats: Option<PathBuf>,

    #[command(flatten)]
    rope: RopeArgs,
    #[command(flatten)]
    pub(crate) drafts: DraftArgs,
}

/// The values of `--signals`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Signal {
    /// The router's score for every expert
    Scores,
    /// The experts that the next layer's router would choose on this layer's input
    #[value(alias = "lookahead", alias = "look_ahead")]
    LookAhead,
    /// Both
    All,
}

impl EngineArgs {
    /// The files that a run writes.
    pub(crate) fn outputs(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.stats, &self.trace, &self.timeline].into_iter().flatten()
    }

    /// Fetches the model if need be, and quantises it if asked.
    pub(crate) fn checkpoint(&self) -> Result<Checkpoint> {
        let mut checkpoint = self.model.open(Need::Everything)?;
        self.rope.warn_of_unused(&checkpoint);
        if let Some(quantization) = self.quantization() {
            checkpoint.quantize(quantization, &console::file_progress())?;
        }
        Ok(checkpoint)
    }

    /// The same model's headers.
    pub(crate) fn outline(&self) -> Result<Checkpoint> {
        let outline = self.model.outline()?;
        self.rope.warn_of_unused(&outline);
        Ok(match self.quantization() {
            Some(quantization) => outline.into_quantized_outline(quantization)?,
            None => outline,
        })
    }

    /// The drafts for the model that [`checkpoint`](Self::checkpoint) or [`outline`](Self::outline) gave.
    pub(crate) fn drafts(&self, usage: DraftUse, checkpoint: &Checkpoint) -> Result<Drafts> {
        self.drafts_of(usage, Some(&self.model), checkpoint)
    }

    /// The same for a synthetic model, beside which nothing is published.
    pub(crate) fn synthetic_drafts(&self, checkpoint: &Checkpoint) -> Result<Drafts> {
        self.drafts_of(DraftUse::OnRequest, None, checkpoint)
    }

    fn drafts_of(&self, usage: DraftUse, model: Option<&ModelArgs>, checkpoint: &Checkpoint) -> Result<Drafts> {
        // A trace is for comparing policies, which most studies do on one token a step.
        let is_traced = self.trace.is_some() && usage != DraftUse::HeadOnly;
        let mut drafts =
            self.drafts.settings(if is_traced { DraftUse::OnRequest } else { usage }, self.deterministic)?;
        self.drafts.open_files(&mut drafts, usage, model, checkpoint)?;
        if !drafts.forced_acceptance.is_empty() {
            console::warn_once("drafts are accepted by chance, so the text is meaningless and the speed is simulated");
        }
        Ok(drafts)
    }

    fn quantization(&self) -> Option<Quantization> {
        self.quantize.map(|quantize| match quantize {
            Quantize::Q8_0 => Quantization::Q8_0,
            Quantize::Q4K => Quantization::Q4K,
        })
    }

    /// Resolves policies, and gives each the profile if there is one.
    pub(crate) fn policies<'a>(
        &self,
        app: &App,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Result<Vec<PolicyChoice>> {
        let policies = names
            .into_iter()
            .map(|name| app.policies.resolve(name))
            .collect::<Result<Vec<_>, _>>()
            .map_err(WrongUsage::from)?;
        let Some(uses) = self.read_profile()? else { return Ok(policies) };
        Ok(policies.into_iter().map(|policy| policy.with_profile(uses.clone())).collect())
    }

    /// The policy that `--ram-cache-policy` names, with the profile if there is one.
    pub(crate) fn ram_policy(&self, app: &App) -> Result<Option<PolicyChoice>> {
        let Some(name) = &self.ram_cache_policy else { return Ok(None) };
        let policy = app.policies.resolve_for_ram(name).map_err(WrongUsage::from)?;
        Ok(Some(match self.read_profile()? {
            Some(uses) => policy.with_profile(uses),
            None => policy,
        }))
    }

    fn choose_ram_cache(&self, app: &App, options: &mut Options) -> Result<()> {
        options.ram_cache = self.ram_cache_mib;
        options.ram_policy = self.ram_policy(app)?;
        if let Some(policy) = &options.ram_policy {
            policy.check_without(Input::Future).map_err(WrongUsage::from)?;
        }
        options.disk_reads = match self.disk_reads {
            Reads::Auto => DiskReads::Auto,
            Reads::Direct => DiskReads::Direct,
            Reads::Ordinary => DiskReads::Ordinary,
        };
        Ok(())
    }

    /// Each expert's uses in the trace that `--profile` names.
    pub(crate) fn read_profile(&self) -> Result<Option<Arc<[u64]>>> {
        let Some(path) = &self.profile else { return Ok(None) };
        Ok(Some(TraceFile::open(path)?.trace.profile()))
    }

    fn choose_devices(&self, app: &App, options: &mut Options) -> Result<()> {
        let present = || app.plugins.devices();
        let shares = self.tensor_split.as_deref().unwrap_or_default();
        let is_single = self.split_mode == SplitMode::None;
        let device = if is_single && self.main_gpu < 0 { "cpu" } else { &self.device };
        let only_gpu = is_single.then_some(self.main_gpu.max(0) as usize);
        let gpus = GpuChoice { device, shares, only_gpu }.resolve(&present)?;
        let mut ids = gpus.device.iter().flat_map(|list| list.split(','));
        let paced = ids.find(|id| id.trim().to_ascii_lowercase().starts_with(PacedPlugin::NAME));
        if let Some(id) = paced
            && !app.offers_paced
        {
            let problem = format!("{id} is simulated and computes nothing, so only bench and plan take it");
            return Err(WrongUsage(format!("{problem}; `hotseat devices` lists the real ones")).into());
        }
        if let Some(id) = paced
            && self.trace.is_some()
        {
            return Err(WrongUsage(format!("{id} is simulated and invents its routing, so leave out --trace")).into());
        }
        if shares.len() > gpus.shares.len().max(1) {
            console::warn_once("-ts has more shares than there are GPUs in use, and the rest have no effect");
        }
        if only_gpu.is_none() && self.main_gpu > 0 {
            console::warn_once("-mg has no effect without -sm none");
        }
        options.device = gpus.device;
        options.split = gpus.shares;
        for (pattern, device) in self.override_tensor.concat() {
            options.tensor_overrides.push((pattern, own_id(&device, &present)));
        }
        Ok(())
    }

    pub(crate) fn options(&self, app: &App) -> Result<Options> {
        let kv_type = |kv_type| match kv_type {
            KvType::F16 => DType::F16,
            KvType::Q8_0 => DType::Q8_0,
            KvType::Q4_0 => DType::Q4_0,
            KvType::F32 => DType::F32,
        };
        let mut options = Options::default();
        self.choose_devices(app, &mut options)?;
        options.gpu_layers = self.n_gpu_layers.and_then(|layers| layers.0);
        options.cpu_expert_layers = self.cpu_moe.then_some(usize::MAX).or(self.n_cpu_moe);
        options.device_bytes = self.vram_mib;
        options.cache = self.moe_cache_mib;
        let policy = self.policies(app, [&*self.cache_policy])?.remove(0);
        policy.check_without(Input::Future).map_err(WrongUsage::from)?;
        options.policy = Some(policy);
        let asks_for = |signal| self.signals.contains(&signal) || self.signals.contains(&Signal::All);
        options.signals.scores = asks_for(Signal::Scores);
        options.signals.look_ahead = asks_for(Signal::LookAhead);
        options.on_miss = self.on_miss;
        options.calibration = if self.recalibrate { Calibration::Fresh } else { Calibration::Kept };
        options.uploads = self.upload_mib.unwrap_or_default();
        options.stream_from = self.no_op_offload.then_some(usize::MAX).or(self.stream_from);
        options.timeline = self.timeline.as_ref().map(|_| Timeline::recording()).unwrap_or_default();
        options.deterministic = self.deterministic;
        options.link_limit = self.link_limit;
        options.context = self.ctx_size;
        options.default_context = DEFAULT_CONTEXT;
        options.micro_batch =
            self.batch_size.map(|bound| self.ubatch_size.unwrap_or(512).min(bound)).or(self.ubatch_size);
        options.threads = self.threads.filter(|&threads| threads > 0).map(|threads| threads as usize);
        options.numa = self.numa.map(|strategy| match strategy {
            NumaStrategy::Distribute => Numa::Distribute,
            NumaStrategy::Isolate => Numa::Isolate,
            NumaStrategy::Numactl => Numa::Numactl,
        });
        options.key_type = kv_type(self.cache_type_k);
        options.value_type = kv_type(self.cache_type_v);
        options.swa_full = self.swa_full;
        options.rope = self.rope.options();
        options.load_mode = match self.load_mode {
            _ if self.no_mmap => LoadMode::Copied,
            Load::Auto => LoadMode::Auto,
            Load::None | Load::Mlock => LoadMode::Copied,
            Load::Mmap | Load::MmapMlock => LoadMode::Mapped,
        };
        self.choose_ram_cache(app, &mut options)?;
        options.lock_memory = self.mlock || matches!(self.load_mode, Load::Mlock | Load::MmapMlock);
        options.widen = match self.widen {
            WidenMode::Auto => Widen::Auto,
            WidenMode::On => Widen::On,
            WidenMode::Off => Widen::Off,
        };
        options.warm_up = !self.no_warmup;
        Ok(options)
    }
}
