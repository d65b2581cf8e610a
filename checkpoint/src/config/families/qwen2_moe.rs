//! Qwen2-MoE: every other layer below `max_window_layers` slides, starting with the first.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["qwen2_moe"],
    defaults: || json!({"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28}),
    slides: |layer, sliding| {
        sliding.as_listed(layer).unwrap_or(layer < sliding.max_window_layers && layer.is_multiple_of(2))
    },
    ..Family::PLAIN
};
