use serde_json::json;

use super::*;
use crate::gguf::Value;

fn with(changes: Json) -> Parsed<Config> {
    let mut config = json!({
        "model_type": "mixtral", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "max_position_embeddings": 99,
        "rms_norm_eps": 1e-5, "rope_theta": 10000, "rope_scaling": null, "num_experts": 8, "num_experts_per_tok": 2,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::from_json(&config)
}

#[test]
fn old_and_new_spellings_agree() {
    let new = json!({
        "rope_theta": null, "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"},
        "num_experts": null, "num_local_experts": 8.0, "hidden_act": "SiLU", "sliding_window": 8, "use_sliding_window": false,
    });
    let config = with(new).unwrap();
    assert_eq!(config, with(json!({})).unwrap());
    assert_eq!((config.head_dim, config.kv_heads, config.attention_scale), (16, 4, 0.25));
}

#[test]
fn each_family_slides_in_its_own_layers() {
    for (changes, want) in [
        (json!({}), [true, true, true]),
        (json!({"model_type": "gpt_oss"}), [true, false, true]),
        (json!({"model_type": "qwen2", "max_window_layers": 1}), [false; 3]),
        (json!({"model_type": "qwen2", "max_window_layers": 1, "use_sliding_window": true}), [false, true, true]),
        (json!({"model_type": "qwen2_moe", "max_window_layers": 2, "use_sliding_window": true}), [true, false, false]),
        (json!({"model_type": "llama"}), [false; 3]),
    ] {
        let mut changes = changes;
        (changes["num_hidden_layers"], changes["sliding_window"]) = (3.into(), 5.into());
        assert_eq!(with(changes.clone()).unwrap().windows, want.map(|slides| slides.then_some(5)), "{changes}");
    }
}

#[test]
fn heads_may_be_listed_by_layer_if_the_layers_agree() {
    let kv_heads = |list: &[i64]| {
        let settings = [
            ("general.architecture", Value::String("llama".into())),
            ("llama.block_count", Value::Integer(3)),
            ("llama.embedding_length", Value::Integer(64)),
            ("llama.context_length", Value::Integer(99)),
            ("llama.attention.layer_norm_rms_epsilon", Value::Float(1e-5)),
            ("llama.attention.head_count", Value::Array(vec![Value::Integer(4); 3])),
            ("llama.attention.head_count_kv", Value::Array(list.iter().copied().map(Value::Integer).collect())),
        ];
        let metadata = Metadata(settings.into_iter().map(|(key, value)| (key.into(), value)).collect());
        Config::from_gguf(&metadata).map(|config| config.kv_heads)
    };
    assert_eq!(kv_heads(&[0, 0, 2]), Ok(2));
    assert!(kv_heads(&[1, 0, 2]).unwrap_err().contains("head_count_kv is 1 in one layer and 2 in another"));
    assert!(kv_heads(&[0, 0, 0]).unwrap_err().contains("0 in every layer"));
    assert!(kv_heads(&[2, -1, 2]).unwrap_err().contains("cannot be -1"));
}

#[test]
fn what_cannot_be_honoured_is_named() {
    for (changes, cause) in [
        (json!({"rope_scaling": {"type": "longrope"}}), "`longrope`, which is not supported, only default"),
        (json!({"rope_scaling": {"type": "linear"}}), "no factor"),
        (json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}), "one set"),
        (json!({"layer_types": ["full_attention", "chunked_attention"]}), "chunked_attention"),
        (json!({"layer_types": ["full_attention"]}), "1 layer_types"),
        (json!({"quantization_config": {"quant_method": "fp8"}}), "fp8"),
        (json!({"final_logit_softcapping": 30}), "softcapping"),
        (json!({"swiglu_limit": 7}), "swiglu_limit"),
        (json!({"n_group": 8, "topk_group": 1}), "2 of 8"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"clip_qkv": 8.0}), "clip_qkv"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"hidden_size": null}), "hidden_size"),
        (json!({"hidden_size": "64"}), "the text \"64\""),
        (json!({"num_experts_per_tok": 9}), "9 of 8"),
    ] {
        let problem = with(changes).unwrap_err();
        assert!(problem.contains(cause), "{problem}");
    }
}

