//! Telling an event's hits from its misses.

use crate::{Key, Slots};

/// Up to this many misses are put in order by counting, which takes quadratic time but has no branch to mispredict.
const MOST_COUNTED: usize = 16;

/// Memory for one event's hits and misses.
#[derive(Default)]
pub(crate) struct Lookup {
    hits: Vec<Key>,
    /// The misses in listed order.
    unsorted: Vec<Key>,
    misses: Vec<Key>,
    /// How many of `hits` are the latest event's.
    hit_count: usize,
    /// The same for `misses`.
    miss_count: usize,
}

/// An event's experts, by whether they are resident.
pub(crate) struct Split<'a> {
    /// In listed order.
    pub(crate) hits: &'a [Key],
    /// In ascending order.
    pub(crate) misses: &'a [Key],
}

impl Lookup {
    /// The hits of the latest [`split`](Self::split).
    pub(crate) fn latest_hits(&self) -> &[Key] {
        &self.hits[..self.hit_count]
    }

    /// Its misses.
    pub(crate) fn latest_misses(&self) -> &[Key] {
        &self.misses[..self.miss_count]
    }

    /// Looks distinct keys up.
    #[inline]
    pub(crate) fn split(&mut self, keys: &[Key], slots: &Slots) -> Split<'_> {
        if self.hits.len() < keys.len() {
            self.hits.resize(keys.len(), Key(0));
            self.unsorted.resize(keys.len(), Key(0));
            self.misses.resize(keys.len(), Key(0));
        }
        let hits = &mut self.hits[..keys.len()];
        let unsorted = &mut self.unsorted[..keys.len()];

        // Residence is a coin toss to a branch predictor. So each key is written to the end of both lists, and only
        // the list that it belongs to grows.
        let is_resident = slots.residence();
        let mut hit_count = 0;
        for (seen, &key) in keys.iter().enumerate() {
            hits[hit_count] = key;
            unsorted[seen - hit_count] = key;
            hit_count += usize::from(is_resident(key));
        }

        self.hit_count = hit_count;
        self.miss_count = keys.len() - hit_count;
        let unsorted = &unsorted[..keys.len() - hit_count];
        let misses = &mut self.misses[..unsorted.len()];
        if unsorted.len() <= MOST_COUNTED {
            for &key in unsorted {
                let lower_misses = unsorted.iter().filter(|&&other| other < key).count();
                misses[lower_misses] = key;
            }
        } else {
            misses.copy_from_slice(unsorted);
            misses.sort_unstable();
        }
        Split { hits: &hits[..hit_count], misses }
    }
}
