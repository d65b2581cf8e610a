//! The part of a row that llama-bench's rows have too.
//!
//! The keys, their order, their types and their defaults are those of `test::get_fields`, `test::get_field_type` and
//! `cmd_params_defaults` in llama.cpp's `tools/llama-bench/llama-bench.cpp`. A number that was asked for is given as it was
//! asked for, as it is there. What was left open is given as it was settled.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::SystemTime;

use anyhow::Result;
use chrono::{DateTime, SecondsFormat, Utc};
use hotseat_backend_api::{DType, DeviceKind, Plugin};
use hotseat_backend_cpu::CpuPlugin;
use hotseat_checkpoint::Checkpoint;
use hotseat_runner::{LoadMode, Options, Plan};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::Asked;
use super::measure::Test;

pub(super) const DEFAULT_BATCH: usize = 2048;
pub(super) const DEFAULT_MICRO_BATCH: usize = 512;

/// The options that show in a key by which `compare-llama-bench.py` tells rows apart.
const HAVE_KEYS: [&str; 17] = [
    "batch_size",
    "cache_type_k",
    "cache_type_v",
    "cpu_moe",
    "device",
    "flash_attn",
    "load_mode",
    "main_gpu",
    "mlock",
    "n_cpu_moe",
    "n_gpu_layers",
    "no_mmap",
    "override_tensor",
    "split_mode",
    "tensor_split",
    "threads",
    "ubatch_size",
];

/// What tells this build from others: the start of its commit, if `build.rs` found one. Otherwise it is an `x`, which no
/// commit has, and a digest of the program's size and time.
static BUILD: LazyLock<String> = LazyLock::new(|| {
    if let Some(commit) = option_env!("HOTSEAT_COMMIT") {
        return commit.chars().take(9).collect();
    }
    let program = std::env::current_exe().and_then(std::fs::metadata).ok();
    let stamp = program.map(|program| (program.len(), program.modified().ok()));
    let digest = Sha256::digest(format!("{} {stamp:?}", env!("CARGO_PKG_VERSION")));
    format!("x{:08x}", u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]]))
});

/// llama-bench's keys, but for the lists of samples, which its CSV and SQL lack.
#[derive(Serialize)]
pub(super) struct Keys {
    build_commit: String,
    build_number: u64,
    cpu_info: String,
    gpu_info: String,
    backends: String,
    model_filename: String,
    model_type: String,
    model_size: u64,
    model_n_params: u64,
    n_batch: usize,
    n_ubatch: usize,
    n_threads: usize,
    cpu_mask: &'static str,
    cpu_strict: bool,
    poll: u32,
    type_k: String,
    type_v: String,
    /// -1 if it was left open, and never settled.
    n_gpu_layers: i64,
    n_cpu_moe: usize,
    split_mode: String,
    main_gpu: i64,
    no_kv_offload: bool,
    /// 0 for off, 1 for on and -1 for auto.
    flash_attn: i8,
    devices: String,
    tensor_split: String,
    tensor_buft_overrides: String,
    load_mode: String,
    lazy_mode: &'static str,
    embeddings: bool,
    no_op_offload: u8,
    no_host: bool,
    repack: bool,
    fit_target: u32,
    fit_min_ctx: u32,
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
    test_time: String,
    pub(super) avg_ns: u64,
    pub(super) stddev_ns: u64,
    pub(super) avg_ts: f64,
    pub(super) stddev_ts: f64,
}

