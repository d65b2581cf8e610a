//! Move each hit, in listed order, to the protected segment, which demotes its oldest to probation's newest end when
//! it is over its share. Then admit every miss to probation in ascending order, evicting probation's oldest, or
//! failing that the protected segment's, but never an expert of this event.

use crate::{Event, Key, Lists, Policy, PolicyKind, Refusal, Slots};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("slru", "Segmented LRU: a second use protects an expert from those used once.", |setup| {
        let pools = setup.geometry.pools();
        let share = setup.parameter("protected");
        Slru {
            segments: Lists::new(setup.geometry.keys(), 2 * pools.len()),
            protected_limit: pools.iter().map(|pool| (pool.slots as f64 * share) as usize).collect(),
        }
    })
    .parameter("protected", 0.5, 0.0..=1.0, "the protected segment's share of the slots")
}

struct Slru {
    segments: Lists,
    protected_limit: Vec<usize>,
}

/// A pool's probation and protected lists.
fn segments_of(pool: usize) -> [usize; 2] {
    [2 * pool, 2 * pool + 1]
}

impl Policy for Slru {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        let [probation, protected] = segments_of(event.pool);
        for &hit in event.hits {
            self.segments.push(protected, hit);
            if self.segments.len(protected) > self.protected_limit[event.pool]
                && let Some(demoted) = self.segments.oldest(protected)
            {
                self.segments.push(probation, demoted);
            }
        }
        for &miss in event.misses {
            let oldest = |segment| self.segments.oldest_except(segment, event.keys);
            match slots.admit_over(miss, || oldest(probation).or_else(|| oldest(protected))) {
                Ok(victim) => self.segments.replace(victim, probation, miss),
                Err(Refusal::Full) => break,
                Err(_) => {}
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.segments.push(segments_of(pool)[0], key);
    }
}
