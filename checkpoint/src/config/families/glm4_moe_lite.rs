//! GLM-4 MoE Lite: a sigmoid router.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["glm4_moe_lite"],
    defaults: || json!({"scoring_func": "sigmoid", "norm_topk_prob": true, "routed_scaling_factor": 1.8}),
    ..Family::PLAIN
};
