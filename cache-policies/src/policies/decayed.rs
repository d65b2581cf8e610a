//! Add 1 to an expert's score for each use; scores halve every `half-life` tokens and outlive eviction. Then offer each
//! miss, in ascending order, the slot of the lowest score: it gets it only if its own is more than `margin` times that.
//! An expert of this event may be the victim. In a joint step the highest scores are offered first, or its many misses
//! would be uploaded only to evict each other.

use crate::{DecodeToken, Event, Key, Policy, PolicyKind, Ranking, Setup, Slots};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new(
        "decayed",
        "Keep the highest decayed frequencies; a miss must beat its victim by a margin.",
        |setup| Decayed::new(setup, |_, _| 1.0),
    )
    .parameter("half-life", 16.0, 0.01..=1e9, "tokens in which a score halves")
    .parameter("margin", 1.3, 0.0..=1e3, "how many times the victim's score a miss needs")
}

/// Scores are kept as `log₂(score) + step / half-life`, which time does not change, so that nothing needs ageing.
pub(super) struct Decayed {
    levels: Vec<f64>,
    ranking: Ranking,
    half_life: f64,
    log_margin: f64,
    /// What a token adds to the score of its `n`th expert.
    gain: fn(&DecodeToken, usize) -> f64,
}

impl Decayed {
    pub(super) fn new(setup: &Setup, gain: fn(&DecodeToken, usize) -> f64) -> Self {
        Self {
            levels: vec![f64::MIN; setup.geometry.keys()],
            ranking: Ranking::new(setup.geometry.keys(), setup.geometry.pools().len()),
            half_life: setup.parameter("half-life"),
            log_margin: setup.parameter("margin").log2(),
            gain,
        }
    }

    fn offer(&mut self, misses: &[Key], pool: usize, slots: &mut Slots) {
        for &miss in misses {
            let level = self.levels[miss.index()];
            let beats_lowest = self.ranking.lowest(pool).is_some_and(|(lowest, _)| level > lowest + self.log_margin);
            if slots.admit_over(miss, || if beats_lowest { self.ranking.pop(pool) } else { None }).is_ok() {
                self.adopt(miss, pool);
            }
        }
    }
}

impl Policy for Decayed {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        let now = event.step as f64 / self.half_life;
        for token in event.tokens() {
            for (nth, &key) in token.keys.iter().enumerate() {
                let level = &mut self.levels[key.index()];
                let score = (*level - now).exp2() + (self.gain)(&token, nth);
                *level = score.max(f64::MIN_POSITIVE).log2() + now;
            }
        }
        for &hit in event.hits {
            self.adopt(hit, event.pool);
        }
        if event.tokens().len() == 1 {
            self.offer(event.misses, event.pool, slots);
        } else {
            let mut highest_first = event.misses.to_vec();
            highest_first.sort_by(|a, b| self.levels[b.index()].total_cmp(&self.levels[a.index()]));
            self.offer(&highest_first, event.pool, slots);
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.ranking.set(pool, key, self.levels[key.index()]);
    }
}
