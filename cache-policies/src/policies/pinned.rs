//! Take uses from the profile, or without one count them in the steps that start within the first `warmup` decoded
//! tokens. From then on, at each event, upload the pool's most used experts that are still absent, most used first (the
//! lowest key on a tie) and as fast as the allowance lets, and never change them again.

use std::cmp::Reverse;

use crate::{Event, Key, Policy, PolicyKind, Slots};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("pinned", "Pin the most used experts, and never change them.", |setup| Pinned {
        uses: setup.profile().map_or_else(|| vec![0; setup.geometry.keys()], <[_]>::to_vec),
        warmup: if setup.profile().is_some() { 0 } else { setup.parameter("warmup") as u64 },
        first_step: None,
        plans: setup.geometry.pools().iter().map(|_| None).collect(),
    })
    .whole_parameter("warmup", 16, 0..=u32::MAX, "decoded tokens to count before pinning")
}

struct Pinned {
    uses: Vec<u64>,
    warmup: u64,
    first_step: Option<u64>,
    plans: Vec<Option<Plan>>,
}

/// What is left to do in a pool; both lists are worked from the end.
struct Plan {
    wanted: Vec<Key>,
    /// Left by an earlier policy.
    unwanted: Vec<Key>,
}

impl Plan {
    fn new(uses: &[u64], pool: usize, slots: &Slots) -> Self {
        let geometry = slots.geometry();
        let pool = &geometry.pools()[pool];
        let mut ranked: Vec<Key> = pool.layers.iter().flat_map(|&layer| geometry.layer_keys(layer)).collect();
        ranked.sort_by_key(|key| Reverse(uses[key.index()]));
        let (top, rest) = ranked.split_at(pool.slots);
        Self {
            wanted: top.iter().rev().copied().filter(|&key| !slots.contains(key)).collect(),
            unwanted: rest.iter().copied().filter(|&key| slots.contains(key)).collect(),
        }
    }
}

impl Policy for Pinned {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        if event.step - *self.first_step.get_or_insert(event.step) < self.warmup {
            for key in event.tokens().flat_map(|token| token.keys) {
                self.uses[key.index()] += 1;
            }
            return;
        }
        let plan = self.plans[event.pool].get_or_insert_with(|| Plan::new(&self.uses, event.pool, slots));
        while let Some(&key) = plan.wanted.last() {
            let victim = plan.unwanted.last().copied().filter(|_| slots.is_full(event.pool));
            if slots.admit(key, victim).is_err() {
                break;
            }
            plan.wanted.pop();
            plan.unwanted.pop_if(|_| victim.is_some());
        }
    }

    fn adopt(&mut self, _key: Key, _pool: usize) {}
}
