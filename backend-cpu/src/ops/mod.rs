//! The operations: how each is cut into tasks. They are safe code over the pool and the kernels.

pub(crate) mod attention;
pub(crate) mod bandwidth;
pub(crate) mod channel_decay;
mod cuts;
pub(crate) mod experts;
pub(crate) mod hadamard;
pub(crate) mod handover;
pub(crate) mod indexer;
mod kv;
pub(crate) mod matmul;
pub(crate) mod recurrent;
pub(crate) mod rowwise;
pub(crate) mod streams;
mod strip;

use hotseat_backend_api::Result;

use crate::kernels::Kernels;
use crate::pool::{Bands, Cells, GridMut, Pool};

/// Rows in a task of light work.
const LIGHT_BAND: usize = 16;

/// What every operation runs on.
pub(crate) struct Executor {
    pub(crate) pool: Pool,
    pub(crate) kernels: &'static dyn Kernels,
}

impl Executor {
    /// For light work on each row: a decode step's few rows are one task, which wakes nobody.
    pub(crate) fn for_each_row<T: Send>(
        &mut self,
        output: GridMut<T>,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) -> Result<()> {
        let width = output.width();
        self.pool.for_each_cell(output, Bands::Every(LIGHT_BAND), width, |mut cell, _| {
            cell.rows.clone().for_each(|row| work(row, cell.row(row)));
        })
    }

    /// The same for two outputs that have the same number of rows.
    pub(crate) fn for_each_row_of_both(
        &mut self,
        first: GridMut<f32>,
        second: GridMut<f32>,
        work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) -> Result<()> {
        let bands = Bands::Every(LIGHT_BAND);
        let first = Cells { columns: first.width(), output: first, bands };
        let second = Cells { columns: second.width(), output: second, bands };
        self.pool.for_each_cell_of_both(first, second, |mut first, mut second, _| {
            for row in first.rows.clone() {
                work(row, first.row(row), second.row(row));
            }
        })
    }
}
