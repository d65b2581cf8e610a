//! Handles to what a back end holds. Each is a number that means something only to the back end that gave it.

use std::ops::Range;

use crate::Result;
use crate::error::require;

/// A buffer of `f32` activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// A weight matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixId(pub usize);

/// What a layer remembers of earlier tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateId(pub usize);

/// Equal slots that each hold one expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PoolId(pub usize);

/// A rectangle in a buffer, one row for each token. All figures count floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct View {
    /// The buffer.
    pub buffer: BufferId,
    /// Where the first row starts.
    pub offset: usize,
    /// The number of rows.
    pub rows: usize,
    /// The length of a row.
    pub width: usize,
    /// The distance from one row to the next.
    pub stride: usize,
}

impl View {
    /// Rows without gaps, from the start of a buffer.
    pub fn new(buffer: BufferId, rows: usize, width: usize) -> Self {
        Self { buffer, offset: 0, rows, width, stride: width }
    }

    /// Some of its rows.
    #[must_use]
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        debug_assert!(rows.end <= self.rows);
        Self { offset: self.offset + rows.start * self.stride, rows: rows.len(), ..self }
    }

    /// Some of its columns.
    #[must_use]
    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        debug_assert!(columns.end <= self.width);
        Self { offset: self.offset + columns.start, width: columns.len(), ..self }
    }

    /// Where a row lies in the buffer.
    pub fn row(self, row: usize) -> Range<usize> {
        let start = self.offset + row * self.stride;
        start..start + self.width
    }

    /// The stretches of the buffer that it covers: one, unless its rows have gaps.
    pub fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let (count, len) = if self.width == self.stride { (1, self.floats()) } else { (self.rows, self.width) };
        (0..count).map(move |run| self.row(run).start).map(move |start| start..start + len)
    }

    /// The number of floats in it.
    pub fn floats(self) -> usize {
        self.rows * self.width
    }

    /// Checks that it lies in its buffer, and holds exactly the floats that are to be moved.
    pub fn check_transfer(self, buffer_floats: usize, moved: usize) -> Result<()> {
        require(buffer_floats > 0, || format!("{:?} is empty, freed or another back end's", self.buffer))?;
        require(self.fits(buffer_floats) && moved == self.floats(), || {
            format!("cannot move {moved} floats through {self:?} of a buffer of {buffer_floats}")
        })
    }

    /// Whether it has rows that do not overlap, all within a buffer of this many floats.
    pub(crate) fn fits(self, buffer_floats: usize) -> bool {
        let end =
            || self.rows.checked_sub(1)?.checked_mul(self.stride)?.checked_add(self.offset)?.checked_add(self.width);
        (1..=self.stride).contains(&self.width) && end().is_some_and(|end| end <= buffer_floats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_cannot_wrap_around_into_its_buffer() {
        let view = View::new(BufferId(0), 2, 8);
        assert!(view.fits(16) && !view.fits(15));
        assert!(!View { stride: usize::MAX - 7, ..view }.fits(16) && !View { offset: usize::MAX, ..view }.fits(16));
    }
}
