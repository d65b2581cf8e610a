//! Fitting the scratch that a layer's blocks ask for into a few buffers.
//!
//! A block asks for a new piece of scratch for each of its intermediate results. Pieces that are never in use at the
//! same time share a buffer, and all layers share the same buffers, so a model needs about three.

use std::ops::RangeInclusive;

/// Where a piece of scratch lies: at the start of one of a device's scratch buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scratch {
    pub(crate) buffer: usize,
    /// The floats that it has for each token.
    pub(crate) width: usize,
}

impl Scratch {
    /// The floats from one token's row to the next. Products read their input four floats at a time.
    pub(crate) fn stride(self) -> usize {
        self.width.next_multiple_of(4)
    }
}

/// A piece of scratch that has no buffer yet.
#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) width: usize,
    /// The first and the last instruction that use it, once one has.
    pub(super) lifetime: Option<RangeInclusive<usize>>,
}

impl Request {
    pub(super) fn new(width: usize) -> Self {
        Self { width, lifetime: None }
    }

    /// Instructions are noted in the order in which they run.
    pub(super) fn note_use(&mut self, instruction: usize) {
        let first = self.lifetime.as_ref().map_or(instruction, |lifetime| *lifetime.start());
        self.lifetime = Some(first..=instruction);
    }

    fn overlaps(&self, other: &Self) -> bool {
        match (&self.lifetime, &other.lifetime) {
            (Some(own), Some(theirs)) => own.start() <= theirs.end() && theirs.start() <= own.end(),
            _ => false,
        }
    }
}

/// Gives each request the first buffer that is free throughout its lifetime.
///
/// An instruction's inputs and output overlap in that instruction, so they get different buffers, as back ends require.
pub(super) fn share_buffers(requests: &[Request]) -> Vec<Scratch> {
    let mut placed: Vec<Scratch> = Vec::new();
    for request in requests {
        let rivals = requests.iter().zip(&placed).filter(|(earlier, _)| earlier.overlaps(request));
        let taken: Vec<usize> = rivals.map(|(_, scratch)| scratch.buffer).collect();
        let mut buffer = 0;
        while taken.contains(&buffer) {
            buffer += 1;
        }
        placed.push(Scratch { buffer, width: request.width });
    }
    placed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buffers(lifetimes: &[RangeInclusive<usize>]) -> Vec<usize> {
        let request = |lifetime: &RangeInclusive<usize>| Request { width: 8, lifetime: Some(lifetime.clone()) };
        let requests: Vec<Request> = lifetimes.iter().map(request).collect();
        share_buffers(&requests).iter().map(|scratch| scratch.buffer).collect()
    }

    #[test]
    fn a_chain_of_results_takes_turns_in_two_buffers() {
        assert_eq!(buffers(&[0..=1, 1..=2, 2..=3, 3..=4]), [0, 1, 0, 1]);
    }

    #[test]
    fn a_layer_gets_as_many_buffers_as_it_has_results_in_use_at_once() {
        // Six results meet in instruction 6, and the seventh comes after all but the first.
        assert_eq!(buffers(&[0..=9, 1..=6, 2..=6, 3..=6, 4..=6, 6..=6, 7..=9]), [0, 1, 2, 3, 4, 5, 1]);
    }

    #[test]
    fn a_piece_that_is_asked_for_early_and_used_late_keeps_clear_of_those_between() {
        assert_eq!(buffers(&[3..=4, 0..=1, 1..=3]), [0, 0, 1]);
    }
}
