//! Hits change nothing. Admit every miss in ascending order, evicting an expert drawn evenly from those that are not
//! of this event.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Event, Key, Policy, PolicyKind, Slots};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("random", "Evict at random.", |setup| Random {
        residents: vec![Vec::new(); setup.geometry.pools().len()],
        rng: ChaCha8Rng::seed_from_u64(setup.parameter("seed") as u64),
    })
    .whole_parameter("seed", 0, 0..=u32::MAX, "the generator's seed")
}

struct Random {
    residents: Vec<Vec<Key>>,
    rng: ChaCha8Rng,
}

impl Policy for Random {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        let residents = &mut self.residents[event.pool];
        let mut spared = event.hits.len();
        for &miss in event.misses {
            let (len, any_other) = (residents.len(), spared < residents.len());
            let mut draws = std::iter::repeat_with(|| self.rng.random_range(0..len)).take_while(|_| any_other);
            let draw = || draws.find(|&at| !event.keys.contains(&residents[at])).map(|at| residents.swap_remove(at));
            if slots.admit_over(miss, draw).is_ok() {
                residents.push(miss);
                spared += 1;
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.residents[pool].push(key);
    }
}
