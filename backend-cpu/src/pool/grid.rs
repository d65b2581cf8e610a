//! Rectangles of memory, and the one way in which threads share an output: each task gets a cell of its own.

use std::marker::PhantomData;
use std::ops::Range;

use hotseat_backend_api::{Result, View};

use super::{Pool, Scratch};

/// Rows that are read.
#[derive(Clone, Copy)]
pub(crate) struct Grid<'a, T> {
    data: &'a [T],
    pub(crate) rows: usize,
    pub(crate) width: usize,
    stride: usize,
}

impl<'a, T> Grid<'a, T> {
    pub(crate) fn dense(data: &'a [T], rows: usize, width: usize) -> Self {
        Self { data, rows, width, stride: width }
    }

    pub(crate) fn of(buffer: &'a [T], view: View) -> Self {
        Self { data: &buffer[view.offset..], rows: view.rows, width: view.width, stride: view.stride }
    }

    pub(crate) fn row(&self, row: usize) -> &'a [T] {
        &self.data[row * self.stride..][..self.width]
    }
}

/// Rows that are written. The gaps between them may belong to another thread, so this is no slice.
pub(crate) struct GridMut<'a, T> {
    start: *mut T,
    rows: usize,
    width: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a shared `GridMut` gives access to its elements only through `Pool::for_each_cell`, in disjoint cells.
unsafe impl<T: Send> Sync for GridMut<'_, T> {}

impl<'a, T> GridMut<'a, T> {
    fn new(data: &'a mut [T], rows: usize, width: usize, stride: usize) -> Self {
        assert!(
            width <= stride && (rows == 0 || (rows - 1).saturating_mul(stride).saturating_add(width) <= data.len())
        );
        Self { start: data.as_mut_ptr(), rows, width, stride, borrow: PhantomData }
    }

    pub(crate) fn dense(data: &'a mut [T], rows: usize, width: usize) -> Self {
        Self::new(data, rows, width, width)
    }

    pub(crate) fn of(buffer: &'a mut [T], view: View) -> Self {
        Self::new(&mut buffer[view.offset..], view.rows, view.width, view.stride)
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row lies in the rectangle that this grid borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.width) }
    }
}

/// How rows are cut.
#[derive(Clone, Copy)]
pub(crate) enum Bands<'a> {
    /// This many rows each.
    Every(usize),
    /// Band `i` is `edges[i]..edges[i + 1]`.
    Between(&'a [usize]),
}

/// One task's part of an output.
pub(crate) struct Cell<'a, T> {
    pub(crate) band: usize,
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
    grid: GridMut<'a, T>,
}

impl<T> Cell<'_, T> {
    /// The cell's columns of a row, numbered as in the whole output.
    pub(crate) fn row(&mut self, row: usize) -> &mut [T] {
        self.grid.row(row - self.rows.start)
    }
}

impl Pool {
    /// Cuts `output` into bands of rows and strips of `columns`, and runs one task for each cell, band by band.
    pub(crate) fn for_each_cell<T: Send>(
        &mut self,
        output: GridMut<T>,
        bands: Bands,
        columns: usize,
        work: impl Fn(Cell<T>, &mut Scratch) + Sync,
    ) -> Result<()> {
        let band_count = match bands {
            Bands::Every(rows) => output.rows.div_ceil(rows),
            Bands::Between(edges) => {
                assert!(edges.is_sorted() && edges.last().is_some_and(|&last| last <= output.rows));
                edges.len() - 1
            }
        };
        let (output, strips) = (&output, output.width.div_ceil(columns));
        self.run(band_count * strips, &|task, scratch| {
            let (band, strip) = (task / strips, task % strips);
            let rows = match bands {
                Bands::Every(rows) => band * rows..output.rows.min((band + 1) * rows),
                Bands::Between(edges) => edges[band]..edges[band + 1],
            };
            let columns = strip * columns..output.width.min((strip + 1) * columns);
            // Bands and strips do not overlap and each task runs once, so no other grid reaches this cell.
            let start = output.start.wrapping_add(rows.start * output.stride + columns.start);
            let grid =
                GridMut { start, rows: rows.len(), width: columns.len(), stride: output.stride, borrow: PhantomData };
            work(Cell { band, rows, columns, grid }, scratch);
        })
    }
}
