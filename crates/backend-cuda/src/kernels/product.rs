//! Products with tiled weights, dense or routed. A *use* is one token's visit to one expert. Routing stays on the
//! device, and thousands of uses share one launch for each projection.

use candle_core::{Result, Tensor};
use hotseat_backend_api::DType;
use hotseat_backend_api::op::Experts;
use hotseat_backend_api::tiling::{TILE_ROWS, tile_bytes};

use super::Argument::{self, Float, Null, Size};
use super::{Kernel, Launcher, THREADS, each_element, rows, start, start_or_null, whole};
use crate::driver::Driver;
use crate::strict::Bound;

/// What a block of the batched kernel multiplies.
const BATCH: usize = 32;
const BATCHED_ROWS: usize = 64;
/// With no more tokens for each matrix, reading the weights once for each costs less than a mostly empty batch.
const MOST_UNBATCHED: usize = 4;
/// Uses in one pass, which bounds the scratch memory whatever the batch.
const MOST_USES: usize = 4096;
/// The floats that 32 quantised activations take.
const QUANTISED_WORDS: usize = 12;

/// A dense matrix in the tiled layout.
pub(crate) struct Tiles {
    pub(crate) dtype: DType,
    pub(crate) heads: usize,
    pub(crate) bytes: Tensor,
}

/// Whose weights meet which rows.
struct Jobs<'a> {
    /// Nulls and zeros for a dense product.
    routing: [Argument<'a>; 5],
    /// The heads of a dense matrix lie as slots do.
    heads: usize,
    slot_bytes: usize,
    /// Present if the product is routed and batched.
    batches: Option<&'a Tensor>,
    batched: bool,
    count: usize,
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn dense(&self, tiles: &Tiles, input: Bound, scale: f32, accumulate: bool, output: Bound) -> Result<()> {
        let (tokens, batched) = (input.view.rows, input.view.rows > MOST_UNBATCHED);
        let count = if batched { tokens.div_ceil(BATCH) } else { tokens };
        let (routing, heads) = ([Null, Size(0), Size(1), Null, Size(0)], tiles.heads);
        let slot_bytes = if heads > 1 { tiles.bytes.elem_count() / heads } else { 0 };
        let jobs = Jobs { routing, heads, slot_bytes, batches: None, batched, count };
        self.product(&jobs, tiles.dtype, [start(&tiles.bytes), Null], input, (scale, accumulate), output)
    }

    fn product(
        &self,
        jobs: &Jobs,
        dtype: DType,
        [weights, biases]: [Argument; 2],
        input: Bound,
        (scale, accumulate): (f32, bool),
        output: Bound,
    ) -> Result<()> {
        let (cols, outputs, uses) = (input.view.width / jobs.heads, output.view.width / jobs.heads, output.view.rows);
        let quantised = (!dtype.is_float()).then(|| self.quantise(input)).transpose()?;
        let activations = quantised.as_ref().map_or(Ok(input), whole)?;
        let sizes = [
            jobs.slot_bytes,
            tile_bytes(dtype, cols),
            outputs,
            cols,
            activations.view.width / jobs.heads,
            uses,
            uses / input.view.rows,
            accumulate.into(),
        ]
        .map(Size);
        let blocks = [outputs.div_ceil(if jobs.batched { BATCHED_ROWS } else { TILE_ROWS }), jobs.count, jobs.heads];
        let own = [weights, biases, start_or_null(jobs.batches), Float(scale)];
        self.launch(
            Kernel::Product { dtype, batched: jobs.batched },
            blocks,
            &[&jobs.routing, &rows(activations), &rows(output), &own, &sizes],
        )
    }

    fn quantise(&self, input: Bound) -> Result<Tensor> {
        let (groups, tokens) = (input.view.width / 32, input.view.rows);
        let quantised = self.scratch(tokens, groups * QUANTISED_WORDS)?;
        let own = [start(&quantised), Size(groups), Size(tokens)];
        self.launch(Kernel::Quantise, [(tokens * groups).div_ceil(THREADS), 1, 1], &[&rows(input), &own])
            .map(|()| quantised)
    }

    pub(crate) fn experts(
        &self,
        op: &Experts,
        arena: &Tensor,
        slots: usize,
        slot_bytes: usize,
        bound: [Bound; 3],
    ) -> Result<()> {
        let (device, experts, width) = (self.driver.device(), op.slots.map_or(slots, <[_]>::len), op.shape.width);
        let table = op
            .slots
            .map(|table| Tensor::from_iter(table.iter().map(|slot| slot.unwrap_or(u32::MAX)), device))
            .transpose()?;
        let tokens_at_once = (MOST_USES / op.top_k()).max(1);
        for first in (0..op.input.rows).step_by(tokens_at_once) {
            let tokens = first..op.input.rows.min(first + tokens_at_once);
            let [input, routing, output] = bound.map(|bound| bound.with(bound.view.slice_rows(tokens.clone())));
            let (uses, [chosen, stride]) = (tokens.len() * op.top_k(), rows(routing));
            let routing = [chosen, stride, Size(op.top_k()), start_or_null(table.as_ref()), Size(experts)];
            let batched = uses / experts.max(1) > MOST_UNBATCHED;
            let count = if batched { uses / BATCH + experts } else { uses };
            let batches =
                batched.then(|| Tensor::zeros(1 + count * (2 + BATCH), candle_core::DType::U32, device)).transpose()?;
            if let Some(batches) = &batches {
                self.launch(Kernel::GroupByExpert, [experts, 1, 1], &[&routing, &[start(batches), Size(uses)]])?;
            }

            let jobs = Jobs { routing, heads: 1, slot_bytes, batches: batches.as_ref(), batched, count };
            let project = |part: usize, input, output| {
                let (parts, at) = (op.shape.parts(), |byte| Argument::Tensor(arena, byte));
                let biases =
                    op.shape.biases().map_or(Null, |all| at(parts[2].end + all[part].start * size_of::<f32>()));
                self.product(&jobs, op.shape.dtypes[part], [at(parts[part].start), biases], input, (1.0, false), output)
            };
            let scratch =
                [self.scratch(uses, 2 * width)?, self.scratch(uses, width)?, self.scratch(uses, op.shape.hidden)?];
            let [gate_up, gated, results] = [whole(&scratch[0])?, whole(&scratch[1])?, whole(&scratch[2])?];
            let [gate, up] = [0..width, width..2 * width].map(|part| gate_up.with(gate_up.view.slice_columns(part)));
            // Gate and up lie one after the other, as do their biases, and so are one matrix if they are of one type.
            if op.shape.dtypes[0] == op.shape.dtypes[1] {
                project(0, input, gate_up)?;
            } else {
                project(0, input, gate)?;
                project(1, input, up)?;
            }
            self.gate(op.shape.activation, [gate, up, gated])?;
            project(2, gated, results)?;
            let own = [rows(results)[0], Size(op.shape.hidden), Float(op.scale)];
            self.launch(Kernel::Combine, each_element(output), &[&routing, &rows(output), &own])?;
        }
        Ok(())
    }
}
