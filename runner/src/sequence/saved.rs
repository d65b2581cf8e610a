//! A sequence in RAM, which takes no memory on a GPU.

use std::fmt;

use super::allocator::RunnerId;
use super::memory::{Caches, read_floats, write_floats};
use super::snapshots::{Snapshot, Snapshots, bytes_of};
use super::{Allocator, HiddenStates, Sequence};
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
    /// Lengths whose windows are all in the last snapshot, so that they need none of their own yet.
    deferred_snapshots: Vec<usize>,
    /// The shortest length from which a restored sequence can go on without a snapshot.
    earliest_cut: usize,
    hidden_states: HiddenStates,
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
        let snapshot_bytes = latest_bytes + self.snapshots.bytes();
        size_of_val(self.tokens.as_slice()) + kv_bytes + snapshot_bytes + self.hidden_states.bytes()
    }

    /// How many tokens a restored sequence would have left, if it were [cut](Sequence::truncate) to `len`.
    pub(crate) fn resumable(&self, len: usize) -> usize {
        let len = len.min(self.tokens.len());
        if len >= self.earliest_cut { len } else { self.snapshots.longest_within(len) }
    }

    /// Gives up the least important snapshots beyond so many, and tells whether there were any.
    pub(crate) fn thin_snapshots_to(&mut self, most: usize) -> bool {
        self.snapshots.thin_to(most)
    }

    /// A copy of the first `len` tokens, which must be all of them or a length that the sequence can be cut back to.
    pub(crate) fn of(sequence: &Sequence, len: usize, devices: &mut [Device]) -> Result<Self> {
        // What a failed step has spoilt is not worth saving.
        if sequence.resumable(len) < len {
            return Err(Error::StateLost);
        }
        let mut saved = Self {
            runner: sequence.lease.runner,
            tokens: sequence.tokens[..len].to_vec(),
            kv_caches: Vec::new(),
            index_keys: Vec::new(),
            latest: None,
            snapshots: sequence.snapshots.clone(),
            deferred_snapshots: Vec::new(),
            earliest_cut: 0,
            hidden_states: sequence.hidden_states.clone(),
        };
        saved.snapshots.drop_beyond(len);
        saved.hidden_states.truncate(len);
        if len == 0 {
            return Ok(saved);
        }
        saved.kv_caches = sequence.memory().read_kv(Caches::Whole, devices, len)?;
        saved.index_keys = read_floats(&sequence.memory().index_keys(len), devices)?;
        if sequence.needs_snapshots() {
            saved.add_last_snapshots(sequence, devices)?;
        }
        Ok(saved)
    }

    /// Adds the snapshot after all its tokens, and the deferred ones which that does not make good.
    fn add_last_snapshots(&mut self, sequence: &Sequence, devices: &mut [Device]) -> Result<()> {
        let len = self.tokens.len();
        let last = match self.snapshots.at(len) {
            Some(snapshot) => snapshot.clone(),
            None => sequence.read_snapshot(len, devices)?,
        };
        self.earliest_cut = if sequence.is_recurrent() { len } else { last.earliest_cut.get() };
        for &deferred in sequence.deferred_snapshots.iter().filter(|&&deferred| deferred <= len) {
            if deferred >= self.earliest_cut {
                self.deferred_snapshots.push(deferred);
            } else if sequence.lacks_snapshot(deferred) {
                self.snapshots.add(sequence.read_snapshot(deferred, devices)?);
            }
        }
        if self.snapshots.at(len).is_none() {
            self.latest = Some(last);
        }
        Ok(())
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
        sequence.hidden_states = self.hidden_states.clone();
        if let Some(snapshot) = self.latest.as_ref().or(self.snapshots.at(len)) {
            sequence.write_snapshot(snapshot, devices)?;
        }
        sequence.tokens = self.tokens.clone();
        sequence.snapshots = self.snapshots.clone();
        sequence.deferred_snapshots = self.deferred_snapshots.clone();
        Ok(sequence)
    }
}

impl fmt::Debug for SavedSequence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "SavedSequence({} tokens, {} bytes)", self.tokens.len(), self.bytes())
    }
}
