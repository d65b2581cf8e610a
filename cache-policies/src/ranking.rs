//! Keys in order of a score.

use crate::Key;

const NOWHERE: u32 = u32::MAX;

/// A set of min-heaps in which a key stands at most once. The lower key comes first on a tie.
#[derive(Clone, Debug)]
pub struct Ranking {
    heaps: Vec<Vec<(f64, Key)>>,
    places: Vec<u32>,
}

impl Ranking {
    /// `heaps` empty heaps for keys below `keys`.
    pub fn new(keys: usize, heaps: usize) -> Self {
        Self { heaps: vec![Vec::new(); heaps], places: vec![NOWHERE; keys] }
    }

    /// A heap's lowest score, and its key.
    pub fn lowest(&self, heap: usize) -> Option<(f64, Key)> {
        self.heaps[heap].first().copied()
    }

    /// Adds a key to a heap, or changes its score there.
    pub fn set(&mut self, heap: usize, key: Key, score: f64) {
        if self.places[key.index()] == NOWHERE {
            self.places[key.index()] = self.heaps[heap].len() as u32;
            self.heaps[heap].push((score, key));
        }
        self.settle(heap, self.places[key.index()] as usize, (score, key));
    }

    /// Takes a key out of a heap, if it is there.
    pub fn remove(&mut self, heap: usize, key: Key) {
        let place = std::mem::replace(&mut self.places[key.index()], NOWHERE);
        if let Some(last) = self.heaps[heap].pop_if(|_| place != NOWHERE).filter(|last| last.1 != key) {
            self.settle(heap, place as usize, last);
        }
    }

    /// Takes a heap's lowest key out.
    pub fn pop(&mut self, heap: usize) -> Option<Key> {
        self.lowest(heap).map(|(_, key)| key).inspect(|&key| self.remove(heap, key))
    }

    /// Moves a hole up or down until `entry` belongs in it.
    fn settle(&mut self, heap: usize, mut hole: usize, entry: (f64, Key)) {
        let heap = &mut self.heaps[heap];
        loop {
            let (parent, left) = (hole.saturating_sub(1) / 2, 2 * hole + 1);
            let child = if left + 1 < heap.len() && heap[left + 1] < heap[left] { left + 1 } else { left };
            let next = match heap.get(child) {
                _ if hole > 0 && entry < heap[parent] => parent,
                Some(&lower) if lower < entry => child,
                _ => break,
            };
            heap[hole] = heap[next];
            self.places[heap[hole].1.index()] = hole as u32;
            hole = next;
        }
        (heap[hole], self.places[entry.1.index()]) = (entry, hole as u32);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn agrees_with_a_search() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let (mut ranking, mut scores) = (Ranking::new(40, 1), BTreeMap::new());
        for _ in 0..20_000 {
            let (key, score) = (Key(rng.random_range(0..40)), rng.random_range(0..25));
            if rng.random_bool(0.6) {
                ranking.set(0, key, score.into());
                scores.insert(key, score);
            } else {
                ranking.remove(0, key);
                scores.remove(&key);
            }
            assert_eq!(
                ranking.lowest(0),
                scores.iter().map(|(&key, &score)| (score, key)).min().map(|(score, key)| (score.into(), key))
            );
        }
    }
}
