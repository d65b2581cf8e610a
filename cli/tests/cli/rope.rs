//! The rope and YaRN options.
//!
//! The fixtures' logits are transformers', for models whose files state a scaling. Where llama.cpp has rules of its own,
//! the expected file is worked out from `llama_context`'s constructor in `src/llama-context.cpp`.

use serde_json::json;

use crate::score::saved_logits;
use crate::*;

/// The tokens of the fixtures.
fn ids() -> Vec<u32> {
    (0..40).map(|n| (7 * n * n + 3) % 257).collect()
}

/// A fixture's model, with these settings in place of its own.
fn changed(model_type: &str, changes: Value) -> Bench {
    let mut model = TinyModel::recorded(model_type).0;
    model.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Bench { folder: model.save(), environment: Vec::new() }
}

/// The largest difference, over as many logits as both have.
fn distance(one: &[Vec<f32>], other: &[Vec<f32>]) -> f32 {
    let pairs = one.iter().zip(other).flat_map(|(one, other)| one.iter().zip(other));
    pairs.map(|(one, other)| (one - other).abs()).fold(0.0, f32::max)
}

#[test]
fn options_give_the_logits_of_a_file_that_states_the_same_scaling() {
    for (model_type, options) in [
        ("qwen3", "--rope-scaling yarn --rope-scale 8 --yarn-orig-ctx 32"),
        ("qwen3", "--rope-scaling yarn --rope-scale 3 --rope-freq-scale 0.125 --yarn-orig-ctx 32 --yarn-ext-factor -1"),
        // Only its global layers are stretched.
        ("gemma3_text", "--rope-freq-scale 0.5 --rope-scale 4"),
    ] {
        let recorded = TinyModel::recorded(model_type).1;
        let unscaled = changed(model_type, json!({"rope_scaling": null}));
        assert!(distance(&saved_logits(&unscaled, &ids(), ""), &recorded) > 1e-2, "{model_type}");
        assert!(distance(&saved_logits(&unscaled, &ids(), options), &recorded) < 1e-3, "{model_type} {options}");
    }
}

#[test]
fn options_overrule_only_what_they_name() {
    let yarn = |factor: f64, more: Value| {
        let mut scaling = json!({"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 32});
        scaling.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        json!({"rope_scaling": scaling})
    };
    let unscaled_by = |magnitude: f64| yarn(1.0, json!({"attention_factor": magnitude}));
    for (model_type, options, same_file) in [
        ("qwen3", "--rope-scale 2", yarn(2.0, json!({}))),
        ("qwen3", "--rope-scaling none", json!({"rope_scaling": null})),
        ("qwen3", "--yarn-ext-factor 0", json!({"rope_scaling": {"rope_type": "linear", "factor": 8}})),
        ("qwen3", "--rope-scaling none --yarn-attn-factor 1.5", unscaled_by(1.5)),
        ("qwen3", "--yarn-beta-fast 1.5 --yarn-beta-slow 0.1", yarn(8.0, json!({"beta_fast": 1.5, "beta_slow": 0.1}))),
        ("qwen3", "--rope-freq-base 300", json!({"rope_theta": 300})),
        ("deepseek_v3", "--rope-scale 3", yarn(3.0, json!({"mscale": 0.7, "mscale_all_dim": 0.7}))),
        ("gemma3_text", "--rope-freq-base 300", json!({"rope_theta": 300})),
        ("gpt_oss", "--yarn-orig-ctx 64", yarn(8.0, json!({"original_max_position_embeddings": 64, "truncate": true}))),
        ("gemma4_text", "--rope-scaling none", json!({})),
        ("llama", "--rope-scaling none", json!({})),
        ("gpt_oss", "--rope-scaling yarn --rope-freq-base 0 --yarn-orig-ctx 0 --rope-scale=", json!({})),
    ] {
        let got = saved_logits(&changed(model_type, json!({})), &ids(), options);
        let want = saved_logits(&changed(model_type, same_file), &ids(), "");
        assert!(distance(&got, &want) < 1e-4, "{model_type} {options}: {}", distance(&got, &want));
    }
}

#[test]
fn a_prediction_head_gets_its_models_rope() {
    let guesses = |changes: Value, options: &str| {
        let mut model = TinyModel::recorded_with_head("deepseek_v3").0;
        model.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let bench = Bench { folder: model.save(), environment: Vec::new() };
        bench.write("ids", format!("{:?}", ids()));
        bench.run(&format!("score -m . -dev cpu -t 1 --ids ids --save-draft-logits guesses{options}"));
        let file = candle_core::safetensors::load(bench.path("guesses"), &candle_core::Device::Cpu).unwrap();
        file["logits"].to_vec2::<f32>().unwrap()
    };
    let of_file = guesses(json!({"rope_scaling": null}), "");
    assert!(distance(&guesses(json!({}), " --rope-scaling none"), &of_file) < 1e-4);
}

#[test]
fn a_draft_model_gets_the_options_too() {
    let bench = changed("qwen3", json!({}));
    let draft_model = changed("qwen3", json!({"rope_theta": 5}));
    let rejected_drafts = |options: &str| {
        let line =
            "run -m . -dev cpu -t 1 --raw -p abcdefghij -n 40 --temp 0 --ignore-eos --deterministic --stats stats";
        bench.run(&format!("{line} --spec-type draft-simple -md {}{options}", draft_model.path("").display()));
        let timings = &read_json(&bench.path("stats"))["timings"];
        timings["draft_n"].as_u64().unwrap() - timings["draft_n_accepted"].as_u64().unwrap()
    };
    assert!(rejected_drafts("") > 0);
    // The two differ only in their base, so with one base they agree on every token.
    assert_eq!(rejected_drafts(" --rope-freq-base 300"), 0);
}

#[test]
fn yarn_moves_the_models_limit_and_a_flag_beats_a_variable() {
    let mut bench = Bench::new();
    let context = |bench: &Bench, options: &str| {
        bench.json(&format!("plan -m . -dev cpu -t 1 --deterministic -c 0 -o json {options}"))["context"].clone()
    };
    assert_eq!(context(&bench, "--rope-scale 4"), 512);
    assert_eq!(context(&bench, "--rope-scale 3 --rope-scaling yarn"), 1536);
    assert_eq!(context(&bench, "--rope-scale 4 --rope-scaling yarn --yarn-orig-ctx 100"), 400);
    bench.environment = vec![("LLAMA_ARG_ROPE_SCALING_TYPE", "yarn".into()), ("LLAMA_ARG_ROPE_SCALE", "4".into())];
    assert_eq!(context(&bench, "--yarn-orig-ctx 0"), 2048);
    assert_eq!(context(&bench, "--rope-freq-scale 0.5"), 1024);
}

#[test]
fn an_option_without_effect_is_named_and_a_senseless_value_refused() {
    let bench = Bench::new();
    let plan = "plan -m . -dev cpu -t 1 --deterministic";
    for (options, warning) in [
        ("--rope-scaling yarn", "give --rope-scale"),
        ("--rope-scaling none --rope-scale 2", "while its scaling is none"),
        ("--rope-scale 2 --yarn-orig-ctx 64", "without --rope-scaling yarn"),
        ("--rope-scaling yarn --rope-scale 2 --yarn-attn-factor 2", "unless --yarn-ext-factor is 0"),
    ] {
        assert!(bench.run(&format!("{plan} {options}")).err.contains(warning), "{options}");
    }
    for options in ["--rope-scale 0", "--rope-freq-scale nan", "--rope-freq-base 1", "--yarn-beta-fast 0"] {
        bench.assert_refused(&format!("{plan} {options}"), 2, "give a");
    }
}
