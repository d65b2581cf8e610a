//! `config.json` with its old and new spellings made one, and with the defaults that transformers would fill in.

use serde_json::{Map, Value as Json, json};

use super::Parsed;

/// Those that change the maths, and that no tensor's shape would contradict.
fn defaults(model_type: &str) -> Json {
    match model_type {
        "llama" => json!({"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}),
        "mixtral" => json!({"rope_theta": 1e6}),
        "qwen2" | "qwen2_moe" | "qwen3_moe" => {
            json!({"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28})
        }
        "qwen3" => {
            json!({"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128})
        }
        "qwen3_5" | "qwen3_5_text" | "qwen3_5_moe" | "qwen3_5_moe_text" => {
            json!({"partial_rotary_factor": 0.25, "head_dim": 256})
        }
        "gpt_oss" => json!({
            "rope_theta": 15e4, "sliding_window": 128, "head_dim": 64,
            "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
        }),
        "deepseek_v3" => {
            json!({"scoring_func": "sigmoid", "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4})
        }
        "glm4_moe_lite" => json!({"scoring_func": "sigmoid", "norm_topk_prob": true, "routed_scaling_factor": 1.8}),
        _ => json!({}),
    }
}

/// An object's fields. A key in another letter case would otherwise be passed over for its default.
pub(crate) fn fields(json: &Json) -> Map<String, Json> {
    json.as_object().into_iter().flatten().map(|(key, value)| (key.trim().to_lowercase(), value.clone())).collect()
}

/// The language model's settings as one object, with all those of the rotation in `rope_parameters`.
pub(super) fn normalise(json: &Json, model_type: &str) -> Parsed<Json> {
    let mut own = fields(json);
    let tied = own.remove_entry("tie_word_embeddings");
    own.extend(fields(own.get("text_config").unwrap_or_default()));
    // A multimodal model ties its embeddings by its outer setting.
    own.extend(tied);

    let mut rope = Map::new();
    for key in ["rope_parameters", "rope_scaling"] {
        let mut given = match own.remove(key).unwrap_or_default() {
            Json::Null => continue,
            Json::Object(given) if !given.values().any(Json::is_object) => fields(&given.into()),
            other => {
                return Err(format!("{key} in config.json is {other}, and only one set of parameters is supported"));
            }
        };
        rope.extend(given.remove("type").map(|kind| ("rope_type".into(), kind)));
        rope.extend(given);
    }
    own.extend((!rope.is_empty()).then(|| ("rope_parameters".into(), rope.into())));
    Ok(fields(&defaults(model_type)).into_iter().chain(own).collect())
}
