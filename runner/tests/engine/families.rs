//! Every family against the logits that transformers gave for it.

use candle_core::Tensor;
use hotseat_runner::LoadMode;
use hotseat_test_models::RECORDED;

use crate::*;

pub(crate) fn recorded_part(mut logits: Logits, want: &Logits) -> Logits {
    logits.iter_mut().for_each(|row| row.truncate(want[0].len()));
    logits
}

#[track_caller]
pub(crate) fn assert_agrees(path: &std::path::Path, want: &Logits, options: &Options, family: &str) {
    let mut engine = Engine::load(&Checkpoint::open(path).unwrap(), &plugins(), options).unwrap();
    let mut got = score(&mut engine, &text()[..30]);
    got.extend(text()[30..].iter().map(|&token| engine.decode(token).unwrap().to_vec1().unwrap()));
    assert_close(&recorded_part(got, want), want, (family, options));
}

#[test]
fn safetensors_agree_on_the_cpu() {
    for family in RECORDED {
        let (model, want) = TinyModel::recorded(family);
        for (micro_batch, load_mode) in [(64, LoadMode::Copied), (7, LoadMode::Mapped)] {
            let mut options = options("cpu", micro_batch);
            options.load_mode = load_mode;
            assert_agrees(model.save().path(), &want, &options, family);
        }
    }
}

/// It is Gemma 4 without experts, and so needs no tests of its own on other devices and in GGUF.
#[test]
fn unified_gemma_4_agrees() {
    let (model, want) = TinyModel::recorded("gemma4_unified_text");
    assert_agrees(model.save().path(), &want, &options("cpu", 16), "gemma4_unified_text");
}

#[test]
fn quantised_experts_need_no_reordering() {
    // Rows of 40 are no whole number of blocks, and stay as the file has them.
    for (width, is_reordered) in [(32, false), (40, true)] {
        let (mut model, _) = TinyModel::recorded("gpt_oss");
        for (_, down) in model.tensors.iter_mut().filter(|(name, _)| name.ends_with("down_proj")) {
            *down = down.narrow(1, 0, width).unwrap().contiguous().unwrap();
        }
        let folder = model.save();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let outline = checkpoint.into_quantized_outline(hotseat_checkpoint::Quantization::Q8_0).unwrap();
        assert_eq!(outline.weights().unwrap().has_reordered_experts(), is_reordered, "{width}");
    }
}

#[test]
fn gguf_files_agree() {
    // GGUF cannot say which of Qwen2's layers slide.
    for family in RECORDED.into_iter().filter(|&family| family != "qwen2") {
        let (model, want) = TinyModel::recorded(family);
        assert_agrees(model.save_gguf().path(), &want, &options("cpu", 16), family);
    }
}

#[test]
fn every_gpu_agrees_with_experts_resident_and_cached() {
    for (gpu, family) in gpus().iter().flat_map(|gpu| RECORDED.map(|family| (gpu, family))) {
        let (model, want) = TinyModel::recorded(family);
        let mut options = cached(gpu, 5, "lru");
        (options.micro_batch, options.gpu_layers, options.cpu_expert_layers) = (Some(16), Some(99), Some(2));
        assert_agrees(model.save().path(), &want, &options, family);
    }
}

#[test]
fn vision_towers_and_prediction_blocks_are_skipped() {
    let (mut model, want) = TinyModel::recorded("qwen3_5_moe_text");
    let spare = model.tensors["model.norm.weight"].clone();
    model.tensors =
        model.tensors.drain().map(|(name, tensor)| (name.replace("model.", "model.language_model."), tensor)).collect();
    model.tensors.extend(["model.visual.merger.weight", "mtp.fc.weight"].map(|name| (name.into(), spare.clone())));
    model.config = serde_json::json!({"model_type": "qwen3_5_moe", "text_config": model.config, "vision_config": {}});
    assert_agrees(model.save().path(), &want, &options("cpu", 16), "multimodal");

    let (mut model, want) = TinyModel::recorded("deepseek_v3");
    model.tensors.insert("model.layers.3.input_layernorm.weight".into(), spare);
    assert!(try_load(&model, &plugins(), &options("cpu", 16)).err().unwrap().to_string().contains("model.layers.3"));
    model.config["num_nextn_predict_layers"] = 1.into();
    assert_agrees(model.save().path(), &want, &options("cpu", 16), "with a prediction block");
}

