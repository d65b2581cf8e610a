//! DeepSeek-V3: a sigmoid router that chooses within groups of experts.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["deepseek_v3"],
    defaults: || {
        json!({
            "scoring_func": "sigmoid",
            "norm_topk_prob": true,
            "routed_scaling_factor": 2.5,
            "n_group": 8,
            "topk_group": 4,
        })
    },
    ..Family::PLAIN
};
