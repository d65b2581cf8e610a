//! The product of activations and dense weights.

use super::check::{Named, Views};
use crate::{BufferId, Error, MatrixId, Result, View};

/// `output = scale × input · weightsᵀ`, or `output +=` that.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Matmul<'a> {
    /// The activations. Their offset and stride are multiples of 4.
    pub input: View,
    /// Matrices of any types, whose products stand side by side in the output.
    pub weights: &'a [MatrixId],
    /// The result, with a column for each row of each matrix.
    pub output: View,
    /// A factor on the product.
    pub scale: f32,
    /// Whether the product is added to the output. Otherwise it replaces it.
    pub accumulate: bool,
}

impl<'a> Matmul<'a> {
    /// A product that is not scaled, and replaces the output.
    pub fn new(input: View, weights: &'a [MatrixId], output: View) -> Self {
        Self { input, weights, output, scale: 1.0, accumulate: false }
    }

    /// Multiplies the product by a factor.
    #[must_use]
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Adds the product to the output.
    #[must_use]
    pub fn accumulating(self) -> Self {
        Self { accumulate: true, ..self }
    }

    /// Checks the views' widths against the matrices.
    ///
    /// `dims` gives a matrix's rows and then the columns of all its heads together, or `None` if the back end has no
    /// such matrix.
    pub fn check_weights(&self, dims: impl Fn(MatrixId) -> Option<(usize, usize)>) -> Result<()> {
        let input = Named::new("Matmul", "input", self.input);
        let mut all_rows = 0;
        for &id in self.weights {
            let Some((rows, columns)) = dims(id) else {
                return Err(Error::Invalid(format!("Matmul.weights: expected matrices of this back end, got {id:?}")));
            };
            if self.input.width != columns {
                return Err(
                    input.refuse(format_args!("a width of {columns} (the columns of {id:?})"), self.input.width)
                );
            }
            all_rows += rows;
        }
        Named::new("Matmul", "output", self.output).has_width(all_rows, "the rows of all the matrices")
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("Matmul", "output", self.output, buffer_floats)?;
        views.per_token("input", self.input)?.is_aligned()?;
        Ok(self.output)
    }
}
