//! Layers that differ in their heads and their rope.
//!
//! No family has such layers, so each test rewrites one layer's weights into another shape that computes the same
//! function, and expects the logits of the model as it was.

use candle_core::Tensor;
use hotseat_backend_api::DType;
use hotseat_backend_cpu::CpuPlugin;
use hotseat_backend_cuda::CandleCpuPlugin;
use hotseat_checkpoint::{Checkpoint, LayerShape};
use hotseat_test_models::{HEAD_DIM, TinyModel};

use super::Runner;
use crate::model::Model;
use crate::plan::Outline;
use crate::planned::{self, Planned, Purpose};
use crate::{Calibration, Options, Plugins};

const CHANGED_LAYER: usize = 1;

/// The logits after a short prompt, with the shape of one layer changed.
fn logits(model: &TinyModel, device: &str, change: impl FnOnce(&mut LayerShape)) -> Vec<f32> {
    let folder = model.save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let model = Model::read_changed(&checkpoint, |config| change(&mut config.layer_shapes[CHANGED_LAYER])).unwrap();
    logits_of(model, device)
}

/// With a KV cache of floats, whatever the model was read for.
fn logits_of(model: Model, device: &str) -> Vec<f32> {
    let options = Options {
        device: Some(device.into()),
        calibration: Calibration::Nominal,
        key_type: DType::F32,
        value_type: DType::F32,
        ..Options::default()
    };
    let plugins = Plugins::new(CpuPlugin).with(CandleCpuPlugin);
    let (plan, backends) = planned::plan(Outline::new("", &model), &plugins, &options, Purpose::Loading).unwrap();
    let planned = Planned { model, plan, backends };
    let (mut runner, mut sequence) = Runner::from_plan(planned, options.live_policy().unwrap(), &options).unwrap();
    runner.prefill_ids(&mut sequence, &[3, 10, 31, 66, 115, 178, 255, 89]).unwrap().to_vec1().unwrap()
}

/// The largest difference from the logits of the unchanged model.
fn error(got: &[f32]) -> f32 {
    let want = logits(&TinyModel::mixtral(), "cpu", |_| ());
    got.iter().zip(want).map(|(got, want)| (got - want).abs()).fold(0.0, f32::max)
}

#[track_caller]
fn assert_same_function(model: &TinyModel, change: impl Fn(&mut LayerShape)) {
    for device in ["cpu", "candle0"] {
        let error = error(&logits(model, device, &change));
        assert!(error < 1e-4, "off by {error} on {device}");
    }
}

/// Changes one of the layer's attention matrices, which `change` takes and gives as `[heads, head_dim, hidden]`.
fn change_heads(model: &mut TinyModel, name: &str, change: impl Fn(Tensor) -> candle_core::Result<Tensor>) {
    let matrix = model.tensors.get_mut(&format!("model.layers.{CHANGED_LAYER}.self_attn.{name}_proj.weight")).unwrap();
    // The output matrix has the heads in its columns.
    let orient = |matrix: &Tensor| if name == "o" { matrix.t().unwrap().contiguous().unwrap() } else { matrix.clone() };
    let rows = orient(matrix);
    let heads = rows.reshape(((), HEAD_DIM, rows.dim(1).unwrap())).unwrap();
    *matrix = orient(&change(heads).unwrap().flatten_to(1).unwrap());
}

#[test]
fn a_layer_may_have_more_kv_heads_than_the_others() {
    let mut model = TinyModel::mixtral();
    let each_twice = Tensor::new(&[0u32, 0, 1, 1], &candle_core::Device::Cpu).unwrap();
    for name in ["k", "v"] {
        change_heads(&mut model, name, |heads| heads.index_select(&each_twice, 0));
    }
    assert_same_function(&model, |shape| shape.kv_heads = 4);
}

#[test]
fn a_layer_may_have_longer_heads_than_the_others() {
    let mut model = TinyModel::mixtral();
    for name in ["q", "k", "v", "o"] {
        change_heads(&mut model, name, |heads| heads.pad_with_zeros(1, 0, HEAD_DIM));
    }
    assert_same_function(&model, |shape| shape.head_dim = 2 * HEAD_DIM);
}

#[test]
fn a_layer_may_have_a_rope_of_its_own() {
    // Dimensions i and i + 8 turn together. Reversing each half puts the pairs in reverse order.
    let reversed = Tensor::from_iter((0..8u32).rev().chain((8..16).rev()), &candle_core::Device::Cpu).unwrap();
    let mut model = TinyModel::mixtral();
    for name in ["q", "k"] {
        change_heads(&mut model, name, |heads| heads.index_select(&reversed, 1));
    }
    assert_same_function(&model, |shape| shape.rope.frequencies.reverse());
    assert!(error(&logits(&model, "cpu", |_| ())) > 1e-2, "with the model's own rope it must differ");
}

/// DeepSeek with rotated parts that are long enough to be quantised.
fn latent_with_long_rope() -> TinyModel {
    let mut model = TinyModel::recorded("deepseek_v3").0;
    model.config["qk_rope_head_dim"] = 32.into();
    for (name, tensor) in &mut model.tensors {
        let rows = match name {
            _ if name.contains("q_b_proj") => 4 * (24 + 32),
            _ if name.contains("kv_a_proj") => 32 + 32,
            _ => continue,
        };
        *tensor = tensor.repeat((3, 1)).unwrap().narrow(0, 0, rows).unwrap();
    }
    model
}

#[test]
fn spreading_outliers_changes_nothing_but_the_rounding() {
    let recorded = ["qwen3_5_moe_text", "glm5_next", "qwen4_exp_text"].map(|family| TinyModel::recorded(family).0);
    for model in recorded.into_iter().chain([latent_with_long_rope()]) {
        let folder = model.save();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let [plain, spread] =
            [DType::F32, DType::Q4_0].map(|dtype| logits_of(Model::read(&checkpoint, [dtype; 2]).unwrap(), "cpu"));
        assert_ne!(plain, spread);
        assert!(plain.iter().zip(&spread).all(|(plain, spread)| (plain - spread).abs() < 1e-4), "{}", model.config);
    }
}

#[test]
fn latent_attention_is_left_alone_for_its_value_type_or_a_short_rope() {
    let short_rope = TinyModel::recorded("deepseek_v3").0;
    for (model, kv_types) in [(latent_with_long_rope(), [DType::F16, DType::Q4_0]), (short_rope, [DType::Q4_0; 2])] {
        let folder = model.save();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let logits = |kv_types| logits_of(Model::read(&checkpoint, kv_types).unwrap(), "cpu");
        assert_eq!(logits(kv_types), logits([DType::F32; 2]));
    }
}
