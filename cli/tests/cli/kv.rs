//! The options that size the KV cache.

use crate::*;

/// Two of its three layers slide over 9 positions.
fn sliding() -> Bench {
    Bench { folder: TinyModel::recorded("qwen2").0.save(), environment: Vec::new() }
}

fn kv_bytes(bench: &Bench, options: &str) -> f64 {
    let plan = bench.json(&format!("plan -m . -dev cpu -t 1 --deterministic -c 256 -ub 16 -o json{options}"));
    plan["memory"][0]["kv_mib"].as_f64().unwrap() * f64::from(1 << 20)
}

#[test]
fn windows_take_less_memory_and_change_no_reply() {
    let bench = sliding();
    // Each layer has 2 KV heads, with a key and a value of 16 halves.
    assert_eq!(kv_bytes(&bench, ""), f64::from((256 + 2 * 128) * 128));
    assert_eq!(kv_bytes(&bench, " --swa-full"), f64::from(3 * 256 * 128));

    let line = "run -m . -dev cpu -t 1 -ub 16 -p hi -n 200 -s 1 --ignore-eos";
    let with_rings = bench.run(line);
    assert!(with_rings.err.contains("windows 2 sliding layers keep 128 positions"), "{}", with_rings.err);
    assert_eq!(with_rings.out, bench.run(&format!("{line} --swa-full")).out);
}

#[test]
fn q4_0_is_refused_for_heads_that_are_no_whole_blocks() {
    sliding().assert_refused("run -m . -dev cpu -p hi -ctk q4_0", 1, "a q4_0 KV cache needs heads of a multiple of 32");
}

/// Saves a model with one of its tensors multiplied.
fn with_scaled(mut model: TinyModel, tensor: &str, factor: f64) -> Bench {
    let weight = model.tensors.get_mut(tensor).unwrap();
    *weight = (&*weight * factor).unwrap();
    Bench { folder: model.save(), environment: Vec::new() }
}

/// Each meets a bad number at another point: in the warm-up, in the logits, and in the routing.
const FAILING_LINES: [&str; 3] = [
    "run -m . -dev cpu -t 1 -p hi -n 4",
    "score -m . -dev cpu -t 1 -f config.json --no-warmup",
    "run -m . -dev cpu -t 1 -p hi -n 4 --no-warmup --moe-cache-mib 0.2",
];

#[test]
fn keys_or_values_too_large_for_the_cache_name_the_type_that_holds_them() {
    for projection in ["k_proj", "v_proj"] {
        let bench = with_scaled(TinyModel::mixtral(), &format!("model.layers.1.self_attn.{projection}.weight"), 1e6);
        for line in FAILING_LINES {
            bench.assert_refused(line, 1, "give -ctk f32 -ctv f32");
            bench.run(&format!("{line} -ctk f32 -ctv f32"));
        }
        bench.assert_refused(&format!("{} -ctk f32 -ctv f32 -md .", FAILING_LINES[0]), 1, "leave out -md");
    }
}

#[test]
fn an_overflow_in_a_prediction_heads_cache_is_named_too() {
    let model = TinyModel::recorded_with_head("qwen3_5_text").0;
    let bench = with_scaled(model, "mtp.layers.0.self_attn.v_proj.weight", 1e6);
    bench.write("text", "Good morning");
    let line = "score -m . -dev cpu -t 1 -f text --save-draft-logits guesses --no-warmup";
    bench.assert_refused(line, 1, "give -ctk f32 -ctv f32");
}

#[test]
fn damaged_weights_are_not_blamed_on_the_cache() {
    let with_values_times =
        |factor| with_scaled(TinyModel::mixtral(), "model.layers.1.self_attn.v_proj.weight", factor);
    for line in FAILING_LINES {
        with_values_times(f64::NAN).assert_refused(line, 1, "probably damaged");
        with_values_times(f64::INFINITY).assert_refused(&format!("{line} -ctk f32 -ctv f32"), 1, "probably damaged");
    }
}
