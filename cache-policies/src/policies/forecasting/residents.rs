//! Who is resident, what each is worth, and who is cheapest to lose.

use crate::{Event, Geometry, Key};

/// A prefetched expert. Once spent, its slot serves the next prefetches; no miss may take it for a step.
struct Staged {
    key: Key,
    layer: usize,
    pool: usize,
    step: u64,
}

pub(in crate::policies) struct Residents {
    geometry: Geometry,
    /// The share that a value loses for each layer until its own layer's next event.
    discount_per_layer: f32,
    /// What each expert, resident or not, is worth at its layer's next event. None is negative.
    values: Vec<f32>,
    /// Each layer's residents that are not staged.
    settled: Vec<Vec<Key>>,
    /// The cheapest of those.
    cheapest: Vec<Option<Offer>>,
    staged: Vec<Staged>,
}

/// A value and its expert.
pub(in crate::policies) type Offer = (f32, Key);

/// Floats that are not negative order as their bits do, which compare without a branch.
pub(in crate::policies) fn cheapest_of(offers: impl IntoIterator<Item = Offer>) -> Option<Offer> {
    let packed = offers.into_iter().map(|(value, key)| u64::from(value.to_bits()) << 32 | u64::from(key.0)).min()?;
    Some((f32::from_bits((packed >> 32) as u32), Key(packed as u32)))
}

impl Residents {
    /// A value loses the share `discount` by being a whole step away.
    pub(in crate::policies) fn new(geometry: &Geometry, discount: f32) -> Self {
        let layers = geometry.shape().layers();
        Self {
            geometry: geometry.clone(),
            discount_per_layer: discount / layers as f32,
            values: vec![0.0; geometry.keys()],
            settled: vec![Vec::new(); layers],
            cheapest: vec![None; layers],
            staged: Vec::new(),
        }
    }

    pub(in crate::policies) fn value(&self, key: Key) -> f32 {
        self.values[key.index()]
    }

    pub(in crate::policies) fn revalue(&mut self, layer: usize, fill: impl FnOnce(&mut [f32])) {
        let experts = self.geometry.shape().experts;
        fill(&mut self.values[layer * experts..][..experts]);
        self.find_cheapest(layer);
    }

    fn find_cheapest(&mut self, layer: usize) {
        self.cheapest[layer] = cheapest_of(self.settled[layer].iter().map(|&key| (self.value(key), key)));
    }

    pub(in crate::policies) fn settle(&mut self, key: Key) {
        let layer = self.geometry.layer(key);
        self.settled[layer].push(key);
        self.cheapest[layer] = cheapest_of(self.cheapest[layer].into_iter().chain([(self.value(key), key)]));
    }

    pub(in crate::policies) fn stage(&mut self, key: Key, pool: usize, step: u64) {
        self.staged.push(Staged { key, layer: self.geometry.layer(key), pool, step });
    }

    /// Settles what an earlier step staged in this layer, and counts the hits that this step's prefetches made.
    pub(in crate::policies) fn arrive(&mut self, event: &Event) -> usize {
        let lapsed = self.staged.extract_if(.., |staged| staged.layer == event.layer && staged.step < event.step);
        self.settled[event.layer].extend(lapsed.map(|staged| staged.key));
        self.staged.iter().filter(|staged| staged.layer == event.layer && event.hits.contains(&staged.key)).count()
    }

    pub(in crate::policies) fn remove(&mut self, key: Key) {
        let layer = self.geometry.layer(key);
        self.settled[layer].retain(|&settled| settled != key);
        self.staged.retain(|staged| staged.key != key);
        self.find_cheapest(layer);
    }

    /// A value counts for less the further off its layer's next event is.
    fn discounted(&self, (value, key): Offer, layer: usize, now: usize) -> Offer {
        let layers = self.settled.len();
        let distance = if layer > now { layer - now } else { layer + layers - now };
        (value * (1.0 - distance as f32 * self.discount_per_layer), key)
    }

    pub(in crate::policies) fn cheapest_settled(&self, pool: usize, event: &Event) -> Option<Offer> {
        let layers = self.geometry.pools()[pool].layers.iter();
        cheapest_of(layers.filter_map(|&layer| Some(self.discounted(self.cheapest[layer]?, layer, event.layer))))
    }

    pub(in crate::policies) fn cheapest_spent(&self, pool: usize, event: &Event) -> Option<Offer> {
        let spent = self
            .staged
            .iter()
            .filter(|staged| staged.pool == pool && (staged.step < event.step || staged.layer <= event.layer));
        cheapest_of(
            spent.map(|staged| self.discounted((self.value(staged.key), staged.key), staged.layer, event.layer)),
        )
    }
}