impl Keys {
    /// As much as is known without the model, which is all that a row has if it could not run.
    pub(super) fn as_asked(model_filename: String, asked: &Asked, test: Test, started: SystemTime) -> Self {
        let word = |name, default: &str| asked.get(name).unwrap_or(default).to_lowercase();
        let n_ubatch = asked.count("ubatch_size").unwrap_or(DEFAULT_MICRO_BATCH);
        let threads = asked.count("threads").filter(|&threads| threads > 0);
        Self {
            build_commit: BUILD.clone(),
            build_number: option_env!("HOTSEAT_COMMIT_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0),
            cpu_info: CpuPlugin.devices().remove(0).name,
            gpu_info: String::new(),
            // No other build's row has this, so the script pairs it with none, and never divides by its speed of 0.
            backends: format!("none in {}", *BUILD),
            model_filename,
            model_type: String::new(),
            model_size: 0,
            model_n_params: 0,
            n_batch: asked.count("batch_size").unwrap_or(DEFAULT_BATCH.max(n_ubatch)),
            n_ubatch,
            n_threads: threads.unwrap_or_else(hotseat_backend_cpu::default_threads),
            cpu_mask: "0x0",
            cpu_strict: false,
            poll: 50,
            type_k: word("cache_type_k", "f16"),
            type_v: word("cache_type_v", "f16"),
            n_gpu_layers: asked.count("n_gpu_layers").and_then(|layers| layers.try_into().ok()).unwrap_or(-1),
            n_cpu_moe: asked.count("n_cpu_moe").unwrap_or(0),
            split_mode: word("split_mode", "layer"),
            main_gpu: word("main_gpu", "0").parse().unwrap_or(0),
            no_kv_offload: false,
            flash_attn: match asked.get("flash_attn") {
                Some("off") => 0,
                Some("on") => 1,
                _ => -1,
            },
            devices: word("device", "auto"),
            tensor_split: word("tensor_split", "0.00"),
            tensor_buft_overrides: asked.get("override_tensor").unwrap_or("none").into(),
            load_mode: word("load_mode", "auto"),
            lazy_mode: "auto",
            embeddings: false,
            no_op_offload: asked.has("no_op_offload").into(),
            no_host: false,
            repack: true,
            fit_target: 0,
            fit_min_ctx: 0,
            n_prompt: test.prompt,
            n_gen: test.steps,
            n_depth: test.depth,
            test_time: DateTime::<Utc>::from(started).to_rfc3339_opts(SecondsFormat::Secs, true),
            avg_ns: 0,
            stddev_ns: 0,
            avg_ts: 0.0,
            stddev_ts: 0.0,
        }
    }

    /// Fills in what loading the model has settled.
    pub(super) fn settle(&mut self, asked: &Asked, model: &ModelFacts, plan: &Plan, options: &Options) {
        self.model_type.clone_from(&model.kind);
        self.model_size = model.bytes;
        self.model_n_params = model.parameters;

        if let Some(processor) = Processor::of(&plan.host().name) {
            self.cpu_info = processor.name.into();
            self.n_threads = processor.threads;
        }
        let gpus: Vec<_> = plan.devices().iter().filter(|device| device.kind != DeviceKind::Cpu).collect();
        let ids: Vec<&str> = gpus.iter().map(|gpu| gpu.id.as_str()).collect();
        self.gpu_info = gpus.iter().map(|gpu| gpu.name.as_str()).collect::<Vec<_>>().join(", ");
        self.devices = if ids.is_empty() { "none".into() } else { ids.join("/") };
        self.backends = backends(&ids, asked);

        if !asked.has("ubatch_size") {
            self.n_ubatch = plan.micro_batch();
            // A short context cuts the micro-batch, and a run's longest test sets the context. llama-bench leaves that
            // cut out too, so that a test's row is the same whichever tests ran beside it.
            if self.n_ubatch == plan.context() {
                self.n_ubatch = self.n_ubatch.max(options.micro_batch.unwrap_or(DEFAULT_MICRO_BATCH));
            }
        }
        if !asked.has("batch_size") {
            self.n_batch = self.n_batch.max(self.n_ubatch);
        }
        if self.n_gpu_layers < 0 {
            self.n_gpu_layers = plan.gpu_layers() as i64;
        }
        if !asked.has("n_cpu_moe") {
            self.n_cpu_moe = plan.cpu_expert_layers();
        }
        if !options.split.is_empty() {
            self.tensor_split = options.split.iter().map(|share| format!("{share:.2}")).collect::<Vec<_>>().join("/");
        }
        self.repack = plan.load_mode() == LoadMode::Copied;
        self.load_mode = match (plan.load_mode(), options.lock_memory) {
            (LoadMode::Mapped, false) => "mmap",
            (LoadMode::Mapped, true) => "mmap+mlock",
            (_, false) => "none",
            (_, true) => "mlock",
        }
        .into();
    }
}

/// The back ends in use, and then any options that llama-bench has no key for, as in `CUDA (cache_policy=lru)`.
/// `compare-llama-bench.py` knows only its own keys, and would average rows that differ in nothing else.
fn backends(gpu_ids: &[&str], asked: &Asked) -> String {
    let mut names: Vec<&str> =
        gpu_ids.iter().map(|id| id.trim_end_matches(|sign: char| sign.is_ascii_digit())).collect();
    names.dedup();
    let names = if names.is_empty() { "CPU".into() } else { names.join(",").replace("cuda", "CUDA") };
    let without_keys = asked.iter().filter(|(name, _)| !HAVE_KEYS.contains(name));
    let options: Vec<String> = without_keys.map(|(name, value)| format!("{name}={value}")).collect();
    if options.is_empty() { names } else { format!("{names} ({})", options.join(" ")) }
}

/// What the name of an open CPU device says, as in `AMD EPYC 7B13, 2 threads, avx2`.
pub(super) struct Processor<'a> {
    pub(super) name: &'a str,
    pub(super) threads: usize,
}

impl<'a> Processor<'a> {
    pub(super) fn of(device_name: &'a str) -> Option<Self> {
        let (before, _) = device_name.rsplit_once(" thread")?;
        let (name, threads) = before.rsplit_once(", ")?;
        Some(Self { name, threads: threads.parse().ok()? })
    }
}

/// What a model's tensors add up to.
pub(super) struct ModelFacts {
    /// Its family, its parameters, and the type that most of them have, as in `granitemoe 1.3B Q4_K`.
    kind: String,
    bytes: u64,
    parameters: u64,
}

impl ModelFacts {
    pub(super) fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let weights = checkpoint.weights()?;
        let mut by_type = HashMap::<DType, u64>::new();
        for tensor in weights.names().filter_map(|name| weights.get(name)) {
            *by_type.entry(tensor.dtype()).or_default() += tensor.shape().iter().product::<usize>() as u64;
        }
        let parameters: u64 = by_type.values().sum();
        let bytes_of =
            |(dtype, count): (&DType, &u64)| count * dtype.block_bytes() as u64 / dtype.block_weights() as u64;
        let size = match parameters as f64 {
            count if count >= 1e9 => format!("{:.1}B", count / 1e9),
            count => format!("{:.1}M", count / 1e6),
        };
        let commonest = DType::ALL.iter().max_by_key(|dtype| by_type.get(dtype)).unwrap_or(&DType::F32);
        let kind = format!("{} {size} {commonest}", checkpoint.architecture()?);
        Ok(Self { kind, bytes: by_type.iter().map(bytes_of).sum(), parameters })
    }
}
