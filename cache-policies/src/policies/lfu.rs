//! Count each use of the event's experts; counts outlive eviction. Then admit every miss in ascending order,
//! evicting the expert with the fewest uses (the lowest key on a tie), but never one of this event.

use crate::{Event, Key, Policy, PolicyKind, Ranking, Slots};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("lfu", "Evict the least often used.", |setup| Lfu {
        uses: vec![0.0; setup.geometry.keys()],
        ranking: Ranking::new(setup.geometry.keys(), setup.geometry.pools().len()),
    })
}

struct Lfu {
    uses: Vec<f64>,
    ranking: Ranking,
}

impl Policy for Lfu {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        event.hits.iter().for_each(|&hit| self.ranking.remove(event.pool, hit));
        for &miss in event.misses {
            _ = slots.admit_over(miss, || self.ranking.pop(event.pool));
        }
        for token in event.tokens() {
            for &key in token.keys {
                self.uses[key.index()] += 1.0;
            }
        }
        for &key in event.keys {
            if slots.contains(key) {
                self.adopt(key, event.pool);
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.ranking.set(pool, key, self.uses[key.index()]);
    }
}
