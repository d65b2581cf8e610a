//! Routed experts, in the passes that [`hotseat_backend_api::passes`] plans and in its words. The kernels' sources call
//! a visit a *use*.
//!
//! There are three ways to run them:
//!
//! - A few visits each read their expert for themselves. If the host has read the routing, only its [`hits`] are
//!   launched.
//! - More visits are grouped by expert. If the host has read the routing, it has them [`listed`].
//! - Otherwise they are [`sorted`] on the device, and no launch depends on the routing.

mod hits;
mod listed;
mod sorted;

use std::ops;

use candle_core::{Result, Tensor};
use hotseat_backend_api::op::Experts;
use hotseat_backend_api::passes::{Cut, Limits, MOST_VISITS, Pass, Plan};

pub(super) use self::hits::{Hits, VISIT_BITS};
use super::Argument::{self, Float, Null, Size};
use super::product::{Batches, BlockShape, Factors, Input, Output, Product, RoundedRows, Routing};
use super::{Cores, Kernel, Launcher, THREADS, as_rows, first, rows, start};
use crate::driver::{Driver, Stream};
use crate::slots::Arena;
use crate::strict::Bound;

/// The places in a pass. It is compiled into the kernels, so [`limits`] must not make passes any shorter.
pub(super) const PASS_USES: usize = MOST_VISITS;
/// The columns that a block combines after a grouped pass. They are many, since it first has to look its token's rows
/// up.
pub(super) const COMBINED_COLUMNS: usize = 8 * THREADS;
/// With no more visits to the average expert, reading it once for each costs less than sorting them.
const MOST_UNSORTED: usize = 2;
/// In the table of slots, an expert that another device computes.
const ABSENT: u32 = u32::MAX;

// An expert's matrices, as `ExpertShape` orders them.
const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

fn limits(cores: Cores) -> Limits {
    let mut limits = Limits::new(Cut::AfterSorting, BlockShape::on(cores).batch);
    limits.grouped_from = ops::Bound::Excluded(MOST_UNSORTED);
    limits
}

/// One operation, with what it reads and writes.
struct Layer<'a> {
    op: &'a Experts<'a>,
    /// The bytes of all of the pool's slots.
    weights: &'a Tensor,
    slot_bytes: usize,
    /// The experts that the router chooses from.
    experts: usize,
    input: Bound<'a>,
    /// What the router wrote.
    chosen: Bound<'a>,
    output: Bound<'a>,
}

impl<'a> Layer<'a> {
    /// Each expert's slot. It is empty if expert i is in slot i.
    fn table(&self) -> Vec<u32> {
        let slots = self.op.slots.unwrap_or_default();
        slots.iter().map(|slot| slot.unwrap_or(ABSENT)).collect()
    }

