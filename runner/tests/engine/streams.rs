//! The families that carry their streams beside a block's result: every way in which a step can be cut between devices,
//! and what a decoded token asks of a GPU.

use std::sync::Arc;

use crate::families::assert_agrees;
use crate::spy::Controls;
use crate::*;

const CARRYING: [&str; 4] = ["gemma3_text", "gemma4_text", "glm5_next", "qwen4_exp_text"];

#[test]
fn streams_cross_between_devices_at_any_layer() {
    for family in CARRYING {
        let (model, want) = TinyModel::recorded(family);
        let folder = model.save();
        for gpu_layers in 1..=3 {
            let mut options = options("candle0", 7);
            options.gpu_layers = Some(gpu_layers);
            assert_agrees(folder.path(), &want, &options, family);
        }
    }
}

/// Each device is then a micro-batch behind the one before, and an n-gram reaches back into another micro-batch.
#[test]
fn a_prompt_in_a_pipeline_ends_as_transformers_did() {
    for family in CARRYING {
        let (model, want) = TinyModel::recorded(family);
        let mut options = options("candle0,candle0", 3);
        options.gpu_layers = Some(99);
        let last: Vec<f32> = load(&model, &options).prefill(&text()).unwrap().to_vec1().unwrap();
        assert_close(&[last[..want[0].len()].to_vec()], &want[39..], family);
    }
}

#[test]
fn a_sparse_model_goes_back_to_a_snapshot_within_a_pool() {
    for family in ["glm5_next", "qwen4_exp_text"] {
        let (model, want) = TinyModel::recorded(family);
        for device in gpus().into_iter().chain(["cpu".into()]) {
            let mut engine = load(&model, &options(&device, 16));
            engine.prefill(&text()[..18]).unwrap();
            engine.snapshot().unwrap();
            engine.prefill(&[5; 13]).unwrap();
            assert_eq!(engine.truncate(20), 18);
            let got = families::recorded_part(score(&mut engine, &text()[18..]), &want);
            assert_close(&got, &want[18..], (family, device));
        }
    }
}

/// What one token asks of a GPU that has all but the experts, beyond any indexer's budget.
#[derive(Debug)]
struct Demands {
    launches: u64,
    syncs: u64,
    allocations: u64,
}

fn demands(family: &str, gpu: &str) -> Demands {
    const TOKENS: u64 = 8;
    let mut options = options(gpu, 16);
    options.gpu_layers = Some(99);
    let mut engine = load(&TinyModel::recorded(family).0, &options);
    engine.prefill(&text()[..16]).unwrap();
    engine.decode(1).unwrap();
    engine.take_stats();
    for &token in &text()[..TOKENS as usize] {
        engine.decode(token).unwrap();
    }
    let decode = engine.take_stats().decode;
    Demands {
        launches: decode.device_launches.div_ceil(TOKENS),
        syncs: decode.device_syncs.div_ceil(TOKENS),
        allocations: decode.device_allocations,
    }
}

/// A token waits once for each layer with experts and once for its logits, and allocates nothing. The launches are for
/// three layers and the output. Qwen3.5's show what a model with one plain stream takes.
#[test]
fn a_token_on_a_gpu_waits_no_more_than_in_other_families_and_allocates_nothing() {
    for gpu in conformance::devices_or_skip(&WgpuPlugin::default()) {
        for (family, most_launches, syncs) in [
            ("qwen3_5_moe_text", 45, 4),
            ("gemma3_text", 32, 1),
            ("gemma4_text", 52, 4),
            ("glm5_next", 62, 3),
            ("qwen4_exp_text", 86, 4),
        ] {
            let demands = demands(family, &gpu.id);
            assert_eq!((demands.syncs, demands.allocations), (syncs, 0), "{family}");
            // Metal adds a launch to each pass.
            assert!(demands.launches <= most_launches || cfg!(target_os = "macos"), "{family}: {demands:?}");
        }
    }
}

#[test]
fn a_back_end_is_given_nothing_that_it_has_not_claimed() {
    let controls = Arc::new(Controls { claims_no_extensions: true, ..Controls::default() });
    for (family, cause) in [("gemma3_text", "GELU"), ("glm5_next", "sparse attention")] {
        let refusal = try_load(&TinyModel::recorded(family).0, &controls.plugins(), &options("cpu", 8)).err().unwrap();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
}
