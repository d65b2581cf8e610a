//! A sequence: some tokens, and what the model's layers remember of them.
//!
//! A KV cache can be cut back to any length. A recurrent state cannot, since each token overwrites it. So a sequence of
//! a recurrent model keeps a few *snapshots* of those states in RAM, and goes back only to one of them, or to its start.

mod allocator;
mod memory;
mod saved;
mod snapshots;

use std::fmt;

pub(crate) use allocator::Allocator;
use allocator::Lease;
pub(crate) use memory::SequenceMemory;
pub use saved::SavedSequence;
use snapshots::{Snapshot, Snapshots};

use crate::device::Device;
use crate::observers::RequestNumber;
use crate::{Error, Result};

/// Some tokens, and what a model remembers of them: its KV caches and recurrent states.
///
/// [`Runner::new_sequence`](crate::Runner::new_sequence) makes one, and it serves only with that runner. Dropping it
/// gives its memory back, which the runner frees at its next call.
pub struct Sequence {
    tokens: Vec<u32>,
    lease: Lease,
    snapshots: Snapshots,
    /// Whether the recurrent states on the devices have seen exactly `tokens`. They have not after a cut or a step that
    /// failed, and must then be set from a snapshot.
    states_are_current: bool,
    /// What a trace calls it, once it is in one. Every cut makes it another request.
    pub(crate) request: Option<RequestNumber>,
}

impl Sequence {
    fn new(lease: Lease) -> Self {
        Self { tokens: Vec::new(), lease, snapshots: Snapshots::default(), states_are_current: true, request: None }
    }

    /// Its tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The most tokens that it can hold.
    pub fn context(&self) -> usize {
        self.memory().context
    }

    /// Whether it can be cut back only to a [snapshot](crate::Runner::snapshot).
    pub fn is_recurrent(&self) -> bool {
        self.memory().is_recurrent()
    }

    /// Forgets all but the first `len` tokens at most, and returns how many are left: a recurrent sequence goes back to
    /// its longest [snapshot](crate::Runner::snapshot) within them, or to its start.
    pub fn truncate(&mut self, len: usize) -> usize {
        self.request = None;
        let mut len = len.min(self.tokens.len());
        let keeps_states = self.states_are_current && len == self.tokens.len();
        if self.is_recurrent() && !keeps_states {
            len = self.snapshots.go_back_within(len);
            self.states_are_current = false;
        }
        self.tokens.truncate(len);
        len
    }

    pub(crate) fn memory(&self) -> &SequenceMemory {
        &self.lease.memory
    }

    pub(crate) fn snapshot(&mut self, devices: &mut [Device]) -> Result<()> {
        let len = self.tokens.len();
        // An empty sequence needs none, since any can go back to its start.
        if len > 0 && self.is_recurrent() && self.states_are_current && self.snapshots.at(len).is_none() {
            self.snapshots.add(self.read_snapshot(devices)?);
        }
        Ok(())
    }

    fn read_snapshot(&self, devices: &mut [Device]) -> Result<Snapshot> {
        Ok(Snapshot { len: self.tokens.len(), states: self.memory().read_recurrent(devices)?.into() })
    }

    /// The snapshot from which the recurrent states must be set before it can go on, if they must. It is an error if
    /// they must and there is none.
    fn pending_snapshot(&self) -> Result<Option<&Snapshot>> {
        // The first token of a sequence takes the states for zero, whatever they hold.
        if self.states_are_current || self.tokens.is_empty() || !self.is_recurrent() {
            return Ok(None);
        }
        self.snapshots.at(self.tokens.len()).map(Some).ok_or(Error::StateLost)
    }

    /// Checks that it can take this many more tokens.
    pub(crate) fn check_room(&self, tokens: usize) -> Result<()> {
        let needed = self.tokens.len() + tokens;
        if needed > self.context() {
            return Err(Error::ContextFull { needed, context: self.context() });
        }
        self.pending_snapshot().map(drop)
    }

    /// Readies its states for a step. Unless [`end_step`](Self::end_step) follows, they are taken to be spoilt.
    pub(crate) fn begin_step(&mut self, devices: &mut [Device]) -> Result<()> {
        if let Some(snapshot) = self.pending_snapshot()? {
            self.memory().write_recurrent(devices, &snapshot.states)?;
        }
        self.states_are_current = false;
        Ok(())
    }

    pub(crate) fn end_step(&mut self, tokens: &[u32]) {
        self.tokens.extend_from_slice(tokens);
        self.states_are_current = true;
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Sequence({} of {} tokens)", self.tokens.len(), self.context())
    }
}
