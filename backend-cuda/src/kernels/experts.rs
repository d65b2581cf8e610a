//! Routed experts, in the passes that [`hotseat_backend_api::passes`] plans and in its words. The kernels' sources call
//! a visit a *use*.
//!
//! The routing stays on the device, so no launch depends on it. A few visits each read their expert for themselves.
//! More are sorted by expert there, as `routing.cuh` describes: a visit's *place* is its number in that order.

use std::ops;

use candle_core::{Result, Tensor};
use hotseat_backend_api::op::Experts;
use hotseat_backend_api::passes::{Cut, Limits, MOST_VISITS, Pass, Plan};

use super::Argument::{self, Float, Null, Size};
use super::product::{Batches, BlockShape, Input, Output, Product, Routing, rounded_width};
use super::{Cores, Kernel, Launcher, THREADS, as_rows, first, rows, start};
use crate::driver::{Driver, Stream};
use crate::slots::Arena;
use crate::strict::Bound;

/// The places in a pass. It is compiled into the kernels, so [`limits`] must not make passes any shorter.
pub(super) const PASS_USES: usize = MOST_VISITS;
/// With no more visits to the average expert, reading it once for each costs less than sorting them.
const MOST_UNSORTED: usize = 2;
/// In the table of slots, an expert that another device computes.
const ABSENT: u32 = u32::MAX;
/// The columns that a block combines after a sorted pass. They are many, since it first has to look its token's places
/// up.
const COMBINED_COLUMNS: usize = 8 * THREADS;

// The structs of `routing.cuh`, in 32-bit words:
//
//     PassSize   | batches | uses |
//     Batch      | slot | first_place | size |
const PASS_SIZE_WORDS: usize = 2;
const USES_WORD: usize = 1;
const BATCH_WORDS: usize = 3;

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

    /// The product with the matrix that starts at `GATE`, `UP` or `DOWN`.
    fn product(&self, matrix: usize, output: Bound<'a>) -> Product<'a> {
        let shape = self.op.shape;
        let parts = shape.parts();
        let biases = match shape.biases() {
            // All biases follow the last matrix.
            Some(biases) => Argument::Tensor(self.weights, parts[DOWN].end + biases[matrix].start * size_of::<f32>()),
            None => Null,
        };
        Product {
            dtype: shape.dtypes[matrix],
            weights: Argument::Tensor(self.weights, parts[matrix].start),
            biases,
            slot_bytes: self.slot_bytes,
            heads: 1,
            cols: if matrix == DOWN { shape.width } else { shape.hidden },
            output: Output::plain(output),
        }
    }

    /// The products that fill rows with gates and then ups. Up follows gate in a slot, as do its biases, so if they are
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

/// The passes of an operation whose visits are sorted, which are all alike, and their scratch memory.
struct SortedPasses {
    count: usize,
    /// The most visits in one pass.
    visits: usize,
    /// The most batches in one pass.
    batches: usize,
    /// A `PassSize` for each pass, and then the table of slots.
    header: Tensor,
    place_of_visit: Tensor,
    token_at_place: Tensor,
    /// For each pass, room for its batches.
    batch_lists: Tensor,
    /// Every token's input, rounded to 8 bits.
    rounded_input: Tensor,
    // A row for each place of the pass that is running.
    gate_up: Tensor,
    gated: Tensor,
    results: Tensor,
}

impl SortedPasses {
    fn table(&self) -> Argument<'_> {
        Argument::Tensor(&self.header, self.count * PASS_SIZE_WORDS)
    }

    /// Where the device has counted the visits that a pass really has.
    fn visits_of(&self, pass: usize) -> Argument<'_> {
        Argument::Tensor(&self.header, pass * PASS_SIZE_WORDS + USES_WORD)
    }

    /// A pass's batches, for a product whose input has a row for each token.
    fn batches_of(&self, pass: usize) -> Batches<'_> {
        Batches {
            most: self.batches,
            pass_size: Argument::Tensor(&self.header, pass * PASS_SIZE_WORDS),
            list: Argument::Tensor(&self.batch_lists, pass * self.batches * BATCH_WORDS),
            token_at_place: start(&self.token_at_place),
        }
    }
}

