//! How many uncached experts each token will add to a step.
//!
//! A token's id foretells about seven in ten of its experts: they are those that it chose the last time. So a token that
//! has occurred before is priced by which of those the cache lacks now, and which the tokens before it will not bring.
//! The rest is learnt as an average for each position in a step.

use crate::Plan;
use crate::plan::NEW_EXPERT_SHARE;
use crate::routing::Routing;
use crate::tier::{ExpertId, Tier};

/// Token ids share this many entries. That is 5 MiB for 40 layers of top 8.
const MEMO_ENTRIES: usize = 8192;
/// The share of the foreseen experts that a token does choose.
const FORESIGHT: f64 = 0.7;
/// The steps that an average is taken over, once there have been so many.
const SPAN: f64 = 24.0;

/// The experts that each token id chose the last time.
pub(crate) struct RoutingMemo {
    /// Those whose routing every step brings to the host, for all its tokens.
    layers: Vec<usize>,
    top_k: usize,
    experts_per_layer: usize,
    /// Whether the cache spares the CPU what it holds, which a simulated one does not.
    has_real_cache: bool,
    /// The id that has each entry.
    ids: Vec<Option<u32>>,
    /// By entry, then by layer.
    experts: Vec<u16>,
}

impl RoutingMemo {
    pub(super) fn new(plan: &Plan) -> Self {
        let shape = plan.cache().shape();
        // Most tokens of a prompt stop short of the last layer's router.
        let layers: Vec<usize> = shape.cached_layers().filter(|&layer| layer + 1 < shape.layers()).collect();
        Self {
            ids: vec![None; MEMO_ENTRIES],
            experts: vec![0; MEMO_ENTRIES * layers.len() * shape.top_k],
            layers,
            top_k: shape.top_k,
            experts_per_layer: shape.experts,
            has_real_cache: !plan.is_simulated(),
        }
    }

    /// Where a token's choices in the nth of the layers start.
    fn place(&self, token: u32, nth_layer: usize) -> usize {
        (token as usize % MEMO_ENTRIES * self.layers.len() + nth_layer) * self.top_k
    }

    /// Takes a step's routing, which has a row for each of `tokens`.
    pub(crate) fn remember(&mut self, tokens: &[u32], routing: &Routing) {
        for (row, &token) in tokens.iter().enumerate() {
            self.ids[token as usize % MEMO_ENTRIES] = Some(token);
            for (nth, &layer) in self.layers.iter().enumerate() {
                let place = self.place(token, nth);
                self.experts[place..][..self.top_k].copy_from_slice(routing.experts(row, layer));
            }
        }
    }

    /// How many experts a token is foreseen to choose that are neither cached nor in `chosen`, to which they are added.
    /// There is no figure for an id that has not occurred.
    pub(super) fn foresee(&self, token: u32, cache: &Tier, chosen: &mut Vec<bool>) -> Option<u32> {
        if self.ids[token as usize % MEMO_ENTRIES] != Some(token) {
            return None;
        }
        chosen.resize(self.layers.len() * self.experts_per_layer, false);
        let mut uncached = 0;
        for (nth, &layer) in self.layers.iter().enumerate() {
            for expert in self.experts[self.place(token, nth)..][..self.top_k].iter().map(|&expert| usize::from(expert))
            {
                let is_new = !std::mem::replace(&mut chosen[nth * self.experts_per_layer + expert], true);
                let is_cached = self.has_real_cache && cache.holds(ExpertId { layer, expert });
                uncached += u32::from(is_new && !is_cached);
            }
        }
        Some(uncached)
    }
}

#[derive(Clone, Copy)]
struct Average {
    mean: f64,
    samples: f64,
}

impl Average {
    /// The first figure counts as one sample.
    fn starting_at(mean: f64) -> Self {
        Self { mean, samples: 1.0 }
    }

    fn add(&mut self, sample: f64) {
        self.samples = (self.samples + 1.0).min(SPAN);
        self.mean += (sample - self.mean) / self.samples;
    }
}

/// Averages for each position in a step, as far as any step has reached. A later position is taken to be like the last.
struct ByPosition(Vec<Average>);

impl ByPosition {
    fn at(&self, position: usize) -> f64 {
        self.0[position.min(self.0.len() - 1)].mean
    }