#[test]
fn a_size_beyond_a_limit_is_named_with_the_limit() {
    const LONG_HEAD: &str = "it has 8192 dimensions in a head, which is over the limit of 4096";
    let in_gguf = |key: &str, size| {
        let mut settings = vec![
            ("block_count", 3),
            ("embedding_length", 64),
            ("context_length", 99),
            ("attention.head_count", 4),
            ("attention.layer_norm_rms_epsilon", 1),
            ("expert_used_count", 2),
        ];
        settings.push((key, size));
        let entries = settings.into_iter().map(|(key, size)| (format!("x.{key}"), Value::Integer(size)));
        Config::read(&Settings::of_gguf(&Metadata(entries.collect()), "x"), &Family::PLAIN)
    };
    for (json_key, gguf_key, most, beyond, refusal) in [
        ("num_hidden_layers", "block_count", 1024, 1025, "it has 1025 layers, which is over the limit of 1024"),
        ("num_experts", "expert_count", 65535, 65536, "it has 65536 experts a layer, which is over the limit of 65535"),
        ("head_dim", "attention.key_length", 4096, 8192, LONG_HEAD),
    ] {
        assert_eq!(with(json!({json_key: beyond})).unwrap_err(), refusal);
        assert_eq!(in_gguf(gguf_key, beyond).unwrap_err(), refusal);
        assert!(with(json!({json_key: most})).is_ok() && in_gguf(gguf_key, most).is_ok());
    }

    let latent = json!({"kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8192});
    let linear = json!({
        "linear_conv_kernel_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
        "linear_key_head_dim": 8192, "linear_value_head_dim": 16,
    });
    assert_eq!(with(latent).unwrap_err(), LONG_HEAD);
    assert_eq!(with(linear).unwrap_err(), LONG_HEAD);
    assert_eq!(local_and_global_json(8192, &LOCAL_AND_GLOBAL).unwrap_err(), LONG_HEAD);
    assert!(with(json!({"head_dim": 1 << 30})).unwrap_err().contains("over the limit of 16777216"));
}

#[test]
fn layers_repeat_the_model_wide_shape_with_their_own_windows() {
    let config = with(json!({"model_type": "gpt_oss", "num_key_value_heads": 2, "sliding_window": 5})).unwrap();
    let shape = |window| LayerShape {
        heads: 4,
        kv_heads: 2,
        head_dim: 64,
        window,
        attention_scale: 0.125,
        rope: config.rope.clone(),
        indexer: None,
    };
    assert_eq!(config.layer_shapes, [shape(Some(5)), shape(None)]);
}

/// Every third layer is global, with longer heads, fewer of them for keys and values, and a rope of its own.
const LOCAL_AND_GLOBAL: Family = Family {
    own_settings: &["rope_parameters", "attention.head_count_kv"],
    slides: |layer, _| layer % 3 != 2,
    shape_layers: |settings, shapes| {
        let local_base = settings.factor(("rope.freq_base_swa", &["rope_parameters.local.rope_theta"]), None)?;
        let global_base = settings.factor(("rope.freq_base", &["rope_parameters.global.rope_theta"]), None)?;
        let global_head_dim = settings.size(("attention.global_length", &["global_head_dim"]), None)?;
        for shape in shapes {
            if shape.window.is_some() {
                shape.rope = Rope::with_base(local_base, shape.head_dim);
            } else {
                shape.kv_heads = 1;
                shape.head_dim = global_head_dim;
                shape.attention_scale = 1.0;
                shape.rope = Rope::with_base(global_base, 4);
            }
        }
        Ok(())
    },
    ..Family::PLAIN
};

fn local_and_global_json(global_head_dim: usize, family: &Family) -> Parsed<Config> {
    let json = json!({
        "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 3, "max_position_embeddings": 99,
        "rms_norm_eps": 1e-5, "sliding_window": 5, "global_head_dim": global_head_dim,
        "rope_parameters": {"local": {"rope_theta": 4}, "global": {"rope_theta": 16}},
    });
    Config::read(&Settings::of_json(&json::normalise(&json, family)?), family)
}

fn local_and_global_gguf(family: &Family) -> Parsed<Config> {
    let settings = [
        ("x.embedding_length", Value::Integer(16)),
        ("x.attention.head_count", Value::Integer(4)),
        ("x.attention.head_count_kv", Value::Array([4, 4, 1].map(Value::Integer).into())),
        ("x.block_count", Value::Integer(3)),
        ("x.context_length", Value::Integer(99)),
        ("x.attention.layer_norm_rms_epsilon", Value::Float(1e-5)),
        ("x.attention.sliding_window", Value::Integer(5)),
        ("x.attention.global_length", Value::Integer(8)),
        ("x.rope.freq_base_swa", Value::Float(4.0)),
        ("x.rope.freq_base", Value::Float(16.0)),
    ];
    let metadata = Metadata(settings.into_iter().map(|(key, value)| (key.into(), value)).collect());
    Config::read(&Settings::of_gguf(&metadata, "x"), family)
}

#[test]
fn a_family_shapes_its_own_layers() {
    // Of two pairs, the second turns at the inverse root of the base.
    let rope = |second| Rope { frequencies: vec![1.0, second], ..Rope::with_base(1.0, 4) };
    let local = LayerShape {
        heads: 4,
        kv_heads: 4,
        head_dim: 4,
        window: Some(5),
        attention_scale: 0.5,
        rope: rope(0.5),
        indexer: None,
    };
    let global = LayerShape {
        heads: 4,
        kv_heads: 1,
        head_dim: 8,
        window: None,
        attention_scale: 1.0,
        rope: rope(0.25),
        indexer: None,
    };

    let config = local_and_global_json(8, &LOCAL_AND_GLOBAL).unwrap();
    assert_eq!(config.layer_shapes, [local.clone(), local.clone(), global]);
    assert_eq!(config.windows, [Some(5), Some(5), None]);
    assert_eq!(config.rope, local.rope);
    assert_eq!(local_and_global_gguf(&LOCAL_AND_GLOBAL), Ok(config));
}

#[test]
fn layers_that_differ_are_refused_without_a_familys_rules() {
    assert!(local_and_global_json(8, &Family::PLAIN).unwrap_err().contains("only one set of parameters"));
    assert!(local_and_global_gguf(&Family::PLAIN).unwrap_err().contains("1 in one layer and 4 in another"));
}

#[test]
fn a_layers_rope_must_fit_its_heads() {
    let problem = local_and_global_json(2, &LOCAL_AND_GLOBAL).unwrap_err();
    assert!(problem.contains("rotates 4 dimensions of heads that have 2"), "{problem}");
}
