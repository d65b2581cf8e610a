//! Mixtral: a window applies to every layer, whatever `layer_types` says.

use serde_json::json;

use super::Family;

pub(super) const FAMILY: Family =
    Family { names: &["mixtral"], defaults: || json!({"rope_theta": 1e6}), slides: |_, _| true, ..Family::PLAIN };
