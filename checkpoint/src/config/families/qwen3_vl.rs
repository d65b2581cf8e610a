//! The text of Qwen3-VL, dense and MoE. Its rope has three axes, and on text all three count the same position.

use serde_json::json;

use super::Family;

pub(super) const DENSE: Family = Family {
    names: &["qwen3_vl", "qwen3_vl_text"],
    defaults: || json!({"head_dim": 128}),
    rope_base: 5e5,
    ..Family::PLAIN
};

/// transformers' router always normalises, whatever the file says.
pub(super) const MOE: Family = Family {
    names: &["qwen3_vl_moe", "qwen3_vl_moe_text"],
    defaults: Family::PLAIN.defaults,
    finish: |_, config| {
        config.router.normalise = Some(true);
        Ok(())
    },
    ..DENSE
};
