//! After each event keep the experts that are needed soonest. A miss is admitted, in ascending order, only if it will
//! be used again, and sooner than its victim. No policy that starts empty and does not prefetch can miss less.

use crate::{Event, Input, Key, Policy, PolicyKind, Ranking, Slots};

const NEVER: f64 = f64::NEG_INFINITY;

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new(
        "belady",
        "Keep the experts needed soonest: the bound for policies that do not prefetch.",
        |setup| Belady {
            urgency: Ranking::new(setup.geometry.keys(), setup.geometry.pools().len()),
            layers: setup.geometry.shape().layers() as f64,
        },
    )
    .needing(Input::Future)
}

struct Belady {
    /// By the time of the next use, negated.
    urgency: Ranking,
    layers: f64,
}

impl Policy for Belady {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        let urgency_of = |key: Key| match event.keys.iter().zip(event.next_uses).find(|(listed, _)| **listed == key) {
            None | Some((_, &u32::MAX)) => NEVER,
            Some((_, &steps)) => -((event.step + u64::from(steps)) as f64 * self.layers + event.layer as f64),
        };
        event.hits.iter().for_each(|&hit| self.urgency.set(event.pool, hit, urgency_of(hit)));
        for (miss, urgency) in event.misses.iter().map(|&miss| (miss, urgency_of(miss))).filter(|miss| miss.1 > NEVER) {
            let sooner = self.urgency.lowest(event.pool).is_some_and(|(least, _)| urgency > least);
            if slots.admit_over(miss, || if sooner { self.urgency.pop(event.pool) } else { None }).is_ok() {
                self.urgency.set(event.pool, miss, urgency);
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.urgency.set(pool, key, NEVER);
    }
}
