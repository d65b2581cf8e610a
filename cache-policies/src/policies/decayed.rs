//! Add 1 to the score of each of the event's experts; scores halve every `half-life` tokens and outlive eviction. Then
//! offer each miss, in ascending order, the slot of the lowest score: it gets it only if its own is more than `margin`
//! times that. An expert of this event may be the victim.

use crate::{Event, Key, Policy, PolicyKind, Ranking, Setup, Slots};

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
    /// What the event's `n`th expert adds to its score.
    gain: fn(&Event, usize) -> f64,
}

impl Decayed {
    pub(super) fn new(setup: &Setup, gain: fn(&Event, usize) -> f64) -> Self {
        Self {
            levels: vec![f64::MIN; setup.geometry.keys()],
            ranking: Ranking::new(setup.geometry.keys(), setup.geometry.pools().len()),
            half_life: setup.parameter("half-life"),
            log_margin: setup.parameter("margin").log2(),
            gain,
        }
    }
}

impl Policy for Decayed {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        let now = event.step as f64 / self.half_life;
        for (nth, &key) in event.keys.iter().enumerate() {
            let level = &mut self.levels[key.index()];
            *level = ((*level - now).exp2() + (self.gain)(event, nth)).max(f64::MIN_POSITIVE).log2() + now;
        }
        event.hits.iter().for_each(|&hit| self.adopt(hit, event.pool));
        for &miss in event.misses {
            let beaten = self
                .ranking
                .lowest(event.pool)
                .is_some_and(|(lowest, _)| self.levels[miss.index()] > lowest + self.log_margin);
            if slots.admit_over(miss, || if beaten { self.ranking.pop(event.pool) } else { None }).is_ok() {
                self.adopt(miss, event.pool);
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.ranking.set(pool, key, self.levels[key.index()]);
    }
}
