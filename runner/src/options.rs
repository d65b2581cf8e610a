//! What a user may choose.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hotseat_backend_api::{DType, Numa};
use hotseat_cache_policies::trace::Trace;
use hotseat_cache_policies::{Input, OnMiss, PolicyChoice, Registry};
use hotseat_checkpoint::RopeOptions;

use crate::{Calibration, DiskReads, Drafts, Error, Signals, Timeline};

/// Device memory for cached experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheBudget {
    /// Whatever is left on the GPU.
    Auto,
    /// This much; 0 is no cache.
    Bytes(u64),
}

/// RAM for the host's experts. Those that it does not hold are read from the model's files as they are needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RamCacheSize {
    /// There is no such cache: the experts are held as the [`LoadMode`] says.
    #[default]
    Off,
    /// What RAM can spare, and only where the experts do not all fit and the load mode is [`LoadMode::Auto`].
    Auto,
    /// This much, even if all would fit. With 0 every expert is read at every use. [`LoadMode::Mapped`] is refused.
    Bytes(u64),
}

/// RAM for conversations that are not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheRam {
    /// Half of what the model leaves free, or a sixteenth of an [automatic RAM cache](RamCacheSize::Auto), and at most
    /// 8 GiB.
    Auto,
    /// All that the model leaves free. An automatic RAM cache leaves as much as for `Auto`.
    Unlimited,
    /// This much; 0 keeps none.
    Bytes(u64),
}

/// Background uploads allowed per decoded token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Uploads {
    /// What the clock finds the link to carry at little cost, and less while uploads do not pay.
    #[default]
    Auto,
    /// Every admission.
    Unlimited,
    /// This many bytes.
    Bytes(u64),
}

/// How the weights that the CPU reads are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadMode {
    /// Copied if they fit in RAM. Otherwise they are mapped, unless [`Options::ram_cache`] leaves the experts on disk.
    #[default]
    Auto,
    /// Copied into the tiled layout, which is the fastest.
    Copied,
    /// Left in the file, which may then be larger than RAM, and must not change while the engine lives.
    Mapped,
}

/// Whether the CPU holds codebook weights (IQ1, IQ2 and IQ3) in their [wide form](hotseat_backend_api::wide). That
/// takes more RAM, needs no look-ups, and gives the same results bit for bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Widen {
    /// They stay as the file stores them.
    #[default]
    Off,
    /// Where RAM has room to spare, and the [calibration](Calibration) shows that decoding gains.
    Auto,
    /// As far as RAM has room. If any are left, or there are none, the plan has a warning.
    On,
}

