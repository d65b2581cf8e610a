//! Against candle-transformers, which shares no code with Hotseat.

use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{mixtral, qwen3_moe};
use hotseat_runner::LoadMode;
use hotseat_test_models::{EXPERTS, HEAD_DIM, LAYERS};

use crate::*;

type Forward = dyn FnMut(&Tensor, usize) -> Tensor;

pub(crate) fn oracle(model: &TinyModel) -> Logits {
    let weights = VarBuilder::from_tensors(model.tensors.clone(), candle_core::DType::F32, &Device::Cpu);
    let config = model.config.clone();
    let mut forward: Box<Forward> = if config["model_type"] == "mixtral" {
        let mut model = mixtral::Model::new(&serde_json::from_value(config).unwrap(), weights).unwrap();
        Box::new(move |token, position| model.forward(token, position).unwrap())
    } else {
        let mut model = qwen3_moe::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights).unwrap();
        Box::new(move |token, position| model.forward(token, position).unwrap())
    };
    let step = |(position, token)| forward(&Tensor::new(&[[token]], &Device::Cpu).unwrap(), position);
    text().into_iter().enumerate().map(step).map(|logits| logits.flatten_all().unwrap().to_vec1().unwrap()).collect()
}

fn models() -> [TinyModel; 3] {
    [TinyModel::mixtral(), TinyModel::qwen3_moe(1, true), TinyModel::qwen3_moe(2, false)]
}

fn assert_agrees(model: &TinyModel, want: &Logits, options: &Options) {
    let mut engine = load(model, options);
    assert_close(&score(&mut engine, &text()), want, options);
    // A prompt computes less of the last layer than scoring does.
    engine.truncate(0);
    let last = [engine.prefill(&text()[..39]).unwrap(), engine.decode(text()[39]).unwrap()];
    assert_close(&last.map(|logits| logits.to_vec1().unwrap()), &want[38..], options);
}

#[test]
fn the_cpu_agrees_at_every_micro_batch_and_load_mode() {
    for model in models() {
        let want = oracle(&model);
        for (micro_batch, load_mode) in [(1, LoadMode::Copied), (7, LoadMode::Mapped), (64, LoadMode::Auto)] {
            let mut options = options("cpu", micro_batch);
            options.load_mode = load_mode;
            assert_agrees(&model, &want, &options);
        }
    }
}

#[test]
fn every_placement_agrees() {
    for (gpu, model) in gpus().iter().flat_map(|gpu| models().map(|model| (gpu, model))) {
        let want = oracle(&model);
        for (gpu_layers, cpu_expert_layers, micro_batch) in [(99, 0, 64), (99, 99, 7), (99, 1, 1), (1, 0, 7), (3, 2, 7)]
        {
            let mut options = options(gpu, micro_batch);
            (options.gpu_layers, options.cpu_expert_layers) = (Some(gpu_layers), Some(cpu_expert_layers));
            assert_agrees(&model, &want, &options);
        }
    }
}

/// Takes one projection out of every expert of a layer.
fn take_stacked(model: &mut TinyModel, prefix: &str, name: &str) -> Tensor {
    let take = |expert| model.tensors.remove(&format!("{prefix}.experts.{expert}.{name}.weight")).unwrap();
    Tensor::stack(&(0..EXPERTS).map(take).collect::<Vec<_>>(), 0).unwrap()
}

#[test]
fn granite_is_mixtral_with_four_multipliers_and_fused_experts() {
    let (embedding, residual, attention, logits) = (12.0, 0.22, 0.1, 6.0);
    let (mut granite, mut folded) = (TinyModel::mixtral(), TinyModel::mixtral());
    for (name, tensor) in &mut folded.tensors {
        let query = attention * (HEAD_DIM as f64).sqrt();
        let factors = [
            ("embed_tokens", embedding),
            ("o_proj", residual),
            ("w2", residual),
            ("q_proj", query),
            ("lm_head", 1.0 / logits),
        ];
        *tensor =
            (&*tensor * factors.iter().find(|(part, _)| name.contains(part)).map_or(1.0, |factor| factor.1)).unwrap();
    }
    granite.config["model_type"] = "granitemoe".into();
    for (key, value) in [
        ("embedding_multiplier", embedding),
        ("residual_multiplier", residual),
        ("attention_multiplier", attention),
        ("logits_scaling", logits),
    ] {
        granite.config[key] = value.into();
    }
    for layer in 0..LAYERS {
        let prefix = format!("model.layers.{layer}.block_sparse_moe");
        let [gate, up, down] = ["w1", "w3", "w2"].map(|name| take_stacked(&mut granite, &prefix, name));
        let router = granite.tensors.remove(&format!("{prefix}.gate.weight")).unwrap();
        let fused =
            [("input_linear", Tensor::cat(&[gate, up], 1).unwrap()), ("output_linear", down), ("router.layer", router)];
        granite.tensors.extend(fused.map(|(name, tensor)| (format!("{prefix}.{name}.weight"), tensor)));
    }
    assert_agrees(&granite, &oracle(&folded), &options("cpu", 7));
}

#[test]
fn a_gguf_file_agrees() {
    let model = TinyModel::qwen3_moe(1, true);
    let (want, file) = (oracle(&model), model.save_gguf());
    let mut engine = Engine::load(&Checkpoint::open(file.path()).unwrap(), &plugins(), &options("cpu", 7)).unwrap();
    assert_close(&score(&mut engine, &text()), &want, "GGUF");
}