    fn add(&mut self, position: usize, sample: f64) {
        while self.0.len() <= position {
            self.0.push(Average::starting_at(self.at(position)));
        }
        self.0[position].add(sample);
    }
}

/// The averages are shares of `first`, so that those of seldom used positions follow a cache that warms.
pub(super) struct UncachedExperts {
    /// Of a step's first token.
    first: Average,
    /// Of any token, for one that is not guessed yet or has not occurred.
    all: ByPosition,
    /// What foresight leaves out, of a token that has occurred.
    unforeseen: ByPosition,
}

impl UncachedExperts {
    /// `planned` is what the plan predicts for a step of one token.
    pub(super) fn new(planned: f64) -> Self {
        let shares =
            |scale: f64| ByPosition([1.0, NEW_EXPERT_SHARE].map(|share| Average::starting_at(scale * share)).into());
        Self { first: Average::starting_at(planned), all: shares(1.0), unforeseen: shares(1.0 - FORESIGHT) }
    }

    /// Never zero, so that a share of it can stand for any count.
    fn unit(&self) -> f64 {
        self.first.mean + 1.0
    }

    /// What the token at a position of a step is expected to add.
    pub(super) fn expected(&self, position: usize, foreseen: Option<u32>) -> f64 {
        match foreseen {
            Some(foreseen) => (FORESIGHT * f64::from(foreseen) + self.unit() * self.unforeseen.at(position)).max(0.0),
            None => self.unit() * self.all.at(position),
        }
    }

    /// Takes what each token of a step was foreseen to add, and what it did.
    pub(super) fn learn(&mut self, foreseen: &[Option<u32>], added: &[u32]) {
        self.first.add(added[0].into());
        let unit = self.unit();
        for (position, (foreseen, &added)) in foreseen.iter().zip(added).enumerate() {
            self.all.add(position, f64::from(added) / unit);
            if let Some(foreseen) = *foreseen {
                self.unforeseen.add(position, (f64::from(added) - FORESIGHT * f64::from(foreseen)) / unit);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use hotseat_cache_policies::{Access, Cache, CacheSize, Geometry, ModelShape, Registry};

    use super::*;

    #[test]
    fn a_token_is_foreseen_to_add_what_neither_the_cache_nor_the_step_has() {
        let shape = ModelShape::new(8, 2, vec![1]);
        let lru = Registry::builtin().resolve("lru").unwrap();
        let mut cache = Cache::new(Geometry::new(&shape, CacheSize::Slots(2)), &lru).unwrap();
        cache.begin_token(None);
        cache.access(&Access::new(0, &[0, 1]));
        let cache = Tier::new(cache, None);

        let mut routing = Routing::new(3, Arc::new(shape));
        let choices = [[0.0, 4.0, 0.5, 0.5], [4.0, 5.0, 0.5, 0.5], [6.0, 7.0, 0.5, 0.5]];
        routing.set_from_device(0, &(0..3), choices.as_flattened()).unwrap();
        let mut memo = RoutingMemo {
            layers: vec![0],
            top_k: 2,
            experts_per_layer: 8,
            has_real_cache: true,
            ids: vec![None; MEMO_ENTRIES],
            experts: vec![0; MEMO_ENTRIES * 2],
        };
        memo.remember(&[10, 11, 12], &routing);

        let mut chosen = Vec::new();
        let shares_an_entry = 12 + MEMO_ENTRIES as u32;
        let foreseen = [10, 11, 10, shares_an_entry, 12].map(|token| memo.foresee(token, &cache, &mut chosen));
        assert_eq!(foreseen, [Some(1), Some(1), Some(0), None, Some(2)]);
    }

    #[test]
    fn expectations_come_to_what_steps_do() {
        let mut uncached = UncachedExperts::new(500.0);
        for _ in 0..500 {
            uncached.learn(&[None, Some(10), None], &[40, 12, 30]);
        }
        let expected = [uncached.expected(0, None), uncached.expected(1, Some(20)), uncached.expected(5, None)];
        // Ten more foreseen experts are seven more.
        assert_eq!(expected.map(f64::round), [40.0, 19.0, 30.0]);
    }
}
