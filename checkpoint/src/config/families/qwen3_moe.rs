//! Qwen3-MoE: a window applies to every layer, whatever `layer_types` says.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["qwen3_moe"],
    defaults: || json!({"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28}),
    slides: |_, _| true,
    ..Family::PLAIN
};
