//! Qwen3.5, dense and MoE: a quarter of each head is rotated.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
    defaults: || json!({"partial_rotary_factor": 0.25, "head_dim": 256}),
    ..Family::PLAIN
};
