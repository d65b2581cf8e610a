//! Hits change nothing. Admit every miss in ascending order, evicting the expert that was admitted longest ago, but
//! never one of this event.

use crate::{Event, Key, Lists, Policy, PolicyKind, Refusal, Slots};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("fifo", "Evict the expert that was admitted longest ago.", |setup| Fifo {
        arrivals: Lists::new(setup.geometry.keys(), setup.geometry.pools().len()),
    })
}

struct Fifo {
    arrivals: Lists,
}

impl Policy for Fifo {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        for &miss in event.misses {
            match slots.admit_over(miss, || self.arrivals.oldest_except(event.pool, event.keys)) {
                Ok(victim) => self.arrivals.replace(victim, event.pool, miss),
                Err(Refusal::Full) => break,
                Err(_) => {}
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.arrivals.push(pool, key);
    }
}
