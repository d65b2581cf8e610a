//! GGUF files that are laid out otherwise than llama.cpp's converter does by default, against its plain layout.

use candle_core::quantized::{GgmlDType, gguf_file::Value};
use hotseat_checkpoint::Quantization;
use hotseat_runner::{LoadMode, Plan};
use hotseat_test_models::GgufFile;
use tempfile::NamedTempFile;

use crate::oracle::oracle;
use crate::*;

fn logits(file: &NamedTempFile, options: &Options) -> Logits {
    let mut engine = Engine::load(&Checkpoint::open(file.path()).unwrap(), &plugins(), options).unwrap();
    score(&mut engine, &text())
}

fn refusal(file: &NamedTempFile) -> String {
    Plan::new(&Checkpoint::open(file.path()).unwrap(), &plugins(), &options("cpu", 16)).unwrap_err().to_string()
}

/// The CPU with weights copied and mapped, and each GPU with a layer on the CPU, cached experts and resident ones.
fn placements() -> Vec<Options> {
    let mut all = vec![options("cpu", 16), options("cpu", 16)];
    all[1].load_mode = LoadMode::Mapped;
    for gpu in gpus() {
        let mut options = cached(&gpu, 5, "lru");
        options.micro_batch = Some(16);
        options.gpu_layers = Some(3);
        options.cpu_expert_layers = Some(2);
        options.load_mode = LoadMode::Mapped;
        all.push(options);
    }
    all
}

/// The weights on each device, as planned from headers alone.
fn planned_mib(file: &NamedTempFile) -> Vec<f64> {
    let outline = Checkpoint::open(file.path()).unwrap().into_quantized_outline(Quantization::Q8_0).unwrap();
    let mut options = options("candle0", 16);
    options.tensor_overrides = vec![(r"blk\.0\.".into(), "CPU".into())];
    Plan::new(&outline, &plugins(), &options).unwrap().memory().iter().map(|device| device.weights_mib).collect()
}

#[track_caller]
fn assert_same_logits(other: &GgufFile, plain: &GgufFile, case: &str) {
    assert!(other.tensors.keys().ne(plain.tensors.keys()), "{case} is in the plain layout");
    let other = other.save();
    let want = logits(&plain.save(), &options("cpu", 16));
    for options in placements() {
        assert_close(&logits(&other, &options), &want, (case, &options));
    }
}

/// For a layout that also takes the same memory.
#[track_caller]
fn assert_same_model(other: &GgufFile, plain: &GgufFile, case: &str) {
    assert_same_logits(other, plain, case);
    assert_eq!(planned_mib(&other.save()), planned_mib(&plain.save()), "{case}");
}

#[test]
fn fused_queries_keys_and_values_are_read_in_every_family() {
    for family in ["gpt_oss", "llama", "olmoe", "qwen2_moe", "qwen3", "qwen3_5_moe_text"] {
        let plain = TinyModel::recorded(family).0.to_gguf();
        assert_same_model(&plain.clone().with_fused_qkv("weight").with_fused_qkv("bias"), &plain, family);
    }
}

#[test]
fn fused_weights_may_have_their_biases_apart_but_not_twice() {
    let plain = TinyModel::recorded("qwen2_moe").0.to_gguf();
    let apart = plain.clone().with_fused_qkv("weight");
    assert_same_model(&apart, &plain, "biases apart");

    let mut twice = apart.clone().with_fused_qkv("bias");
    twice.tensors.extend(apart.tensors);
    assert!(refusal(&twice.save()).contains("blk.0.attn_k.bias"));
}

#[test]
fn fused_weights_may_be_quantised() {
    let dtype = |name: &str| {
        let is_projection = ["q", "k", "v", "qkv"].iter().any(|part| name.ends_with(&format!("attn_{part}.weight")));
        if is_projection { GgmlDType::Q4_0 } else { GgmlDType::F32 }
    };
    for family in ["qwen2_moe", "qwen3_5_moe_text"] {
        let plain = TinyModel::recorded(family).0.to_gguf();
        let fused = plain.clone().with_fused_qkv("weight").with_fused_qkv("bias").save_as(dtype);
        let plain = plain.save_as(dtype);
        for options in placements() {
            assert_close(&logits(&fused, &options), &logits(&plain, &options), (family, &options));
        }
    }
}

#[test]
fn an_old_mixtral_has_tensors_for_each_expert() {
    let model = TinyModel::mixtral();
    let old = model.to_gguf().with_experts_apart();
    assert_same_model(&old, &model.to_gguf(), "mixtral");
    assert_close(&logits(&old.save(), &options("cpu", 16)), &oracle(&model), "against candle");

    let uneven = old.save_as(|name| if name == "blk.1.ffn_down.2.weight" { GgmlDType::Q8_0 } else { GgmlDType::F32 });
    assert!(refusal(&uneven).contains("in layer 1 expert 0 is stored as [F32, F32, F32] and expert 2"));
}

#[test]
fn flash_nexts_rows_may_be_joined() {
    let plain = TinyModel::recorded("qwen4_exp_text").0.to_gguf();
    assert_same_logits(&plain.clone().with_joined_rows(), &plain, "joined");
}

#[test]
fn qwen3_nexts_first_files_keep_its_rows_grouped() {
    let model = TinyModel::recorded("qwen3_next").0;
    let mut file = model.to_gguf();
    file.tensors.retain(|name, _| !name.contains("attn_qkv") && !name.contains("attn_gate"));
    for layer in [0, 2] {
        let grouped = &model.tensors[&format!("model.layers.{layer}.linear_attn.in_proj_qkvz.weight")];
        file.tensors.insert(format!("blk.{layer}.ssm_in.weight"), grouped.clone());
    }
    assert_same_model(&file, &model.to_gguf(), "grouped");
}

#[test]
fn matrices_and_experts_may_have_scales_of_their_own() {
    for family in ["glm4_moe", "qwen3_5_moe_text"] {
        let plain = TinyModel::recorded(family).0.to_gguf();
        assert_same_logits(&plain.clone().with_scales(), &plain, family);
    }
}

#[test]
fn ollamas_qwen3_5_is_the_same_model() {
    for family in ["qwen3_5_text", "qwen3_5_moe_text"] {
        let model = TinyModel::recorded(family).0;
        assert_same_model(&model.to_ollama_gguf(), &model.to_gguf(), family);
    }
}

#[test]
fn ollamas_own_keys_are_honoured() {
    let mut file = TinyModel::recorded("qwen3_5_moe_text").0.to_ollama_gguf();
    for key in ["qwen35moe.ssm.v_head_reordered", "qwen35moe.norm_top_k_prob"] {
        file.metadata.insert(key.into(), Value::Bool(false));
    }
    let config = Checkpoint::open(file.save().path()).unwrap().config().unwrap();
    assert!(!config.delta_net.unwrap().heads.in_turns);
    assert_eq!(config.router.normalise, Some(false));
}

#[test]
fn ik_llama_cpps_flat_latent_tensors_are_the_same_model() {
    for family in ["deepseek_v3", "glm4_moe_lite"] {
        let model = TinyModel::recorded(family).0;
        let mut file = model.to_ik_gguf();
        assert_same_model(&file, &model.to_gguf(), family);

        // Its loader also takes files that have only the joined expansion.
        file.tensors.retain(|name, _| !name.contains("attn_k_b") && !name.contains("attn_v_b"));
        let on_cpu = options("cpu", 16);
        assert_close(&logits(&file.save(), &on_cpu), &logits(&model.save_gguf(), &on_cpu), family);
    }
}
