//! Routed experts. A *use* is one token's visit to one expert, and has a row in each scratch buffer. Routing stays on
//! the device: the host sends only the table of slots.

use hotseat_backend_api::op::Experts;
use hotseat_backend_api::{BufferId, Error, Result, View};

use super::product::{BATCH, shape_params};
use super::{Bound, Executor};
use crate::dispatch::{Dispatch, float};
use crate::gpu::Storage;
use crate::kernels::{Kernel, Product};
use crate::weights::SlotPool;

/// Uses in one pass, which bounds the scratch memory whatever the batch.
const MOST_USES: usize = 4096;
const ABSENT: u32 = u32::MAX;

/// Memory that is kept from call to call.
#[derive(Default)]
pub(crate) struct ExpertScratch {
    table: Option<Storage>,
    batches: Option<Storage>,
    /// Gate and up, and later down's results.
    wide: Option<Storage>,
    gated: Option<Storage>,
    staged_table: Vec<u32>,
}

struct Pass<'a> {
    op: &'a Experts<'a>,
    pool: &'a SlotPool,
    routing: Bound<'a>,
    table: &'a wgpu::Buffer,
    batches: &'a wgpu::Buffer,
    product: Product,
    jobs: usize,
}

impl ExpertScratch {
    pub(crate) fn run(
        &mut self,
        executor: &mut Executor,
        op: &Experts,
        pool: &SlotPool,
        bound: [Bound; 3],
    ) -> Result<()> {
        if !op.fits_pool(pool.slots, pool.slot_bytes) {
            return Err(Error::Invalid(format!("{op:?} does not fit its pool")));
        }
        let experts = op.slots.map_or(pool.slots, <[_]>::len);
        let table = executor.scratch(&mut self.table, experts)?;
        if let Some(slots) = op.slots {
            self.staged_table.clear();
            self.staged_table.extend(slots.iter().map(|slot| slot.unwrap_or(ABSENT)));
            executor.recorder.write(table, 0, bytemuck::cast_slice(&self.staged_table))?;
        }

        let (hidden, width) = (op.shape.hidden, op.shape.width);
        let most_uses = MOST_USES.min(executor.recorder.gpu.binding_bytes / (4 * hidden.max(2 * width)));
        let tokens_at_once = (most_uses / op.top_k()).max(1);
        for first in (0..op.input.rows).step_by(tokens_at_once) {
            let tokens = first..op.input.rows.min(first + tokens_at_once);
            let [input, routing, output] = bound.map(|bound| bound.with(bound.view.slice_rows(tokens.clone())));
            let uses = tokens.len() * op.top_k();
            let product = Product::for_tokens(uses / experts.max(1));
            let jobs = if product == Product::Vector { uses } else { uses / BATCH + experts };
            let batch_words = if product == Product::Vector { 1 } else { 1 + jobs * (2 + BATCH) };
            let batches = executor.scratch(&mut self.batches, batch_words)?;
            let wide = executor.scratch(&mut self.wide, uses * hidden.max(2 * width))?;
            let gated = executor.scratch(&mut self.gated, uses * width)?;
            let rows_of = |buffer, width| Bound { buffer, view: View::new(BufferId(0), uses, width) };
            let (gate_up, gated, results) = (rows_of(wide, 2 * width), rows_of(gated, width), rows_of(wide, hidden));

            let pass = Pass { op, pool, routing, table, batches, product, jobs };
            if product == Product::Tiled {
                pass.group_by_expert(executor, experts)?;
            }
            let [gate, up] = [0, width].map(|start| gate_up.with(gate_up.view.slice_columns(start..start + width)));
            if op.shape.dtypes[0] == op.shape.dtypes[1] {
                pass.project(executor, 0, input, gate_up)?;
            } else {
                pass.project(executor, 0, input, gate)?;
                pass.project(executor, 1, input, up)?;
            }
            executor.gate(op.shape.activation, [gate, up, gated])?;
            pass.project(executor, 2, gated, results)?;
            pass.combine(executor, results, output)?;
        }
        Ok(())
    }
}

impl Pass<'_> {
    /// The fields of `Routing` in routing.wgsl, and then a kernel's own.
    fn params(&self, own: &[usize]) -> Vec<usize> {
        let routing = self.routing.view;
        [&[routing.offset, routing.stride, self.op.top_k(), self.op.slots.is_some().into()], own].concat()
    }

    fn group_by_expert(&self, executor: &mut Executor, experts: usize) -> Result<()> {
        executor.recorder.encoder().clear_buffer(self.batches, 0, Some(4));
        executor.dispatch(&Dispatch {
            kernel: Kernel::GroupByExpert,
            reads: &[self.routing.buffer, self.table],
            writes: &[self.batches],
            params: &self.params(&[self.routing.view.rows * self.op.top_k()]),
            groups: [experts, 1, 1],
        })
    }

    /// Multiplies by gate, up or down. The output may be wide enough for gate and up, which lie one after the other.
    fn project(&self, executor: &mut Executor, part: usize, input: Bound, output: Bound) -> Result<()> {
        let dtype = self.op.shape.dtypes[part];
        let input = executor.operand(dtype, input)?;
        let shape = shape_params(dtype, &input, output.view, 1.0, false);
        let (parts, codebooks) = (self.op.shape.parts(), executor.codebooks.clone());
        let (start, uses_per_input) = (parts[part].start / 4, output.view.rows / input.view.rows);
        let bias_distance = self.op.shape.biases().map_or(0, |biases| parts[2].end / 4 + biases[part].start - start);
        for (slots, piece) in &self.pool.pieces {
            if self.op.slots.is_none_or(|table| table.iter().flatten().any(|&slot| slots.contains(&(slot as usize)))) {
                let own = [slots.start, slots.len(), self.pool.slot_bytes / 4, start, uses_per_input, bias_distance];
                executor.dispatch(&Dispatch {
                    kernel: Kernel::Routed(self.product, dtype),
                    reads: &[piece, &input.buffer, &codebooks, self.routing.buffer, self.table, self.batches],
                    writes: &[output.buffer],
                    params: &[&shape[..], &self.params(&own)].concat(),
                    groups: [self.product.row_groups(output.view.width), self.jobs, 1],
                })?;
            }
        }
        Ok(())
    }

    fn combine(&self, executor: &mut Executor, results: Bound, output: Bound) -> Result<()> {
        let to = output.view;
        executor.dispatch(&Dispatch {
            kernel: Kernel::Combine,
            reads: &[self.routing.buffer, self.table, results.buffer],
            writes: &[output.buffer],
            params: &self.params(&[to.offset, to.stride, to.width, float(self.op.scale)]),
            groups: [to.width.div_ceil(128), to.rows, 1],
        })
    }
}