/// As Google publishes it, with the defaults left out of `text_config`.
#[test]
fn gemma_3_is_read_from_inside_its_multimodal_model() {
    let (mut model, want) = TinyModel::recorded("gemma3_text");
    let spare = model.tensors["model.norm.weight"].clone();
    model.tensors = model.tensors.drain().map(|(name, tensor)| (format!("language_model.{name}"), tensor)).collect();
    for name in ["vision_tower.vision_model.post_layernorm.weight", "multi_modal_projector.mm_soft_emb_norm.weight"] {
        model.tensors.insert(name.into(), spare.clone());
    }
    model.config = serde_json::json!({"model_type": "gemma3", "text_config": model.config, "vision_config": {}});
    assert_agrees(model.save().path(), &want, &options("cpu", 16), "multimodal");
}

/// Qwen publishes them with a row for each input, and transformers saves them with one for each output.
#[test]
fn qwen3_vls_experts_may_be_transposed() {
    let (mut model, want) = TinyModel::recorded("qwen3_vl_moe");
    for (_, tensor) in model.tensors.iter_mut().filter(|(name, _)| name.contains("experts")) {
        *tensor = tensor.t().unwrap().contiguous().unwrap();
    }
    assert_agrees(model.save().path(), &want, &options("cpu", 16), "transposed");
}

#[test]
fn packed_mxfp4_experts_are_the_floats_that_they_stand_for() {
    const LEVELS: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let (mut floats, _) = TinyModel::recorded("gpt_oss");
    let mut packed = floats.clone();
    for (name, tensor) in floats.tensors.iter_mut().filter(|(name, _)| name.ends_with("gate_up_proj")) {
        let ((experts, cols, rows), device) = (tensor.dims3().unwrap(), &candle_core::Device::Cpu);
        let (code, exponent) = (|at: usize| (at * at / 3 + at / 7) % 16, |block: usize| 121 + block % 3);
        let value = |at| {
            LEVELS[code(at) % 8] * if code(at) < 8 { 1.0 } else { -1.0 } * 2f32.powi(exponent(at / 32) as i32 - 127)
        };
        let count = experts * rows * cols;
        let bytes = (0..count / 2).map(|at| (code(2 * at) | code(2 * at + 1) << 4) as u8).collect();
        let scales = (0..count / 32).map(|block| exponent(block) as u8).collect();
        *tensor =
            Tensor::from_vec((0..count).map(value).collect(), (experts, rows, cols), device).unwrap().t().unwrap();
        packed.tensors.remove(name);
        packed
            .tensors
            .insert(format!("{name}_blocks"), Tensor::from_vec(bytes, (experts, rows, cols / 32, 16), device).unwrap());
        packed
            .tensors
            .insert(format!("{name}_scales"), Tensor::from_vec(scales, (experts, rows, cols / 32), device).unwrap());
    }
    let [floats, packed] = [floats, packed].map(|model| model.save());
    let read = |folder: &tempfile::TempDir| {
        let mut weights = Checkpoint::open(folder.path()).unwrap().weights().unwrap();
        weights.take("model.layers.1.mlp.experts.gate_up_proj").unwrap().values(&[6, 80, 64]).unwrap()
    };
    assert_eq!(read(&packed), read(&floats));
}

#[test]
fn a_recurrent_model_goes_back_to_a_snapshot() {
    let (model, want) = TinyModel::recorded("qwen3_5_moe_text");
    for device in gpus().into_iter().chain(["cpu".into()]) {
        let (mut engine, mut sampler) = (load(&model, &options(&device, 16)), Sampler::new(Sampling::default(), 3));
        let mut reused = |engine: &mut Engine, shared: usize, own: &[u32]| {
            engine.generate(&[&text()[..shared], own].concat(), &mut sampler).unwrap().take(3).for_each(drop);
            engine.take_stats().timings().cache_n
        };
        // A prompt that ends otherwise, one that goes on, and then conversations that share only their start.
        let turns: [(usize, &[u32]); 9] = [
            (20, &[1, 2, 1, 2]),
            (25, &[]),
            (30, &[]),
            (10, &[1; 9]),
            (10, &[2; 9]),
            (20, &[]),
            (25, &[]),
            (30, &[]),
            (10, &[3; 9]),
        ];
        assert_eq!(
            turns.map(|(shared, own)| reused(&mut engine, shared, own)),
            [0, 20, 25, 0, 10, 10, 20, 25, 10],
            "{device}"
        );
        assert_eq!(engine.truncate(12), 10);
        assert_close(&recorded_part(score(&mut engine, &text()[10..]), &want), &want[10..], &device);
    }
}

#[test]
fn a_snapshot_of_an_empty_sequence_does_not_take_the_place_of_the_shortest() {
    let mut engine = load(&TinyModel::recorded("qwen3_5_moe_text").0, &options("cpu", 16));
    engine.snapshot().unwrap();
    for tokens in text().chunks(8) {
        engine.prefill(tokens).unwrap();
        engine.snapshot().unwrap();
    }
    assert_eq!(engine.truncate(20), 8);
}
