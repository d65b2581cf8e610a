//! Routed experts. A *use* is one token's visit to one expert. The routing stays on the device, so no launch depends on
//! it: `routing.cuh` describes how uses are sorted into places, passes and batches there.

use candle_core::{Result, Tensor};
use hotseat_backend_api::op::Experts;

use super::Argument::{self, Float, Null, Size};
use super::product::{Batches, BlockShape, Input, Output, Product, Routing, rounded_width};
use super::{Cores, Kernel, Launcher, THREADS, as_rows, first, rows, start};
use crate::driver::{Driver, Stream};
use crate::slots::Arena;
use crate::strict::Bound;

/// Uses in one pass, which bounds the memory for their results whatever the batch.
pub(super) const PASS_USES: usize = 4096;
/// With no more uses for the average expert, reading it once for each costs less than sorting them.
const MOST_UNSORTED: usize = 2;
/// In a table, an expert that another device computes.
const ABSENT: u32 = u32::MAX;
/// The words of a `PassSize` and of a `Batch`.
const PASS_SIZE_WORDS: usize = 2;
const BATCH_WORDS: usize = 3;
/// The word of a `PassSize` that counts its uses.
const USES_WORD: usize = 1;
/// The columns that a block combines when there are many tokens, for each of which it first looks the uses up.
const COMBINED_COLUMNS: usize = 8 * THREADS;

const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

/// One operation, with what it reads and writes.
struct Layer<'a> {
    op: &'a Experts<'a>,
    /// The pool's slots.
    weights: &'a Tensor,
    slot_bytes: usize,
    experts: usize,
    input: Bound<'a>,
    chosen: Bound<'a>,
    output: Bound<'a>,
}

impl<'a> Layer<'a> {
    fn uses(&self) -> usize {
        self.input.view.rows * self.op.top_k()
    }

    /// The experts that have a slot.
    fn present(&self) -> usize {
        self.op.slots.map_or(self.experts, |slots| slots.iter().flatten().count())
    }

    /// Each expert's slot, or nothing if expert i is in slot i.
    fn table(&self) -> Vec<u32> {
        self.op.slots.into_iter().flatten().map(|slot| slot.unwrap_or(ABSENT)).collect()
    }

