//! A sequence: some tokens, and what the model's layers remember of them.
//!
//! A whole KV cache can be cut back to any length. A recurrent state cannot, since each token overwrites it, and a *ring*,
//! which keeps only a sliding window's latest positions, can for just a little way. So such a sequence keeps a few
//! *snapshots* of its states and windows in RAM, and goes further back only to one of them, or to its start.
//!
//! A draft needs no snapshot. Its step is a *trial*: it runs on a copy of each recurrent state, and keeps every token's
//! inputs to that state. The tokens that stay are *folded* into the state afterwards, from those inputs.

mod allocator;
mod hidden;
mod memory;
mod overflow;
mod rings;
mod saved;
mod snapshots;

use std::fmt;
use std::ops::Range;

pub(crate) use allocator::Allocator;
use allocator::Lease;
pub(crate) use hidden::HiddenStates;
pub(crate) use memory::SequenceMemory;
use memory::{Caches, read_floats, write_floats};
use rings::EarliestCut;
pub use saved::SavedSequence;
pub(crate) use snapshots::Spread;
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
    /// Lengths that get a snapshot only once a step is about to overwrite their windows, which a short reply never
    /// does. The shortest comes first.
    deferred_snapshots: Vec<usize>,
    /// Whether the recurrent states on the devices have seen exactly `tokens`, apart from the unfolded ones. They have not
    /// after a cut or a step that failed, and must then be set from a snapshot.
    states_are_current: bool,
    /// How many of the last tokens come from a trial, and are not yet in the recurrent states.
    unfolded: usize,
    /// The drafts that the last trial accepted and that are not yet among `tokens`, the next last. The devices hold all
    /// that they need, until anything else happens to the sequence.
    accepted: Vec<u32>,
    pub(crate) hidden_states: HiddenStates,
    /// If the sequence is shorter than this, its rings must be set from a snapshot.
    earliest_cut: EarliestCut,
    /// What a trace calls it, once it is in one. Every cut makes it another request.
    pub(crate) request: Option<RequestNumber>,
}

/// Parts of a [`Sequence`], borrowed together.
pub(crate) struct HeadView<'a> {
    pub(crate) tokens: &'a [u32],
    pub(crate) memory: &'a SequenceMemory,
    pub(crate) hidden_states: &'a mut HiddenStates,
}

impl Sequence {
    fn new(lease: Lease) -> Self {
        Self {
            tokens: Vec::new(),
            lease,
            snapshots: Snapshots::default(),
            deferred_snapshots: Vec::new(),
            states_are_current: true,
            unfolded: 0,
            accepted: Vec::new(),
            hidden_states: HiddenStates::default(),
            earliest_cut: EarliestCut::default(),
            request: None,
        }
    }

    /// Its tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The most tokens that it can hold.
    pub fn context(&self) -> usize {
        self.memory().context
    }

    /// Whether it has recurrent states, and so can be cut back only to a [snapshot](crate::Runner::snapshot).
    pub fn is_recurrent(&self) -> bool {
        self.memory().is_recurrent()
    }

    /// Forgets all but the first `len` tokens at most, and returns how many are left.
    ///
    /// A recurrent sequence goes back to its longest [snapshot](crate::Runner::snapshot) within them, or to its start.
    /// Without [`swa_full`](crate::Options::swa_full), so does one whose sliding window before `len` is overwritten.
    pub fn truncate(&mut self, len: usize) -> usize {
        self.request = None;
        let mut len = len.min(self.tokens.len());
        if self.can_go_on_from(len) {
            self.snapshots.drop_beyond(len);
        } else {
            len = self.snapshots.go_back_within(len);
            self.states_are_current = false;
            self.unfolded = 0;
        }
        self.accepted.clear();
        self.hidden_states.truncate(len);
        self.deferred_snapshots.retain(|&deferred| deferred <= len);
        self.tokens.truncate(len);
        len
    }

    /// How many tokens [`truncate`](Self::truncate) would leave.
    pub(crate) fn resumable(&self, len: usize) -> usize {
        let len = len.min(self.tokens.len());
        if self.can_go_on_from(len) { len } else { self.snapshots.longest_within(len) }
    }