    /// `table` is where [`table`](Self::table) was copied to.
    fn routing(&self, table: Argument<'a>) -> Routing<'a> {
        let [chosen, stride] = rows(self.chosen);
        let table = if self.op.slots.is_some() { table } else { Null };
        [chosen, stride, Size(self.op.top_k()), table, Size(self.experts)]
    }

    /// Quantised weights meet activations that are rounded to 8 bits.
    fn needs_rounded_input(&self) -> bool {
        let dtypes = self.op.shape.dtypes;
        !dtypes[GATE].is_float() || !dtypes[UP].is_float()
    }

    /// The product with the matrix that starts at `GATE`, `UP` or `DOWN`.
    fn product(&self, matrix: usize, output: Bound<'a>) -> Product<'a> {
        let shape = self.op.shape;
        let parts = shape.parts();
        // Biases, and then factors, follow the last matrix.
        let float_at = |index: usize| Argument::Tensor(self.weights, parts[DOWN].end + index * size_of::<f32>());
        let biases = shape.biases().map_or(Null, |biases| float_at(biases[matrix].start));
        let (rows, cols) = shape.dims()[matrix];
        Product {
            dtype: shape.dtypes[matrix],
            weights: Argument::Tensor(self.weights, parts[matrix].start),
            biases,
            factors: shape.scales().map(|scales| Factors { first: float_at(scales + matrix), first_rows: rows }),
            slot_bytes: self.slot_bytes,
            heads: 1,
            cols,
            output: Output::plain(output),
        }
    }

    /// The products that fill rows with gates and then ups. Up follows gate in a slot, as do its biases and its factor, so if they are
    /// of one type the two are one matrix of twice the rows.
    fn gate_and_up(&self, gate_up: Bound<'a>) -> Vec<Product<'a>> {
        if self.op.shape.dtypes[GATE] == self.op.shape.dtypes[UP] {
            return vec![self.product(GATE, gate_up)];
        }
        vec![self.product(GATE, gates(gate_up)), self.product(UP, ups(gate_up))]
    }
}

fn gates(gate_up: Bound) -> Bound {
    gate_up.with(gate_up.view.slice_columns(0..gate_up.view.width / 2))
}

fn ups(gate_up: Bound) -> Bound {
    gate_up.with(gate_up.view.slice_columns(gate_up.view.width / 2..gate_up.view.width))
}

/// Scratch memory with a row for each visit of the pass that is running.
struct VisitRows {
    gate_up: Tensor,
    gated: Tensor,
    results: Tensor,
}

/// A pass whose visits are grouped by expert.
struct GroupedPass<'a> {
    /// The most visits that it may have.
    visits: usize,
    /// Those of its rows that hold a visit.
    filled_rows: RoundedRows<'a>,
    /// For a product with the operation's own input.
    batches: Batches<'a>,
    /// `None` unless the layer [needs it](Layer::needs_rounded_input).
    rounded_input: Option<Bound<'a>>,
    /// Each visit's row of the rounded input.
    rounded_rows: Argument<'a>,
}

/// Which visit a row of results belongs to.
#[derive(Clone, Copy)]
enum ResultRows<'a> {
    /// Every visit has the row of its own number. With hits, only theirs are filled.
    ByVisit(Option<Hits>),
    /// The rows are the places of one pass.
    ByPlace { place_of_visit: &'a Tensor, pass: usize },
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn experts(&self, op: &Experts, pool: &Arena<D>, cores: Cores, bound: [Bound; 3]) -> Result<()> {
        let [input, chosen, output] = bound;
        let plan = Plan::new(op, pool.slots, limits(cores));
        let Some(pass) = plan.passes().next() else {
            // No expert has a slot.
            return Ok(());
        };
        let experts = plan.experts();
        let layer = Layer { op, weights: &pool.bytes, slot_bytes: pool.slot_bytes, experts, input, chosen, output };
        let Some(batches) = pass.batches else {
            return self.each_visit_alone(&layer, &pass);
        };
        match op.chosen {
            Some(ids) => self.listed_by_host(&layer, ids, &pass, cores),
            None => self.sorted_on_device(&layer, &plan, &pass, batches, cores),
        }
    }

    fn put_words(&self, words: &[u32], area: &Tensor) -> Result<()> {
        if words.is_empty() {
            return Ok(());
        }
        self.driver.copy(Stream::Compute, area, 0, bytemuck::cast_slice(words))
    }

    /// Runs the only pass of an operation that is not grouped. Down joins gates and ups as it reads them.
    fn each_visit_alone(&self, layer: &Layer, pass: &Pass) -> Result<()> {
        let shape = layer.op.shape;
        let [table, gate_up, results] = self.scratch.areas([layer.experts, pass.gate_up_floats, pass.result_floats])?;
        let hits = Hits::of(layer.op, layer.experts);
        match hits {
            Some(hits) if hits.count() == 0 => return Ok(()),
            Some(_) => {}
            None => self.put_words(&layer.table(), &table)?,
        }
        let routing = layer.routing(start(&table));
        let gate_up = as_rows(&gate_up, pass.visits, 2 * shape.width);
        let results = as_rows(&results, pass.visits, shape.hidden);

        for product in layer.gate_and_up(gate_up) {
            self.matvec(product, routing, hits, Input::Plain(layer.input))?;
        }
        self.matvec(layer.product(DOWN, results), routing, hits, Input::Gated(gate_up, shape.activation))?;
        self.combine(layer, routing, results, ResultRows::ByVisit(hits))
    }

    /// Takes a pass's visits through their experts, and returns the rows of results.
    fn multiply_pass<'a>(
        &self,
        layer: &Layer,
        pass: &GroupedPass,
        scratch: &'a VisitRows,
        cores: Cores,
    ) -> Result<Bound<'a>> {
        let shape = layer.op.shape;
        let gate_up = as_rows(&scratch.gate_up, pass.visits, 2 * shape.width);
        for product in layer.gate_and_up(gate_up) {
            match pass.rounded_input {
                Some(rounded) if !product.dtype.is_float() => {
                    let batches = Batches { token_at_place: pass.rounded_rows, ..pass.batches };
                    self.matmul(product, cores, batches, rounded)?;
                }
                _ => self.matmul(product, cores, pass.batches, layer.input)?,
            }
        }

        let gated = if shape.dtypes[DOWN].is_float() {
            let gated = as_rows(&scratch.gated, pass.visits, shape.width);
            self.gate(shape.activation, [gates(gate_up), ups(gate_up), gated])?;
            gated
        } else {
            // One kernel both joins and rounds.
            self.round(Input::Gated(gate_up, shape.activation), pass.filled_rows, &scratch.gated)?
        };

        // Down's input has a row for each visit, not for each token.
        let by_visit = Batches { token_at_place: Null, ..pass.batches };
        let results = as_rows(&scratch.results, pass.visits, shape.hidden);
        self.matmul(layer.product(DOWN, results), cores, by_visit, gated)?;
        Ok(results)
    }

    /// Adds results to their tokens' rows of the output, times their weights from the router.
    fn combine(&self, layer: &Layer, routing: Routing, results: Bound, result_rows: ResultRows) -> Result<()> {
        let output = layer.output.view;
        let block_columns = match result_rows {
            ResultRows::ByVisit(_) => THREADS,
            ResultRows::ByPlace { .. } => COMBINED_COLUMNS,
        };
        let places = match result_rows {
            ResultRows::ByVisit(_) => [Null, Size(0)],
            ResultRows::ByPlace { place_of_visit, pass } => [start(place_of_visit), Size(pass)],
        };
        let hits = match result_rows {
            ResultRows::ByVisit(hits) => Hits::arguments(hits),
            ResultRows::ByPlace { .. } => Hits::arguments(None),
        };
        let own = [first(results), Size(output.width), Size(block_columns), Float(layer.op.scale)];
        let blocks = [output.width.div_ceil(block_columns), output.rows, 1];
        self.launch(Kernel::Combine, blocks, &[&routing, &hits, &rows(layer.output), &own, &places])
    }
}