    fn routing(&self, table: Argument<'a>) -> Routing<'a> {
        let [chosen, stride] = rows(self.chosen);
        let table = if self.op.slots.is_some() { table } else { Null };
        [chosen, stride, Size(self.op.top_k()), table, Size(self.experts)]
    }

    /// The product with the matrix that starts at `GATE`, `UP` or `DOWN`.
    fn product(&self, part: usize, output: Bound<'a>) -> Product<'a> {
        let shape = self.op.shape;
        let parts = shape.parts();
        let at = |byte| Argument::Tensor(self.weights, byte);
        let biases = shape.biases().map_or(Null, |all| at(parts[DOWN].end + all[part].start * size_of::<f32>()));
        Product {
            dtype: shape.dtypes[part],
            weights: at(parts[part].start),
            biases,
            slot_bytes: self.slot_bytes,
            heads: 1,
            cols: shape.dims()[part].1,
            output: Output::plain(output),
        }
    }

    /// The products that fill rows with gates and then ups. The two matrices lie one after the other, as do their
    /// biases, and so are one if they are of one type.
    fn gate_and_up(&self, output: Bound<'a>) -> Vec<Product<'a>> {
        if self.op.shape.dtypes[GATE] == self.op.shape.dtypes[UP] {
            return vec![self.product(GATE, output)];
        }
        let [gates, ups] = halves(output);
        vec![self.product(GATE, gates), self.product(UP, ups)]
    }
}

fn halves(rows: Bound) -> [Bound; 2] {
    let half = rows.view.width / 2;
    [0..half, half..2 * half].map(|columns| rows.with(rows.view.slice_columns(columns)))
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn experts(&self, op: &Experts, pool: &Arena<D>, cores: Cores, bound: [Bound; 3]) -> Result<()> {
        let [input, chosen, output] = bound;
        let experts = op.slots.map_or(pool.slots, <[_]>::len);
        let layer = Layer { op, weights: &pool.bytes, slot_bytes: pool.slot_bytes, experts, input, chosen, output };
        if layer.present() == 0 {
            return Ok(());
        }
        let is_few = layer.uses() <= PASS_USES.min(MOST_UNSORTED * experts);
        if is_few { self.each_use_alone(&layer) } else { self.sorted_by_expert(&layer, cores) }
    }

    fn put_words(&self, words: &[u32], area: &Tensor) -> Result<()> {
        if words.is_empty() {
            return Ok(());
        }
        self.driver.copy(Stream::Compute, area, 0, bytemuck::cast_slice(words))
    }

    fn each_use_alone(&self, layer: &Layer) -> Result<()> {
        let (shape, uses) = (layer.op.shape, layer.uses());
        let [table, gate_up, results] =
            self.scratch.areas([layer.experts, uses * 2 * shape.width, uses * shape.hidden])?;
        self.put_words(&layer.table(), &table)?;
        let routing = layer.routing(start(&table));
        let gate_up = as_rows(&gate_up, uses, 2 * shape.width);
        let results = as_rows(&results, uses, shape.hidden);

        for product in layer.gate_and_up(gate_up) {
            self.matvec(product, routing, Input::Plain(layer.input))?;
        }
        self.matvec(layer.product(DOWN, results), routing, Input::Gated(gate_up, shape.activation))?;
        self.combine(layer, routing, results, None)
    }

    fn sorted_by_expert(&self, layer: &Layer, cores: Cores) -> Result<()> {
        let (shape, tokens, uses) = (layer.op.shape, layer.input.view.rows, layer.uses());
        // Only the device knows how many uses have a slot, so there are passes for all. Later ones may be empty.
        let (passes, pass_rows) = (uses.div_ceil(PASS_USES), uses.min(PASS_USES));
        // Each expert's last batch of a pass may be part full.
        let batch_uses = BlockShape::on(cores).batch;
        let batches_per_pass = pass_rows / batch_uses + layer.present();

        // The passes' sizes, which are counted up from zero, go over in one copy with the table.
        let header_words = [vec![0; passes * PASS_SIZE_WORDS], layer.table()].concat();
        let [header, place_of_use, token_at_place, batch_lists, rounded_input, gate_up, gated, results] =
            self.scratch.areas([
                header_words.len(),
                uses,
                uses,
                passes * batches_per_pass * BATCH_WORDS,
                tokens * rounded_width(shape.hidden),
                pass_rows * 2 * shape.width,
                pass_rows * shape.width,
                pass_rows * shape.hidden,
            ])?;
        self.put_words(&header_words, &header)?;
        let routing = layer.routing(Argument::Tensor(&header, passes * PASS_SIZE_WORDS));
        let sorted = [&place_of_use, &token_at_place, &header, &batch_lists].map(start);
        let sizes = [batches_per_pass, batch_uses].map(Size);
        self.launch(Kernel::SortUses, [layer.experts, 1, 1], &[&routing, &[Size(tokens)], &sorted, &sizes])?;

        let wants_rounding = !(shape.dtypes[GATE].is_float() && shape.dtypes[UP].is_float());
        let rounded_input =
            if wants_rounding { self.round(Input::Plain(layer.input), Null, &rounded_input)? } else { layer.input };
        let gate_up = as_rows(&gate_up, pass_rows, 2 * shape.width);
        let results = as_rows(&results, pass_rows, shape.hidden);
        for pass in 0..passes {
            let batches = Batches {
                most: batches_per_pass,
                pass_size: Argument::Tensor(&header, pass * PASS_SIZE_WORDS),
                list: Argument::Tensor(&batch_lists, pass * batches_per_pass * BATCH_WORDS),
                token_at_place: start(&token_at_place),
            };
            for product in layer.gate_and_up(gate_up) {
                let input = if product.dtype.is_float() { layer.input } else { rounded_input };
                self.matmul(product, cores, batches, input)?;
            }
            let gated = if shape.dtypes[DOWN].is_float() {
                let ([gates, ups], gated) = (halves(gate_up), as_rows(&gated, pass_rows, shape.width));
                self.gate(shape.activation, [gates, ups, gated])?;
                gated
            } else {
                let uses_of_pass = Argument::Tensor(&header, pass * PASS_SIZE_WORDS + USES_WORD);
                self.round(Input::Gated(gate_up, shape.activation), uses_of_pass, &gated)?
            };
            self.matmul(layer.product(DOWN, results), cores, Batches { token_at_place: Null, ..batches }, gated)?;
            self.combine(layer, routing, results, Some((&place_of_use, pass)))?;
        }
        Ok(())
    }

    /// Adds results to the output. They are those of one pass, or without `sorted` one for each use in order.
    fn combine(&self, layer: &Layer, routing: Routing, results: Bound, sorted: Option<(&Tensor, usize)>) -> Result<()> {
        let (width, tokens) = (layer.output.view.width, layer.output.view.rows);
        let (block_columns, places) = match sorted {
            Some((place_of_use, pass)) => (COMBINED_COLUMNS, [start(place_of_use), Size(pass)]),
            None => (THREADS, [Null, Size(0)]),
        };
        let own = [first(results), Size(width), Size(block_columns), Float(layer.op.scale)];
        let blocks = [width.div_ceil(block_columns), tokens, 1];
        self.launch(Kernel::Combine, blocks, &[&routing, &rows(layer.output), &own, &places])
    }
}
