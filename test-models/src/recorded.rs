//! Models whose logits transformers has computed: see `fixtures/make.py`.

use std::collections::HashMap;

use candle_core::{Device, Tensor};
use rand::SeedableRng;
use serde_json::{Value, from_value};

use crate::TinyModel;

/// Their `model_type`s.
pub const RECORDED: [&str; 18] = [
    "deepseek_v3",
    "gemma3_text",
    "gemma4_text",
    "glm4_moe",
    "glm4_moe_lite",
    "glm5_next",
    "gpt_oss",
    "llama",
    "olmoe",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_next",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen4_exp_text",
];

fn adler32(text: &str) -> u32 {
    let (low, high) = text.bytes().map(u32::from).fold((1, 0), |(low, high), byte| (low + byte, high + low + byte));
    (high % 65_521) << 16 | (low % 65_521)
}

pub(crate) fn generate(name: &str, (shape, mean, spread): (Vec<usize>, f64, f64)) -> Tensor {
    let states = std::iter::successors(Some(adler32(name)), |state| {
        Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223))
    });
    let values =
        states.skip(1).map(|state| (mean + spread * (f64::from(state >> 8) / f64::from(1 << 23) - 1.0)) as f32);
    Tensor::from_vec(values.take(shape.iter().product()).collect(), shape, &Device::Cpu).unwrap()
}

impl TinyModel {
    /// One of [`RECORDED`], and the first few logits of each of 40 tokens, the nth of which is `(7n² + 3) mod 257`.
    pub fn recorded(model_type: &str) -> (Self, Vec<Vec<f32>>) {
        let path = format!("{}/fixtures/{model_type}.json", env!("CARGO_MANIFEST_DIR"));
        let mut file: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let recipes: HashMap<String, _> = from_value(file["tensors"].take()).unwrap();
        let mut tensors: HashMap<_, _> =
            recipes.into_iter().map(|(name, recipe)| (name.clone(), generate(&name, recipe))).collect();
        let integers: Option<HashMap<String, Vec<i64>>> = from_value(file["integers"].take()).unwrap();
        for (name, values) in integers.unwrap_or_default() {
            tensors.insert(name, Tensor::new(values, &Device::Cpu).unwrap());
        }
        let model = Self { config: file["config"].take(), tensors, rng: SeedableRng::seed_from_u64(0) };
        (model, from_value(file["logits"].take()).unwrap())
    }
}
