//! The RAM cache: which of the host's experts stay in RAM, where the others are read from disk.

use std::ops::AddAssign;

use crate::trace::Choices;
use crate::{Cache, Counts, Error, Geometry, Key, OnMiss, PolicyChoice, Slots};

/// What a [`RamCache`] counts, in logical time: a read that is cancelled later stays counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RamCounts {
    /// Experts that the device cache missed and RAM held.
    pub hits: u64,
    /// Experts that neither held. The step waits for each to be read, whether or not it is admitted.
    pub misses: u64,
    /// Experts that RAM's policy admitted although their event had not missed them.
    pub prefetches: u64,
    /// Those that were used before they were evicted.
    pub useful_prefetches: u64,
    /// Those that were evicted unused.
    pub wasted_prefetches: u64,
    /// The device cache's prefetches of experts that RAM did not hold. They pass through RAM without a slot.
    pub passed_through: u64,
    /// Experts read from disk: misses, prefetches and those that passed through.
    pub disk_reads: u64,
    /// Their size.
    pub disk_bytes: u64,
}

impl AddAssign for RamCounts {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.hits += other.hits;
        self.misses += other.misses;
        self.prefetches += other.prefetches;
        self.useful_prefetches += other.useful_prefetches;
        self.wasted_prefetches += other.wasted_prefetches;
        self.passed_through += other.passed_through;
        self.disk_reads += other.disk_reads;
        self.disk_bytes += other.disk_bytes;
    }
}

/// A [`Cache`] of experts in RAM over a disk, below any device cache.
///
/// Its event is a layer's experts without those that the device cache hit, so RAM forgets what the device holds. Its
/// policy may therefore see tokens with fewer than top-k experts, or with none. Every miss is awaited, and there is no
/// allowance. The geometry's shape has a pool for exactly the layers whose experts are on disk.
///
/// ```
/// use hotseat_cache_policies::trace::Choices;
/// use hotseat_cache_policies::{CacheSize, Geometry, ModelShape, RamCache, Registry};
///
/// struct Chosen([u16; 2]);
///
/// impl Choices for Chosen {
///     fn experts(&self, _token: usize, _layer: usize) -> &[u16] {
///         &self.0
///     }
///
///     fn weights(&self, _token: usize, _layer: usize) -> &[f32] {
///         &[]
///     }
/// }
///
/// let geometry = Geometry::new(&ModelShape::new(8, 2, vec![1000]), CacheSize::Bytes(2000));
/// let mut ram = RamCache::new(geometry, &Registry::builtin().resolve_for_ram("lru")?)?;
/// let mut reads = Vec::new();
/// for experts in [[0, 1], [1, 2]] {
///     ram.cache_mut().begin_token(None);
///     reads.push(ram.access_step(0, &Chosen(experts), None).disk_reads);
/// }
/// assert_eq!(reads, [2, 1]);
/// # Ok::<(), hotseat_cache_policies::Error>(())
/// ```
pub struct RamCache {
    cache: Cache,
    /// Memory for each token's part of an event.
    left_over: Vec<LeftOver>,
}

/// What the device cache left of one token's choices in a layer.
#[derive(Default)]
struct LeftOver {
    experts: Vec<u16>,
    /// Parallel to `experts`, or empty.
    weights: Vec<f32>,
    look_ahead: Vec<u16>,
}

/// One layer of a step, as RAM's policy is shown it.
struct BelowDevice<'a, C> {
    left_over: &'a [LeftOver],
    all: &'a C,
}

impl RamCache {
    /// An empty cache.
    pub fn new(geometry: Geometry, policy: &PolicyChoice) -> Result<Self, Error> {
        let mut cache = Cache::new(geometry, policy)?;
        cache.set_on_miss(OnMiss::Upload);
        Ok(Self { cache, left_over: Vec::new() })
    }

    /// The cache itself, whose slots list the latest event's admissions.
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// The same, to be told of steps, prompts and resets as a device cache is.
    pub fn cache_mut(&mut self) -> &mut Cache {
        &mut self.cache
    }

