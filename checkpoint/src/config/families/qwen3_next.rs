//! Qwen3-Next: a quarter of each head is rotated, and GGUF leaves the delta net's value heads in their order.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["qwen3_next", "qwen3next"],
    defaults: || json!({"partial_rotary_factor": 0.25, "head_dim": 256, "norm_topk_prob": true}),
    reorders_value_heads: false,
    ..Family::PLAIN
};
