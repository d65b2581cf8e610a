//! The operations with a state of a fixed size. Each takes one launch, however many tokens there are.

use candle_core::Result;
use hotseat_backend_api::op::{Convolve, DeltaRule};

use super::Argument::{Float, Size};
use super::{Kernel, Launcher, THREADS, first, rows};
use crate::driver::Driver;
use crate::strict::Bound;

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

    pub(crate) fn delta_rule(&self, op: &DeltaRule, [qkv, gates, decay, state, output]: [Bound; 5]) -> Result<()> {
        let own = [first(decay), first(state), Size(op.qkv.rows), Size(op.fresh.into()), Float(DeltaRule::EPSILON)];
        self.launch(
            Kernel::DeltaRule(op.heads),
            [op.heads.value_dim.div_ceil(DELTA_COLUMNS), op.heads.value_heads, 1],
            &[&rows(qkv), &rows(gates), &rows(output), &own],
        )
    }
}
