//! What a policy is, and what it is told.

use crate::{Key, Slots};

/// One layer of one decode step. Its experts were looked up together, before anything was evicted.
#[derive(Debug)]
#[non_exhaustive]
pub struct Event<'a> {
    /// Decoded tokens before this one.
    pub step: u64,
    /// The id of the token being decoded, where it is known.
    pub token: Option<u32>,
    /// The layer.
    pub layer: usize,
    /// The layer's pool.
    pub pool: usize,
    /// The experts used, by descending router weight.
    pub keys: &'a [Key],
    /// Those that were resident, in the same order.
    pub hits: &'a [Key],
    /// The others, by ascending expert.
    pub misses: &'a [Key],
    /// The router's weight for each of `keys`; empty where it is not known.
    pub weights: &'a [f32],
    /// For each of `keys`, the steps until its next use, or `u32::MAX`. Empty unless the policy needs
    /// [`Input::Future`](crate::Input::Future).
    pub next_uses: &'a [u32],
}

/// One prompt token's routing through all layers.
#[derive(Debug)]
#[non_exhaustive]
pub struct PrefillToken<'a> {
    /// The token's id, where it is known.
    pub token: Option<u32>,
    /// The experts that it used in layers that have a pool, layer by layer.
    pub keys: &'a [Key],
}

/// Decides who stays in the cache.
///
/// ```
/// use hotseat_cache_policies::{Event, Key, Policy, PolicyKind, Registry, Slots};
///
/// struct FirstCome;
///
/// impl Policy for FirstCome {
///     fn decode(&mut self, event: &Event, slots: &mut Slots) {
///         for &miss in event.misses {
///             // With no victim, a full pool refuses.
///             _ = slots.admit(miss, None);
///         }
///     }
///
///     fn adopt(&mut self, _: Key, _: usize) {}
/// }
///
/// let mut registry = Registry::builtin();
/// registry.register(PolicyKind::new("first-come", "Keep the experts that came first.", |_| FirstCome));
/// assert_eq!(registry.resolve("first-come:per-layer")?.to_string(), "first-come:per-layer=1");
/// # Ok::<(), hotseat_cache_policies::Error>(())
/// ```
pub trait Policy: Send {
    /// Reacts to an event by calling [`Slots::admit`] any number of times.
    fn decode(&mut self, event: &Event, slots: &mut Slots);

    /// Takes over an expert that was resident when this policy was swapped in.
    fn adopt(&mut self, key: Key, pool: usize);

    /// Learns from a prompt token. Prefill admits nothing.
    fn prefill(&mut self, _token: &PrefillToken) {}
}
