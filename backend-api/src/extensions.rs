//! What a device says that it understands, beyond what every back end does.

/// Settings of operations that a back end has to claim, because one that did not know of them would compute something
/// else without a word. It is given none that it has not claimed. By default it claims none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extensions {
    /// [`Activation::Gelu`](crate::op::Activation::Gelu), which needs [`Gating::cubic`](crate::op::Gating::cubic).
    pub gelu: bool,
    /// Experts that are [`scaled`](crate::ExpertShape::scaled).
    pub expert_scales: bool,
    /// KV caches of `Q4_0`, with a [`ring`](crate::op::KvCache::ring), or with their
    /// [`values_in_keys`](crate::op::KvCache::values_in_keys). A back end that claims this must also run
    /// [`Hadamard`](crate::op::Hadamard) and attention without rope, which every `Q4_0` cache is used with.
    pub compact_kv: bool,
    /// KV caches that are [`sparse`](crate::op::KvCache::sparse), the operations of sparse attention, and attention
    /// without rope.
    pub sparse_attention: bool,
}

impl Extensions {
    /// For Hotseat's own back ends, which learn each extension as it is added.
    #[doc(hidden)]
    pub const ALL: Self = Self { gelu: true, expert_scales: true, compact_kv: true, sparse_attention: true };
}
