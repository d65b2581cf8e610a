//! Qwen2: the layers from `max_window_layers` on slide.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["qwen2"],
    defaults: || json!({"use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28}),
    slides: |layer, sliding| sliding.as_listed(layer).unwrap_or(layer >= sliding.max_window_layers),
    ..Family::PLAIN
};
