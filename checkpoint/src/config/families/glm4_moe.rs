//! GLM-4.5 and its successors: a sigmoid router, and half of each head is rotated.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["glm4_moe"],
    defaults: || json!({"scoring_func": "sigmoid", "norm_topk_prob": true, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}),
    ..Family::PLAIN
};
