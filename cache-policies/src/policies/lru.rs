//! Touch the hits in listed order. Then admit every miss in ascending order, evicting the least recently used.

use crate::{Event, Key, Lists, Policy, PolicyKind, Slots};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("lru", "Evict the least recently used.", |setup| Lru {
        recency: Lists::new(setup.geometry.keys(), setup.geometry.pools().len()),
    })
}

struct Lru {
    recency: Lists,
}

impl Policy for Lru {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        for &hit in event.hits {
            self.recency.push(event.pool, hit);
        }
        // The event's experts are the newest, so the oldest is none of them while the pool has any other.
        let room = slots.geometry().pools()[event.pool].slots - event.hits.len();
        for &miss in event.misses.iter().take(room) {
            if let Ok(victim) = slots.admit_over(miss, || self.recency.oldest(event.pool)) {
                self.recency.replace(victim, event.pool, miss);
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.recency.push(pool, key);
    }
}
