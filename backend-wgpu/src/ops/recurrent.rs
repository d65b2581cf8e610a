//! Operations that carry a state of fixed size from token to token.

use hotseat_backend_api::Result;
use hotseat_backend_api::op::{Convolve, DeltaRule};

use super::{Bound, Executor};
use crate::dispatch::{Dispatch, float};
use crate::kernels::Kernel;

/// Tokens that one thread convolves.
const STRETCH: usize = 32;
/// No stretch but the first may reach back into the state.
pub(crate) const MOST_TAPS: usize = STRETCH;
/// A thread holds this many floats of state.
pub(crate) const LONGEST_DELTA_KEY: usize = 256;
/// lavapipe abandons a shader's loops after 65,535 turns, and a token takes a little over one for each two dimensions.
const TOKENS_AT_ONCE: usize = 256;

impl Executor {
    pub(crate) fn convolve(&mut self, op: &Convolve, [input, weight, state, output]: [Bound; 4]) -> Result<()> {
        let (from, to) = (op.input, op.output);
        self.dispatch(&Dispatch {
            kernel: Kernel::Convolve { taps: op.taps() },
            reads: &[input.buffer, weight.buffer],
            writes: &[state.buffer, output.buffer],
            params: &[
                from.offset,
                from.stride,
                to.offset,
                to.stride,
                op.weight.offset,
                op.state.offset,
                to.width,
                to.rows,
                STRETCH,
                op.fresh.into(),
            ],
            groups: [to.width.div_ceil(128), to.rows.div_ceil(STRETCH), 1],
        })
    }

    pub(crate) fn delta_rule(&mut self, op: &DeltaRule, [qkv, gates, decay, state, output]: [Bound; 5]) -> Result<()> {
        (0..op.output.rows).step_by(TOKENS_AT_ONCE).try_for_each(|first| {
            let tokens = first..op.output.rows.min(first + TOKENS_AT_ONCE);
            let [from, by, to] = [op.qkv, op.gates, op.output].map(|view| view.slice_rows(tokens.clone()));
            self.dispatch(&Dispatch {
                kernel: Kernel::DeltaRule(op.heads),
                reads: &[qkv.buffer, gates.buffer, decay.buffer],
                writes: &[state.buffer, output.buffer],
                params: &[
                    from.offset,
                    from.stride,
                    by.offset,
                    by.stride,
                    to.offset,
                    to.stride,
                    op.decay.offset,
                    op.state.offset,
                    tokens.len(),
                    (op.fresh && first == 0).into(),
                    float(DeltaRule::EPSILON),
                ],
                groups: [op.heads.value_dim.div_ceil(64), op.heads.value_heads, 1],
            })
        })
    }
}
