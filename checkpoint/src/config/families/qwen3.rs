//! Qwen3: the layers from `max_window_layers` on slide.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["qwen3"],
    defaults: || json!({"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128}),
    slides: |layer, sliding| sliding.as_listed(layer).unwrap_or(layer >= sliding.max_window_layers),
    ..Family::PLAIN
};
