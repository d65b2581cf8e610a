//! The forms in which published files give their settings, which tiny models do not show, and what is refused.

use hotseat_backend_api::op::Activation;
use serde_json::{Value as Json, json};

use crate::config::{Config, Parsed};
use crate::gguf::{Metadata, Value};

fn read(mut config: Json, changes: Json) -> Parsed<Config> {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::from_json(&config)
}

fn gemma4() -> Json {
    json!({"model_type": "gemma4_text", "num_hidden_layers": 12, "hidden_size_per_layer_input": 0})
}

fn glm5() -> Json {
    json!({
        "model_type": "glm5_next", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2,
        "max_position_embeddings": 99, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16,
    })
}

fn flash_next() -> Json {
    json!({
        "model_type": "qwen4_exp", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2,
        "max_position_embeddings": 99, "indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048,
        "indexer_compress_ratio": 4, "eos_token_id": 7,
    })
}

/// The sizes of google/gemma-3-4b-it, whose file has nothing else.
#[test]
fn gemma_3_leaves_out_all_that_has_a_default() {
    let text = json!({
        "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    });
    let config = Config::from_json(&json!({"model_type": "gemma3", "text_config": text})).unwrap();
    assert_eq!((config.heads, config.kv_heads, config.head_dim, config.attention_scale), (8, 4, 256, 1.0 / 16.0));
    assert_eq!(config.windows[4..7], [Some(1024), None, Some(1024)]);
    assert_eq!(config.dense_activation, Activation::Gelu);
    // The middle pair turns at the inverse root of the base, and only global layers are stretched.
    let middle = |layer: usize| config.layer_shapes[layer].rope.frequencies[64];
    assert!((middle(4) - 1e-2).abs() < 1e-12 && (middle(5) - 1e-3 / 8.0).abs() < 1e-12);
}

#[test]
fn in_gguf_gemma_3_27b_is_known_by_its_layers() {
    let scale = |layers| {
        let sizes = [
            ("block_count", layers),
            ("embedding_length", 5376),
            ("attention.head_count", 32),
            ("attention.key_length", 128),
            ("context_length", 99),
        ];
        let mut metadata = Metadata(sizes.map(|(key, size)| (format!("gemma3.{key}"), Value::Integer(size))).into());
        metadata.0.insert("general.architecture".into(), Value::String("gemma3".into()));
        metadata.0.insert("gemma3.attention.layer_norm_rms_epsilon".into(), Value::Float(1e-6));
        Config::from_gguf(&metadata).unwrap().attention_scale.powi(-2).round()
    };
    assert_eq!([scale(62), scale(48)], [168.0, 128.0]);
}

#[test]
fn ollamas_gemma_3_is_refused_with_the_remedy() {
    let keys =
        [("general.architecture", Value::String("gemma3".into())), ("gemma3.vision.block_count", Value::Integer(27))];
    let problem = Config::from_gguf(&Metadata(keys.map(|(key, value)| (key.into(), value)).into())).unwrap_err();
    assert!(problem.contains("Ollama") && problem.contains("llama.cpp"), "{problem}");
}

#[test]
fn gemma_4_is_the_same_as_published_and_as_transformers_saves_it() {
    let published = read(gemma4(), json!({"attention_k_eq_v": true, "num_global_key_value_heads": 2})).unwrap();
    let global = json!({"head_dim": 512, "num_key_value_heads": 2});
    assert_eq!(read(gemma4(), json!({"per_layer_config": {"05": global, "11": global}})), Ok(published.clone()));

    let shape = &published.layer_shapes[5];
    let turned = shape.rope.frequencies.iter().filter(|&&frequency| frequency > 0.0).count();
    assert_eq!((shape.head_dim, shape.kv_heads, shape.rope.frequencies.len(), turned), (512, 2, 256, 64));
}

#[test]
fn glm_5_is_the_same_as_published_and_as_transformers_saves_it() {
    let published = json!({"num_heads": 2, "head_dim": 8, "short_conv_kernel_size": 3, "gate_lower_bound": -2.0});
    let saved =
        json!({"linear_num_heads": 2, "linear_head_dim": 8, "linear_conv_kernel_dim": 3, "linear_lower_bound": -2.0});
    let config = read(glm5(), json!({"linear_attn_config": published})).unwrap();
    assert_eq!((config.least_log_decay, config.delta_net.unwrap().taps), (Some(-2.0), 3));
    assert_eq!(read(glm5(), saved), Ok(config));
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let gemma3 = || json!({"model_type": "gemma3_text"});
    for (config, changes, cause) in [
        (gemma3(), json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping"),
        (gemma3(), json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        (gemma3(), json!({"hidden_activation": "relu"}), "hidden_activation"),
        (gemma3(), json!({"rope_parameters": {"rope_theta": 5}}), "rope_parameters"),
        (gemma4(), json!({"hidden_size_per_layer_input": 256}), "hidden_size_per_layer_input"),
        (gemma4(), json!({"global_head_dim": 100_000}), "100000 dimensions in a head, which is over the limit of 4096"),
        (gemma4(), json!({"num_kv_shared_layers": 4}), "num_kv_shared_layers"),
        (gemma4(), json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        (gemma4(), json!({"per_layer_config": {"5": {"sliding_window": 3}}}), "sets sliding_window"),
        (glm5(), json!({"indexer_types": ["full", "shared"]}), "indexer_types"),
        (glm5(), json!({"index_topk_freq": 2}), "index_topk_freq"),
        (glm5(), json!({"index_kpool_always_select_tail": false}), "select_tail"),
        (glm5(), json!({"index_kpool": 3}), "pools of 3"),
        (glm5(), json!({"qk_rope_head_dim": 8}), "qk_rope_head_dim"),
        (glm5(), json!({"linear_lower_bound": null}), "gate_lower_bound"),
        (glm5(), json!({"linear_attn_config": {"safe_gate": false}}), "safe_gate"),
        (glm5(), json!({"hc_mult": 9}), "hc_mult"),
        (flash_next(), json!({"indexer_kv_heads": 2}), "indexer_kv_heads"),
        (flash_next(), json!({"ple_layer_ids": [1, 2]}), "ple_layer_ids"),
        (flash_next(), json!({"ple_layer_ids": [0]}), "ple_layer_ids"),
        (flash_next(), json!({"ple_layer_ids": [1], "ngram_size": 9}), "ngram_size"),
        (flash_next(), json!({"layer_types": ["sliding_attention", "full_attention"]}), "sliding_attention"),
        (flash_next(), json!({"output_gate_type": "tanh"}), "output_gate_type"),
    ] {
        read(config.clone(), json!({})).unwrap();
        let problem = read(config, changes).unwrap_err();
        assert!(problem.contains(cause), "{problem}");
    }
}
