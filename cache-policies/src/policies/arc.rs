//! Move the hits, in listed order, to the newest end of the frequent list. Then take every miss in ascending order. A
//! ghost of either list shifts the recent list's target size in that list's favour, and is admitted as frequent; any
//! other miss is admitted as recent. The victim, which becomes a ghost, is the recent list's oldest if that list is over
//! its target and otherwise the frequent list's, but never an expert of this event.

use crate::{Event, Key, Lists, Policy, PolicyKind, Refusal, Slots};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("arc", "ARC: ghosts of evicted experts tune the balance between recency and frequency.", |setup| {
        Arc {
            lists: Lists::new(setup.geometry.keys(), 4 * setup.geometry.pools().len()),
            targets: vec![0.0; setup.geometry.pools().len()],
        }
    })
}

struct Arc {
    lists: Lists,
    targets: Vec<f64>,
}

/// A pool's recent and frequent lists, and then their ghosts.
fn lists_of(pool: usize) -> [usize; 4] {
    [0, 1, 2, 3].map(|list| 4 * pool + list)
}

impl Policy for Arc {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        let [recent, frequent, recent_ghosts, frequent_ghosts] = lists_of(event.pool);
        let (lists, size) = (&mut self.lists, slots.geometry().pools()[event.pool].slots);
        event.hits.iter().for_each(|&hit| lists.push(frequent, hit));
        for &miss in event.misses {
            let ghost = lists.list_of(miss);
            let shift = |own, other| (lists.len(other) as f64 / lists.len(own) as f64).max(1.0);
            let target = match ghost {
                None => self.targets[event.pool],
                Some(list) if list == recent_ghosts => {
                    (self.targets[event.pool] + shift(list, frequent_ghosts)).min(size as f64)
                }
                Some(list) => (self.targets[event.pool] - shift(list, recent_ghosts)).max(0.0),
            };
            let held = lists.len(recent) as f64;
            let order = if held > target || (held == target && ghost == Some(frequent_ghosts)) {
                [recent, frequent]
            } else {
                [frequent, recent]
            };
            let oldest = || order.iter().find_map(|&list| lists.oldest_except(list, event.keys));
            let victim = match slots.admit_over(miss, oldest) {
                Ok(victim) => victim,
                Err(Refusal::Full) => break,
                Err(_) => continue,
            };
            if let Some(victim) = victim {
                lists.push(if lists.list_of(victim) == Some(recent) { recent_ghosts } else { frequent_ghosts }, victim);
            }
            lists.push(if ghost.is_some() { frequent } else { recent }, miss);
            lists.keep_newest(recent_ghosts, size - lists.len(recent));
            lists.keep_newest(
                frequent_ghosts,
                2 * size - lists.len(recent) - lists.len(frequent) - lists.len(recent_ghosts),
            );
            self.targets[event.pool] = target;
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.lists.push(lists_of(pool)[0], key);
    }
}
