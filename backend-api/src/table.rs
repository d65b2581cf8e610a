//! The table behind a back end's ids.

use std::ops::Index;

use crate::{Error, Result};

/// An id's low half is the index of its entry. Its high half counts the values that the entry has held before.
const GENERATION: usize = 1 << (usize::BITS / 2);

/// Values that a back end holds, by id. A removed value's entry is used again, so the table does not grow while values
/// come and go; but it is used under a new id, so a stale id is refused and never reaches another's value.
pub struct IdTable<T> {
    /// What errors call a value, such as "buffer".
    noun: &'static str,
    entries: Vec<Entry<T>>,
    /// The indices of the entries without a value.
    vacant: Vec<usize>,
}

struct Entry<T> {
    /// The id of the value, or of the next one if there is none.
    id: usize,
    value: Option<T>,
}

impl<T> IdTable<T> {
    /// An empty table, whose errors call a value by this noun.
    pub fn new(noun: &'static str) -> Self {
        Self { noun, entries: Vec::new(), vacant: Vec::new() }
    }

    /// Keeps a value, and returns its id.
    pub fn insert(&mut self, value: T) -> usize {
        if let Some(index) = self.vacant.pop() {
            let entry = &mut self.entries[index];
            entry.value = Some(value);
            return entry.id;
        }
        let id = self.entries.len();
        self.entries.push(Entry { id, value: Some(value) });
        id
    }

    /// The value with this id, or [`Error::Invalid`].
    pub fn get(&self, id: usize) -> Result<&T> {
        match self.entries.get(id % GENERATION) {
            Some(Entry { id: current, value: Some(value) }) if *current == id => Ok(value),
            _ => Err(unknown(self.noun, id)),
        }
    }

    /// The value with this id, or [`Error::Invalid`].
    pub fn get_mut(&mut self, id: usize) -> Result<&mut T> {
        match self.entries.get_mut(id % GENERATION) {
            Some(Entry { id: current, value: Some(value) }) if *current == id => Ok(value),
            _ => Err(unknown(self.noun, id)),
        }
    }

    /// Takes out the value with this id, or gives [`Error::Invalid`].
    pub fn remove(&mut self, id: usize) -> Result<T> {
        let index = id % GENERATION;
        if let Some(entry) = self.entries.get_mut(index)
            && entry.id == id
            && let Some(value) = entry.value.take()
        {
            entry.id = id.wrapping_add(GENERATION);
            self.vacant.push(index);
            return Ok(value);
        }
        Err(unknown(self.noun, id))
    }
}

/// For an id that has been checked. Any other panics.
impl<T> Index<usize> for IdTable<T> {
    type Output = T;

    fn index(&self, id: usize) -> &T {
        self.get(id).expect("an id is checked before it is used")
    }
}

#[cold]
fn unknown(noun: &str, id: usize) -> Error {
    Error::Invalid(format!("there is no {noun} {id}: it has been freed, or another back end made it"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_used_again_but_an_id_is_not() {
        let mut table = IdTable::new("number");
        let kept = table.insert(-1);
        let mut stale = Vec::new();
        for number in 0..100 {
            let id = table.insert(number);
            assert!(stale.iter().all(|&old| table.get(old).is_err() && table.remove(old).is_err()));
            assert_eq!(table.remove(id).unwrap(), number);
            assert!(table.get_mut(id).is_err());
            stale.push(id);
        }
        assert_eq!(table[kept], -1);
        assert_eq!(table.entries.len(), 2);
    }
}
