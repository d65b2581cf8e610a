//! Mark the hits. Then admit every miss, unmarked, in ascending order. To evict, a hand moves from the oldest expert
//! towards the newest and round again, clearing marks, and stops at the first that had none. It passes over this
//! event's experts and leaves their marks alone.

use crate::{Event, Key, Lists, Policy, PolicyKind, Refusal, Slots};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new(
        "sieve",
        "SIEVE: a hand sweeps the arrivals, and evicts the first not used since it last passed.",
        |setup| Sieve {
            arrivals: Lists::new(setup.geometry.keys(), setup.geometry.pools().len()),
            marked: vec![false; setup.geometry.keys()],
            hands: vec![None; setup.geometry.pools().len()],
        },
    )
}

struct Sieve {
    arrivals: Lists,
    marked: Vec<bool>,
    hands: Vec<Option<Key>>,
}

impl Sieve {
    fn sweep(&mut self, event: &Event) -> Option<Key> {
        for _ in 0..2 * self.arrivals.len(event.pool) {
            let key = self.hands[event.pool].or_else(|| self.arrivals.oldest(event.pool))?;
            self.hands[event.pool] = self.arrivals.newer(key);
            if !event.keys.contains(&key) && !std::mem::take(&mut self.marked[key.index()]) {
                return Some(key);
            }
        }
        None
    }
}

impl Policy for Sieve {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        event.hits.iter().for_each(|hit| self.marked[hit.index()] = true);
        for &miss in event.misses {
            match slots.admit_over(miss, || self.sweep(event)) {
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
