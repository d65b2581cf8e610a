//! Each layer has a clock in tokens, advanced after its event. Every use sets `count = count × 2^(−age / half-life) + 1`;
//! counts outlive eviction. File the hits, in listed order, in the LRU list of class `min(7, ⌊log₂ count⌋)`. Then admit
//! and file every miss in ascending order. Of each list's oldest that is not of this event, evict the one with the
//! largest `age / 2^class`, the lowest class on a tie.

use crate::{Event, Geometry, Key, Lists, Policy, PolicyKind, Refusal, Slots};

const CLASSES: usize = 8;

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("class-lru", "LRU within classes of use count; a higher class may grow older.", |setup| ClassLru {
        classes: Lists::new(setup.geometry.keys(), CLASSES * setup.geometry.pools().len()),
        counts: vec![0.0; setup.geometry.keys()],
        last_used: vec![0; setup.geometry.keys()],
        clocks: vec![0; setup.geometry.shape().layers()],
        half_life: setup.parameter("half-life"),
        geometry: setup.geometry.clone(),
    })
    .parameter("half-life", 128.0, 0.01..=1e9, "tokens in which a count halves")
}

struct ClassLru {
    classes: Lists,
    counts: Vec<f64>,
    last_used: Vec<u64>,
    clocks: Vec<u64>,
    half_life: f64,
    geometry: Geometry,
}

impl ClassLru {
    fn age(&self, key: Key) -> u64 {
        self.clocks[self.geometry.layer(key)] - self.last_used[key.index()]
    }

    fn list_for(&self, key: Key, pool: usize) -> usize {
        CLASSES * pool + ((self.counts[key.index()] as u64).max(1).ilog2() as usize).min(CLASSES - 1)
    }

    fn victim(&self, event: &Event) -> Option<Key> {
        let oldest = |class| Some((class, self.classes.oldest_except(CLASSES * event.pool + class, event.keys)?));
        // Of equal maxima the last is taken, hence the reversal.
        (0..CLASSES)
            .rev()
            .filter_map(oldest)
            .max_by_key(|&(class, key)| self.age(key) << (CLASSES - class))
            .map(|(_, key)| key)
    }
}

impl Policy for ClassLru {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        for token in event.tokens() {
            for &key in token.keys {
                let decay = (-(self.age(key) as f64) / self.half_life).exp2();
                self.counts[key.index()] = self.counts[key.index()] * decay + 1.0;
                self.last_used[key.index()] = self.clocks[event.layer];
            }
        }
        for &hit in event.hits {
            self.adopt(hit, event.pool);
        }
        for &miss in event.misses {
            match slots.admit_over(miss, || self.victim(event)) {
                Ok(victim) => self.classes.replace(victim, self.list_for(miss, event.pool), miss),
                Err(Refusal::Full) => break,
                Err(_) => {}
            }
        }
        self.clocks[event.layer] += event.tokens().len() as u64;
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.classes.push(self.list_for(key, pool), key);
    }
}
