//! Taking a block's result into the residual stream, and handing a norm of that to the next block.

use hotseat_backend_api::op::{NextNorm, NormAdd};
use hotseat_backend_api::{Result, View};

use super::Executor;
use super::rowwise::rms_norm;
use crate::buffers::Buffers;
use crate::pool::GridMut;

/// The views that every such operation has.
pub(super) struct Handover {
    pub(super) addend: View,
    pub(super) extra: Option<View>,
    /// What is updated: one stream, or several.
    pub(super) residual: View,
    pub(super) next: Option<NextNorm>,
}

impl Handover {
    /// Calls `update` with each token's number, its block's whole result (which it may overwrite) and its residual. Then
    /// it clears the addend, and writes the next norm.
    pub(super) fn run(
        &self,
        executor: &mut Executor,
        buffers: &Buffers,
        update: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) -> Result<()> {
        let kernels = executor.kernels;
        let extra = self.extra.map(|extra| buffers.rows(extra));
        let extra = extra.as_ref().map(|extra| extra.grid());
        executor.for_each_row_of_both(
            GridMut::of(&mut buffers.write(self.addend), self.addend),
            GridMut::of(&mut buffers.write(self.residual), self.residual),
            |token, result, residual| {
                if let Some(extra) = extra {
                    kernels.add_scaled(result, 1.0, extra.row(token));
                }
                update(token, result, residual);
                result.fill(0.0);
            },
        )?;

        let Some(next) = self.next else { return Ok(()) };
        let residual = buffers.rows(self.residual);
        let residual = residual.grid();
        let weight = &*buffers.read_row(next.weight);
        let mut output = buffers.write(next.output);
        executor.for_each_row(GridMut::of(&mut output, next.output), |token, out| {
            out.copy_from_slice(residual.row(token));
            rms_norm(out, weight, next.span, next.epsilon);
        })
    }
}

pub(crate) fn norm_add(executor: &mut Executor, buffers: &Buffers, op: &NormAdd) -> Result<()> {
    let kernels = executor.kernels;
    let weight = &*buffers.read_row(op.weight);
    let handover = Handover { addend: op.addend, extra: op.extra, residual: op.sum, next: op.next };
    handover.run(executor, buffers, |_, result, sum| {
        rms_norm(result, weight, weight.len(), op.epsilon);
        kernels.add_scaled(sum, 1.0, result);
        kernels.scale_row(sum, op.scale);
    })
}
