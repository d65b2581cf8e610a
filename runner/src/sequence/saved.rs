//! A sequence in RAM, which takes no memory on a GPU.

use std::fmt;

use super::allocator::RunnerId;
use super::memory::{Caches, read_floats, write_floats};
use super::snapshots::{Snapshot, Snapshots, bytes_of};
use super::{Allocator, Sequence};
use crate::device::Device;
use crate::{Error, Result};

/// A copy in RAM of all that a [`Sequence`] held, made by [`Runner::save`](crate::Runner::save).
///
/// Only that runner can [restore](crate::Runner::restore) it, which it may do any number of times.
pub struct SavedSequence {
    runner: RunnerId,
    tokens: Vec<u32>,
    /// Every KV cache that is no ring, in its back end's own form. There are none if there are no tokens.
    kv_caches: Vec<Vec<u8>>,
    /// The indexers' keys of the complete pools.
    index_keys: Vec<Vec<f32>>,
    /// The recurrent states and the windows after all the tokens, unless one of the snapshots has them.
    latest: Option<Snapshot>,
    snapshots: Snapshots,
}

impl SavedSequence {
    /// The sequence's tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The RAM that it holds, in bytes.
    pub fn bytes(&self) -> usize {
        let kv_bytes = bytes_of(&self.kv_caches) + bytes_of(&self.index_keys);
        let latest_bytes = self.latest.as_ref().map_or(0, Snapshot::bytes);
        size_of_val(self.tokens.as_slice()) + kv_bytes + latest_bytes + self.snapshots.bytes()
    }

    pub(crate) fn of(sequence: &Sequence, devices: &mut [Device]) -> Result<Self> {
        let len = sequence.tokens.len();
        // What a failed step has spoilt is not worth saving.
        sequence.pending_snapshot()?;
        let mut saved = Self {
            runner: sequence.lease.runner,
            tokens: sequence.tokens.clone(),
            kv_caches: Vec::new(),
            index_keys: Vec::new(),
            latest: None,
            snapshots: sequence.snapshots.clone(),
        };
        for &deferred in sequence.deferred_snapshots.iter().filter(|&&deferred| sequence.lacks_snapshot(deferred)) {
            saved.snapshots.add(sequence.read_snapshot(deferred, devices)?);
        }
        if len > 0 {
            saved.kv_caches = sequence.memory().read_kv(Caches::Whole, devices, len)?;
            saved.index_keys = read_floats(&sequence.memory().index_keys(len), devices)?;
            if sequence.needs_snapshots() && saved.snapshots.at(len).is_none() {
                saved.latest = Some(sequence.read_snapshot(len, devices)?);
            }
        }
        Ok(saved)
    }

    pub(crate) fn restore(
        &self,
        context: usize,
        allocator: &mut Allocator,
        devices: &mut [Device],
    ) -> Result<Sequence> {
        allocator.check_owns(self.runner)?;
        let len = self.tokens.len();
        if len > context {
            return Err(Error::ContextFull { needed: len, context });
        }
        let mut sequence = allocator.new_sequence(context, devices)?;
        sequence.memory().write_kv(Caches::Whole, devices, len, &self.kv_caches)?;
        write_floats(&sequence.memory().index_keys(len), devices, &self.index_keys)?;
        if let Some(snapshot) = self.latest.as_ref().or(self.snapshots.at(len)) {
            sequence.write_snapshot(snapshot, devices)?;
        }
        sequence.tokens = self.tokens.clone();
        sequence.snapshots = self.snapshots.clone();
        Ok(sequence)
    }
}

impl fmt::Debug for SavedSequence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "SavedSequence({} tokens, {} bytes)", self.tokens.len(), self.bytes())
    }
}
