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
        for &miss in event.misses {
            // The event's experts are the newest, and a pool holds a whole event, so the oldest is never one of them.
            let victim = self.recency.oldest(event.pool).filter(|_| slots.is_full(event.pool));
            if slots.admit(miss, victim).is_ok() {
                self.recency.replace(victim, event.pool, miss);
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.recency.push(pool, key);
    }
}
