//! Llama.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family = Family {
    names: &["llama"],
    defaults: || json!({"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}),
    ..Family::PLAIN
};