/// Which visit a row of results belongs to.
#[derive(Clone, Copy)]
enum ResultRows<'a> {
    /// Every visit has the row of its own number.
    ByVisit,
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
        let passes = self.prepare_passes(&layer, &pass, plan.passes().len(), batches)?;
        self.sorted_by_expert(&layer, &passes, cores)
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
        self.put_words(&layer.table(), &table)?;
        let routing = layer.routing(start(&table));
        let gate_up = as_rows(&gate_up, pass.visits, 2 * shape.width);
        let results = as_rows(&results, pass.visits, shape.hidden);

        for product in layer.gate_and_up(gate_up) {
            self.matvec(product, routing, Input::Plain(layer.input))?;
        }
        self.matvec(layer.product(DOWN, results), routing, Input::Gated(gate_up, shape.activation))?;
        self.combine(layer, routing, results, ResultRows::ByVisit)
    }

    /// Takes scratch memory for `count` passes like `pass`, of at most `batches` batches each, and writes their header.
    fn prepare_passes(&self, layer: &Layer, pass: &Pass, count: usize, batches: usize) -> Result<SortedPasses> {
        // The device counts the passes' sizes up from zero. The zeros go over in one copy with the table.
        let mut header_words = vec![0; count * PASS_SIZE_WORDS];
        header_words.extend(layer.table());

        let tokens = layer.input.view.rows;
        let all_visits = tokens * layer.op.top_k();
        let [header, place_of_visit, token_at_place, batch_lists, rounded_input, gate_up, gated, results] =
            self.scratch.areas([
                header_words.len(),
                all_visits,
                all_visits,
                count * batches * BATCH_WORDS,
                tokens * rounded_width(layer.op.shape.hidden),
                pass.gate_up_floats,
                pass.gated_floats,
                pass.result_floats,
            ])?;
        self.put_words(&header_words, &header)?;
        Ok(SortedPasses {
            count,
            visits: pass.visits,
            batches,
            header,
            place_of_visit,
            token_at_place,
            batch_lists,
            rounded_input,
            gate_up,
            gated,
            results,
        })
    }

    fn sorted_by_expert(&self, layer: &Layer, passes: &SortedPasses, cores: Cores) -> Result<()> {
        let shape = layer.op.shape;
        let routing = layer.routing(passes.table());
        self.sort_visits(layer, routing, passes, cores)?;

        // Quantised weights meet activations that are rounded to 8 bits. One rounding of the input serves all passes.
        let rounded_input = if shape.dtypes[GATE].is_float() && shape.dtypes[UP].is_float() {
            layer.input
        } else {
            self.round(Input::Plain(layer.input), Null, &passes.rounded_input)?
        };
        let gate_up = as_rows(&passes.gate_up, passes.visits, 2 * shape.width);
        let results = as_rows(&passes.results, passes.visits, shape.hidden);
        for pass in 0..passes.count {
            let batches = passes.batches_of(pass);
            for product in layer.gate_and_up(gate_up) {
                let input = if product.dtype.is_float() { layer.input } else { rounded_input };
                self.matmul(product, cores, batches, input)?;
            }
            let gated = if shape.dtypes[DOWN].is_float() {
                let gated = as_rows(&passes.gated, passes.visits, shape.width);
                self.gate(shape.activation, [gates(gate_up), ups(gate_up), gated])?;
                gated
            } else {
                // One kernel both joins and rounds.
                self.round(Input::Gated(gate_up, shape.activation), passes.visits_of(pass), &passes.gated)?
            };
            // Down's input has a row for each place, not for each token.
            let by_place = Batches { token_at_place: Null, ..batches };
            self.matmul(layer.product(DOWN, results), cores, by_place, gated)?;
            let result_rows = ResultRows::ByPlace { place_of_visit: &passes.place_of_visit, pass };
            self.combine(layer, routing, results, result_rows)?;
        }
        Ok(())
    }

    /// Gives every visit whose expert has a slot its place, and writes each pass's size and batches.
    fn sort_visits(&self, layer: &Layer, routing: Routing, passes: &SortedPasses, cores: Cores) -> Result<()> {
        // The parameters of `sort_uses.cu` that follow the routing.
        let own = [
            Size(layer.input.view.rows),
            start(&passes.place_of_visit),
            start(&passes.token_at_place),
            start(&passes.header),
            start(&passes.batch_lists),
            Size(passes.batches),
            Size(BlockShape::on(cores).batch),
        ];
        self.launch(Kernel::SortUses, [layer.experts, 1, 1], &[&routing, &own])
    }

    /// Adds results to their tokens' rows of the output, times their weights from the router.
    fn combine(&self, layer: &Layer, routing: Routing, results: Bound, result_rows: ResultRows) -> Result<()> {
        let output = layer.output.view;
        let block_columns = match result_rows {
            ResultRows::ByVisit => THREADS,
            ResultRows::ByPlace { .. } => COMBINED_COLUMNS,
        };
        let places = match result_rows {
            ResultRows::ByVisit => [Null, Size(0)],
            ResultRows::ByPlace { place_of_visit, pass } => [start(place_of_visit), Size(pass)],
        };
        let own = [first(results), Size(output.width), Size(block_columns), Float(layer.op.scale)];
        let blocks = [output.width.div_ceil(block_columns), output.rows, 1];
        self.launch(Kernel::Combine, blocks, &[&routing, &rows(layer.output), &own, &places])
    }
}
