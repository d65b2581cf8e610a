//! Both delta rules in one form, since they differ only in how the state fades.

use hotseat_backend_api::View;
use hotseat_backend_api::op::{ChannelDeltaRule, DeltaHeads, DeltaRule};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fading {
    ByHead,
    ByChannel { least_log: f32 },
}

/// The fields are those of [`ChannelDeltaRule`]. Where a state fades by head, a head has one forget gate and one bias.
pub(crate) struct Delta {
    pub(crate) heads: DeltaHeads,
    pub(crate) fading: Fading,
    pub(crate) qkv: View,
    pub(crate) write_gates: View,
    pub(crate) forget_gates: View,
    pub(crate) decay: View,
    pub(crate) state: View,
    pub(crate) fresh: bool,
    pub(crate) output: View,
}

impl Delta {
    pub(crate) const EPSILON: f32 = DeltaRule::EPSILON;
}

impl From<&DeltaRule> for Delta {
    fn from(op: &DeltaRule) -> Self {
        let DeltaRule { heads, qkv, gates, decay, state, fresh, output, .. } = *op;
        let write_gates = gates.slice_columns(0..heads.value_heads);
        let forget_gates = gates.slice_columns(heads.value_heads..gates.width);
        Self { heads, fading: Fading::ByHead, qkv, write_gates, forget_gates, decay, state, fresh, output }
    }
}

impl From<&ChannelDeltaRule> for Delta {
    fn from(op: &ChannelDeltaRule) -> Self {
        let ChannelDeltaRule { heads, qkv, write_gates, forget_gates, decay, state, fresh, output, .. } = *op;
        let fading = Fading::ByChannel { least_log: op.least_log };
        Self { heads, fading, qkv, write_gates, forget_gates, decay, state, fresh, output }
    }
}
