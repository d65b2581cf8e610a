//! What the checks of all operations share. They run for every operation of every token, so one that passes must not
//! allocate: a message is built only on failure.

use std::fmt::Display;

use crate::{BufferId, Error, Result, View};

/// A view, and the name of the operation's field that holds it.
#[derive(Clone, Copy)]
pub(super) struct Named {
    /// The operation's type, such as `Matmul`.
    op: &'static str,
    field: &'static str,
    view: View,
}

impl Named {
    pub(super) fn new(op: &'static str, field: &'static str, view: View) -> Self {
        Self { op, field, view }
    }

    pub(super) fn width(&self) -> usize {
        self.view.width
    }

    /// The error for a view that is not as expected.
    #[cold]
    pub(super) fn refuse(&self, expected: impl Display, got: impl Display) -> Error {
        Error::Invalid(format!("{}.{}: expected {expected}, got {got}", self.op, self.field))
    }

    /// Requires a width. `meaning` says where that figure comes from.
    pub(super) fn has_width(&self, width: usize, meaning: &str) -> Result<()> {
        if self.view.width != width {
            return Err(self.refuse(format_args!("a width of {width} ({meaning})"), self.view.width));
        }
        Ok(())
    }

    /// Requires a width that is a multiple of `factor`. `meaning` says where that figure comes from.
    pub(super) fn has_width_in_multiples_of(&self, factor: usize, meaning: &str) -> Result<()> {
        if !self.view.width.is_multiple_of(factor) {
            return Err(
                self.refuse(format_args!("a width that is a multiple of {factor} ({meaning})"), self.view.width)
            );
        }
        Ok(())
    }

    /// Requires every row to start at a multiple of 4 floats, so that a kernel can load four at a time.
    pub(super) fn is_aligned(&self) -> Result<()> {
        let View { offset, stride, .. } = self.view;
        if !offset.is_multiple_of(4) || !stride.is_multiple_of(4) {
            let expected = "an offset and a stride that are multiples of 4";
            return Err(self.refuse(expected, format_args!("{offset} and {stride}")));
        }
        Ok(())
    }

    /// Requires a buffer other than that of a view which the operation writes.
    pub(super) fn is_apart_from(&self, written: &Named) -> Result<()> {
        if self.view.buffer == written.view.buffer {
            let expected = format_args!("a buffer other than that of `{}`, which is written", written.field);
            return Err(self.refuse(expected, format_args!("{:?} for both", self.view.buffer)));
        }
        Ok(())
    }

    pub(super) fn has_rows(&self, rows: usize, meaning: &str) -> Result<()> {
        if self.view.rows != rows {
            return Err(self.refuse(format_args!("a row count of {rows} ({meaning})"), self.view.rows));
        }
        Ok(())
    }

    fn lies_within(&self, buffer_floats: usize) -> Result<()> {
        if self.view.fits(buffer_floats) {
            return Ok(());
        }
        let got = format_args!("{:?}", self.view);
        if buffer_floats == 0 {
            return Err(self.refuse("a buffer that is not empty, freed or another back end's", got));
        }
        let expected = format_args!("rows that are not empty, do not overlap and end within {buffer_floats} floats");
        Err(self.refuse(expected, got))
    }
}

/// Checks where an operation's views lie: each within its buffer, with the right rows, and apart from the output.
pub(super) struct Views<F> {
    pub(super) output: Named,
    buffer_floats: F,
}

impl<F: Fn(BufferId) -> usize> Views<F> {
    /// Starts with the view that the operation writes, whose rows are the tokens.
    pub(super) fn writing(op: &'static str, field: &'static str, output: View, buffer_floats: F) -> Result<Self> {
        let views = Self { output: Named::new(op, field, output), buffer_floats };
        views.output.lies_within((views.buffer_floats)(output.buffer))?;
        Ok(views)
    }

    /// Checks an input that has a row for each token.
    pub(super) fn per_token(&self, field: &'static str, view: View) -> Result<Named> {
        let input = self.input(field, view)?;
        input.has_rows(self.output.view.rows, "one for each token")?;
        Ok(input)
    }

    /// Checks a view whose one row serves all tokens, such as a weight or a recurrent state.
    pub(super) fn one_row(&self, field: &'static str, view: View) -> Result<Named> {
        let input = self.input(field, view)?;
        input.has_rows(1, "the same for all tokens")?;
        Ok(input)
    }

    /// Checks an input that may have any number of rows.
    pub(super) fn input(&self, field: &'static str, view: View) -> Result<Named> {
        let input = Named::new(self.output.op, field, view);
        input.lies_within((self.buffer_floats)(view.buffer))?;
        input.is_apart_from(&self.output)?;
        Ok(input)
    }
}

/// Requires those of the views that are present to be apart from one that the operation writes.
pub(super) fn all_apart(views: &[Option<Named>], written: &Named) -> Result<()> {
    for view in views.iter().flatten() {
        view.is_apart_from(written)?;
    }
    Ok(())
}

/// Requires something of a figure that is not a view's. `what` names it, as in `KvCache.heads`.
pub(super) fn expect(holds: bool, what: &str, expected: impl Display, got: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(format!("{what}: expected {expected}, got {got}"))) }
}