/// Stops an engine from another thread, at its next micro-batch or token.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Makes every step fail with [`Error::Interrupted`].
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Lets steps run again.
    pub fn clear(&self) {
        self.0.store(false, Ordering::Relaxed);
    }

    /// Whether it is raised.
    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// How to place and run a model. What is left open is chosen for the fastest predicted decoding.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// A device's id, or a comma list of GPUs; by default the best real GPU, or else the CPU.
    pub device: Option<String>,
    /// Each GPU's share of the layers; by default in proportion to their memory.
    pub split: Vec<f64>,
    /// Regular expressions over GGUF's tensor names, each with a device's id. The first that matches places a tensor.
    pub tensor_overrides: Vec<(String, String)>,
    /// Where the devices' speeds come from.
    pub calibration: Calibration,
    /// Layers on the GPU, counted from the output, which is the first of them.
    pub gpu_layers: Option<usize>,
    /// The first this many layers keep their experts on the CPU.
    pub cpu_expert_layers: Option<usize>,
    /// The memory that may be used on each GPU; by default what is free, less a margin.
    pub device_bytes: Option<u64>,
    /// The RAM that the plan counts on; by default what is available. It limits nothing but the plan.
    pub ram_bytes: Option<u64>,
    /// By default [`CacheBudget::Auto`] where that wins, and no cache if anything is placed by hand.
    pub cache: Option<CacheBudget>,
    /// Who stays in the cache; by default the registry's `default`.
    pub policy: Option<PolicyChoice>,
    /// Policies that are shown the same traffic under the same allowance, and only counted.
    pub shadows: Vec<PolicyChoice>,
    /// Signals to compute beside those that the policy and the shadows need: for a trace to record, or for a policy that
    /// may be swapped in later.
    pub signals: Signals,
    /// Who computes a miss; by default the CPU, with a share uploaded where the link is wide enough to pay.
    pub on_miss: Option<OnMiss>,
    /// The limit on background uploads.
    pub uploads: Uploads,
    /// In a micro-batch of at least this many tokens, the busiest absent experts are streamed to the GPU. By default
    /// it follows from the measured speeds of link, CPU and GPU; `usize::MAX` is never.
    pub stream_from: Option<usize>,
    /// Wait for late uploads and measure nothing, so that a run repeats bit for bit.
    pub deterministic: bool,
    /// Slows uploads to this many bytes a second.
    pub link_limit: Option<f64>,
    /// Positions in the KV cache, 0 for all that the model was trained on; by default at most
    /// [`default_context`](Self::default_context), and less to fit.
    pub context: Option<usize>,
    /// The context where none is given, unless the model's limit is lower; by default 4,096. It shrinks before an option
    /// is refused, a layer leaves the GPU or RAM runs out.
    pub default_context: usize,
    /// The tokens that the context is taken to hold already, when speeds are predicted and placements weighed. By default
    /// decoding follows 256 and a prompt none. A context that is left open grows to hold them.
    pub depth: Option<usize>,
    /// The sequences of that context that the plan leaves room for; by default 1. See [`Runner`](crate::Runner).
    pub sequences: usize,
    /// The requests that a [`Scheduler`](crate::Scheduler) answers at once; by default 1. Each may fill the context, but
    /// they share the memory that the plan has for sequences.
    pub parallel: usize,
    /// The RAM in which a scheduler keeps conversations that are not running; by default none.
    pub cache_ram: CacheRam,
    /// The most tokens in one step; by default 512, or what suits the link, the disk and the memory.
    pub micro_batch: Option<usize>,
    /// Busy CPU threads; by default as many as its plugin sees fit, which for `CpuPlugin` is one for each core that
    /// the process may use.
    pub threads: Option<usize>,
    /// Where the CPU's threads and weights go on a machine with several NUMA nodes; by default as its plugin sees fit.
    pub numa: Option<Numa>,
    /// How keys are stored: `F16`, `F32`, `Q8_0` or `Q4_0`.
    pub key_type: DType,
    /// How values are stored. Latent attention reads them from its keys; if the types differ, the plan has a warning.
    pub value_type: DType,
    /// Whether a layer with a sliding window keeps the whole context, as it does by default. Otherwise it keeps only the
    /// window and a micro-batch, and a sequence cannot be [cut back](crate::Sequence::truncate) to just any length.
    pub swa_full: bool,
    /// Changes to the rope that the model's file describes. As in llama.cpp, a draft model gets them too.
    pub rope: RopeOptions,
    /// How the CPU's weights are held.
    pub load_mode: LoadMode,
    /// The RAM that caches the host's experts, which then stay in their files. By default there is no such cache.
    pub ram_cache: RamCacheSize,
    /// Who stays in the RAM cache; by default that cache's own default, with the profile of [`policy`](Self::policy).
    pub ram_policy: Option<PolicyChoice>,
    /// How experts are read into the RAM cache.
    pub disk_reads: DiskReads,
    /// Whether the CPU's codebook weights are widened. Mapped ones never are.
    pub widen: Widen,
    /// Keep the CPU's weights from being swapped out. Where the system does not allow it, the plan has a warning.
    pub lock_memory: bool,
    /// Speculative decoding, which a bare [`Runner`](crate::Runner) does not do. By default there is none.
    pub drafts: Drafts,
    /// Run a few tokens while loading, so that the first real ones compile and allocate nothing.
    pub warm_up: bool,
    /// Choices that overrule the routers, top-k included. They make the logits meaningless, and serve for timing.
    pub routing: Option<Arc<Trace>>,
    /// RAM holds the experts of at most this many layers of each shape, and the other layers borrow them. That makes
    /// the logits meaningless, and serves to time a model that would not fit.
    #[doc(hidden)]
    pub expert_copies: Option<NonZeroUsize>,
    /// Where to note when each processor works.
    pub timeline: Timeline,
    /// A handle that stops the engine.
    pub interrupt: Interrupt,
}

