//! Count the hits, up to 3 each. Then admit every miss in ascending order: to the main queue if it is a ghost, and
//! otherwise to the small one. To evict, take the small queue's oldest while that queue has its share: with `promote`
//! hits it moves to the main queue, and otherwise it is the victim and becomes a ghost. Else take the main queue's
//! oldest, which goes round again at the cost of a hit while it has any. This event's experts are passed over.

use crate::{Event, Key, Lists, Policy, PolicyKind, Refusal, Slots};

const MOST_HITS: u8 = 3;

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("s3-fifo", "S3-FIFO: a small queue filters out experts that are used once.", |setup| S3Fifo {
        queues: Lists::new(setup.geometry.keys(), 3 * setup.geometry.pools().len()),
        hits: vec![0; setup.geometry.keys()],
        small_share: setup.parameter("small"),
        promote: setup.parameter("promote") as u8,
    })
    .parameter("small", 0.1, 0.0..=1.0, "the small queue's share of the slots")
    .whole_parameter("promote", 2, 1..=3, "hits that earn a place in the main queue")
}

struct S3Fifo {
    queues: Lists,
    hits: Vec<u8>,
    small_share: f64,
    promote: u8,
}

/// A pool's small, main and ghost queues.
fn queues_of(pool: usize) -> [usize; 3] {
    [3 * pool, 3 * pool + 1, 3 * pool + 2]
}

impl S3Fifo {
    fn evict(&mut self, event: &Event, slots: usize) -> Option<Key> {
        let [small, main, ghosts] = queues_of(event.pool);
        let small_slots = (slots as f64 * self.small_share) as usize;
        loop {
            let [in_small, in_main] = [small, main].map(|queue| self.queues.oldest_except(queue, event.keys));
            if let Some(key) = in_small.filter(|_| self.queues.len(small) >= small_slots || in_main.is_none()) {
                if std::mem::take(&mut self.hits[key.index()]) >= self.promote {
                    self.queues.push(main, key);
                    continue;
                }
                self.queues.push(ghosts, key);
                self.queues.keep_newest(ghosts, slots - small_slots);
                return Some(key);
            }
            let key = in_main?;
            if self.hits[key.index()] == 0 {
                self.queues.remove(key);
                return Some(key);
            }
            self.hits[key.index()] -= 1;
            self.queues.push(main, key);
        }
    }
}

impl Policy for S3Fifo {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        let ([small, main, ghosts], size) = (queues_of(event.pool), slots.geometry().pools()[event.pool].slots);
        event.hits.iter().for_each(|hit| self.hits[hit.index()] = MOST_HITS.min(self.hits[hit.index()] + 1));
        for &miss in event.misses {
            let queue = if self.queues.list_of(miss) == Some(ghosts) { main } else { small };
            match slots.admit_over(miss, || self.evict(event, size)) {
                Ok(_) => self.queues.push(queue, miss),
                Err(Refusal::Full) => break,
                Err(_) => {}
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.queues.push(queues_of(pool)[1], key);
    }
}