    /// Plays one layer of the current step, and returns its counts. It must be called for every layer whose experts
    /// are on disk, even if the device cache hit them all.
    ///
    /// `device` is the device cache, which has just played this layer's event; `None` if there is none, or if it has no
    /// event for this layer. An expert that it holds is left out of the look-ahead too, since RAM will not be asked for
    /// it. One that it has just prefetched is read from disk unless RAM holds it after this event.
    pub fn access_step(&mut self, layer: usize, choices: &impl Choices, device: Option<&Cache>) -> RamCounts {
        // A layer without slots on the device is the same here, whether or not its owner played an event for it.
        let Some(device) = device.filter(|device| device.slots().geometry().pool_of_layer(layer).is_some()) else {
            let counts = self.cache.access_step(layer, choices);
            return self.count_reads(counts);
        };

        self.left_over.resize_with(self.cache.tokens_in_step(), LeftOver::default);
        for (token, left_over) in self.left_over.iter_mut().enumerate() {
            left_over.fill(token, layer, choices, device);
        }
        let below = BelowDevice { left_over: &self.left_over, all: choices };
        let counts = self.cache.access_step(layer, &below);
        let mut counts = self.count_reads(counts);

        for key in self.passing_through(device) {
            counts.passed_through += 1;
            counts.disk_reads += 1;
            counts.disk_bytes += self.cache.slots().bytes(key);
        }
        counts
    }

    /// [`access_step`](Self::access_step) without a device cache, for a policy that needs the future. `next_uses` is
    /// indexed by expert.
    pub(crate) fn access_foreseen(&mut self, layer: usize, choices: &impl Choices, next_uses: &[u32]) -> RamCounts {
        let counts = self.cache.access_joint(layer, choices, next_uses);
        self.count_reads(counts)
    }

    /// The reads of the latest event, given its counts. A miss is read once, however often the policy admits it.
    fn count_reads(&self, counts: Counts) -> RamCounts {
        let prefetched_bytes: u64 = self.cache.latest_prefetches().map(|key| self.cache.slots().bytes(key)).sum();
        RamCounts {
            hits: counts.hits,
            misses: counts.misses,
            prefetches: counts.prefetches,
            useful_prefetches: counts.useful_prefetches,
            wasted_prefetches: counts.wasted_prefetches,
            passed_through: 0,
            disk_reads: counts.fetches(),
            disk_bytes: counts.miss_bytes + prefetched_bytes,
        }
    }

    /// The experts that the device's latest event prefetched, and that must be read from disk for that.
    pub(crate) fn passing_through<'a>(&'a self, device: &'a Cache) -> impl Iterator<Item = Key> + 'a {
        device.latest_prefetches().filter(|&key| is_only_on_disk(key, self.cache.slots()))
    }
}

fn is_only_on_disk(key: Key, ram: &Slots) -> bool {
    let geometry = ram.geometry();
    geometry.shape().pools[geometry.layer(key)].is_some() && !ram.contains(key)
}

impl LeftOver {
    fn fill(&mut self, token: usize, layer: usize, choices: &impl Choices, device: &Cache) {
        let geometry = device.slots().geometry();
        let weights = choices.weights(token, layer);
        self.experts.clear();
        self.weights.clear();
        for (rank, &expert) in choices.experts(token, layer).iter().enumerate() {
            if device.latest_misses().binary_search(&geometry.key(layer, expert.into())).is_ok() {
                self.experts.push(expert);
                self.weights.extend(weights.get(rank));
            }
        }

        self.look_ahead.clear();
        let foretold = choices.look_ahead(token, layer);
        if !foretold.is_empty()
            && let Some(next_layer) = geometry.shape().next_layer_with_experts(layer)
        {
            let is_absent = |&expert: &u16| !device.slots().contains(geometry.key(next_layer, expert.into()));
            self.look_ahead.extend(foretold.iter().copied().filter(is_absent));
        }
    }
}

impl<C: Choices> Choices for BelowDevice<'_, C> {
    fn experts(&self, token: usize, _layer: usize) -> &[u16] {
        &self.left_over[token].experts
    }

    fn weights(&self, token: usize, _layer: usize) -> &[f32] {
        &self.left_over[token].weights
    }

    fn scores(&self, token: usize, layer: usize) -> &[f32] {
        self.all.scores(token, layer)
    }

    fn look_ahead(&self, token: usize, _layer: usize) -> &[u16] {
        &self.left_over[token].look_ahead
    }
}