    pub(crate) fn memory(&self) -> &SequenceMemory {
        &self.lease.memory
    }

    /// All that its prediction head works on.
    pub(crate) fn for_head(&mut self) -> HeadView<'_> {
        HeadView { tokens: &self.tokens, memory: &self.lease.memory, hidden_states: &mut self.hidden_states }
    }

    pub(crate) fn has_unfolded_tokens(&self) -> bool {
        self.unfolded > 0
    }

    pub(crate) fn has_rings(&self) -> bool {
        self.memory().rings().next().is_some()
    }

    /// The length of its longest snapshot, taken or deferred.
    pub(crate) fn longest_snapshot(&self) -> Option<usize> {
        self.snapshots.longest().max(self.deferred_snapshots.last().copied())
    }

    /// Notes that another conversation shares its longest snapshot, so that later ones do not push it out.
    pub(crate) fn mark_fork(&mut self) {
        self.snapshots.mark_fork();
    }

    /// Lets a sequence that has rings and no recurrent states come back to a length that it has only just passed.
    pub(crate) fn defer_snapshot(&mut self, len: usize) {
        // Of earlier ones only the first stays, so that short turns cost one snapshot each time round the ring.
        self.deferred_snapshots.truncate(1);
        self.deferred_snapshots.retain(|&earlier| earlier < len);
        self.deferred_snapshots.push(len);
    }

    /// Keeps snapshots by this rule from now on. Deferred ones that it does not pin are given up.
    pub(crate) fn spread_snapshots(&mut self, spread: Spread) {
        self.deferred_snapshots.retain(|len| spread.pins.contains(len));
        self.snapshots.spread = Some(spread);
    }

    /// As [`defer_snapshot`](Self::defer_snapshot), but it leaves the other deferred ones as they are.
    pub(crate) fn defer_another_snapshot(&mut self, len: usize) {
        if let Err(place) = self.deferred_snapshots.binary_search(&len) {
            self.deferred_snapshots.insert(place, len);
        }
    }

    /// The RAM that its snapshots hold.
    pub(crate) fn snapshot_bytes(&self) -> usize {
        self.snapshots.bytes()
    }

    /// Whether later tokens overwrite anything that a cut would need again.
    pub(crate) fn needs_snapshots(&self) -> bool {
        self.is_recurrent() || self.has_rings()
    }

    /// Whether the devices hold all that the token after the first `len` needs.
    fn can_go_on_from(&self, len: usize) -> bool {
        let has_states = !self.is_recurrent() || (self.states_are_current && len == self.tokens.len());
        has_states && len >= self.earliest_cut.get()
    }

    /// Takes a snapshot of the first `len` tokens, if the devices hold what that needs.
    pub(crate) fn snapshot(&mut self, len: usize, devices: &mut [Device]) -> Result<()> {
        if self.lacks_snapshot(len) {
            self.snapshots.add(self.read_snapshot(len, devices)?);
        }
        Ok(())
    }

    /// Whether a snapshot of the first `len` tokens would be of use, and can be taken.
    fn lacks_snapshot(&self, len: usize) -> bool {
        // An empty sequence needs none, since any can go back to its start.
        len > 0 && self.needs_snapshots() && self.can_go_on_from(len) && self.snapshots.at(len).is_none()
    }

    fn read_snapshot(&self, len: usize, devices: &mut [Device]) -> Result<Snapshot> {
        debug_assert_eq!(self.unfolded, 0, "the runner folds before it takes a snapshot");
        let memory = self.memory();
        let mut hidden_states = self.hidden_states.clone();
        hidden_states.truncate(len);
        Ok(Snapshot {
            hidden_states: hidden_states.into(),
            len,
            states: read_floats(&memory.recurrent_states(), devices)?.into(),
            windows: memory.read_kv(Caches::Rings, devices, len)?.into(),
            earliest_cut: self.earliest_cut.of_copy(memory.rings(), len),
        })
    }

    fn write_snapshot(&mut self, snapshot: &Snapshot, devices: &mut [Device]) -> Result<()> {
        let memory = &self.lease.memory;
        // If a write fails, the rings hold a part of each.
        self.earliest_cut = EarliestCut::at(usize::MAX);
        write_floats(&memory.recurrent_states(), devices, &snapshot.states)?;
        memory.write_kv(Caches::Rings, devices, snapshot.len, &snapshot.windows)?;
        self.earliest_cut = snapshot.earliest_cut;
        self.hidden_states = HiddenStates::clone(&snapshot.hidden_states);
        Ok(())
    }

    /// The snapshot from which its states and rings must be set before it can go on, if they must. It is an error if
    /// they must and there is none.
    fn pending_snapshot(&self) -> Result<Option<&Snapshot>> {
        // The first token of a sequence takes the states for zero, whatever they hold, and has no window before it.
        if self.tokens.is_empty() || self.can_go_on_from(self.tokens.len()) {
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

    /// Sets its states and rings from the snapshot that a cut went back to, if one did.
    pub(crate) fn resume(&mut self, devices: &mut [Device]) -> Result<()> {
        if let Some(snapshot) = self.pending_snapshot()?.cloned() {
            self.write_snapshot(&snapshot, devices)?;
        } else if self.tokens.is_empty() {
            self.earliest_cut = EarliestCut::default();
        }
        self.states_are_current = true;
        Ok(())
    }

    /// Readies it for a step of at most this many tokens. Unless [`end_step`](Self::end_step) follows, its states are
    /// taken to be spoilt, and all those tokens to have been written to its rings.
    pub(crate) fn begin_step(&mut self, tokens: usize, devices: &mut [Device]) -> Result<()> {
        self.accepted.clear();
        self.resume(devices)?;
        let mut earliest_cut = self.earliest_cut;
        earliest_cut.begin_step(self.memory().rings(), self.tokens.len() + tokens);
        while let Some(&len) = self.deferred_snapshots.first().filter(|&&len| len < earliest_cut.get()) {
            self.snapshot(len, devices)?;
            self.deferred_snapshots.remove(0);
        }
        self.states_are_current = false;
        self.earliest_cut = earliest_cut;
        Ok(())
    }

    pub(crate) fn end_step(&mut self, tokens: &[u32]) {
        self.tokens.extend_from_slice(tokens);
        self.states_are_current = true;
        self.earliest_cut.end_step(self.lease.memory.rings(), self.tokens.len());
    }

    /// Ends a trial of `written` tokens, of which the first are `kept`. Only the very first is appended now: a reply may
    /// end at any of the others, and the sequence must then be as it would be without drafts.
    pub(crate) fn end_trial(&mut self, written: usize, kept: &[u32]) {
        self.states_are_current = true;
        self.earliest_cut.end_step(self.lease.memory.rings(), self.tokens.len() + written);
        self.accepted = kept.iter().rev().copied().collect();
        self.append_accepted();
    }

    /// The next token that the last trial kept, if nothing has happened since.
    pub(crate) fn next_accepted(&self) -> Option<u32> {
        self.accepted.last().copied()
    }

    /// Appends that token, and tells whether there was one.
    pub(crate) fn append_accepted(&mut self) -> bool {
        let Some(token) = self.accepted.pop() else { return false };
        self.tokens.push(token);
        self.unfolded += usize::from(self.is_recurrent());
        true
    }

    /// Has `fold` bring the recurrent states up to date, if they lack the tokens at some positions. Those have the first
    /// rows of the kept inputs.
    pub(crate) fn fold_with(&mut self, fold: impl FnOnce(Range<usize>, &SequenceMemory) -> Result<()>) -> Result<()> {
        let unfolded = std::mem::take(&mut self.unfolded);
        if unfolded == 0 {
            return Ok(());
        }
        self.accepted.clear();
        self.states_are_current = false;
        fold(self.tokens.len() - unfolded..self.tokens.len(), self.memory())?;
        self.states_are_current = true;
        Ok(())
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Sequence({} of {} tokens)", self.tokens.len(), self.context())
    }
}
