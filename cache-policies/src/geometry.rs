//! How a budget becomes pools of equal slots.

/// Bytes in a mebibyte.
pub const MIB: f64 = 1_048_576.0;

/// One expert of one layer. Keys are dense, so a policy keeps its state in vectors of [`Geometry::keys`] entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) u32);

impl Key {
    /// The key's position, layer by layer.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a cache needs to know of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelShape {
    /// Routed experts in a layer.
    pub experts: usize,
    /// Experts that a token uses in a layer.
    pub top_k: usize,
    /// The size of one expert of each layer; 0 for a layer without experts.
    pub expert_bytes: Vec<u64>,
    /// Layers with the same number share slots; `None` keeps a layer out of the cache.
    pub pools: Vec<Option<usize>>,
}

impl ModelShape {
    /// A shape in which layers whose experts are equal in size share a pool.
    pub fn new(experts: usize, top_k: usize, expert_bytes: Vec<u64>) -> Self {
        let first_of_size = |bytes| expert_bytes.iter().position(|other| *other == bytes).filter(|_| bytes > 0);
        let pools = expert_bytes.iter().map(|&bytes| first_of_size(bytes)).collect();
        Self { experts, top_k, expert_bytes, pools }
    }

    /// The number of layers, with or without experts.
    pub fn layers(&self) -> usize {
        self.expert_bytes.len()
    }

    /// The layers that may be cached.
    pub fn cached_layers(&self) -> impl Iterator<Item = usize> {
        (0..self.layers()).filter(|&layer| self.pools[layer].is_some())
    }

    /// The first layer after `layer` that has experts, which is the one that a look-ahead at `layer` foretells.
    pub fn next_layer_with_experts(&self, layer: usize) -> Option<usize> {
        (layer + 1..self.layers()).find(|&next| self.expert_bytes[next] > 0)
    }

    /// The size of all experts that may be cached.
    pub fn total_bytes(&self) -> u64 {
        self.cached_layers().map(|layer| self.expert_bytes[layer] * self.experts as u64).sum()
    }

    /// The size of the experts, among those that may be cached, that one token uses.
    pub fn token_bytes(&self) -> u64 {
        self.cached_layers().map(|layer| self.expert_bytes[layer] * self.top_k as u64).sum()
    }
}

/// How large a cache is.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum CacheSize {
    /// This many slots in one pool, whatever the experts' sizes. For replay: no device could lay it out.
    Slots(usize),
    /// A budget, shared among the pools in proportion to their experts' bytes.
    Bytes(u64),
}

/// Slots of one size, and the layers that compete for them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pool {
    /// How many experts it holds.
    pub slots: usize,
    /// The size of its largest expert.
    pub slot_bytes: u64,
    /// Its layers, ascending.
    pub layers: Vec<usize>,
}

/// A cache laid out for a model.
#[derive(Clone, Debug)]
pub struct Geometry {
    shape: ModelShape,
    pools: Vec<Pool>,
    dropped: Vec<Pool>,
    pool_of_layer: Vec<Option<usize>>,
}

impl Geometry {
    /// Gives each pool whole slots, rounded down, and drops a pool that cannot hold one token's experts in a layer.
    pub fn new(shape: &ModelShape, size: CacheSize) -> Self {
        let group = |layer: usize| if matches!(size, CacheSize::Slots(_)) { Some(0) } else { shape.pools[layer] };
        let mut pools: Vec<Pool> = Vec::new();
        for layer in shape.cached_layers() {
            let slot_bytes = shape.expert_bytes[layer];
            match pools.iter_mut().find(|pool| group(pool.layers[0]) == group(layer)) {
                Some(pool) => {
                    pool.layers.push(layer);
                    pool.slot_bytes = pool.slot_bytes.max(slot_bytes);
                }
                None => pools.push(Pool { slots: 0, slot_bytes, layers: vec![layer] }),
            }
        }
        let members = |pool: &Pool| (pool.layers.len() * shape.experts) as u128;
        let total: u128 = pools.iter().map(|pool| members(pool) * u128::from(pool.slot_bytes)).sum();
        for pool in &mut pools {
            pool.slots = match size {
                CacheSize::Slots(slots) => slots,
                CacheSize::Bytes(bytes) => (u128::from(bytes).min(total) * members(pool) / total.max(1)) as usize,
            }
            .min(members(pool) as usize);
        }
        let (pools, dropped) = pools.into_iter().partition(|pool| pool.slots >= shape.top_k);
        Self { dropped, ..Self::from_pools(shape, pools) }
    }

