//! Rectangles of memory, and the one way in which threads share an output: each task gets a cell of its own.

use std::marker::PhantomData;
use std::ops::Range;

use hotseat_backend_api::{Result, View};

use super::split::{Piece, Split};
use super::{Cut, Pool, Scratch};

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

// SAFETY: a shared `GridMut` gives access to its elements only through the pool, in disjoint cells.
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

impl Bands<'_> {
    /// How many there are in an output of so many rows.
    fn count(self, output_rows: usize) -> usize {
        match self {
            Self::Every(rows) => output_rows.div_ceil(rows),
            Self::Between(edges) => {
                assert!(edges.is_sorted() && edges.last().is_some_and(|&last| last <= output_rows));
                edges.len() - 1
            }
        }
    }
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

impl<T> GridMut<'_, T> {
    /// Some columns of one band. Columns beyond the grid's width are left out.
    ///
    /// # Safety
    /// The band is one of [`Bands::count`], and no other cell that is in use overlaps this one.
    unsafe fn cell(&self, bands: Bands, band: usize, columns: Range<usize>) -> Cell<'_, T> {
        let rows = match bands {
            Bands::Every(rows) => band * rows..self.rows.min((band + 1) * rows),
            Bands::Between(edges) => edges[band]..edges[band + 1],
        };
        let columns = self.width.min(columns.start)..self.width.min(columns.end);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        let grid = GridMut { start, rows: rows.len(), width: columns.len(), stride: self.stride, borrow: PhantomData };
        Cell { band, rows, columns, grid }
    }
}

/// An output, cut into bands of rows and strips of `columns`. Its cells are numbered band by band.
pub(crate) struct Cells<'a, T> {
    pub(crate) output: GridMut<'a, T>,
    pub(crate) bands: Bands<'a>,
    pub(crate) columns: usize,
}

impl<T> Cells<'_, T> {
    fn strips(&self) -> usize {
        self.output.width.div_ceil(self.columns)
    }

    fn count(&self) -> usize {
        self.bands.count(self.output.rows) * self.strips()
    }

    /// # Safety
    /// The number is below [`count`](Self::count), and no other cell that is in use has it.
    unsafe fn get(&self, number: usize) -> Cell<'_, T> {
        let strip = number % self.strips();
        // SAFETY: bands and strips do not overlap.
        unsafe {
            self.output.cell(self.bands, number / self.strips(), strip * self.columns..(strip + 1) * self.columns)
        }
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
        let cells = Cells { output, bands, columns };
        self.run(cells.count(), &|task, scratch| {
            // SAFETY: there is a cell for each task, and each task runs once.
            let cell = unsafe { cells.get(task) };
            work(cell, scratch);
        })
    }

    /// Runs one task for each cell of the `first` output, with the cell of the `second` that has the same number.
    pub(crate) fn for_each_cell_of_both<T: Send>(
        &mut self,
        first: Cells<T>,
        second: Cells<T>,
        work: impl Fn(Cell<T>, Cell<T>, &mut Scratch) + Sync,
    ) -> Result<()> {
        assert_eq!(first.count(), second.count());
        self.run(first.count(), &|task, scratch| {
            // SAFETY: both have a cell for each task, and each task runs once.
            let [first, second] = unsafe { [first.get(task), second.get(task)] };
            work(first, second, scratch);
        })
    }

    /// Calls `work` for each strip of a product's weights in each band, with the cell that takes the results. A unit
    /// of the weights' rows fills `unit_columns` of the output.
    pub(crate) fn for_each_strip<T: Send>(
        &mut self,
        output: GridMut<T>,
        bands: Bands,
        cut: Cut,
        unit_columns: usize,
        work: impl Fn(Range<usize>, Cell<T>, &mut Scratch) + Sync,
    ) -> Result<()> {
        assert_eq!(cut.bands, bands.count(output.rows));
        let output = &output;
        let split = Split::new(cut, &self.shared.seats);
        self.leader.run(&self.shared, split.tasks(), &|task, scratch| {
            for Piece { band, units } in split.pieces(task) {
                // SAFETY: each unit of each band is in one piece of one task, and each task runs once.
                let cell = unsafe { output.cell(bands, band, units.start * unit_columns..units.end * unit_columns) };
                work(units.start * cut.unit..cut.rows.min(units.end * cut.unit), cell, scratch);
            }
        })
    }
}