impl Options {
    pub(crate) fn check(&self) -> crate::Result<()> {
        self.drafts.check()?;
        if self.load_mode == LoadMode::Mapped && matches!(self.ram_cache, RamCacheSize::Bytes(_)) {
            let problem = "--load-mode mmap leaves it to the system which experts are in RAM, so --ram-cache-mib cannot limit them; leave one of the two out";
            return Err(Error::Options(problem.into()));
        }
        let share = if let Some(OnMiss::Split(share)) = self.on_miss { Some(share) } else { None };
        let count = |count: Option<usize>| count.map(|count| count as f64);
        let limits = [
            ("context", count(self.context), 0.0, f64::from(1 << 24)),
            ("default_context", count(Some(self.default_context)), 1.0, f64::from(1 << 24)),
            ("depth", count(self.depth), 0.0, f64::from(1 << 24)),
            ("sequences", count(Some(self.sequences)), 1.0, 1024.0),
            ("parallel", count(Some(self.parallel)), 1.0, 1024.0),
            ("micro_batch", count(self.micro_batch), 1.0, f64::from(1 << 15)),
            ("threads", count(self.threads), 1.0, 1024.0),
            ("link_limit", self.link_limit, 100.0, 1e16),
            ("on_miss's share", share, 0.0, 1.0),
        ];
        let shares = self.split.iter().map(|&share| ("split", Some(share), 0.0, 1e9));
        limits.into_iter().chain(shares).try_for_each(|(name, value, least, most)| {
            let wrong = value.filter(|value| !(least..=most).contains(value));
            wrong.map_or(Ok(()), |value| Err(Error::Options(format!("{name} is {value}; give {least} to {most}"))))
        })
    }

    pub(crate) fn live_policy(&self) -> crate::Result<PolicyChoice> {
        let policy = self.policy.clone().map_or_else(|| Registry::builtin().resolve("default"), Ok)?;
        policy.check_without(Input::Future)?;
        Ok(policy)
    }

    pub(crate) fn live_ram_policy(&self) -> crate::Result<PolicyChoice> {
        if let Some(policy) = &self.ram_policy {
            policy.check_without(Input::Future)?;
            return Ok(policy.clone());
        }
        let default = Registry::builtin().resolve_for_ram("default")?;
        Ok(match self.policy.as_ref().and_then(PolicyChoice::profile) {
            Some(uses) => default.with_profile(uses.into()),
            None => default,
        })
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: None,
            split: Vec::new(),
            tensor_overrides: Vec::new(),
            calibration: Calibration::Kept,
            gpu_layers: None,
            cpu_expert_layers: None,
            device_bytes: None,
            ram_bytes: None,
            cache: None,
            policy: None,
            shadows: Vec::new(),
            signals: Signals::default(),
            on_miss: None,
            uploads: Uploads::Auto,
            stream_from: None,
            deterministic: false,
            link_limit: None,
            context: None,
            default_context: crate::plan::MODEST_CONTEXT,
            depth: None,
            sequences: 1,
            parallel: 1,
            cache_ram: CacheRam::Bytes(0),
            micro_batch: None,
            threads: None,
            numa: None,
            key_type: DType::F16,
            value_type: DType::F16,
            swa_full: true,
            rope: RopeOptions::default(),
            load_mode: LoadMode::Auto,
            ram_cache: RamCacheSize::Off,
            ram_policy: None,
            disk_reads: DiskReads::Auto,
            widen: Widen::Off,
            lock_memory: false,
            drafts: Drafts::default(),
            warm_up: true,
            routing: None,
            expert_copies: None,
            timeline: Timeline::default(),
            interrupt: Interrupt::default(),
        }
    }
}