    /// The same slots, each pool's shared evenly among its layers; the first layers get what is left over.
    pub(crate) fn per_layer(&self) -> Self {
        let split = |pool: &Pool| -> Vec<Pool> {
            let share = |nth| (pool.slots + pool.layers.len() - 1 - nth) / pool.layers.len();
            let own = |(nth, &layer)| Pool { slots: share(nth), slot_bytes: pool.slot_bytes, layers: vec![layer] };
            pool.layers.iter().enumerate().map(own).filter(|pool| pool.slots > 0).collect()
        };
        Self::from_pools(&self.shape, self.pools.iter().flat_map(split).collect())
    }

    fn from_pools(shape: &ModelShape, pools: Vec<Pool>) -> Self {
        let pool_of_layer =
            (0..shape.layers()).map(|layer| pools.iter().position(|pool| pool.layers.contains(&layer))).collect();
        Self { shape: shape.clone(), pools, dropped: Vec::new(), pool_of_layer }
    }

    /// The model that the cache is for.
    pub fn shape(&self) -> &ModelShape {
        &self.shape
    }

    /// The pools that have slots.
    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    /// The pools that the budget left with fewer than top-k slots. Their layers always miss.
    pub fn dropped(&self) -> &[Pool] {
        &self.dropped
    }

    /// Slots in all pools.
    pub fn slots(&self) -> usize {
        self.pools.iter().map(|pool| pool.slots).sum()
    }

    /// The size of all slots.
    pub fn bytes(&self) -> u64 {
        self.pools.iter().map(|pool| pool.slots as u64 * pool.slot_bytes).sum()
    }

    /// The least budget from which [`new`](Self::new) lays these pools out. It may be more than their
    /// [`bytes`](Self::bytes), since each pool's share is rounded down.
    pub(crate) fn least_budget(&self) -> u64 {
        let pools = || self.pools.iter().chain(&self.dropped);
        let members = |pool: &Pool| (pool.layers.len() * self.shape.experts) as u128;
        let total: u128 = pools().map(|pool| members(pool) * u128::from(pool.slot_bytes)).sum();
        let budget_for = |pool: &Pool| (pool.slots as u128 * total).div_ceil(members(pool).max(1)) as u64;
        self.pools.iter().map(budget_for).max().unwrap_or(0)
    }

    /// The size of the largest slot; 0 if there is none.
    pub(crate) fn largest_slot(&self) -> u64 {
        self.pools.iter().map(|pool| pool.slot_bytes).max().unwrap_or(0)
    }

    /// The number of keys: layers × experts.
    pub fn keys(&self) -> usize {
        self.shape.layers() * self.shape.experts
    }

    /// The key of one expert.
    pub fn key(&self, layer: usize, expert: usize) -> Key {
        Key((layer * self.shape.experts + expert) as u32)
    }

    /// The keys of a layer, by ascending expert.
    pub fn layer_keys(&self, layer: usize) -> impl Iterator<Item = Key> + use<> {
        (self.key(layer, 0).0..self.key(layer + 1, 0).0).map(Key)
    }

    /// The key's layer.
    pub fn layer(&self, key: Key) -> usize {
        (key.0 / self.shape.experts as u32) as usize
    }

    /// The key's expert within its layer.
    pub fn expert(&self, key: Key) -> usize {
        (key.0 % self.shape.experts as u32) as usize
    }

    /// The pool that holds a layer's experts.
    pub fn pool_of_layer(&self, layer: usize) -> Option<usize> {
        self.pool_of_layer.get(layer).copied().flatten()
    }

    /// The pool that would hold an expert.
    pub fn pool_of(&self, key: Key) -> Option<usize> {
        self.pool_of_layer(self.layer(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(pools: &[Pool]) -> Vec<usize> {
        pools.iter().map(|pool| pool.slots).collect()
    }

    #[test]
    fn a_budget_is_shared_in_proportion_to_bytes() {
        // 8 × (100 + 300 + 100) = 4,000 bytes in all, so 1,900 is 47.5%: 7.6 of 16 small and 3.8 of 8 large experts.
        let shape = ModelShape::new(8, 2, vec![100, 0, 300, 100]);
        let geometry = Geometry::new(&shape, CacheSize::Bytes(1900));
        assert_eq!(slots(geometry.pools()), [7, 3]);
        assert_eq!(
            (0..4).map(|layer| geometry.pool_of_layer(layer)).collect::<Vec<_>>(),
            [Some(0), None, Some(1), Some(0)]
        );
        assert_eq!(slots(Geometry::new(&shape, CacheSize::Bytes(u64::MAX)).pools()), [16, 8]);
        assert_eq!(slots(Geometry::new(&shape, CacheSize::Slots(5)).pools()), [5]);
    }

    #[test]
    fn a_pool_below_top_k_is_dropped() {
        let geometry = Geometry::new(&ModelShape::new(8, 2, vec![100, 300, 100]), CacheSize::Bytes(800));
        assert_eq!((slots(geometry.pools()), slots(geometry.dropped())), (vec![3], vec![1]));
        assert_eq!(geometry.pool_of_layer(1), None);
    }
}
