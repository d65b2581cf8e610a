//! Recency lists over dense keys.

use crate::Key;

const NOWHERE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
struct Node {
    older: u32,
    newer: u32,
    list: u32,
}

/// A set of queues, each ordered from oldest to newest, in which a key stands at most once. Every change is O(1).
#[derive(Clone, Debug)]
pub struct Lists {
    /// One node for each key, then one sentinel for each list, which closes that list into a ring.
    nodes: Vec<Node>,
    lengths: Vec<usize>,
    keys: u32,
}

impl Lists {
    /// `lists` empty queues for keys below `keys`.
    pub fn new(keys: usize, lists: usize) -> Self {
        let nodes = (0..(keys + lists) as u32).map(|at| Node { older: at, newer: at, list: NOWHERE }).collect();
        Self { nodes, lengths: vec![0; lists], keys: keys as u32 }
    }

    /// The number of keys in a list.
    pub fn len(&self, list: usize) -> usize {
        self.lengths[list]
    }

    /// The list that holds a key.
    pub fn list_of(&self, key: Key) -> Option<usize> {
        let list = self.nodes[key.index()].list;
        (list != NOWHERE).then_some(list as usize)
    }

    /// A list's oldest key.
    #[inline]
    pub fn oldest(&self, list: usize) -> Option<Key> {
        self.newer(Key(self.keys + list as u32))
    }

    /// The key that follows a listed key.
    #[inline]
    pub fn newer(&self, key: Key) -> Option<Key> {
        let next = self.nodes[key.index()].newer;
        (next < self.keys).then_some(Key(next))
    }

    /// A list's oldest key that is not one of `spared`.
    pub fn oldest_except(&self, list: usize, spared: &[Key]) -> Option<Key> {
        std::iter::successors(self.oldest(list), |&key| self.newer(key)).find(|key| !spared.contains(key))
    }

    /// Makes a key the newest of a list, taking it from wherever it stood.
    #[inline(always)]
    pub fn push(&mut self, list: usize, key: Key) {
        let (nodes, sentinel) = (&mut self.nodes[..], self.keys + list as u32);
        let Node { older, newer, list: from } = nodes[key.index()];
        if from != NOWHERE {
            nodes[older as usize].newer = newer;
            nodes[newer as usize].older = older;
        }
        let newest = std::mem::replace(&mut nodes[sentinel as usize].older, key.0);
        nodes[newest as usize].newer = key.0;
        nodes[key.index()] = Node { older: newest, newer: sentinel, list: list as u32 };
        if from != list as u32 {
            self.lengths.get_mut(from as usize).into_iter().for_each(|length| *length -= 1);
            self.lengths[list] += 1;
        }
    }

    /// Takes a key out of its list, if it is in one.
    #[inline]
    pub fn remove(&mut self, key: Key) {
        let Node { older, newer, list } = self.nodes[key.index()];
        if list != NOWHERE {
            self.nodes[older as usize].newer = newer;
            self.nodes[newer as usize].older = older;
            self.nodes[key.index()].list = NOWHERE;
            self.lengths[list as usize] -= 1;
        }
    }

    /// Drops a list's oldest keys until it has at most `len`.
    pub fn keep_newest(&mut self, list: usize, len: usize) {
        while let Some(key) = self.oldest(list).filter(|_| self.len(list) > len) {
            self.remove(key);
        }
    }

    /// Records an admission: the victim leaves, and the key becomes the newest of `list`.
    #[inline]
    pub fn replace(&mut self, victim: Option<Key>, list: usize, key: Key) {
        if let Some(victim) = victim {
            self.remove(victim);
        }
        self.push(list, key);
    }
}
