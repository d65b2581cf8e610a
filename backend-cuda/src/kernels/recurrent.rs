//! The operations with a state of a fixed size. Each takes one launch, however many tokens there are.

use candle_core::Result;
use hotseat_backend_api::op::Convolve;

use super::Argument::{Float, Size};
use super::{Kernel, Launcher, THREADS, first, rows};
use crate::delta::{Delta, Fading};
use crate::driver::Driver;
use crate::strict::{Bind, Bound};

/// Tokens that one thread convolves.
const RUN: usize = 8;
/// The columns of a head's matrix that one block keeps.
pub(super) const DELTA_COLUMNS: usize = 32;

impl<D: Driver> Launcher<D> {
    pub(crate) fn convolve(&self, op: &Convolve, [input, weight, state, output]: [Bound; 4]) -> Result<()> {
        let (width, tokens, run) = (op.input.width, op.input.rows, RUN.max(op.taps()));
        let sizes = [width, tokens, op.taps(), run, op.fresh.into()].map(Size);
        self.launch(
            Kernel::Convolve,
            [width.div_ceil(THREADS), tokens.div_ceil(run), 1],
            &[&rows(input), &rows(output), &[weight, state].map(first), &sizes],
        )
    }

    pub(crate) fn delta_rule(&self, op: &Delta, bind: Bind) -> Result<()> {
        let least_log = match op.fading {
            Fading::ByHead => 0.0,
            Fading::ByChannel { least_log } => least_log,
        };
        let views = [op.qkv, op.write_gates, op.forget_gates, op.output].map(bind).map(rows);
        let own = [Size(op.qkv.rows), Size(op.fresh.into()), Float(Delta::EPSILON), Float(least_log)];
        self.launch(
            Kernel::DeltaRule { heads: op.heads, by_channel: op.fading != Fading::ByHead },
            [op.heads.value_dim.div_ceil(DELTA_COLUMNS), op.heads.value_heads, 1],
            &[views.as_flattened(), &[op.decay, op.state].map(bind).map(first), &own],
        )
    }
}
