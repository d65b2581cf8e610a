//! Runs a Mixture-of-Experts model across a GPU and the CPU, with spare device memory as a cache of experts.
//!
//! An [`Engine`] runs one sequence, as below. A [`Scheduler`] answers several requests at once and keeps their
//! conversations. Beneath both, a [`Runner`] steps any sequences together, and saves and restores them.
//!
//! ```no_run
//! use hotseat_checkpoint::Checkpoint;
//! use hotseat_runner::{Engine, Options, Plugins, Sampler, Sampling};
//!
//! let checkpoint = Checkpoint::open("model.gguf")?;
//! let plugins = Plugins::new(hotseat_backend_cpu::CpuPlugin).with(hotseat_backend_wgpu::WgpuPlugin::default());
//! let mut engine = Engine::load(&checkpoint, &plugins, &Options::default())?;
//!
//! let prompt = checkpoint.tokenizer()?.encode_prompt("Once upon a time")?;
//! let mut sampler = Sampler::new(Sampling::default(), 7);
//! let reply: Vec<u32> = engine.generate(&prompt, &mut sampler)?.take(20).collect::<Result<_, _>>()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod best_gpu;
mod buffers;
mod calibration;
pub mod constraint;
mod device;
mod disk;
mod drafts;
mod engine;
mod error;
mod executor;
mod expert_layer;
mod forced;
mod generate;
mod groups;
mod model;
mod network;
mod observers;
mod offload;
mod options;
mod plan;
mod planned;
mod plugins;
mod poison;
mod prompt;
pub mod reply;
mod routing;
mod runner;
mod sampler;
mod scheduler;
mod segment;
mod sequence;
mod signals;
mod stats;
mod tier;
mod timeline;

pub use calibration::{Calibration, Speeds};
/// The version of candle whose tensors this crate takes and gives.
pub use candle_core;
pub use disk::{DiskError, DiskFault, DiskReads};
pub use drafts::{DraftKind, DraftRequest, DraftSource, DraftSources, Drafts, Guess};
pub use engine::Engine;
pub use error::{Error, Result};
pub use expert_layer::{ExpertLayer, ExpertWeights};
pub use generate::Generation;
pub use options::{CacheBudget, CacheRam, Interrupt, LoadMode, Options, RamCacheSize, Uploads, Widen};
pub use plan::{Alternative, DiskTier, DraftPlan, MemoryBudget, Plan, Sharing, Widening};
pub use planned::DescribedMachine;
pub use plugins::Plugins;
pub use runner::{DevicePeak, Runner};
pub use sampler::{Sampler, Sampling};
pub use scheduler::{Boundaries, Progress, Request, RequestId, Scheduler};
pub use segment::{Logits, Segment};
pub use sequence::{SavedSequence, Sequence};
pub use signals::Signals;
pub use stats::{Counters, Stats, Timings};
pub use timeline::{Timeline, TimelineSpan};
