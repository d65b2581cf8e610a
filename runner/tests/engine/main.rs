//! Whole models, through the public API.

mod cache;
mod constraints;
mod disk;
mod drafts;
mod expert_layer;
mod failures;
mod families;
mod heads;
mod identical;
mod memory;
mod ngrams;
mod oracle;
mod overlap;
mod placement;
mod prefill;
mod rings;
mod scheduler;
mod sequences;
mod signals;
mod soak;
mod spy;
mod streams;
mod together;
mod traces;
mod widening;
mod writers;

use hotseat_backend_api::{DType, conformance};
use hotseat_backend_cpu::CpuPlugin;
use hotseat_backend_cuda::CandleCpuPlugin;
use hotseat_backend_wgpu::WgpuPlugin;
use hotseat_cache_policies::{OnMiss, PolicyChoice, Registry};
use hotseat_checkpoint::Checkpoint;
use hotseat_runner::{CacheBudget, Calibration, Engine, Error, Options, Plugins, Sampler, Sampling, Uploads};
use hotseat_test_models::{EXPERT_BYTES, TinyModel, VOCABULARY};

type Logits = Vec<Vec<f32>>;

/// The most that a position's logits may differ, relative to their length. All weights and the KV cache are F32, so
/// only the order of sums differs between devices.
const TOLERANCE: f32 = 1e-4;

fn plugins() -> Plugins {
    Plugins::new(CpuPlugin).with(WgpuPlugin::default()).with(CandleCpuPlugin)
}

/// Every wgpu adapter, and the CUDA back end's code on candle's CPU device.
fn gpus() -> Vec<String> {
    conformance::devices_or_skip(&WgpuPlugin::default())
        .into_iter()
        .map(|device| device.id)
        .chain(["candle0".into()])
        .collect()
}

fn options(device: &str, micro_batch: usize) -> Options {
    let mut options = Options::default();
    (options.device, options.micro_batch, options.threads) = (Some(device.into()), Some(micro_batch), Some(2));
    (options.key_type, options.value_type) = (DType::F32, DType::F32);
    (options.cpu_expert_layers, options.on_miss) = (Some(usize::MAX), Some(OnMiss::Cpu));
    options.calibration = Calibration::Nominal;
    options
}

fn cached(device: &str, slots: usize, policy_name: &str) -> Options {
    let mut options = options(device, 1);
    options.cache = Some(CacheBudget::Bytes((slots * EXPERT_BYTES) as u64));
    (options.policy, options.uploads) = (Some(policy(policy_name)), Uploads::Unlimited);
    options
}

fn policy(name: &str) -> PolicyChoice {
    Registry::builtin().resolve(name).unwrap()
}

fn try_load(model: &TinyModel, plugins: &Plugins, options: &Options) -> Result<Engine, Error> {
    Engine::load(&Checkpoint::open(model.save().path())?, plugins, options)
}

fn load(model: &TinyModel, options: &Options) -> Engine {
    try_load(model, &plugins(), options).unwrap()
}

fn text() -> Vec<u32> {
    (0..40).map(|at| (at * at * 7 + 3) % VOCABULARY as u32).collect()
}

fn score(engine: &mut Engine, tokens: &[u32]) -> Logits {
    let mut all = Logits::new();
    engine.score::<Error>(tokens, |logits| Ok(logits.to_vec2().map(|rows| all.extend(rows))?)).unwrap();
    all
}

/// The worst position's.
fn distance(got: &[Vec<f32>], want: &[Vec<f32>]) -> f32 {
    assert_eq!((got.len(), got[0].len()), (want.len(), want[0].len()));
    let relative = |(got, want): (&Vec<f32>, &Vec<f32>)| {
        let squares: f32 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
        (squares / want.iter().map(|want| want * want).sum::<f32>()).sqrt()
    };
    got.iter().zip(want).map(relative).max_by(f32::total_cmp).unwrap()
}

#[track_caller]
fn assert_close(got: &[Vec<f32>], want: &[Vec<f32>], case: impl std::fmt::Debug) {
    let distance = distance(got, want);
    assert!(distance <= TOLERANCE, "off by {distance:e}: {case:?}");
}

#[test]
fn a_later_prompt_reuses_what_it_shares_and_gets_the_same_reply() {
    let (model, text) = (TinyModel::mixtral(), text());
    let reply = |engine: &mut Engine, prompt: &[u32]| -> Vec<u32> {
        let mut sampler = Sampler::new(Sampling::default(), 3);
        engine.generate(prompt, &mut sampler).unwrap().take(8).map(Result::unwrap).collect()
    };
    let mut engine = load(&model, &options("cpu", 16));
    reply(&mut engine, &[&text[..20], &[1, 2, 3]].concat());
    engine.take_stats();
    assert_eq!(reply(&mut engine, &text), reply(&mut load(&model, &options("cpu", 16)), &text));
    let timings = engine.stats().timings();
    assert_eq!((timings.cache_n, timings.prompt_n, timings.predicted_n, engine.stats().decode.tokens), (20, 20, 8, 7));
}

#[test]
fn a_reply_ends_when_the_context_is_full() {
    let mut options = options("cpu", 16);
    options.context = Some(45);
    let (mut engine, mut sampler) = (load(&TinyModel::mixtral(), &options), Sampler::new(Sampling::default(), 3));
    assert_eq!(engine.generate(&text(), &mut sampler).unwrap().map(Result::unwrap).count(), 6);
    assert!(matches!(engine.decode(1), Err(Error::ContextFull { needed: 46, context: 45, .. })));
    engine.truncate(0);
    assert!(matches!(engine.prefill(&[1, 257]), Err(Error::UnknownToken { token: 257, .. })));
    assert!(matches!(engine.prefill(&[]), Err(Error::EmptyPrompt)));
    options.interrupt.raise();
    assert!(matches!(engine.decode(1), Err(Error::Interrupted)));
    options.interrupt.clear();
    engine.decode(1).unwrap();
}

#[test]
fn a_model_that_would_give_wrong_answers_is_refused() {
    const NORM: &str = "model.layers.1.input_layernorm.weight";
    let refusal = |spoil: &dyn Fn(&mut TinyModel)| {
        let mut model = TinyModel::mixtral();
        spoil(&mut model);
        try_load(&model, &plugins(), &options("cpu", 8)).err().unwrap().to_string()
    };
    let norm = TinyModel::mixtral().tensors[NORM].clone();
    for (message, cause) in [
        (refusal(&|model| model.config["model_type"] = "mamba".into()), "mamba"),
        (refusal(&|model| model.config["num_key_value_heads"] = 4.into()), "k_proj"),
        (refusal(&|model| drop(model.tensors.remove(NORM))), NORM),
        (refusal(&|model| drop(model.tensors.insert("lm_head.bias".into(), norm.clone()))), "lm_head.bias"),
        (refusal(&|model| drop(model.tensors.insert(NORM.into(), (&norm * f64::NAN).unwrap()))), "not finite"),
    ] {
        assert!(message.contains(cause), "{message}");
    }
}
